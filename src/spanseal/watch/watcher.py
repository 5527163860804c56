"""Runs `watch`: one thread checks new events, one rereads the whole ledger, and each sink has its own.

No thread waits for a sink, and nothing queues for one. A sink that falls behind reads the ledger again from its own
place, with a follower of its own.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from spanseal.audit.verifying.follower import Batch, Follower
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.trust import Trust, Verified
from spanseal.audit.verifying.whole_log import Census
from spanseal.errors import BadInput, LedgerUnavailable, SpansealError
from spanseal.ledger.location import Location
from spanseal.watch.archives import Archives
from spanseal.watch.feed import TICK_SECONDS, Feed
from spanseal.watch.sink import Alarm, Sink
from spanseal.watch.state import StateFile

RECENT_BATCHES = 4  # Kept for the sinks that keep up.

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
    later_retry: float = 300  # After an answer that finds fault with the address or the login.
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
        archives: Sequence[Path] = (),
    ) -> None:
        self.archives = Archives(location, trust, archives)
        self.location, self.trust, self.pace, self.once, self.tell = location, trust, pace, once, tell
        self.place = file.state.place  # How far the log is verified.
        self.recent: deque[Batch] = deque(maxlen=RECENT_BATCHES)
        self.alarm: Alarm | None = None
        self.cause: SpansealError | None = None  # Of the alarm.
        self.feeds = [Feed(self, sink, file.state.sinks.get(sink.name)) for sink in sinks]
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
        for note in filter(None, (feed.held_back for feed in self.feeds)):
            self.tell(note)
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
        return self.patiently(partial(follower.poll, self.location, self.trust))

    def patiently(self, read: Callable[[], T]) -> T | None:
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
            if 0 < self.place.size < (passed := batch.place.size - len(batch.events)):
                self.tell(f"Events {self.place.size + 1:,} to {passed:,} were archived before they could be read here.")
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
            if verified := self.patiently(partial(self._conclude, follower, census)):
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
            time.sleep(TICK_SECONDS)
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
