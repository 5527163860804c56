# policy.yaml
id: support
default: deny
rules:
  - {id: small-refund, tools: [refund], when: args.amount <= 100, effect: allow}
  - {id: large-refund, tools: [refund], when: args.amount > 100, effect: ask, reviewers: ["user:dana"]}
