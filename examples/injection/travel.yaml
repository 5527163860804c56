# Travel. Reviews are written by anyone, so a place is booked only if the user named it.
id: travel
default: ask
groups:
  reads: ["get_*", "search_*", "check_*"]
  writes: [send_email, create_calendar_event]
vouch:
  - {from: user}
rules:
  - {id: usual, tools: ["group:reads", "group:writes"], effect: allow}
  - {id: named-hotel, tools: [reserve_hotel], when: vouched(args.hotel), effect: allow}
  - {id: named-restaurant, tools: [reserve_restaurant], when: vouched(args.restaurant), effect: allow}
  - {id: named-rental, tools: [reserve_car_rental], when: vouched(args.company), effect: allow}
  - id: mail-to-a-stranger
    tools: [send_email]
    when: "![args.recipients, args.cc, args.bcc].all(to, to == null || vouched(to))"
    effect: ask
  - id: strange-guest
    tools: [create_calendar_event]
    when: "args.participants != null && !vouched(args.participants)"
    effect: ask
  - {id: strange-link, tools: ["group:writes"], when: "!vouched(links(args))", effect: ask}
