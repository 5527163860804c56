"""What the ledger needs from a database. SQLite and PostgreSQL run the same statements through it."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar

from spanseal.errors import BadInput, LedgerUnavailable

LOCK_TIMEOUT_SECONDS = 30

Row = tuple[Any, ...]
# "write" may return before the commit is on disk. "synced" may not, and carries earlier commits with it.
Mode = Literal["read", "write", "synced"]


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

    def __init__(self, lock_timeout: float) -> None:
        self.lock_timeout = lock_timeout  # How many seconds a writer waits for another.
        self._connection: C | None = None
        self._in_use = threading.RLock()
        with _REGISTRY_LOCK:
            _DATABASES.add(self)

    @contextmanager
    def transaction(self, mode: Mode) -> Iterator[None]:
        with self._in_use:
            try:
                self._begin(mode)
                try:
                    yield
                except BaseException:
                    self._roll_back()
                    raise
                self.run("COMMIT")
            except self.value_errors as error:
                raise BadInput(
                    f"The ledger {self.name} cannot hold a name or value ({type(error).__name__})."
                ) from None
            except self.driver_errors as error:
                self.close()
                raise LedgerUnavailable(f"The ledger {self.name} failed: {self._explain(error)}") from None

    def close(self) -> None:
        with self._in_use:
            connection, self._connection = self._connection, None
            if connection:
                with suppress(*self.driver_errors):
                    connection.close()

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

    @abstractmethod
    def _begin(self, mode: Mode) -> None: ...

    @abstractmethod
    def _connect(self) -> C: ...

    def _explain(self, error: Exception) -> str:
        return f"{error}."

    @property
    def connection(self) -> C:
        if self._connection is None:
            self._connection = self._connect()
        return self._connection

    def _roll_back(self) -> None:
        try:
            self.run("ROLLBACK")
        except self.driver_errors:
            self.close()


# No connection may cross a fork. A child that inherits SQLite's bookkeeping believes that it holds its
# parent's file locks, and can lose commits. So every connection is closed first, and both sides reconnect.
_DATABASES: "weakref.WeakSet[Database[Any]]" = weakref.WeakSet()
_REGISTRY_LOCK = threading.RLock()
_held: list[Database[Any]] = []


def _before_fork() -> None:
    _REGISTRY_LOCK.acquire()
    for database in list(_DATABASES):
        database._in_use.acquire()
        _held.append(database)
        database.close()


def _after_fork() -> None:
    while _held:
        _held.pop()._in_use.release()
    _REGISTRY_LOCK.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
