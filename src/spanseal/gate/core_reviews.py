"""Reviews that are made in LoopGrid Core's own queue. Core does not check the reviewer's name, so it is `asserted`."""

from spanseal.errors import BadInput
from spanseal.evidence.canonical import label
from spanseal.evidence.events import APPROVED, Event
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import Review, Trace
from spanseal.gate import approvals
from spanseal.gate.case import Refusal
from spanseal.gate.recorder import incident
from spanseal.gate.reviewers import MAX_REASON_CHARACTERS, review_by
from spanseal.ledger.state import outbox
from spanseal.ledger.transaction import Transaction
from spanseal.loopgrid.api import CoreEvent


def is_awaited(decision: Decision) -> bool:
    return approvals.is_unanswered(decision) and decision.header.core


def adopt(tx: Transaction, decision_id: str, event: CoreEvent) -> None:
    """Holds Core's review to the same terms as any other. One that fails them leaves a single incident."""
    decision = tx.decision(decision_id)
    if is_awaited(decision) and not outbox.has_core_review(tx.records, decision.decision_id):
        outcome = approvals.record_review(tx, decision.decision_id, _review(event), Trace())
        outbox.note_core_review(tx, decision.decision_id, outcome.seq if isinstance(outcome, Event) else None)


def overrule(tx: Transaction, decision_id: str, rejection: CoreEvent) -> Refusal:
    """For a rejection that is found after a local approval. A decision has one review, so this is an incident."""
    review = _review(rejection)
    refusal = Refusal("rejected", f"A person rejected the call in Core's queue. {review.reason}".strip())
    status = "denied" if tx.decision(decision_id).status == "pending" else None
    tx.append(decision_id, incident(Trace(), refusal.code, refusal.reason, reviewer=review.reviewer, status=status))
    approvals.release(tx, decision_id)
    return refusal


def _review(event: CoreEvent) -> Review:
    approved, reviewer, reason = event.event_type == APPROVED, *map(event.payload.get, ("reviewer", "reason"))
    reason = label(reason)[:MAX_REASON_CHARACTERS] if isinstance(reason, str) else ""
    try:
        return review_by(reviewer if isinstance(reviewer, str) else event.actor.id, approved, reason, None)
    except BadInput:
        return Review(approved, None, reason)  # With no usable name it can reject, but not approve.
