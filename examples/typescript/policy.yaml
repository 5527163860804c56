id: refunds
default: deny
rules:
  - {id: small-refund, tools: [refund], when: args.amount <= 100, effect: allow}
warrants:
  - {tools: [refund], audience: payments}
