facts:
  - {id: paid, tools: [get_order], key: result.id, value: result.paid}
rules:
  - {id: look-ups, tools: [get_order], effect: allow}
  - {id: staff, tools: [refund], when: "'support' in claims.roles", effect: allow}
  - {id: too-much, tools: [refund], when: "args.amount > facts.paid[args.order]", effect: deny}
