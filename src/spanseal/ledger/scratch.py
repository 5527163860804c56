"""A temporary database, for work that must not hold a whole log in memory."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

from spanseal.errors import LedgerUnavailable
from spanseal.ledger.database import Mode, Query
from spanseal.ledger.sqlite import SqliteStatements


class Scratch(SqliteStatements):
    """SQLite keeps it in a file without a name, which goes with the process however that ends."""

    name = "scratch"
    driver_errors = (sqlite3.Error,)
    value_errors = ()

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect("")

    @contextmanager
    def _transaction(self, mode: Mode, ahead: Iterable[Query]) -> Iterator[None]:
        self.run("PRAGMA journal_mode = OFF")
        yield

    def _failure(self, error: Exception) -> LedgerUnavailable:
        return LedgerUnavailable(f"A temporary file failed: {error}. Point TMPDIR at a folder with more room.")


@contextmanager
def scratch(*schema: str) -> Iterator[Scratch]:
    with closing(Scratch(lock_timeout=0)) as database, database.transaction("write"):
        database.create(schema)
        yield database
