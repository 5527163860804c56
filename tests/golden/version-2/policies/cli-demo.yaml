id: support
version: 1
default: deny
rules:
  - {id: look-ups, tools: ["get_*"], effect: allow}
  - {id: small-refund, tools: [refund], when: args.amount <= 100, effect: allow}
  - {id: large-refund, tools: [refund], when: args.amount > 100, effect: ask, reviewers: ["user:dana"], expires: 7d,
     reason: A refund over 100 needs a manager's approval.}
  - {id: no-deleting, tools: ["delete_*"], effect: deny, reason: Agents never delete customer data.}
