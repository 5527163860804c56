"""The file in which `watch` keeps its place, and that of each sink."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout
from msgspec import Struct

from spanseal.audit.text import read_text
from spanseal.audit.verifying.follower import Place
from spanseal.errors import BadInput
from spanseal.evidence.merkle import HASH_BYTES
from spanseal.files import replacing
from spanseal.watch.sink import Alarm

FORMAT = 1
MAX_STATE_BYTES = 10_000_000


class SinkState(Struct, frozen=True):
    place: Place = Place()
    alarms: tuple[Alarm, ...] = ()  # Those that it has not taken yet.
    memo: Any = None  # That of a `TimelySink`.
    quiet_until: float = 0  # What its receiver asked for, in seconds since 1970.
    gone: bool = False  # Its receiver wants nothing more.


class State(Struct, frozen=True):
    format: int
    place: Place
    sinks: dict[str, SinkState]


class StateFile:
    """With no path, nothing is kept."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self.state = _read(path) if path and path.exists() else State(FORMAT, Place(), {})

    def save(self, place: Place, sinks: dict[str, SinkState]) -> None:
        """Whole or not at all. A sink that is not in use now keeps its place."""
        state = State(FORMAT, place, self.state.sinks | sinks)
        if self._path and state != self.state:
            try:
                with replacing(self._path, draft=Path(f"{self._path}.new")) as file:
                    file.write(msgspec.json.format(msgspec.json.encode(state)) + b"\n")
            except OSError as error:
                raise BadInput(f"The state cannot be saved in {self._path}: {error.strerror}.") from None
        self.state = state


@contextmanager
def open_state(path: Path | None) -> Iterator[StateFile]:
    if path is None:
        yield StateFile()
        return
    try:
        lock = FileLock(f"{path}.lock").acquire(blocking=False)
    except Timeout:
        raise BadInput(f"Another `spanseal watch` is using {path}. Give each its own --state.") from None
    except OSError as error:
        raise BadInput(f"The state cannot be kept in {path}: {error.strerror}.") from None
    with lock:
        yield StateFile(path)


def _read(path: Path) -> State:
    try:
        state = msgspec.json.decode(read_text(path, MAX_STATE_BYTES), type=State)
    except msgspec.DecodeError:
        state = None
    if state and state.format > FORMAT:
        raise BadInput(f"{path} was written by a later release. Upgrade spanseal.")
    if not state or not all(map(_well_formed, (state.place, *(sink.place for sink in state.sinks.values())))):
        raise BadInput(
            f"{path} is not a state file of `spanseal watch`, or is damaged. Restore it, or name a new file to "
            "begin again at the first event."
        )
    return state


def _well_formed(place: Place) -> bool:
    return place.size >= 0 and len(place.peaks) == place.size.bit_count() * HASH_BYTES
