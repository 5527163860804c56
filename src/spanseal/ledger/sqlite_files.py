"""Keeps SQLite's three files safe from the rest of the process, and notices when they are changed from outside.

SQLite takes POSIX locks, and a process loses all of those on a file when any code in it closes that file: a search
tool that reads the folder is enough. Another process then believes that it is alone, and writes at the same time or
deletes the live log. So each connection also holds Linux's open-file-description locks, which only it can lose.
Where there are none, it takes SQLite's own locks again before each transaction.
The offsets are those of https://sqlite.org/walformat.html.
"""

import os
import struct
import sys
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

if sys.platform != "win32":
    import fcntl

Identity = tuple[int, int]
_Range = tuple[int, int]

# In the database.
_IN_USE = (0x40000002, 510)  # While anyone shares it, nobody deletes the log.
_TURN = (0x40000200, 1)  # SQLite has no use for this byte.
# In the -shm file.
_ATTACHED = (128, 1)  # While anyone shares it, nobody empties the file.
_NO_CHECKPOINT = (123, 1)  # While anyone shares it, nothing is copied from the log to the database.
_EVERYTHING = (0, 0)

_FIRST_PAGES = 4  # They hold the log's head, so they differ after every checkpoint.
_POLL_SECONDS = 0.002


def identity(path: str | Path) -> Identity | None:
    try:
        status = os.stat(path)  # noqa: PTH116 - on every commit, where pathlib costs more than the call
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino


class Files:
    """The files of one connection. By itself it serves Windows, where closing a file drops no other's locks."""

    def __init__(self, path: Path, timeout: float) -> None:
        self._timeout = timeout
        self._path = path.resolve()
        self._log, self._index = f"{self._path}-wal", f"{self._path}-shm"
        self._attached: dict[str, Identity | None] = {}

    @contextmanager
    def turn(self, *, wait: bool = True) -> Iterator[None]:
        """Held round each write, with its checkpoint, and while a writer connects or closes.

        That also avoids the "WAL-reset" race of SQLite before 3.51.3, which needs a write during a checkpoint.
        """
        lock = FileLock(self._path.with_name(f".{self._path.name}.lock"))
        try:
            lock.acquire(self._timeout if wait else 0, _POLL_SECONDS)
        except Timeout:
            raise _busy() from None
        try:
            yield
        finally:
            lock.release()

    def attach(self, open_log: Callable[[], bool]) -> None:
        """`open_log` has SQLite open its side files, and says whether this database has any."""
        if not self._attached and open_log():
            self._attached = {path: identity(path) for path in (self._log, self._index)}

    def displaced(self) -> bool:
        """Whether a side file that SQLite has open is no longer the one that others would find."""
        return [*map(identity, self._attached)] != [*self._attached.values()]

    def may_rescue_log(self, database_moved: bool) -> bool:
        """Whether our log is cut off from its database, and folding it in can undo nobody's later writes."""
        log, index = (identity(path) == self._attached.get(path) for path in (self._log, self._index))
        if log:
            return database_moved and index  # Under a new index, others may be writing to this very log.
        return identity(self._log) is None or Path(self._log).stat().st_size == 0

    def overwritten(self) -> bool:
        """Whether something other than SQLite wrote to the database since this was last asked."""
        return False

    @contextmanager
    def reading(self) -> Iterator[None]:
        yield

    def detach(self) -> None:
        """Lets SQLite fold the log into the database and delete it, if this is the last connection."""

    def close(self) -> None:
        """Comes after the connection's own."""


class _RelockedFiles(Files):
    """Takes back the two locks that SQLite takes once, and from then on believes that it holds.

    Without `_ATTACHED`, the next process to connect empties the index and rebuilds it. SQLite has that file mapped,
    and to touch a map past the end of its file kills the process.
    """

    def __init__(self, path: Path, timeout: float) -> None:
        super().__init__(path, timeout)
        self._database = _PlainDescriptor(self._path, os.O_RDONLY)
        self._shared: _PlainDescriptor | None = None

    @contextmanager
    def turn(self, *, wait: bool = True) -> Iterator[None]:
        with super().turn(wait=wait), self.reading():
            yield

    def attach(self, open_log: Callable[[], bool]) -> None:
        if self._attached:
            return
        if (index := identity(self._index)) and index in _SPARES:  # This connection will use another's map.
            with closing(self._open_index()) as shared:
                shared.keep_mapped(self._timeout)
        super().attach(open_log)
        if self._attached.get(self._index):
            self._shared = self._open_index()
            self._shared.measure()

    def _open_index(self) -> "_PlainDescriptor":
        access = os.O_RDWR | os.O_APPEND if os.access(self._index, os.W_OK) else os.O_RDONLY
        return _PlainDescriptor(self._index, access)

    @contextmanager
    def reading(self) -> Iterator[None]:
        if self._shared:
            self._database.share(_IN_USE, self._timeout)
            self._shared.keep_mapped(self._timeout)
        try:
            yield
        finally:
            if self._shared:
                self._shared.measure()

    def close(self) -> None:
        shared, self._shared = self._shared, None
        if shared:
            shared.close()
        self._database.close()


class _LockedFiles(Files):
    def __init__(self, path: Path, timeout: float, writable: bool) -> None:
        super().__init__(path, timeout)
        self._database = _Descriptor(self._path, os.O_RDWR if writable else os.O_RDONLY)
        self._shared: _Descriptor | None = None
        self._sample = (b"", b"")
        self._sample_bytes = 0

    @contextmanager
    def turn(self, *, wait: bool = True) -> Iterator[None]:
        self._database.lock(fcntl.F_WRLCK, _TURN, self._timeout if wait else 0)
        try:
            yield
        finally:
            self._database.lock(fcntl.F_UNLCK, _TURN)

    def attach(self, open_log: Callable[[], bool]) -> None:
        if self._attached:
            return
        self._database.lock(fcntl.F_RDLCK, _IN_USE, self._timeout)
        super().attach(open_log)
        if self._attached.get(self._index):
            self._shared = _Descriptor(self._index, os.O_RDONLY)
            self._shared.lock(fcntl.F_RDLCK, _ATTACHED, self._timeout)
            page_bytes = int.from_bytes(self._database.read(18)[16:])
            self._sample_bytes = _FIRST_PAGES * (65_536 if page_bytes == 1 else page_bytes)
        else:  # The lock would stand in the way of the switch to a log.
            self._database.lock(fcntl.F_UNLCK, _IN_USE)

    def overwritten(self) -> bool:
        if not self._shared:
            return False
        checkpoints, pages = self._sample
        self._sample = (_checkpoints(self._shared), self._database.read(self._sample_bytes))
        if self._sample[0] != checkpoints or self._sample[1] == pages:
            return False
        with self.reading():  # Another program's checkpoint may be half done.
            return _checkpoints(self._shared) == checkpoints

    @contextmanager
    def reading(self) -> Iterator[None]:
        if shared := self._shared:
            shared.lock(fcntl.F_RDLCK, _NO_CHECKPOINT, self._timeout)
        try:
            yield
        finally:
            if shared and shared is self._shared:
                shared.lock(fcntl.F_UNLCK, _NO_CHECKPOINT)

    def detach(self) -> None:
        self._database.lock(fcntl.F_UNLCK, _IN_USE)

    def close(self) -> None:
        shared, self._shared = self._shared, None
        if shared:
            shared.give_back()
        self._database.give_back()


def files_of(path: Path, timeout: float, *, writable: bool) -> Files:
    if has_description_locks():
        return _LockedFiles(path, timeout, writable)
    return Files(path, timeout) if sys.platform == "win32" else _RelockedFiles(path, timeout)


@cache
def has_description_locks() -> bool:
    if sys.platform == "linux":
        with suppress(OSError), Path(os.devnull).open("rb") as file:  # Some sandboxes only resemble Linux.
            fcntl.fcntl(file, fcntl.F_OFD_GETLK, _request(fcntl.F_RDLCK, _EVERYTHING))
            return True
    return False


class _Spares:
    """Descriptors of one file. Closing one would drop SQLite's locks, so they stay open while any is in use."""

    def __init__(self) -> None:
        self.by_access: dict[int, list[int]] = defaultdict(list)
        self.opened: list[int] = []
        self.longest = 0  # No map that this process has of the file is longer.
        weakref.finalize(self, _close_all, self.opened).atexit = False


_SPARES: "weakref.WeakValueDictionary[Identity | None, _Spares]" = weakref.WeakValueDictionary()


class _Descriptor:
    def __init__(self, path: str | Path, access: int) -> None:
        self._access = access
        self._spares = _SPARES.setdefault(identity(path), _Spares())
        try:
            self._number = self._spares.by_access[access].pop()
        except IndexError:
            self._number = os.open(path, access)
            self._spares.opened.append(self._number)

    def lock(self, kind: int, where: _Range, timeout: float = 0) -> None:
        _take(timeout, fcntl.fcntl, self._number, fcntl.F_OFD_SETLK, _request(kind, where))

    def read(self, size: int) -> bytes:
        return os.pread(self._number, size, 0)

    def give_back(self) -> None:
        self.lock(fcntl.F_UNLCK, _EVERYTHING)
        self.close()

    def close(self) -> None:
        self._spares.by_access[self._access].append(self._number)
        del self._spares, self._number


class _PlainDescriptor(_Descriptor):
    """Its locks are the process's, and so SQLite's, which lets go of them with its last connection."""

    def share(self, where: _Range, timeout: float) -> None:
        start, length = where
        _take(timeout, fcntl.lockf, self._number, fcntl.LOCK_SH | fcntl.LOCK_NB, length, start)

    def keep_mapped(self, timeout: float) -> None:
        """Stops others from emptying the index, and gives it back its length if one already has.

        Appending cannot harm a rebuild that is under way, and SQLite takes zeros for an index that is yet to be built.
        """
        self.share(_ATTACHED, timeout)
        while (missing := self._spares.longest - os.fstat(self._number).st_size) > 0:
            os.write(self._number, bytes(missing))

    def measure(self) -> None:
        self._spares.longest = max(self._spares.longest, os.fstat(self._number).st_size)


def _take(timeout: float, lock: Callable[..., object], *arguments: object) -> None:
    """Tries a lock that does not wait, until the time is up."""
    for _ in attempts(timeout, _POLL_SECONDS):
        with suppress(BlockingIOError, PermissionError):
            lock(*arguments)
            return
    raise _busy()


@cache
def _request(kind: int, where: _Range) -> bytes:
    return struct.pack("hhqqi4x", kind, os.SEEK_SET, *where, 0)


def _checkpoints(shared: _Descriptor) -> bytes:
    """What every checkpoint changes: the log's salts, or how far it was copied, or how far a copy was begun."""
    header = shared.read(132)
    return header[32:40] + header[96:100] + header[128:132]


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def attempts(seconds: float, pause: float) -> Iterator[None]:
    """One at once, and then one after each pause until the time is up."""
    deadline = time.monotonic() + seconds
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        yield


def _busy() -> TimeoutError:
    return TimeoutError("database is locked")
