default: allow
pins: all
rules:
  - {id: large, tools: [refund], when: args.amount > 100, effect: ask, reviewers: ["user:dana"]}
  - {id: tainted, tools: [send_email], when: "'get_order' in history", effect: deny}
limits:
  - {id: all, tools: [credit], when: args.limit == 'all', per: workspace, window: 1h, sum: args.amount, max: 100}
  - {id: hourly, tools: [credit], when: args.limit == 'hourly', per: subject, window: 1h, sum: args.amount, max: 100}
  - {id: ever, tools: [credit], when: args.limit == 'ever', per: subject, sum: args.amount, max: 100}
