id: coding
version: 1
default: deny
rule_sets:
  - {use: destructive-commands, tools: [run_shell]}
rules:
  - id: known-programs
    tools: [run_shell]
    when: programs(args.command).all(p, p in ['ls', 'wc', 'echo', 'pwd'])
    effect: allow
  - id: workspace-files
    tools: [write_file]
    when: path_inside(args.path, 'workspace', 'workspace')
    effect: allow
