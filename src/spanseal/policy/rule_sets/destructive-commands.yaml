# Stops the common ways to do lasting damage from a shell. A denylist is not a sandbox.
rules:
  - id: recursive-delete
    effect: deny
    reason: Deleting folders or many files at once is not allowed.
    when: >-
      commands(args.command).exists(c,
        c.name == 'rm' && c.args.exists(a, a.matches('^-[a-zA-Z]*[rR]|^--r|[*$`{]'))
        || c.name == 'find' && '-delete' in c.args
        || c.name == 'rsync' && c.args.exists(a, a.startsWith('--del'))
        || c.name in ['shred', 'truncate'])
  - id: disks
    effect: deny
    reason: Writing to disks and devices is not allowed.
    when: >-
      commands(args.command).exists(c,
        c.name.matches('^(mkfs.*|mke2fs|mkswap|wipefs|blkdiscard|[cs]?fdisk|s?gdisk|parted|[lvp][vg]remove)$')
        || c.name == 'dd' && c.args.exists(a, a.startsWith('of='))
        || c.name in ['>', 'tee', 'cp'] && c.args.exists(a, a.matches('^/+dev/+(sd|hd|vd|xvd|nvme|mmcblk|disk|md|dm-|mapper)')))
  - id: system
    effect: deny
    reason: Changing the system's state, users or files is not allowed.
    when: >-
      commands(args.command).exists(c,
        c.name in ['sudo', 'doas', 'su', 'shutdown', 'reboot', 'halt', 'poweroff', 'killall', 'pkill', 'userdel']
        || c.name == 'kill' && size(c.args) > 1 && c.args[size(c.args) - 1] in ['-1', '1']
        || c.name == 'systemctl' && c.args.exists(a, a in ['stop', 'disable', 'mask', 'reboot', 'poweroff', 'halt'])
        || c.name == 'crontab' && '-r' in c.args
        || c.name in ['chmod', 'chown', 'chgrp'] && c.args.exists(a, a.matches('^-[a-zA-Z]*R|^--rec'))
        || c.name in ['>', 'tee', 'mv', 'rm'] && c.args.exists(a, a.matches('^/+(etc|boot|bin|sbin|usr|lib|proc|sys)(/|$)')))
  - id: git-history
    effect: deny
    reason: Discarding work or rewriting shared history is not allowed.
    when: >-
      commands(args.command).exists(c, c.name == 'git' && (
        'push' in c.args && c.args.exists(a, a.matches('^-[a-z]*[fd]|^--(force|delete|mirror|prune)|^[+:]'))
        || 'reset' in c.args && '--hard' in c.args
        || 'clean' in c.args && c.args.exists(a, a.matches('^-[a-zA-Z]*f|^--force'))
        || ('restore' in c.args && !('--staged' in c.args) || 'checkout' in c.args) && '.' in c.args
        || 'branch' in c.args && '-D' in c.args
        || 'stash' in c.args && c.args.exists(a, a in ['clear', 'drop'])
        || 'filter-branch' in c.args))
  - id: infrastructure
    effect: deny
    reason: Destroying infrastructure or databases is not allowed.
    when: >-
      commands(args.command).exists(c,
        c.name in ['terraform', 'tofu', 'pulumi'] && c.args.exists(a, a in ['destroy', '-destroy'])
        || c.name in ['kubectl', 'helm'] && c.args.exists(a, a in ['delete', 'uninstall'])
        || c.name in ['docker', 'podman'] && ('prune' in c.args || 'volume' in c.args && 'rm' in c.args)
        || c.name == 'dropdb'
        || c.name in ['psql', 'mysql', 'sqlite3', 'redis-cli']
          && c.args.exists(a, a.matches('(?i)\\b(drop\\s+(table|database|schema)|truncate|flushall|flushdb)\\b')))
  - id: piped-script
    effect: deny
    reason: Piping text into a shell is not allowed, since nobody can check what it runs.
    when: >-
      commands(args.command).exists(c, c.name in ['sh', 'bash', 'dash', 'zsh', 'ksh', 'source', '.']
        && (size(c.args) == 0 || c.args.exists(a, a.matches('^(<\\(|/dev/(stdin|fd/)|/proc/self/fd/)'))))
