id: coding
version: 1
default: deny
rule_sets:
  - {use: destructive-commands, tools: [run_shell]}
rules:
  # Each argument is a harmless option or a plain path in the workspace, since even `wc` can be told to read any file.
  - id: known-programs
    tools: [run_shell]
    when: >-
      size(variables(args.command)) == 0 && commands(args.command).all(c,
        c.program in ['ls', 'wc', 'echo', 'pwd'] && c.args.all(a,
          a.matches('^-[1aclw]+$')
          || a.matches('^[\\w.][\\w ./-]*$') && path_inside(a, 'workspace', 'workspace')))
    effect: allow
  - id: workspace-files
    tools: [write_file]
    when: path_inside(args.path, 'workspace', 'workspace')
    effect: allow
