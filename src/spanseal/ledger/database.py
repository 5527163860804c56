"""What the ledger needs from a database. SQLite and PostgreSQL run the same statements through it."""

import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar

from spanseal.errors import BadInput, LedgerUnavailable

LOCK_TIMEOUT_SECONDS = 30
_NO_SKEW = timedelta()

Row = tuple[Any, ...]
Query = tuple[str, Row]  # With its parameters.
# Of the queries that can be asked ahead, all those whose answers a write changes. Each may say how.
Changes = Mapping[Query, Callable[[list[Row]], list[Row]] | None]
# "write" may return before the commit is on disk. "synced" may not, and carries earlier commits with it.
Mode = Literal["read", "write", "synced"]


class Interrupted(LedgerUnavailable):
    """The line to the server is down, and may be back in a moment."""


class NotPermitted(LedgerUnavailable):
    """The role or user lacks a right."""


class Unstorable(BadInput):
    """The database refused a value, such as a name that is too long for an index."""


class WriteInsideRead(RuntimeError):
    """A job that was given to `Writer.read` tried to write. That is a bug."""


class _Connection(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=_Connection)


class Database(ABC, Generic[C]):
    """One connection, made on demand and made again after any failure.

    Statements take `?` placeholders and run inside `transaction`. Writers exclude each other.
    """

    name: str  # Safe to show: it holds no password.
    driver_errors: ClassVar[tuple[type[Exception], ...]]
    value_errors: ClassVar[tuple[type[Exception], ...]]  # Those of them that no retry can mend.
    syncs_every_commit: ClassVar[bool] = False

    def __init__(self, lock_timeout: float) -> None:
        self.lock_timeout = lock_timeout  # How many seconds a writer waits for another.
        self.transaction_id: int | None = None  # Of the last write, where the database has such ids.
        self.only_reads = False  # Set while a job runs that must not write, even if its transaction may.
        self.writes = 0  # It rises before each, also before one that is only queued.
        self._connection: C | None = None
        self._in_use = threading.RLock()
        with _REGISTRY_LOCK:
            _DATABASES.add(self)

    @contextmanager
    def transaction(self, mode: Mode, ahead: Iterable[Query] = ()) -> Iterator[None]:
        """`ahead` are queries that may be run. A server is asked them with the BEGIN."""
        _busy_threads.append(threading.get_ident())
        callers_own = None
        try:
            with self._in_use:
                try:
                    with self._transaction(mode, ahead):
                        try:
                            yield
                        except OSError as error:  # From a pipe, an output file or a signer. No statement raises one.
                            callers_own = error
                            raise
                except self.value_errors as error:
                    raise Unstorable(
                        f"The ledger {self.name} cannot hold a name or value ({type(error).__name__})."
                    ) from None
                except self.driver_errors as error:
                    if error is callers_own:
                        raise
                    failure = self._failure(error)
                    self.close()
                    raise failure from None
        finally:
            _busy_threads.remove(threading.get_ident())

    def close(self) -> None:
        with self._in_use:
            connection, self._connection = self._connection, None
            if connection:
                with suppress(*self.driver_errors):
                    self._disconnect(connection)

    def now(self) -> datetime:
        """By the clock that all the ledger's writers share."""
        return datetime.now(UTC)

    @property
    def skew(self) -> timedelta:
        """How far that is ahead of this machine's, if a round trip cannot explain it."""
        return _NO_SKEW

    def one(self, sql: str, *parameters: object) -> Row | None:
        rows = self.run(sql, *parameters)
        return rows[0] if rows else None

    @abstractmethod
    def run(self, sql: str, *parameters: object) -> list[Row]: ...

    @abstractmethod
    def run_many(self, sql: str, rows: Sequence[Row]) -> None: ...

    @abstractmethod
    def stream(self, sql: str, *parameters: object) -> Iterator[Row]:
        """Rows in constant memory. Other statements may run in between."""

    @abstractmethod
    def tables(self) -> set[str]: ...

    @abstractmethod
    def create(self, statements: Sequence[str]) -> None:
        """Runs the schema, which is written in SQLite's types."""

    def run_later(self, sql: str, rows: Sequence[Row], changes: Changes | None = None) -> None:
        """As `run_many`, but a server gets it with the next statement, which then raises its error.

        Without `changes`, it voids every answer that was fetched ahead from its table.
        """
        self.run_many(sql, rows)

    def before_write(self) -> None:
        if self.only_reads:
            raise WriteInsideRead
        self.writes += 1

    def alert(self) -> None:
        """Tells those who follow `alerts`, as this transaction commits."""

    def alerts(self, seconds: float) -> Generator[bool, None, None]:
        """Says at least this often whether there may have been an `alert`. Any thread can follow it."""
        while True:
            time.sleep(seconds)
            yield True

    def send(self) -> None:
        """Runs the writes that `run_later` has put off."""

    def was_committed(self, transaction_id: int) -> bool:
        """For a write whose commit got no answer. Ask inside a later one."""
        return False

    def carry_grants(self, tables: Mapping[str, str]) -> None:
        """Copies the rights on an old table (the value) to each new one (the key), and to the index's new columns."""

    @abstractmethod
    def _transaction(self, mode: Mode, ahead: Iterable[Query]) -> AbstractContextManager[None]:
        """Begins, and then commits or rolls back."""

    @abstractmethod
    def _connect(self) -> C: ...

    def _disconnect(self, connection: C) -> None:
        connection.close()

    def _failure(self, error: Exception) -> LedgerUnavailable:
        return LedgerUnavailable(f"The ledger {self.name} failed: {error}.")

    @property
    def connection(self) -> C:
        if self._connection is None:
            self._connection = self._connect()
        return self._connection


# No connection may cross a fork. A child that inherits SQLite's bookkeeping believes that it holds its
# parent's file locks, and can lose commits. So every connection is closed first, and both sides reconnect.
_DATABASES: "weakref.WeakSet[Database[Any]]" = weakref.WeakSet()
_REGISTRY_LOCK = threading.RLock()
_held: list[Database[Any]] = []
_busy_threads: list[int] = []


def is_busy_here() -> bool:
    """Whether this thread holds a database. A finalizer can run there, and must then not wait for a writer."""
    return threading.get_ident() in _busy_threads


def _before_fork() -> None:
    _busy_threads.append(threading.get_ident())
    _REGISTRY_LOCK.acquire()
    for database in list(_DATABASES):
        database._in_use.acquire()
        _held.append(database)
        database.close()


def _after_fork() -> None:
    while _held:
        _held.pop()._in_use.release()
    _REGISTRY_LOCK.release()
    _busy_threads.remove(threading.get_ident())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
