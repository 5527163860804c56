"""Follows the log behind the pages, so that a page can tell when a decision's later events were hidden.

A proof shows that an event is in the log, but not that it is its decision's last. Only reading every later event does.
What is kept of that reading is one bit an event, for whether its decision went on after it, and the overview's totals.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from spanseal.audit.reports.tally import Tally
from spanseal.audit.verifying.follower import BATCH_EVENTS, Batch, Follower, Place, place_after, require_extends
from spanseal.audit.verifying.ledger import Checked, LedgerAudit
from spanseal.audit.verifying.left_by_archive import check_kept
from spanseal.audit.verifying.trust import Trust
from spanseal.errors import BadInput, Invalid, LedgerUnavailable, SpansealError
from spanseal.ledger.location import Location
from spanseal.ledger.records import Entry, Records

POLL_SECONDS = 0.25
RETRY_SECONDS = 2
MAX_EVENTS_READ_BY_A_PAGE = 4 * BATCH_EVENTS


class _Known(NamedTuple):
    """Never changed, so a page holds on to one with no lock."""

    place: Place = Place()
    continued: bytes = b""

    def after(self, batch: Batch) -> "_Known":
        bits = bytearray(self.continued).ljust(batch.place.size // 8 + 1, b"\0")
        for seq in filter(None, (followed.previous_seq for followed in batch.events)):
            bits[seq // 8] |= 1 << seq % 8
        return _Known(batch.place, bytes(bits))

    def past_the_archive(self, audit: LedgerAudit) -> "_Known":
        """No follower reads archived events, so the decisions that stayed are held to the signed removal instead."""
        if self.place.size >= audit.seqs.start - 1:
            return self
        require_extends(audit, self.place)
        place = place_after(audit)
        # No other of these events may pass for a last one, as when part of a removed decision is put back.
        bits = bytearray(((2 << place.size) - 1).to_bytes(place.size // 8 + 1, "little"))
        for _, events in check_kept(audit):
            if (seq := events[-1].seq) <= place.size:
                bits[seq // 8] ^= 1 << seq % 8
        return _Known(place, bytes(bits))

    def goes_on_after(self, seq: int) -> bool:
        return seq <= self.place.size and bool(self.continued[seq // 8] >> seq % 8 & 1)


class FollowedAudit(LedgerAudit):
    """Also fails a decision whose stored events end sooner than those in the first `events_read` of the log."""

    known = _Known()

    @property
    def events_read(self) -> int:
        return self.known.place.size

    @property
    def at_head(self) -> bool:
        return self.events_read == self.head.size

    def decision(self, entry: Entry) -> Checked:
        checked = super().decision(entry)
        if self.known.goes_on_after(last := checked.events[-1].seq):
            raise Invalid(
                f"{entry.decision_id} went on after event {last}, and its later events were removed or moved."
            )
        return checked


class _Counting:
    """Keeps the totals in step with the reading. What stops it fails the overview, and no other page."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._may_be_archived = False
        self.tally = Tally()
        self.obstacle: SpansealError | None = None

    def take(self, batch: Batch) -> bool:
        """After an archive, what is left is counted again, a batch at a time. Returns whether more of that is due."""
        self._may_be_archived |= any(each.decision.header.kind == "archive" for each in batch.events)
        if self._may_be_archived or self.tally.place.size < batch.place.size - len(batch.events):
            if self.obstacle and not batch.at_head:
                return False
            try:
                with self._location.read() as records:
                    tally = self.tally.past_the_archive(LedgerAudit(records, Trust()))
                again = Follower(tally.place).poll(self._location, Trust)
            except SpansealError as error:
                self.obstacle = error
                return False
            self.obstacle = None
            self._may_be_archived = again.place.size - len(again.events) > tally.place.size  # One came in between.
            self.tally = tally if self._may_be_archived else tally.after(again)
        elif self.tally.place.size < batch.place.size:
            self.tally = self.tally.after(batch)
        return self.tally.place.size < batch.place.size


class Reader:
    """It takes any signer. A page trusts only what leads to a head whose signer that page has checked."""

    def __init__(self, location: Location, trust: Callable[[], Trust]) -> None:
        self._location, self._trust = location, trust
        self._known = _Known()
        self._counting = _Counting(location)
        self._obstacle: SpansealError | None = None  # What stops the reading now.

    @contextmanager
    def following(self) -> Iterator[None]:
        stop = threading.Event()
        thread = threading.Thread(target=self._follow, args=[stop], name="spanseal-viewer", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(RETRY_SECONDS)

    @contextmanager
    def audit(self) -> Iterator[FollowedAudit]:
        """The ledger as it is now. Raises `Invalid` if its log is known not to hold."""
        known, obstacle = self._known, self._obstacle  # Before the ledger is opened, so that they are no newer.
        with self._location.read() as records:
            audit = FollowedAudit(records, self._trust())
            require_extends(audit, known.place)
            if 0 < audit.head.size - known.place.size <= MAX_EVENTS_READ_BY_A_PAGE:
                known = _up_to_the_head(known, records)
            elif obstacle:
                raise _anew(obstacle)
            audit.known = known
            yield audit

    @contextmanager
    def totals(self) -> Iterator[tuple[FollowedAudit, Tally | None]]:
        """As `audit`, with the totals up to its head. There are none while too much is still to be counted."""
        tally, obstacle = self._counting.tally, self._counting.obstacle
        with self.audit() as audit:
            is_stale = tally.first != audit.seqs.start
            if (len(audit.seqs) if is_stale else audit.head.size - tally.place.size) <= MAX_EVENTS_READ_BY_A_PAGE:
                yield audit, tally.up_to_the_head(LedgerAudit(audit.records, Trust()))
            elif obstacle:
                raise _anew(obstacle)
            else:
                yield audit, None

    def _follow(self, stop: threading.Event) -> None:
        follower, may_be_archived = Follower(), True
        while not stop.is_set():
            try:
                if may_be_archived:
                    with self._location.read() as records:
                        self._known = self._known.past_the_archive(LedgerAudit(records, Trust()))
                    follower = Follower(self._known.place)
                batch = follower.poll(self._location, Trust)
                if may_be_archived := batch.place.size - len(batch.events) > self._known.place.size:
                    continue
            except SpansealError as error:
                self._obstacle = None if isinstance(error, LedgerUnavailable) else error  # A page meets that itself.
                stop.wait(RETRY_SECONDS)
                continue
            self._obstacle = None
            if batch.events:
                self._known = self._known.after(batch)
            if not self._counting.take(batch) and batch.at_head:
                stop.wait(RETRY_SECONDS if self._counting.obstacle else POLL_SECONDS)


def _anew(error: SpansealError) -> SpansealError:
    return Invalid(*error.problems) if isinstance(error, Invalid) else BadInput(str(error))


def _up_to_the_head(known: _Known, records: Records) -> _Known:
    """For one page alone: this head may not be on disk yet."""
    known = known.past_the_archive(audit := LedgerAudit(records, Trust()))
    follower = Follower(known.place)
    while known.place.size < audit.head.size:
        known = known.after(follower.read(audit))
    return known
