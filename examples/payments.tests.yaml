# spanseal policy test examples/payments.yaml examples/payments.tests.yaml
given:                                  # for each test that does not say otherwise
  subject: "user:alice"
  claims: {roles: [support], tenant: acme}
  now: 2026-03-04T10:00+01:00           # a Wednesday morning in Berlin
  after:
    - &small {tool: get_order, args: {order: 1}, result: {id: 1, tenant: acme, customer: c-7, paid: 80}}
    - &large {tool: get_order, args: {order: 2}, result: {id: 2, tenant: acme, customer: c-7, paid: 5000}}
    - {tool: get_order, args: {order: 3}, result: {id: 3, tenant: globex, customer: c-9, paid: 80}}

tests:
  - {name: an ordinary refund, tool: refund, args: {order: 1, amount: 80}, expect: allow, rule: staff}

  - name: someone from sales
    claims: {roles: [sales], tenant: acme}
    tool: refund
    args: {order: 1, amount: 5}
    expect: deny
    rule: staff-only
  - {name: no claims at all, claims: {}, tool: refund, args: {order: 1, amount: 5}, expect: deny}

  - {name: not looked up, tool: refund, args: {order: 4, amount: 5}, expect: deny, rule: look-first}

  - {name: another tenant's order, tool: refund, args: {order: 3, amount: 5}, expect: deny, rule: own-tenant}

  - {name: closing time, now: 2026-03-04T18:00+01:00, tool: refund, args: {order: 1, amount: 5}, expect: ask}
  - {name: a Saturday, now: 2026-03-07T10:00+01:00, tool: refund, args: {order: 1, amount: 5}, expect: ask}
  - {name: opening time in summer, now: 2026-07-01T06:00Z, tool: refund, args: {order: 1, amount: 5}, expect: allow}

  - {name: a large refund, tool: refund, args: {order: 2, amount: 1000.01}, expect: ask, rule: large}

  - name: a customer's cap spans their orders
    after:
      - *small
      - *large
      - {tool: refund, args: {order: 2, amount: 1000}}
      - {tool: refund, args: {order: 2, amount: 990}}
    tool: refund
    args: {order: 1, amount: 11}
    expect: deny
    rule: per-customer

  - {name: more than was paid, tool: refund, args: {order: 1, amount: 80.01}, expect: deny, rule: at-most-paid}
  - name: two refunds that add up to more than was paid
    after: [*small, {tool: refund, args: {order: 1, amount: 50}}]
    tool: refund
    args: {order: 1, amount: 31}
    expect: deny
    rule: at-most-paid
