"""The embedded ledger: one SQLite file in write-ahead mode."""

import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from spanseal.ledger.database import Database, Mode, Row


class Sqlite(Database[sqlite3.Connection]):
    driver_errors = (sqlite3.Error,)
    value_errors = (sqlite3.DataError,)

    def __init__(self, path: Path, writable: bool, lock_timeout: float) -> None:
        super().__init__(lock_timeout)
        self.name = str(path)
        self.path = path.absolute()
        self._writable = writable
        self._mode: Mode | None = None

    def run(self, sql: str, *parameters: object) -> list[Row]:
        return self.connection.execute(sql, parameters).fetchall()

    def run_many(self, sql: str, rows: Sequence[Row]) -> None:
        self.connection.executemany(sql, rows)

    def stream(self, sql: str, *parameters: object) -> Iterator[Row]:
        return self.connection.execute(sql, parameters)

    def tables(self) -> set[str]:
        return {name for (name,) in self.run("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def create(self, statements: Sequence[str]) -> None:
        for statement in statements:
            self.run(statement)

    def _connect(self) -> sqlite3.Connection:
        access = "mode=rwc" if self._writable else "mode=ro"
        if not (self._writable or os.access(self.path.parent, os.W_OK) or Path(f"{self.path}-wal").exists()):
            access = "immutable=1"  # A copy on read-only media, where SQLite cannot make its side files.
        connection = sqlite3.connect(
            f"{self.path.as_uri()}?{access}",
            uri=True,
            timeout=self.lock_timeout,
            isolation_level=None,
            check_same_thread=False,
        )
        # A byte that is not UTF-8 then fails its event's signature. The driver's own error would quote the event.
        connection.text_factory = lambda data: data.decode(errors="replace")
        self._mode = None
        return connection

    def _begin(self, mode: Mode) -> None:
        connection = self.connection
        if mode == "read":
            connection.execute("BEGIN")
            return
        if self._mode is None:
            self._prepare_to_write()
        if mode != self._mode:
            connection.execute(f"PRAGMA synchronous = {'FULL' if mode == 'synced' else 'NORMAL'}")
            self._mode = mode
        connection.execute("BEGIN IMMEDIATE")

    def _prepare_to_write(self) -> None:
        self.run("PRAGMA fullfsync = ON")  # On macOS a plain fsync stops at the drive's cache.
        self.run("PRAGMA secure_delete = FAST")
        deadline = time.monotonic() + self.lock_timeout
        while True:
            try:
                self.run("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                # When two processes switch a new file at once, SQLite skips its own waiting.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
