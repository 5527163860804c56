"""Reviews that are made in LoopGrid Core's own queue. Core does not check the reviewer's name, so it is `asserted`."""

from spanseal.approvals import reviews
from spanseal.approvals.identity import MAX_REASON_CHARACTERS, Reviewer, identified
from spanseal.errors import BadInput
from spanseal.evidence import refusals
from spanseal.evidence.canonical import label
from spanseal.evidence.events import APPROVED, Event
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import Review, Trace
from spanseal.evidence.refusals import Refusal
from spanseal.ledger.state import approvals, outbox
from spanseal.ledger.transaction import Transaction
from spanseal.loopgrid.api import CoreEvent


def is_awaited(decision: Decision) -> bool:
    return decision.is_unanswered and decision.header.core


def adopt(tx: Transaction, decision_id: str, event: CoreEvent) -> None:
    """Holds Core's review to the same terms as any other. One that fails them leaves a single incident."""
    decision = tx.decision(decision_id)
    if is_awaited(decision) and not outbox.has_core_review(tx.records, decision.decision_id):
        outcome = reviews.record(tx, decision, _reviewer(event), Trace())
        outbox.note_core_review(tx, decision.decision_id, outcome.seq if isinstance(outcome, Event) else None)


def overrule(tx: Transaction, decision_id: str, rejection: CoreEvent) -> Refusal:
    """For a rejection that is found after a local approval. A decision has one review, so this is an incident."""
    review = _reviewer(rejection).review
    refusal = refusals.rejected(review.reason, " in Core's queue")
    status = "denied" if tx.decision(decision_id).status == "pending" else None
    tx.append(decision_id, refusal.incident(Trace(), reviewer=review.reviewer, status=status))
    approvals.release(tx, decision_id)
    return refusal


def _reviewer(event: CoreEvent) -> Reviewer:
    approved, reviewer, reason = event.event_type == APPROVED, *map(event.payload.get, ("reviewer", "reason"))
    reason = label(reason)[:MAX_REASON_CHARACTERS] if isinstance(reason, str) else ""
    try:
        return identified(reviewer if isinstance(reviewer, str) else event.actor.id, approved, reason, None)
    except BadInput:
        return Reviewer(Review(approved, None, reason))  # With no usable name it can reject, but not approve.
