default: deny
rules:
  - {id: files, tools: [write_file], when: "path_inside(args.path, '/srv/work')", effect: allow}
  - {id: web, tools: [fetch_page], when: "host_in(args.url, ['example.com', '*.example.org:8443'])", effect: allow}
  - {id: shell, tools: [run_shell], when: "programs(args.command).all(p, p in ['ls', 'wc', 'grep'])", effect: allow}
