"""Runs `watch`: one thread checks new events, one rereads the whole ledger, and each sink has its own.

No thread waits for a sink, and nothing queues for one. A sink that falls behind reads the ledger again from its own
place, with a follower of its own.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from spanseal.audit.follower import Batch, Follower, Place
from spanseal.audit.ledger import LedgerAudit
from spanseal.audit.trust import Trust, Verified
from spanseal.audit.whole import Census
from spanseal.errors import BadInput, Invalid, LedgerUnavailable, SpansealError
from spanseal.ledger.location import Location
from spanseal.watch.sink import Alarm, Sink, TimelySink
from spanseal.watch.state import SinkState, StateFile

RECENT_BATCHES = 4  # Kept for the sinks that keep up.
MAX_KEPT_ALARMS = 20
_TICK_SECONDS = 0.02

T = TypeVar("T")


@dataclass(frozen=True)
class Pace:
    """In seconds."""

    reread: float | None = 3600  # At the start, and this long after each. None is never.
    poll: float = 0.5
    save: float = 0.5
    tick: float = 2
    first_retry: float = 0.25
    longest_retry: float = 30
    outage: float = 300  # A ledger that cannot be read for this long raises an alarm.
    parting: float = 10  # How long sinks get at the end.


class Watcher:
    """With `once`, it ends at the head. `tell` gets a line for the operator, from any thread."""

    def __init__(
        self,
        location: Location,
        trust: Callable[[], Trust],
        sinks: Sequence[Sink],
        file: StateFile,
        *,
        pace: Pace,
        once: bool,
        tell: Callable[[str], None],
    ) -> None:
        self.location, self.trust, self.pace, self.once, self.tell = location, trust, pace, once, tell
        self.place = file.state.place  # How far the log is verified.
        self.recent: deque[Batch] = deque(maxlen=RECENT_BATCHES)
        self.alarm: Alarm | None = None
        self.cause: SpansealError | None = None  # Of the alarm.
        self.feeds = [_Feed(self, sink, file.state.sinks.get(sink.name)) for sink in sinks]
        self.ended = threading.Event()  # No more is checked.
        self.finished = False  # With `once`: whether it came to its end.
        self._file = file
        self._asked_to_stop = False
        self._ending = threading.Lock()

    def stop(self) -> None:
        """Takes no lock, so a signal handler can call it."""
        self._asked_to_stop = True

    def run(self) -> Alarm | None:
        self._save()
        checks = [self._start(self._follow)]
        if self.pace.reread is not None:
            checks.append(self._start(self._reread))
        feeding = [self._start(feed.run) for feed in self.feeds]

        def is_done() -> bool:
            checked = not any(thread.is_alive() for thread in checks)  # First, since until then more can fall due.
            return checked and all(feed.is_level or feed.has_given_up for feed in self.feeds)

        self._wait(lambda: self._asked_to_stop or self.ended.is_set() or is_done())
        self.finished = is_done()
        with self._ending:
            self.ended.set()
        if self.alarm:
            self.tell(f"Alarm {self.alarm.alarm_id}: {' '.join(self.alarm.problems)}")
        deadline = time.monotonic() + self.pace.parting
        self._wait(lambda: time.monotonic() > deadline or not any(thread.is_alive() for thread in feeding))
        return self.alarm

    def poll(self, follower: Follower) -> Batch | None:
        read, batch = follower.place.size, self._patiently(partial(follower.poll, self.location, self.trust))
        if batch and 0 < read < (passed := batch.place.size - len(batch.events)):
            self.tell(f"Events {read + 1:,} to {passed:,} were archived before they could be read here.")
        return batch

    def _patiently(self, read: Callable[[], T]) -> T | None:
        """Sits out a short outage. None once the watch has ended."""
        since = None
        while not self.ended.is_set():
            try:
                return read()
            except LedgerUnavailable as error:
                if since is None and not self.once:
                    self.tell(f"{error} Trying again for {self.pace.outage:.0f} seconds.")
                since = since or time.monotonic()
                if self.once or time.monotonic() - since >= self.pace.outage:
                    raise
                self.ended.wait(self.pace.poll)
        return None

    def _follow(self) -> None:
        follower, goal = Follower(self.place), None
        while batch := self.poll(follower):
            if batch.events:
                self.recent.append(batch)
            self.place = batch.place
            if goal is None:
                goal = batch.log_size  # Under a busy writer, the head itself may never be reached.
            if self.once and batch.place.size >= goal:
                return
            if batch.at_head:
                self.ended.wait(self.pace.poll)

    def _reread(self) -> None:
        """In many short transactions, since a long one keeps the database from tidying up."""
        while not self.ended.is_set():
            follower, census = Follower(), Census()
            while (batch := self.poll(follower)) and not batch.at_head:
                census.add(batch)
            if not batch:
                return
            census.add(batch)
            if verified := self._patiently(partial(self._conclude, follower, census)):
                self.tell(f"Read the whole ledger: {verified.summary}")
            if self.once:
                return
            del follower
            self.ended.wait(self.pace.reread)

    def _conclude(self, follower: Follower, census: Census) -> Verified:
        """The last events and the index, as they are at one moment."""
        with self.location.read() as records:
            audit = LedgerAudit(records, self.trust())
            while (batch := follower.read(audit)).events:
                census.add(batch)
            return deepcopy(census).conclude(audit)  # That adds to it, and may have to be tried again.

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except Exception as error:  # A check that died unseen would look like a quiet ledger.
                ours = (
                    error if isinstance(error, SpansealError) else BadInput(f"watch failed ({type(error).__name__}).")
                )
                self.raise_alarm(ours)
                if ours is not error:
                    raise

        thread = threading.Thread(target=guarded, name="spanseal-watch", daemon=True)
        thread.start()
        return thread

    def raise_alarm(self, cause: SpansealError) -> None:
        with self._ending:
            if not self.ended.is_set():
                self.alarm = alarm = Alarm.of(cause, self.place)
                self.cause = cause
                for feed in self.feeds:
                    feed.alarms.setdefault(alarm.alarm_id, alarm)
                self.ended.set()

    def _wait(self, until: Callable[[], bool]) -> None:
        due = time.monotonic() + self.pace.save
        while not until():
            time.sleep(_TICK_SECONDS)
            if time.monotonic() >= due:
                self._save()
                due = time.monotonic() + self.pace.save
        self._save()

    def _save(self) -> None:
        sinks = {feed.sink.name: feed.state for feed in self.feeds}
        try:
            self._file.save(self.place, sinks)
        except BadInput as error:
            self.raise_alarm(error)


class _Feed:
    """Brings one sink up to what has been verified."""

    _TRIES_WITH_ONCE = 3

    def __init__(self, watcher: Watcher, sink: Sink, saved: SinkState | None) -> None:
        self.sink = sink
        self._timely = sink if isinstance(sink, TimelySink) else None
        saved = saved or SinkState(watcher.place if self._timely else Place())
        if self._timely:
            self._timely.resume(saved.memo)
        self._ticked: tuple[Place | None, float] = (None, 0)  # Where and when.
        self.place = saved.place
        self.alarms = {alarm.alarm_id: alarm for alarm in saved.alarms}
        self._watcher = watcher
        self._follower: Follower | None = None
        self._failures = 0

    @property
    def state(self) -> SinkState:
        place, alarms = self.place, tuple(self.alarms.copy().values())[-MAX_KEPT_ALARMS:]
        return SinkState(place, alarms, self._timely.memo() if self._timely else None)

    @property
    def is_level(self) -> bool:
        owes_a_tick = self._watcher.once and self._timely and self._ticked[0] != self.place
        return self.place.size >= self._watcher.place.size and not self.alarms and not owes_a_tick

    @property
    def _is_tick_due(self) -> bool:
        place, moment = self._ticked
        return bool(self._timely) and (place != self.place or time.monotonic() - moment >= self._watcher.pace.tick)

    @property
    def has_given_up(self) -> bool:
        return self._watcher.once and self._failures >= self._TRIES_WITH_ONCE

    def run(self) -> None:
        watcher, batch = self._watcher, None
        while not watcher.ended.is_set():
            batch = batch or self._next()
            if not (batch or self.alarms or self._is_tick_due) or self.has_given_up:
                watcher.ended.wait(_TICK_SECONDS)
            elif self._deliver(batch):
                batch = None
            else:
                watcher.ended.wait(self._delay())
        if watcher.alarm:
            self._part()

    def _part(self) -> None:
        """Passes on what is at hand, and then the alarm. If that fails, the state file keeps it for the next start."""
        with suppress(Exception):
            while not self._failures and (batch := self._recent()):
                self._take(batch)
        for attempt in range(self._TRIES_WITH_ONCE):
            time.sleep(attempt * self._watcher.pace.first_retry)
            if self._deliver(None):
                return

    def _next(self) -> Batch | None:
        if self.place.size >= self._watcher.place.size:
            return None
        if batch := self._recent():
            self._follower = None
            return batch
        self._follower = self._follower or Follower(self.place)
        return self._watcher.poll(self._follower)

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
            elif self._timely and not self._watcher.ended.is_set():
                self._timely.tick(self.place)
                self._ticked = (self.place, time.monotonic())
        except Invalid as error:
            self._watcher.raise_alarm(error)
            return False
        except Exception as error:
            if not self._failures:
                cause = str(error) if isinstance(error, SpansealError) else f"It failed with {type(error).__name__}."
                self._watcher.tell(f"The sink {self.sink.name} stays at event {self.place.size:,}. {cause}")
            self._failures += 1
            return False
        if self._failures:
            self._watcher.tell(f"The sink {self.sink.name} is back.")
        self._failures = 0
        return True

    def _delay(self) -> float:
        pace = self._watcher.pace
        return min(pace.first_retry * 2.0 ** min(self._failures - 1, 20), pace.longest_retry)
