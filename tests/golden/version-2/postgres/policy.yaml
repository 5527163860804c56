default: allow
pins: all
rules:
  - {id: large, tools: [refund], when: args.amount > 100, effect: ask, reviewers: ["user:dana"]}
  - {id: tainted, tools: [send_email], when: "'get_order' in history", effect: deny}
  - {id: too-much, tools: [refund], when: "args.amount > facts.paid[args.order]", effect: deny}
facts: [{id: paid, tools: [get_order], key: result.id, value: result.paid}]
retain: [{tools: [refund], for: 400d}]
limits:
  - {id: all, tools: [credit], when: args.limit == 'all', per: workspace, window: 1h, sum: args.amount, max: 100}
  - {id: hourly, tools: [credit], when: args.limit == 'hourly', per: subject, window: 1h, sum: args.amount, max: 100}
  - {id: ever, tools: [credit], when: args.limit == 'ever', per: subject, sum: args.amount, max: 100}
  - {id: order, tools: [credit], when: args.limit == 'order', per: workspace, by: args.order, sum: args.amount, max: 100}
  - {id: own-order, tools: [credit], when: args.limit == 'own-order', per: subject, by: args.order, window: 1h, sum: args.amount, max: 100}
