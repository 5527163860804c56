"""Is killed at each step of an upgrade in turn, until one may finish. Prints what is stored, first and after each."""

import hashlib
import itertools
import json
import os
import signal

from spanseal.ledger.location import Location
from spanseal.ledger.opening import open_writer

location = Location.of()


def upgrade_and_die_after(steps):
    store, count = type(location.database(writable=True)), itertools.count(1)

    def deadly(real):
        def run(database, sql, *parameters):
            result = real(database, sql, *parameters)
            if not sql.startswith(("SELECT", "PRAGMA", "FETCH", "COMMIT")) and next(count) == steps:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return run

    store.run, store.run_many = deadly(store.run), deadly(store.run_many)
    open_writer(location).close()


def report(status):
    with location.read() as records:
        tables = sorted(records.database.tables())
        rows = [sorted(map(repr, records.database.run(f"SELECT * FROM {table}"))) for table in tables]
        print(
            json.dumps([status, records.version, tables, hashlib.sha256(repr(rows).encode()).hexdigest()]), flush=True
        )


report(None)
for steps in itertools.count(1):
    if not (pid := os.fork()):
        upgrade_and_die_after(steps)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    report(status)
    if status != -signal.SIGKILL:
        break
