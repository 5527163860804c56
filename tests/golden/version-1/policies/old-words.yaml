rules:
  - {id: a, effect: allow, when: "args.facts.exists(facts, facts == 1) && [args.claims].all(claims, claims.now == 2)"}
  - {id: b, effect: ask, tools: [refund], when: "[3].exists(now, now == 3) && 'facts.x' != tool"}
