rule_sets:
  - {use: destructive-commands, tools: [run_shell], argument: command}
