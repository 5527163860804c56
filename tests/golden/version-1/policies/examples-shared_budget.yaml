id: research
version: 1
default: allow
limits:
  - {id: searches, tools: [search], per: run, max: 3, reason: The run has used its three searches.}
  - {id: tokens, per: run, measure: tokens, max: 50000}
