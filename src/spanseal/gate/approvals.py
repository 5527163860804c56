"""Calls that wait for a person. The signed events decide; the `approvals` table only finds and shows them."""

import unicodedata
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from spanseal.errors import BadInput, Invalid
from spanseal.evidence.commitments import commitment
from spanseal.evidence.events import APPROVED, REJECTED, Actor, Draft, Event, timestamp
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import APPROVAL_REQUIRED, Review, Trace
from spanseal.gate.case import Refusal
from spanseal.gate.recorder import incident
from spanseal.ledger.records import Records
from spanseal.ledger.transaction import Transaction
from spanseal.policy.patterns import Patterns

EXPIRED = Refusal("expired", "The approval has expired.")
NOT_REVIEWED = Refusal(
    "not_reviewed",
    "No review is recorded. Answer with `await bridge.review(request, approved=..., reviewer=...)`, "
    "`bridge.record_human_review(...)` or `spanseal approvals approve`, then resume.",
)


def hold(tx: Transaction, decision_id: str, request: str | None, arguments: bytes | None) -> None:
    """Lets a resumed call find its decision and, if it waits, lets a reviewer see its arguments."""
    terms = tx.decision(decision_id).terms
    hidden = tx.secret.encrypt(decision_id, arguments) if terms and arguments else None
    row = (decision_id, request, terms.expires_at if terms else None, hidden)
    tx.database.run("INSERT INTO approvals VALUES (?, ?, ?, ?)", *row)


def release(tx: Transaction, decision_id: str) -> None:
    tx.database.run("UPDATE approvals SET expires_at = NULL, arguments = NULL WHERE decision_id = ?", decision_id)


def find(tx: Transaction, workspace_id: str, decision_id: str | None, request: str | None) -> str | None:
    """The decision that asked about a call."""
    claimed = decision_id if decision_id and decision_id.isascii() and decision_id.isprintable() else None
    row = tx.database.one("SELECT decision_id FROM approvals WHERE decision_id = ?", claimed) or tx.database.one(
        "SELECT decision_id FROM approvals WHERE request = ? ORDER BY decision_id DESC", request
    )
    return row[0] if row and tx.decision(row[0]).opening.workspace_id == workspace_id else None


def waiting(records: Records) -> list[tuple[str, str]]:
    """The id and expiry of each unanswered call, soonest to expire first."""
    query = "SELECT decision_id, expires_at FROM approvals WHERE expires_at > ? AND arguments IS NOT NULL"
    return [(row[0], row[1]) for row in records.database.run(f"{query} ORDER BY expires_at", timestamp())]


def held_arguments(tx: Transaction, decision_id: str) -> bytes | None:
    """Their canonical encoding, checked against the signed commitment. None once the call is answered."""
    decision = tx.decision(decision_id)
    row = tx.database.one("SELECT arguments FROM approvals WHERE decision_id = ?", decision.decision_id)
    if not row or row[0] is None:
        return None
    arguments = tx.secret.decrypt(decision.decision_id, row[0])
    if not has_arguments(tx, decision, arguments):
        raise Invalid(f"The arguments held for {decision_id} are not the ones that were signed.")
    return arguments


def has_arguments(tx: Transaction, decision: Decision, encoded: bytes | None) -> bool:
    salt = tx.salts(decision.decision_id).salt(decision.opening.event_id, "arguments")
    return encoded is not None and commitment(salt, encoded) == decision.action.get("arguments_commitment")


def is_expired(decision: Decision) -> bool:
    return decision.terms is not None and decision.terms.expires_at <= timestamp()


def is_unanswered(decision: Decision) -> bool:
    return decision.verdict == APPROVAL_REQUIRED and decision.review is None and decision.status == "pending"


def record_review(tx: Transaction, decision_id: str, review: Review, trace: Trace) -> Event | Refusal | None:
    """The review's event, or why it was not accepted, or None if this same answer is already recorded."""
    decision = tx.decision(decision_id)
    if decision.verdict != APPROVAL_REQUIRED:
        raise BadInput(f"A review is expected only after the verdict {APPROVAL_REQUIRED}; {decision_id} has none.")
    if earlier := decision.review:
        if (earlier.reviewer, earlier.approved) == (review.reviewer, review.approved):
            return None
        answer = "approved" if earlier.approved else "rejected"
        raise BadInput(f"{decision_id} was already {answer} by {earlier.reviewer or 'the host'}.")
    if is_expired(decision):
        _expire(tx, decision)
        return EXPIRED
    if decision.status != "pending":
        raise BadInput(f"{decision_id} no longer waits for a review: it is {decision.status}.")
    terms = decision.terms
    if refusal := objection(decision, review, terms.reviewers if terms else (), terms.issuer if terms else None):
        tx.append(decision_id, incident(trace, refusal.code, refusal.reason, reviewer=review.reviewer))
        return refusal
    actor = Actor("human", review.reviewer or "unnamed")
    payload = trace.payload() | msgspec.structs.asdict(review)
    event = tx.append(decision_id, Draft(APPROVED if review.approved else REJECTED, actor, payload))
    tx.database.run("UPDATE approvals SET arguments = NULL WHERE decision_id = ?", decision.decision_id)
    if not review.approved:
        release(tx, decision.decision_id)
    return event


def objection(
    decision: Decision, review: Review, reviewers: Iterable[Iterable[str]], issuer: str | None
) -> Refusal | None:
    """Why this person cannot give this answer."""
    own_call = _folded(review.reviewer) in (_folded(decision.header.subject), _folded(decision.agent))
    if not review.approved and (own_call or review.reviewer is None):
        return None  # The host, and whoever a call is for, can always call it off.
    if own_call or review.reviewer is None:
        return Refusal("own_call", "Nobody can approve their own call.")
    if not all(review.reviewer in Patterns(patterns) for patterns in reviewers):
        return Refusal("not_a_reviewer", "The rule does not list this reviewer.")
    if issuer and review.issuer != issuer:
        return Refusal("not_verified", f"The rule needs a reviewer with a token from {issuer}.")
    return None


def withdraw(tx: Transaction, decision_id: str, trace: Trace) -> None:
    """The host answered the framework with a rejection, whatever it did or did not record."""
    decision = tx.decision(decision_id)
    if decision.status != "pending" or decision.verdict != APPROVAL_REQUIRED:
        return
    if decision.review is None:
        record_review(tx, decision_id, Review(False, None), trace)
    else:
        tx.append(decision_id, incident(trace, "withdrawn", "The host rejected the approved call.", status="denied"))
        release(tx, decision_id)


def supersede(tx: Transaction, decision_id: str) -> bool:
    """Ends a request that only the tool's own setting raised, once the application has answered it."""
    decision = tx.decision(decision_id)
    if not is_unanswered(decision) or (decision.ruling or {}).get("rule_id") != "always-require":
        return False
    reason = "The application approved the call itself, so it has a decision of its own."
    tx.append(decision_id, incident(Trace(), "superseded", reason, status="denied"))
    release(tx, decision_id)
    return True


def sweep(tx: Transaction) -> None:
    """Ends the approvals whose time is up."""
    for (decision_id,) in tx.database.run("SELECT decision_id FROM approvals WHERE expires_at <= ?", timestamp()):
        release(tx, decision_id)
        # One altered decision, or one under a key that this machine lacks, must not hold up the rest.
        with suppress(Invalid, BadInput):
            if tx.can_extend(decision_id) and is_expired(decision := tx.decision(decision_id)):
                _expire(tx, decision)


def _expire(tx: Transaction, decision: Decision) -> None:
    if decision.status == "pending":
        tx.append(decision.decision_id, incident(Trace(), EXPIRED.code, EXPIRED.reason, status="denied"))
    release(tx, decision.decision_id)


def _folded(name: str | None) -> str | None:
    return unicodedata.normalize("NFKC", name).strip().casefold() if name else None
