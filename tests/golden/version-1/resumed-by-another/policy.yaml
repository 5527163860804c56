default: allow
rules:
  - {id: large, tools: [refund], when: args.amount > 100, effect: ask, reviewers: ["user:dana"]}
  - {id: tainted, tools: [send_email], when: "'get_order' in history", effect: deny}
