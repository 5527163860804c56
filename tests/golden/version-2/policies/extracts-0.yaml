retain:
  - {tools: [refund], for: 400d}
