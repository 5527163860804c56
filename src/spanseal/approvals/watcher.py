"""One thread that watches the ledger for all the calls that wait in a process, for as long as any does."""

import asyncio
import os
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

from spanseal.errors import SpansealError
from spanseal.evidence.events import timestamp
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Writer

POLL_SECONDS = 0.25
# Where the database alerts us, a look still finds a clock that has jumped, or a line that has gone silent.
UNALERTED_LOOK_SECONDS = 5
_NEWS = """SELECT decision_id, kind, events.seq FROM events CROSS JOIN decisions
    WHERE events.seq > ? AND decisions.seq = events.decision ORDER BY events.seq"""


@dataclass(slots=True, eq=False)
class Interest:
    """What could end a wait: a later event of its decision, a time, and perhaps a later halt or its lifting."""

    decision_id: str
    seen: int  # The size of the log when none of that had happened.
    until: str | None
    in_halts: bool


_Waiting = dict[Interest, asyncio.Future[None]]
# By process, since a forked child inherits neither the thread nor the state of its lock.
_watchers: dict[tuple[int, Writer], "_Watcher"] = {}


async def change(writer: Writer, interest: Interest) -> None:
    """Returns once that may have happened, or the ledger cannot be read. The caller then looks for itself."""
    woken, key = asyncio.get_running_loop().create_future(), (os.getpid(), writer)
    while not (watcher := _watchers.get(key) or _watchers.setdefault(key, _Watcher(writer))).add(interest, woken):
        pass  # It was just ending.
    try:
        await woken
    finally:
        watcher.waiting.pop(interest, None)


class _Watcher:
    def __init__(self, writer: Writer) -> None:
        self.waiting: _Waiting = {}
        self._writer = writer
        self._lock = threading.Lock()
        self._has_newcomers = self._has_begun = self._has_ended = False

    def add(self, interest: Interest, woken: asyncio.Future[None]) -> bool:
        with self._lock:
            if self._has_ended:
                return False
            if not self._has_begun:
                threading.Thread(target=self._run, name="spanseal-watcher", daemon=True).start()
            self.waiting[interest] = woken
            self._has_newcomers = self._has_begun = True
            return True

    def _run(self) -> None:
        writer, due_at = self._writer, 0.0
        try:
            with closing(writer.alerts(POLL_SECONDS)) as alerts:
                for alerted in alerts:
                    with self._lock:
                        waiting, has_newcomers, self._has_newcomers = self.waiting.copy(), self._has_newcomers, False
                    if not waiting:
                        return
                    now = timestamp(writer.now())
                    is_due = time.monotonic() >= due_at or any(each.until and each.until <= now for each in waiting)
                    if alerted or has_newcomers or is_due or writer.closed:
                        self._wake(writer.read_blocking(partial(_changed, waiting)))
                        due_at = time.monotonic() + UNALERTED_LOOK_SECONDS
        except SpansealError:
            pass  # Each caller meets it too, or comes back to a new watcher.
        finally:
            with self._lock:
                self._has_ended = True
                del _watchers[os.getpid(), writer]
            self._wake(list(self.waiting))

    def _wake(self, interests: list[Interest]) -> None:
        for interest in interests:
            if woken := self.waiting.pop(interest, None):
                with suppress(RuntimeError):  # The loop has closed.
                    woken.get_loop().call_soon_threadsafe(_resolve, woken)


def _resolve(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)


def _changed(waiting: _Waiting, tx: Transaction) -> list[Interest]:
    """It reads only the index. What that says is checked when a call looks for itself."""
    oldest = min(each.seen for each in waiting)
    news = tx.database.run(_NEWS, oldest) if tx.head.size > oldest else []
    latest = {decision_id: seq for decision_id, _, seq in news}
    last_halt = max((seq for _, kind, seq in news if kind == "halt"), default=0)
    changed = []
    for each in waiting:
        is_touched = latest.get(each.decision_id, 0) > each.seen or (each.in_halts and last_halt > each.seen)
        if is_touched or (each.until and each.until <= tx.now):
            changed.append(each)
        else:
            each.seen = tx.head.size
    return changed
