limits:
  - {id: tokens, per: run, measure: tokens, max: 200000}
  - {id: spend, per: workspace, window: 30d, measure: cost, max: 250}
  - {id: patience, per: run, measure: seconds, max: 300}
prices:                                  # per million tokens, in the currency of `max`
  "gpt-4o*": {input: 2.50, output: 10}
  "gpt-4o-mini*": {input: 0.15, output: 0.60}
