# For Codex CLI, Gemini CLI and Claude Code, through `spanseal hook`. Ordinary work passes, and a person is asked about
# what is hard to undo. `.` is the folder that the agent works in. A denylist is not a sandbox.
id: coding-hooks
version: 1
default: allow
rule_sets:
  - {use: destructive-commands, tools: [Bash, run_shell_command], effect: ask, without: [recursive-delete]}
rules:
  # `rm -rf build` passes. The project itself, its history, other folders and names that the shell works out do not.
  - id: wide-delete
    tools: [Bash, run_shell_command]
    effect: ask
    reason: It deletes many files, and not only in a named part of the project.
    when: >-
      commands(args.command).exists(c,
        c.name == 'shred' || c.name == 'rsync' && !c.preview && c.args.exists(a, a.startsWith('--del'))
        || (c.name == 'rm' && c.args.exists(a, a.matches('^-[a-zA-Z]*[rR]|^--r|[*?\\[$`{]')) ? [c.operands]
          : c.name == 'find' && '-delete' in c.args
            ? ['-name' in c.args ? c.args.filter(a, a.matches('^[/~$]|[.][.]')) + ['named'] : []]
          : []).exists(paths, size(paths) == 0 || c.runner != ''
            || paths.exists(p, p.matches('^~|[$`{]|^[./*?]*$|(^|/)[.](git|[*?])') || !p.matches('^/tmp/\\w[\\w./-]*$')
              && !path_inside(p, '.') || p.contains('..') || path_inside('.', p))
            || (has(args.dir_path) ? [args.dir_path] : []).exists(p, !path_inside(p, '.'))
            || commands(args.command).exists(d, d.name in ['cd', 'pushd'] && (size(d.operands) != 1
              || d.operands[0].matches('^[~-]|[$`]') || !path_inside(d.operands[0], '.')))))
  - id: publishing
    tools: [Bash, run_shell_command]
    effect: ask
    reason: It publishes a package.
    when: >-
      commands(args.command).exists(c, size(c.operands) > 0 && !('--dry-run' in c.args) && (
        c.name in ['npm', 'pnpm', 'yarn', 'cargo', 'uv', 'poetry'] && (c.operands[0] in ['publish', 'unpublish']
          || c.operands[0].matches('^(npm$|workspace|[+])') && 'publish' in c.operands
          || c.operands[0].matches('[$`]') && size(c.operands) > 1 && c.operands[1] in ['publish', 'unpublish']
          || c.operands[0].matches('^[a-z]*[$`]') && (c.operands[0] == c.args[0] || size(c.operands) == 1))
        || c.name == 'twine' && c.operands[0] == 'upload' || c.name == 'gem' && c.operands[0] == 'push'))
  - id: write-elsewhere
    tools: [Write, Edit, MultiEdit, NotebookEdit, write_file, replace, apply_patch]
    effect: ask
    reason: It changes a file outside the project and /tmp.
    when: >-
      (tool == 'apply_patch'
        ? args.command.split('*** ').filter(part, part.matches('^(\\w+ File|Move to): '))
          .map(part, part.substring(part.indexOf(': ') + 2).split('\n')[0].trim())
        : [has(args.notebook_path) ? args.notebook_path : args.file_path]
      ).exists(p, p.startsWith('~') || !path_inside(p, '.') && !path_inside(p, '/tmp'))
