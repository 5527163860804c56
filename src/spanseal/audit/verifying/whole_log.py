"""Verifies a whole ledger: follows its log from the start, then sees that the index holds nothing more."""

from collections import Counter
from collections.abc import Callable

from spanseal.audit.text import counted
from spanseal.audit.verifying.follower import Batch, Follower, place_after
from spanseal.audit.verifying.ledger import MAX_PROBLEMS, LedgerAudit
from spanseal.audit.verifying.left_by_archive import archived_note, check_kept
from spanseal.audit.verifying.trust import Verified
from spanseal.errors import Invalid
from spanseal.evidence.events import Event
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import trace_id_of
from spanseal.ledger import log

_DOUBTS = {
    **dict.fromkeys(("started", "unknown"), "began and have no known result"),
    "ungoverned": "ran without passing the gate",
}


class Census:
    """What a log adds up to, from the first event that it is given, in constant memory."""

    def __init__(self) -> None:
        self._first = 0
        self._decisions = 0
        self._trace_links = 0  # A sum of hashes, which is the same in any order.
        self._statuses = Counter[str | None]()
        self._warnings: dict[str, None] = {}

    def add(self, batch: Batch) -> None:
        for followed in batch.events:
            self._first = self._first or followed.event.seq
            self._decisions += followed.status_before is None
            self._statuses[followed.status_before] -= (followed.previous_seq or 0) >= self._first
            self._statuses[followed.decision.status] += 1
            if followed.decision.warnings:
                self._warn_of(followed.decision)
            if followed.new_trace_id and followed.first_seq >= self._first:
                self._trace_links += hash((followed.new_trace_id, followed.first_seq))

    def _warn_of(self, decision: Decision) -> None:
        for warning in decision.warnings:
            if len(self._warnings) < MAX_PROBLEMS:
                self._warnings[f"The call {decision.decision_id} {warning}."] = None

    def warnings(self) -> tuple[str, ...]:
        doubts = Counter[str]()
        for status, what in _DOUBTS.items():
            doubts[what] += self._statuses[status]
        return *(f"{count:,} of the tool calls {what}." for what, count in doubts.items() if count), *self._warnings

    def conclude(self, audit: LedgerAudit) -> Verified:
        """Once every event up to this audit's head has been added."""
        if (self._first or 1) != audit.seqs.start:  # Some of what was added has been archived since.
            return verify_everything(audit)
        for decision, events in check_kept(audit):
            self._decisions += 1
            self._warn_of(decision)
            self._statuses[decision.status] += events[-1].seq < self._first
            trace_ids = filter(None, {trace_id_of(event.body) for event in events})
            self._trace_links += sum(hash((trace_id, events[0].seq)) for trace_id in trace_ids)
        if log.count_decisions(audit.records) != self._decisions:
            raise Invalid(f"The events of {log.decision_without_events(audit.records) or 'a decision'} are missing.")
        if sum(map(hash, audit.records.trace_links())) != self._trace_links:
            raise Invalid("The index of traces was altered.")
        details = {"decisions": self._decisions, "events": len(audit.seqs), "root": audit.head.root.hex()}
        removal = audit.removal()
        return Verified(
            f"{counted(self._decisions, 'decision')} and {counted(len(audit.seqs), 'event')} are intact.",
            audit.signers,
            details | ({"archived_events": removal.last} if removal else {}),
            self.warnings(),
            (archived_note(removal),) if removal else (),
        )


def verify_everything(
    audit: LedgerAudit, advance: Callable[[int], object] = lambda _: None, see: Callable[[Event], None] = lambda _: None
) -> Verified:
    """`advance` is told how many more events are done, and `see` is shown each."""
    follower, census = Follower(place_after(audit)), Census()
    try:
        while (batch := follower.read(audit)).events:
            census.add(batch)
            for followed in batch.events:
                see(followed.event)
            advance(len(batch.events))
    except Invalid as error:
        raise Invalid(*(follower.survey(audit, advance) or error.problems)) from None
    return census.conclude(audit)
