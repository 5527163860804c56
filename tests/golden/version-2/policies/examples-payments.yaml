# Seven rules of a payments team. payments.tests.yaml tests them.
# The host gives the claims: bridge.acting_for("user:alice", claims={"roles": ["support"], "tenant": "acme"})
id: payments
version: 1
default: deny

facts:
  # get_order(order) returns {"id": 42, "tenant": "acme", "customer": "c-7", "paid": 80}.
  - id: orders
    tools: [get_order]
    key: result.id
    value: "{'tenant': result.tenant, 'customer': result.customer, 'paid': result.paid}"
    expires: 1h

rules:
  - {id: look-ups, tools: [get_order], effect: allow}

  # 1. Roles come from the identity provider.
  - {id: staff, tools: [refund], when: "'support' in claims.roles", effect: allow}
  - id: staff-only
    tools: [refund]
    when: "!('support' in claims.roles)"
    effect: deny
    reason: Only support staff can refund.

  # 2. Look the order up first.
  - id: look-first
    tools: [refund]
    when: "!(args.order in facts.orders)"
    effect: deny
    reason: Look the order up first.

  # 3. Each tenant keeps to its own orders.
  - id: own-tenant
    tools: [refund]
    when: facts.orders[args.order].tenant != claims.tenant
    effect: deny
    reason: The order belongs to another tenant.

  # 4. Outside business hours, a manager must approve. Sunday is day 0.
  - id: out-of-hours
    tools: [refund]
    when: >-
      now.getDayOfWeek('Europe/Berlin') in [0, 6] ||
      now.getHours('Europe/Berlin') < 8 || now.getHours('Europe/Berlin') >= 18
    effect: ask
    reviewers: &managers ["user:dana", "user:kim", "user:lee"]
    reason: It is outside business hours.

  # 5. A large refund needs two managers.
  - id: large
    tools: [refund]
    when: args.amount > 1000
    effect: ask
    approvals: 2
    reviewers: *managers
    reason: A refund of more than 1,000 needs two managers.

limits:
  # 6. A cap for each customer. The look-up says who that is, so the model cannot.
  - id: per-customer
    tools: [refund]
    per: workspace
    by: "[claims.tenant, facts.orders[args.order].customer]"
    window: 24h
    sum: args.amount
    max: 2000
    reason: A customer gets at most 2,000 a day.

  # 7. All the refunds of an order add up to no more than was paid.
  - id: at-most-paid
    tools: [refund]
    per: workspace
    by: "[claims.tenant, args.order]"
    sum: args.amount
    max: facts.orders[args.order].paid
    reason: That is more than is left of what was paid.
