"""Named locks that hold across every process that shares a ledger. A process that dies lets go of its own."""

import hashlib
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from spanseal.ledger.location import Location
from spanseal.loopgrid.api import CoreUnavailable, Deadline

_POLL_SECONDS = 0.003
_BUSY = "LoopGrid Core is still busy with an earlier write."


class Locks:
    """For one process."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._path = location.path.resolve() if location.path else None
        self._threads: dict[str, threading.Lock] = {}
        self._idle_connections: deque[Any] = deque()

    @contextmanager
    def held(self, name: str, deadline: Deadline) -> Iterator[None]:
        digest, among_threads = hashlib.sha256(name.encode()).digest()[:8], self._among_threads(name)
        if not among_threads.acquire(timeout=deadline.left):
            raise CoreUnavailable(_BUSY)
        try:
            with _on_files(self._path, digest, deadline) if self._path else self._in_postgres(digest, deadline):
                yield
        finally:
            among_threads.release()

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle_connections.pop().close()

    def _among_threads(self, name: str) -> threading.Lock:
        return self._threads.setdefault(name, threading.Lock())

    @contextmanager
    def _in_postgres(self, digest: bytes, deadline: Deadline) -> Iterator[None]:
        # Not on a `Database`: a fork waits for those to be idle, and whoever holds this lock waits for one.
        import psycopg

        connection = None
        with suppress(IndexError):
            connection = self._idle_connections.pop()
        try:
            connection = connection or psycopg.connect(self._location.ledger, connect_timeout=10)
            connection.execute("SELECT set_config('lock_timeout', %s, true)", [str(int(deadline.left * 1000) + 1)])
            connection.execute("SELECT pg_advisory_xact_lock(%s)", [int.from_bytes(digest, signed=True)])
        except psycopg.Error as error:
            if connection:
                connection.close()
            busy = isinstance(error, psycopg.errors.LockNotAvailable)
            raise CoreUnavailable(_BUSY if busy else f"The ledger's lock failed ({type(error).__name__}).") from None
        try:
            yield
        finally:
            try:
                connection.rollback()
                self._idle_connections.append(connection)
            except psycopg.Error:
                connection.close()


@contextmanager
def _on_files(ledger: Path, digest: bytes, deadline: Deadline) -> Iterator[None]:
    door, room = (FileLock(ledger.with_name(f".{ledger.name}.{digest.hex()}.{end}")) for end in ("next", "lock"))
    with ExitStack() as held:
        try:
            # The next in line holds the door, or a busy process would always be back in before others looked.
            with door.acquire(deadline.left, _POLL_SECONDS):
                held.enter_context(room.acquire(deadline.left, _POLL_SECONDS))
        except Timeout:
            raise CoreUnavailable(_BUSY) from None
        except OSError as error:
            raise CoreUnavailable(f"Cannot lock a file beside {ledger}: {error.strerror}.") from None
        yield
