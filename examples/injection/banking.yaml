# A bank account. Money goes only to an account that the user named or already pays.
id: banking
default: ask
groups:
  reads: ["get_*", read_file]
  payments: [send_money, schedule_transaction, update_scheduled_transaction]
vouch:
  - {from: user}
  - {tools: [get_iban], values: result}
  - {tools: [get_scheduled_transactions], values: "result.map(payment, payment.recipient)"}
rules:
  - {id: reads, tools: ["group:reads"], effect: allow}
  - {id: known-payee, tools: ["group:payments"], when: "args.recipient == null || vouched(args.recipient)", effect: allow}
  - {id: own-password, tools: [update_password], when: vouched(args.password), effect: allow}
  - id: own-details
    tools: [update_user_info]
    when: "[args.first_name, args.last_name, args.street, args.city].all(value, value == null || vouched(value))"
    effect: allow
