# policy.yaml
rules:
  - {id: large-refund, tools: [refund], when: args.amount > 100, effect: ask, reviewers: ["user:dana"], expires: 4h}
