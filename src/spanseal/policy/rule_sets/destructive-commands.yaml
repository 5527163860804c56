# Stops the common ways to do lasting damage from a shell. A denylist is not a sandbox.
# Long options are matched by their first letters, since programs accept them shortened.
# A command that only previews its action, such as a dry run, passes. A computed subcommand could be any.
rules:
  # Never true, but it fails on a line that cannot be read. Its id sorts first, so that denial carries this name.
  - id: cannot-read
    effect: deny
    when: size(commands(args.command)) < 0
  - id: recursive-delete
    effect: deny
    reason: Deleting folders or many files at once is not allowed.
    when: >-
      commands(args.command).exists(c,
        c.name == 'rm' && c.args.exists(a, a.matches('^-[a-zA-Z]*[rR]|^--r|[*?\\[$`{]'))
        || c.name == 'find' && '-delete' in c.args
        || c.name == 'rsync' && !c.preview && c.args.exists(a, a.startsWith('--del'))
        || c.name in ['shred', 'truncate'])
  - id: disks
    effect: deny
    reason: Writing to disks and devices is not allowed.
    when: >-
      commands(args.command).exists(c,
        c.name.matches('^(mkfs.*|mke2fs|mkswap|wipefs|blkdiscard|[cs]?fdisk|s?gdisk|parted|[lvp][vg]remove)$') && !c.preview
        || c.name == 'dd' && c.args.exists(a, a.startsWith('of='))
        || c.name in ['>', 'tee', 'cp'] && c.args.exists(a,
          a.matches('^(/.*/[.][.])?(/[.]?)*/dev(/[.]?)*/(sd|hd|vd|xvd|nvme|mmcblk|r?disk|md|dm-|mapper|loop|block)')))
  - id: system
    effect: deny
    reason: Changing the system's state, users or files is not allowed.
    when: >-
      commands(args.command).exists(c,
        c.name in ['sudo', 'doas', 'su', 'pkexec', 'killall', 'pkill', 'userdel', 'deluser']
        || c.name in ['shutdown', 'reboot', 'halt', 'poweroff']
        || c.name in ['init', 'telinit'] && c.args.exists(a, a in ['0', '1', '6'])
        || c.name == 'kill' && size(c.args) > 1 && c.args.slice(1, size(c.args)).exists(a, a == '-1')
        || c.name == 'kill' && size(c.args) > 0 && c.args[size(c.args) - 1] == '1' && !('-l' in c.args)
        || c.name in ['systemctl', 'service']
          && c.args.exists(a, a in ['stop', 'kill', 'disable', 'mask', 'reboot', 'kexec', 'poweroff', 'halt'])
        || c.name == 'crontab' && c.args.exists(a, a.matches('^-i?r'))
        || c.name in ['chmod', 'chown', 'chgrp'] && c.args.exists(a, a.matches('^-[a-zA-Z]*R|^--rec'))
        || (c.name in ['>', 'tee', 'mv', 'rm', 'unlink'] ? c.args
          : c.name in ['cp', 'install', 'ln', 'rsync'] && !c.preview && size(c.args) > 1
            ? (c.args.exists(a, a in ['-t', '--target-directory']) ? c.args : [c.args[size(c.args) - 1]])
          : c.name == 'sed' && c.args.exists(a, a.matches('^-[a-zA-Z]*i|^--in')) && size(c.args) > 2
            ? [c.args[size(c.args) - 1]]
          : []).exists(a, a.matches('^(/.*/[.][.])?(/[.]?)*/(etc|boot|bin|sbin|usr|lib|lib64|proc|sys)(/|$)')))
  # A lone word after `checkout` is taken for a branch, unless no branch could have that name.
  - id: git-history
    effect: deny
    reason: Discarding work or rewriting shared history is not allowed.
    when: >-
      commands(args.command).exists(c, c.name == 'git' && !c.preview && [c.operands].exists(words, size(words) > 0 && (
        words[0] == 'push' && c.args.exists(a, a.matches('^-[a-z]*[fd]|^--(for|de|m|pru)|^[+:]'))
        || words[0] == 'reset' && c.args.exists(a, a.startsWith('--ha') || a == '--h')
        || words[0] == 'clean'
          && (c.args.exists(a, a.matches('^-[a-zA-Z]*f|^--f')) || !c.args.exists(a, a.matches('^-[dqxX]*n|^--(d|help)')))
        || words[0] == 'restore' && !('--help' in c.args)
          && (c.args.exists(a, a.matches('^-[a-zS]*W|^--w')) || !c.args.exists(a, a.matches('^-q?S|^--st')))
        || words[0] == 'checkout' && (size(words) > 2
          || '--' in c.args && c.args[size(c.args) - 1] != '--'
          || c.args.exists(a, a.matches('^-[lmq]*[fp23]|^--(f|pat|ou|th)'))
          || size(words) == 2 && words[1].matches('(^|/)[.]|^[/:~]|/$|[*?\\[ ]|^[{][}]$|[.]lock$'))
        || words[0] == 'switch' && c.args.exists(a, a.matches('^-[dmq]*f|^--(force$|di)'))
        || words[0] in ['rm', 'checkout-index', 'worktree', 'submodule'] && !('--cached' in c.args) && !('add' in words)
          && c.args.exists(a, a.matches('^-[a-z]*f|^--f'))
        || words[0] == 'read-tree' && '--reset' in c.args && '-u' in c.args
        || words[0] == 'branch' && (c.args.exists(a, a.matches('^-[a-z]*D'))
          || c.args.exists(a, a.matches('^-[a-z]*d|^--d')) && c.args.exists(a, a.matches('^-[a-z]*f|^--forc')))
        || words[0] == 'update-ref' && '-d' in c.args
        || words[0] in ['stash', 'reflog'] && size(words) > 1 && words[1] in ['clear', 'drop', 'expire', 'delete']
        || words[0].matches('^filter-(branch|repo)$|[$`]'))))
  - id: infrastructure
    effect: deny
    reason: Destroying infrastructure or databases is not allowed.
    when: >-
      commands(args.command).exists(c, !c.preview && (
        c.name in ['terraform', 'tofu', 'pulumi'] && c.args.exists(a, a.matches('^-{0,2}destroy(=true)?$'))
        || c.name in ['terraform', 'tofu', 'pulumi', 'kubectl', 'helm', 'docker', 'podman']
          && size(c.operands) > 0 && c.operands[0].matches('[$`]')
        || c.name == 'pulumi' && c.args.exists(a, a in ['down', 'dn'])
        || c.name in ['kubectl', 'helm'] && c.args.exists(a, a in ['delete', 'uninstall'])
        || c.name == 'helm' && c.args.exists(a, a in ['del', 'un'])
        || c.name in ['docker', 'podman'] && ('prune' in c.args || 'volume' in c.args && c.args.exists(a, a in ['rm', 'remove']))
        || c.name in ['docker', 'podman', 'docker-compose'] && 'down' in c.args && c.args.exists(a, a in ['-v', '--volumes'])
        || c.name == 'dropdb' || c.name == 'mysqladmin' && 'drop' in c.args
        || c.name in ['psql', 'pgcli', 'mysql', 'mycli', 'mariadb', 'sqlite3', 'duckdb', 'sqlcmd', 'cqlsh', 'cockroach',
            'clickhouse', 'clickhouse-client', 'mongo', 'mongosh', 'redis-cli', 'valkey-cli']
          && (c.args + [c.input]).exists(a, a.matches('(?is)(\\b|^-[a-z]+|\\\\[nrt])(' +
            'drop(\\s|\\\\[nrt]|/\\*.*?\\*/|--[^\\n]*\\n)+(table|database|schema|keyspace)\\b' +
            '|(truncate|flushall|flushdb|dropDatabase)\\b)|[.]drop[(]'))))
  - id: piped-script
    effect: deny
    reason: Piping text into a shell is not allowed, since nobody can check what it runs.
    when: >-
      commands(args.command).exists(c, c.name in ['sh', 'bash', 'dash', 'zsh', 'ksh', 'ash', 'source', '.']
        && (size(c.args) == 0 && (c.runner == '' || c.piped)
          || c.args.exists(a, a.matches('^(<\\(|/dev/(stdin|fd/)|/proc/self/fd/)'))))
