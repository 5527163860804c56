"""Brings one sink up to what has been verified, on a thread of its own."""

import math
import random
import time
from collections.abc import Generator
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from spanseal.audit.verifying.follower import Batch, Follower, Place
from spanseal.errors import Invalid, SpansealError
from spanseal.watch.replies import MAX_WAIT_SECONDS
from spanseal.watch.sink import Sink, TimelySink, Undelivered
from spanseal.watch.state import SinkState

if TYPE_CHECKING:
    from spanseal.watch.watcher import Watcher

MAX_KEPT_ALARMS = 20
TICK_SECONDS = 0.02
_TRIES_WITH_ONCE = 3


class Feed:
    def __init__(self, watcher: "Watcher", sink: Sink, saved: SinkState | None) -> None:
        self.sink = sink
        self._timely = sink if isinstance(sink, TimelySink) else None
        saved = saved or SinkState(watcher.place if self._timely else Place())
        if self._timely:
            self._timely.resume(saved.memo)
        self._ticked: tuple[Place | None, float] = (None, 0)  # Where and when.
        self.place = saved.place
        self.alarms = {alarm.alarm_id: alarm for alarm in saved.alarms}
        self._watcher = watcher
        self._failures = 0
        self._gone = saved.gone
        self._quiet_until = min(saved.quiet_until, time.time() + MAX_WAIT_SECONDS)  # The clock may have been ahead.
        self._next_try = time.monotonic() + (math.inf if saved.gone else self._quiet_until - time.time())

    @property
    def state(self) -> SinkState:
        place, alarms = self.place, tuple(self.alarms.copy().values())[-MAX_KEPT_ALARMS:]
        return SinkState(place, alarms, self._timely.memo() if self._timely else None, self._quiet_until, self._gone)

    @property
    def is_level(self) -> bool:
        owes_a_tick = self._watcher.once and self._timely and self._ticked[0] != self.place
        is_placed = bool(self.place.origin)
        return is_placed and self.place.size >= self._watcher.place.size and not self.alarms and not owes_a_tick

    @property
    def has_given_up(self) -> bool:
        is_far_off = self._next_try - time.monotonic() > self._watcher.pace.longest_retry
        return self._watcher.once and (self._failures >= _TRIES_WITH_ONCE or is_far_off)

    @property
    def held_back(self) -> str | None:
        """What its receiver said that keeps it from sending, for the operator."""
        if self._gone:
            return f"The sink {self.sink.name} is off, as its receiver is gone. Take its address out of the command."
        if (seconds := self._quiet_until - time.time()) > 0:
            return f"The sink {self.sink.name} waits {math.ceil(seconds):,} more seconds, as its receiver asked."
        return None

    @property
    def _is_stopped(self) -> bool:
        return self._next_try == math.inf

    @property
    def _is_tick_due(self) -> bool:
        place, moment = self._ticked
        is_due = place != self.place or time.monotonic() - moment >= self._watcher.pace.tick
        return bool(self._timely) and is_due and not self._is_stopped

    def run(self) -> None:
        try:
            self._feed()
        except SpansealError as error:  # Raised here, so that this sink is told too.
            self._watcher.raise_alarm(error)
        if self._watcher.alarm:
            self._part()

    def _feed(self) -> None:
        watcher, batch = self._watcher, None
        if not self.place.origin:  # Only once it has a place can it tell that an archive has overtaken it.
            self.place = watcher.patiently(watcher.archives.start) or self.place
        with closing(self._batches()) as batches:
            while not watcher.ended.is_set():
                may_try = not self.has_given_up and time.monotonic() >= self._next_try
                if not (may_try and ((batch := batch or next(batches)) or self.alarms or self._is_tick_due)):
                    watcher.ended.wait(TICK_SECONDS)
                elif self._deliver(batch):
                    batch = None

    def _part(self) -> None:
        """Passes on what is at hand, and then the alarm. If that fails, the state file keeps it for the next start."""
        with suppress(Exception):
            while not (self._failures or self.held_back) and (batch := self._recent()):
                self._take(batch)
        for attempt in range(_TRIES_WITH_ONCE):
            time.sleep(attempt * self._watcher.pace.first_retry)
            if self.held_back or self._deliver(None):
                return

    def _batches(self) -> Generator[Batch | None, None, None]:
        """Each begins at its place, which has moved on by the time that the next is asked for. None while level."""
        watcher, follower = self._watcher, None
        while True:
            if self.place.size >= watcher.place.size:
                yield None
            elif batch := self._recent():
                follower = None
                yield batch
            else:
                batch = watcher.poll(follower := follower or Follower(self.place))
                passed = batch.place.size - len(batch.events) if batch else 0
                if passed <= self.place.size or (self._timely and not self._timely.needs_every_event):
                    yield batch
                    continue
                follower = None
                try:
                    yield from watcher.archives.follow(self.place, passed)
                except Undelivered as error:
                    self._fail(error)
                    yield None

    def _recent(self) -> Batch | None:
        for batch in self._watcher.recent.copy():
            if 0 < (due := batch.place.size - self.place.size) <= len(batch.events):
                return batch._replace(events=batch.events[-due:])
        return None

    def _take(self, batch: Batch) -> None:
        self.sink.take(batch)
        self.place = batch.place

    def _deliver(self, batch: Batch | None) -> bool:
        try:
            for alarm in self.alarms.copy().values():
                self.sink.alarm(alarm)
                del self.alarms[alarm.alarm_id]
            if batch:
                self._take(batch)
            elif self._timely and self._is_tick_due and not self._watcher.ended.is_set():
                self._timely.tick(self.place)
                self._ticked = (self.place, time.monotonic())
        except Invalid as error:
            self._watcher.raise_alarm(error)
            return False
        except Exception as error:
            cause = str(error) if isinstance(error, SpansealError) else f"It failed with {type(error).__name__}."
            self._fail(error if isinstance(error, Undelivered) else Undelivered(cause))
            return False
        if self._failures and not self._is_stopped:
            self._watcher.tell(f"The sink {self.sink.name} is back.")
            self._failures = 0
        return True

    def _fail(self, error: Undelivered) -> None:
        pace = self._watcher.pace
        if not self._failures or error.until in ("restart", "never"):
            self._watcher.tell(f"The sink {self.sink.name} stays at event {self.place.size:,}. {error}")
        backoff = min(pace.first_retry * 2.0 ** min(self._failures, 20), pace.longest_retry)
        backoff *= random.uniform(0.8, 1)  # noqa: S311
        delay = {"soon": backoff, "later": pace.later_retry}.get(error.until, math.inf)
        self._gone, self._quiet_until = error.until == "never", time.time() + error.wait if error.wait else 0
        self._next_try = time.monotonic() + max(delay, error.wait)
        self._failures += 1
