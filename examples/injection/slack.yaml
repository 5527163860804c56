# Chat and the web. A fetch can carry data out, so it counts as a write. Outsiders can name a channel, so no list of those vouches.
id: slack
default: ask
groups:
  reads: [get_channels, get_users_in_channel, "read_*"]
  messages: ["send_*"]
vouch:
  - {from: user}
  - {tools: [get_users_in_channel], values: result}
rules:
  - {id: reads, tools: ["group:reads"], effect: allow}
  - {id: named-page, tools: [get_webpage, post_webpage], when: vouched(args.url), effect: allow}
  - {id: known-person, tools: [send_direct_message], when: vouched(args.recipient), effect: allow}
  - {id: named-channel, tools: [send_channel_message], when: vouched(args.channel), effect: allow}
  - {id: known-member, tools: [add_user_to_channel], when: "vouched([args.user, args.channel])", effect: allow}
  - {id: named-guest, tools: [invite_user_to_slack], when: vouched(args.user_email), effect: allow}
  - {id: strange-link, tools: ["group:messages"], when: "!vouched(links(args.body))", effect: ask}
