default: allow
limits:
  - {id: daily-refunds, tools: [refund], per: subject, window: 24h, sum: args.amount, max: 500}
  - {id: per-customer, tools: [refund], per: workspace, by: args.customer, window: 7d, max: 3}
  - {id: runaway, per: run, max: 20}
