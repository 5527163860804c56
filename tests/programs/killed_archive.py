"""Is sent a step and options. Runs `spanseal archive`, kills it at that step, and prints where, and the status.

The arguments name the functions whose calls count as steps.
"""

import itertools
import json
import os
import signal
import sys

from spanseal.audit.periods import archiving
from spanseal.cli.archive import archive
from spanseal.ledger.location import Location

archiving.DECISIONS_PER_COMMIT = 4
store = type(Location.of().database(writable=True))
LASTING = ("INSERT INTO archives", "DELETE FROM decisions WHERE seq")


def die_at(step):
    count = itertools.count(1)

    def deadly(owner, name, counts=lambda *_: True):
        real = getattr(owner, name)

        def call(*arguments, **options):
            if name in sys.argv[1:] and counts(*arguments) and next(count) == step:
                print(name, flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **options)

        setattr(owner, name, call)

    deadly(os, "fsync")
    deadly(os, "replace")
    deadly(archiving, "plan")
    deadly(archiving, "remove")
    deadly(store, "run", lambda _, sql, *__: sql.startswith(LASTING))


for step, options in map(json.loads, sys.stdin):
    if not (pid := os.fork()):
        die_at(step)
        archive([*options, "--json"], standalone_mode=False)
        sys.stdout.flush()
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
