# spanseal policy test examples/support.yaml examples/support.tests.yaml
tests:
  - {tool: get_order, args: {order: 42}, expect: allow}
  - {tool: refund, args: {amount: 100}, subject: "user:alice", expect: allow}
  - {tool: refund, args: {amount: 100.01}, subject: "user:alice", expect: ask, rule: large-refund}
  - {tool: refund, args: {amount: 501}, subject: "user:alice", expect: deny, rule: daily-refunds}
  - {name: a guest, tool: refund, args: {amount: 5}, subject: "user:guest1", expect: deny, rule: guests}
  - {name: text is no amount, tool: refund, args: {amount: "5"}, subject: "user:alice", expect: deny}
  - {tool: delete_customer, expect: deny, rule: default}
