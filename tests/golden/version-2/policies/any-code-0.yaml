default: deny
rules:
  - {id: small, tools: [refund], when: args.amount <= 100, effect: allow}
  - {id: large, tools: [refund], when: args.amount > 100, effect: deny, reason: Too much.}
  - {id: mail, tools: [send_mail], effect: allow}
