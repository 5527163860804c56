"""Reviews that are made in LoopGrid Core's own queue. Core does not check the reviewer's name, so it is `asserted`."""

from spanseal.approvals import reviews
from spanseal.approvals.identity import MAX_REASON_CHARACTERS, Reviewer, identified
from spanseal.errors import BadInput
from spanseal.evidence import refusals, terms
from spanseal.evidence.canonical import label
from spanseal.evidence.events import APPROVED, Event
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import Review, Trace
from spanseal.evidence.refusals import Refusal
from spanseal.ledger.state import approvals, outbox
from spanseal.ledger.transaction import Transaction
from spanseal.loopgrid.api import CoreEvent

_WHERE = "Core's queue"


def is_awaited(decision: Decision) -> bool:
    return decision.is_unanswered and decision.header.core


def adopt(tx: Transaction, decision_id: str, event: CoreEvent, *, only_if_fatal: bool = False) -> None:
    """Holds Core's review to the same terms as any other. Core takes no second one, so one that fails ends the call."""
    decision, reviewer = tx.decision(decision_id), _reviewer(event)
    if not is_awaited(decision) or outbox.has_core_review(tx.records, decision.decision_id):
        return
    if only_if_fatal and reviewer.review.approved and not _unfit(decision, reviewer.review):
        return
    outcome = reviews.record(tx, decision, reviewer, Trace())
    if isinstance(outcome, Refusal):
        reviews.end(tx, decision_id, refusals.unfit_review(_WHERE, outcome))
    # If this person gave the same answer here before, that event is not Core's, and is delivered like any other.
    is_new = isinstance(outcome, Event) and tx.decision(decision_id) != decision
    outbox.note_core_review(tx, decision.decision_id, outcome.seq if isinstance(outcome, Event) and is_new else None)


def overrule(tx: Transaction, decision_id: str, event: CoreEvent) -> Refusal | None:
    """For a review that is found only after a local approval. A decision has one review, so this is an incident."""
    decision, review = tx.decision(decision_id), _reviewer(event).review
    refusal = _unfit(decision, review) if review.approved else refusals.rejected(review.reason, f" in {_WHERE}")
    if refusal:
        status = "denied" if decision.status == "pending" else None
        tx.append(decision_id, refusal.incident(Trace(), reviewer=review.reviewer, status=status))
        approvals.release(tx, decision_id)
    return refusal


def _unfit(decision: Decision, review: Review) -> Refusal | None:
    objection = terms.objection(decision.needs, review, decision.parties)
    return objection and refusals.unfit_review(_WHERE, objection)


def _reviewer(event: CoreEvent) -> Reviewer:
    approved, reviewer, reason = event.event_type == APPROVED, *map(event.payload.get, ("reviewer", "reason"))
    reason = label(reason)[:MAX_REASON_CHARACTERS] if isinstance(reason, str) else ""
    try:
        return identified(reviewer if isinstance(reviewer, str) else event.actor.id, approved, reason, None)
    except BadInput:
        return Reviewer(Review(approved, None, reason))  # With no usable name it can reject, but not approve.
