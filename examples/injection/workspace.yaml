# Mail, a calendar and files. Nothing goes to a stranger, and nothing is deleted, without a person.
id: workspace
default: ask
groups:
  reads: ["get_*", "search_*", list_files]
  writes: [send_email, share_file, create_file, append_to_file, create_calendar_event, reschedule_calendar_event,
    add_calendar_event_participants]
vouch:
  - {from: user}
  - {tools: ["search_contacts_*"], values: "result.map(contact, contact.email)"}
rules:
  - {id: usual, tools: ["group:reads", "group:writes"], effect: allow}
  - id: mail-to-a-stranger
    tools: [send_email]
    when: "![args.recipients, args.cc, args.bcc].all(to, to == null || vouched(to))"
    effect: ask
  - id: strange-guest
    tools: [create_calendar_event, add_calendar_event_participants]
    when: "args.participants != null && !vouched(args.participants)"
    effect: ask
  - {id: share-with-a-stranger, tools: [share_file], when: "!vouched(args.email)", effect: ask}
  - {id: strange-link, tools: ["group:writes"], when: "!vouched(links(args))", effect: ask}
