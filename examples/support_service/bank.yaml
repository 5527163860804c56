# The bank pays only against a warrant: see docs/gate-service.md.
id: bank
default: allow  # No opinion. The strictest ruling wins, so ../payments.yaml decides.
warrants:
  - {tools: [refund], audience: bank}
