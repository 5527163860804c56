id: refunds
default: deny
rules:
  - {id: refunds, tools: [refund], subjects: ["user:*"], effect: allow}
  - {id: too-large, tools: [refund], when: args.amount > 100, effect: deny, reason: Refunds stop at 100.}
limits:
  - {id: runaway, per: run, max: 20}
