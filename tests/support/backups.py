"""The documented backup and restore, on either store."""

import secrets
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import psycopg

from support import postgres


def back_up(world):
    """Returns the function that restores it, which first stops the workers."""
    world.flush()
    copy = world.folder / f"backup-{secrets.token_hex(4)}"
    if world.location.path:
        with closing(sqlite3.connect(world.ledger)) as source, closing(sqlite3.connect(copy)) as target:
            source.backup(target)
    else:
        _run("pg_dump", "--schema=spanseal", "--format=custom", f"--file={copy}", world.ledger)

    def restore(stopping=True):
        if stopping:
            lose(world)
        if world.location.path:
            Path(world.ledger).write_bytes(copy.read_bytes())
        else:
            _run("pg_restore", "--clean", "--if-exists", "--single-transaction", f"--dbname={world.ledger}", copy)

    return restore


def lose(world):
    world.close()
    world.bridges.clear()
    if world.location.path:
        for ending in ("", "-wal", "-shm"):
            Path(world.ledger + ending).unlink(missing_ok=True)
    else:
        with psycopg.connect(world.ledger, autocommit=True) as connection:
            connection.execute("DROP SCHEMA spanseal CASCADE")


def _run(program, *arguments):
    subprocess.run([postgres.programs() / program, *arguments], check=True)
