id: support
version: 3
default: deny
rules:
  - {id: look-ups, tools: ["get_*"], effect: allow}
  - {id: small-refund, tools: [refund], when: args.amount <= 100, effect: allow}
  - {id: large-refund, tools: [refund], when: args.amount > 100, effect: ask, reviewers: ["user:dana"]}
