facts:
  - {id: paid, tools: [get_order], key: result.id, value: result.paid}
limits:
  - {id: at-most-paid, tools: [refund], per: workspace, by: args.order, sum: args.amount, max: "facts.paid[args.order]"}
