"""What `watch` asks of anything that it feeds."""

import hashlib
from typing import Literal, Protocol, Self, runtime_checkable

from msgspec import Struct

from spanseal.audit.verifying.follower import Batch, Place
from spanseal.errors import Invalid, SpansealError
from spanseal.evidence.events import timestamp


class Alarm(Struct, frozen=True):
    """Why `watch` stopped. `result` and `problems` are as in `verify --json`."""

    alarm_id: str  # The same whenever the same is found in the same ledger.
    result: Literal["failed", "could not check"]
    problems: tuple[str, ...]
    origin: str
    verified_events: int
    raised_at: str

    @classmethod
    def of(cls, error: SpansealError, place: Place) -> Self:
        problems = error.problems if isinstance(error, Invalid) else (str(error),)
        result: Literal["failed", "could not check"] = "failed" if isinstance(error, Invalid) else "could not check"
        # An outage always has the same words, and a later one must not be dropped as a repeat.
        found = (place.origin, problems) if result == "failed" else (place.origin, problems, place.size)
        digest = hashlib.sha256(ascii(found).encode()).hexdigest()
        return cls(f"alarm_{digest[:24]}", result, problems, place.origin, place.size, timestamp())


class Undelivered(SpansealError):
    """A sink could not pass something on. The message is shown, so it must hold no secret."""

    def __init__(
        self, message: str, *, wait: float = 0, until: Literal["soon", "later", "restart", "never"] = "soon"
    ) -> None:
        """`until` is when another try could help. `wait` is the seconds that the receiver asked to be left alone."""
        super().__init__(message)
        self.wait, self.until = wait, until


class Sink(Protocol):
    """Each is called on a thread of its own, so it may block. Returning means delivered.

    After any exception the call is made again. After a kill it can be too, so what is sent should carry an id.
    Only `Invalid` differs: it says that the evidence does not hold, and raises the alarm.
    """

    @property
    def name(self) -> str:
        """The key of its place in the state file. A sink with no place there begins at the first event."""

    def take(self, batch: Batch) -> None:
        """One or more verified events, in the log's order and with none left out.

        `batch.place.head` is on disk."""

    def alarm(self, alarm: Alarm) -> None: ...


@runtime_checkable
class TimelySink(Sink, Protocol):
    """A sink that also acts as time passes. With no place in the state file, it begins at what is already verified."""

    @property
    def needs_every_event(self) -> bool:
        """If not, it passes over those that were archived before it took them."""

    def memo(self) -> object:
        """What it needs after a restart. It is read from another thread, and saved as JSON beside its place."""

    def resume(self, memo: object) -> None:
        """Called first, with what was saved or with None."""

    def tick(self, place: Place) -> None:
        """Called again and again while it has taken all that is verified, which is up to `place`."""
