"""The embedded ledger: one SQLite file in write-ahead mode."""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from spanseal.errors import LedgerUnavailable
from spanseal.ledger.database import Database, Mode, NotPermitted, Query, Row
from spanseal.ledger.sqlite_files import Files, Identity, attempts, files_of, identity


class SqliteStatements(Database[sqlite3.Connection]):
    def run(self, sql: str, *parameters: object) -> list[Row]:
        if not sql.startswith("SELECT"):
            self.before_write()
        return self.connection.execute(sql, parameters).fetchall()

    def run_many(self, sql: str, rows: Sequence[Row]) -> None:
        self.before_write()
        self.connection.executemany(sql, rows)

    def stream(self, sql: str, *parameters: object) -> Iterator[Row]:
        return self.connection.execute(sql, parameters)

    def tables(self) -> set[str]:
        return {name for (name,) in self.run("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def create(self, statements: Sequence[str]) -> None:
        for statement in statements:
            self.run(statement)


class Sqlite(SqliteStatements):
    driver_errors = (sqlite3.Error, OSError)
    value_errors = (sqlite3.DataError,)

    _files: Files  # Those of the connection, while there is one.

    def __init__(self, path: Path, writable: bool, lock_timeout: float) -> None:
        super().__init__(lock_timeout)
        self.name = str(path)
        self.path = path.absolute()
        self._location = str(self.path)  # For each commit's checks, where pathlib costs more than they do.
        self._writable = self._may_write = writable
        self._mode: Mode | None = None
        self._identity: Identity | None = None  # The file that was first opened. No other is ever used.
        self._overwritten = False

    def vacuum(self) -> None:
        """Leaves no deleted value in the database or its log. Writers wait while the file is rewritten.

        `secure_delete` is not enough: a page that was split or freed earlier can keep old copies of a row.
        """
        with self.transaction("synced"):  # It checks the files, and makes the settings.
            pass
        try:
            with self._files.turn():
                self.run("VACUUM")
            self.run("PRAGMA busy_timeout = 250")  # No writer has a turn while this waits for readers.
            for _ in attempts(self.lock_timeout, 0.25):
                with self._files.turn():
                    if not self.run("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
                        return
            raise LedgerUnavailable("A long read, such as a backup or `verify`, keeps them. Let it finish.")
        except self.driver_errors as error:
            raise LedgerUnavailable(
                f"Rewriting them failed: {error}. It needs twice their size in free space."
            ) from None

    def _connect(self) -> sqlite3.Connection:
        if self._overwritten:
            raise LedgerUnavailable(
                f"Another program wrote over the ledger {self.name} while it was in use. Stop every worker, remove "
                "the ledger with its -wal and -shm files, and restore a backup."
            )
        if self._was_moved():
            raise LedgerUnavailable(
                f"The ledger {self.name} was deleted, moved or replaced while it was in use. Put it back, or "
                "restart every worker to use what is there now."
            )
        access = "mode=rwc" if self._writable else "mode=ro"
        if not (self._writable or os.access(self.path.parent, os.W_OK) or Path(f"{self.path}-wal").exists()):
            access = "immutable=1"  # A copy on read-only media, where SQLite cannot make its side files.
        with ExitStack() as on_failure:
            connection = sqlite3.connect(
                f"{self.path.as_uri()}?{access}",
                uri=True,
                timeout=self.lock_timeout,
                isolation_level=None,
                check_same_thread=False,
            )
            on_failure.callback(connection.close)
            # SQLite opens a file that it may not write for reading, and complains at the first write.
            self._may_write = self._writable and os.access(self.path, os.W_OK)
            files = on_failure.enter_context(closing(files_of(self.path, self.lock_timeout, writable=self._may_write)))
            on_failure.callback(connection.close)  # First, while the locks keep it from deleting the log.
            with files.turn() if self._may_write else nullcontext():
                files.attach(lambda: _open_log(connection))
            on_failure.pop_all()
        self._files, self._mode, self._identity = files, None, self._identity or identity(self.path)
        # A byte that is not UTF-8 then fails its event's signature. The driver's own error would quote the event.
        connection.text_factory = partial(str, errors="replace")
        return connection

    def _disconnect(self, connection: sqlite3.Connection) -> None:
        with closing(self._files) as files, closing(connection):
            if not self._may_write or self._overwritten:
                return
            moved = self._was_moved()
            displaced = moved or files.displaced()
            with files.turn(wait=displaced):  # If someone else has it, tidying up is left to them.
                if not displaced and not files.overwritten():
                    files.detach()
                elif displaced and files.may_rescue_log(moved):
                    # The newest commits may be in a log that only open connections can still reach.
                    with suppress(sqlite3.Error):
                        connection.rollback()
                        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                connection.close()

    @contextmanager
    def _transaction(self, mode: Mode, ahead: Iterable[Query]) -> Iterator[None]:
        for last_try in (False, True):
            connection = self.connection
            if mode != "read" and not self._may_write:
                self.close()
                raise NotPermitted(f"This user may not write the ledger {self.name}. Check the file's owner.")
            self._files.attach(lambda: _open_log(self.connection))  # Someone may have given it a log since.
            with self._files.reading() if mode == "read" else self._files.turn():
                if begun := self._is_intact():
                    if mode != "read":
                        self._prepare_to_write(mode)
                    connection.execute("BEGIN" if mode == "read" else "BEGIN IMMEDIATE")
                    try:
                        yield
                    except BaseException:
                        with suppress(sqlite3.ProgrammingError):  # A fork has closed it.
                            connection.rollback()
                        raise
                    connection.commit()
                    if mode == "read" or self._is_intact():
                        return
            self.close()  # Connecting again says what is wrong, if it still is.
            if begun or last_try:
                raise self._changed()

    def _was_moved(self) -> bool:
        return self._identity is not None and identity(self._location) != self._identity

    def _is_intact(self) -> bool:
        self._overwritten = self._overwritten or (self._writable and self._files.overwritten())
        return not (self._overwritten or self._was_moved() or self._files.displaced())

    def _changed(self) -> LedgerUnavailable:
        return LedgerUnavailable(
            f"The files of the ledger {self.name} were deleted, moved or replaced during a write. Find what does "
            "that, then run `spanseal verify`."
        )

    def _prepare_to_write(self, mode: Mode) -> None:
        if self._mode is None:
            self.run("PRAGMA fullfsync = ON")  # On macOS a plain fsync stops at the drive's cache.
            self.run("PRAGMA secure_delete = FAST")
            self._switch_to_log()
            self._files.attach(lambda: _open_log(self.connection))
        if mode != self._mode:
            self.run(f"PRAGMA synchronous = {'FULL' if mode == 'synced' else 'NORMAL'}")
            self._mode = mode

    def _switch_to_log(self) -> None:
        """When two processes switch a new file at once, SQLite skips its own waiting."""
        for _ in attempts(self.lock_timeout, 0.01):
            try:
                self.run("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if (busy := error).sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise
        raise busy


def _open_log(connection: sqlite3.Connection) -> bool:
    connection.execute("PRAGMA schema_version").fetchall()
    return connection.execute("PRAGMA journal_mode").fetchall() == [("wal",)]
