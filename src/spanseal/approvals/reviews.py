"""The one path by which an answer enters the ledger, whether a host, the command line, the inbox or a mirror brings it.

Each function is part of a job for the writer.
"""

import logging
import re
from contextlib import suppress
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from spanseal.approvals.identity import Reviewer
from spanseal.errors import BadInput, Invalid
from spanseal.evidence import refusals, terms
from spanseal.evidence.canonical import decode
from spanseal.evidence.events import APPROVED, INCIDENT, REJECTED, Actor, Draft, Event
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import APPROVAL_REQUIRED, PARTIAL_APPROVAL, Review, Trace, is_partial_approval
from spanseal.evidence.refusals import Refusal
from spanseal.evidence.states import state_of
from spanseal.ledger.state import approvals
from spanseal.ledger.transaction import Transaction
from spanseal.policy.conditions import OF_A_REVIEWER, Bound, Condition, Unevaluable, on_another_disk, variables
from spanseal.policy.protocol import Call

THE_HOST = Reviewer(Review(False, None))
_CLAIM_READ = re.compile(r"""\breviewer\s*(?:\.\s*(\w+)\b(?!\s*\()|\[\s*['"]([^'"]+)['"]\s*\])""")

log = logging.getLogger("spanseal")


def in_workspace(tx: Transaction, decision_id: str, workspace_id: str | None) -> Decision:
    """A bridge acts only in its own workspace. The command line, which passes None, has none."""
    decision = tx.decision(decision_id)
    if workspace_id not in (None, decision.opening.workspace_id):
        raise BadInput(f"{decision_id} belongs to another workspace.")
    return decision


def record(tx: Transaction, decision: Decision, reviewer: Reviewer, trace: Trace) -> Event | Refusal:
    """The event that holds the answer, or why it was not accepted. An answer that is given twice is recorded once."""
    decision_id, now = decision.decision_id, tx.now
    if decision.verdict != APPROVAL_REQUIRED:
        raise BadInput(f"A review is expected only after the verdict {APPROVAL_REQUIRED}; {decision_id} has none.")
    review = weighed(tx, decision, reviewer)
    if decision.is_revoked:
        raise BadInput(f"The approval of {decision_id} was revoked.")
    if repeated := _given_before(tx, decision, review, now):
        return repeated
    if earlier := decision.review:
        answer = "approved" if earlier.approved else "rejected"
        raise BadInput(f"{decision_id} was already {answer} by {earlier.reviewer or 'the host'}.")
    if decision.is_expired(now):
        end(tx, decision_id, refusals.EXPIRED)
        return refusals.EXPIRED
    if decision.status != "pending":
        cause = f" {decision.ended_by.reason}" if decision.ended_by else ""
        raise BadInput(f"{decision_id} no longer waits for a review: it is {decision.status}.{cause}")
    if refusal := _objection(tx, decision, review, trace):
        return refusal
    actor = Actor("human", review.reviewer or "unnamed")
    payload = trace.payload(met=list(review.met) or None) | {key: getattr(review, key) for key in _ALWAYS_SIGNED}
    if review.approved and terms.shortfall(decision.needs, (*decision.approvals, review)):
        # LoopGrid's lifecycle has one review, so only the last approval can be `human_approved`.
        return tx.append(decision_id, Draft(INCIDENT, actor, payload | {"code": PARTIAL_APPROVAL}, occurred_at=now))
    if not review.approved:
        approvals.release(tx, decision_id)
    return tx.append(decision_id, Draft(APPROVED if review.approved else REJECTED, actor, payload, occurred_at=now))


def revoke(tx: Transaction, decision: Decision, reviewer: Reviewer, trace: Trace) -> Event | Refusal:
    """Takes back an approval that has not been used. For a call that still waits, that is a rejection."""
    decision_id = decision.decision_id
    if not (decision.review and decision.review.approved):
        return record(tx, decision, reviewer, trace)
    if decision.is_revoked:
        return revocation(tx, decision)
    if state_of(decision, tx.now, {}).approval == "expired":
        end(tx, decision_id, refusals.EXPIRED)
        return refusals.EXPIRED
    if decision.requests or decision.status != "pending":
        raise BadInput(f"The approval of {decision_id} {'was used' if decision.requests else 'has ended'} already.")
    review = weighed(tx, decision, reviewer)
    # Whoever approved can revoke, even if they have stopped meeting a condition.
    if not terms.is_among(review, decision.approvals) and (refusal := _objection(tx, decision, review, trace)):
        return refusal
    approvals.release(tx, decision_id)
    named = {"reviewer": review.reviewer, "assurance": review.assurance, "issuer": review.issuer}
    return tx.append(decision_id, refusals.revoked(review.reason).incident(trace, status="denied", **named))


def revocation(tx: Transaction, decision: Decision) -> Event:
    events = (event for event in tx.events(decision.decision_id) if event.body.event_type == INCIDENT)
    return next(event for event in events if event.body.payload.get("code") == refusals.REVOKED)


def withdraw(tx: Transaction, decision: Decision) -> None:
    """The host answered its framework with a rejection, whatever it did or did not record."""
    if decision.is_unanswered:
        record(tx, decision, THE_HOST, Trace())
    elif decision.verdict == APPROVAL_REQUIRED:
        end(tx, decision.decision_id, refusals.WITHDRAWN)


def end(tx: Transaction, decision_id: str, refusal: Refusal) -> None:
    """Ends a call that has not started, even if it was approved a moment ago."""
    if tx.decision(decision_id).status == "pending":
        tx.append(decision_id, refusal.incident(Trace(), status="denied"))
    approvals.release(tx, decision_id)


def sweep(tx: Transaction, now: str, most: int) -> int:
    """Ends the approvals whose time is up."""
    overdue = approvals.overdue(tx, now, most)
    for decision_id in overdue:
        approvals.release(tx, decision_id)
        # One altered decision, or one under a key that this machine lacks, must not hold up the rest.
        with suppress(Invalid, BadInput):
            if tx.can_extend(decision_id) and tx.decision(decision_id).is_expired(now):
                end(tx, decision_id, refusals.EXPIRED)
    return len(overdue)


def weighed(tx: Transaction, decision: Decision, reviewer: Reviewer) -> Review:
    """The review, with the conditions of the signed terms that the reviewer's token meets."""
    conditions = dict.fromkeys(need.when for need in decision.needs if need.when)
    if not conditions or reviewer.claims is None:
        return reviewer.review
    held, arguments = approvals.circumstances(tx, decision.decision_id), approvals.arguments(tx, decision)
    call = Call(
        str(decision.tool),
        {},
        decision.header.subject,
        decision.agent,
        client=decision.header.client or "",
        server=decision.action.get("server", ""),
        **msgspec.structs.asdict(held),
    )
    # What is no longer held must not read as empty, or `!has(claims.tenant)` would let anyone in once a call has ended.
    gone = held.__struct_fields__ if arguments is None and held == approvals.Circumstances() else ()
    bound = variables(call, OF_A_REVIEWER - {*gone}, reviewer=reviewer.claims, args=arguments and decode(arguments))
    with on_another_disk({} if decision.header.client else None):
        return replace(reviewer.review, met=tuple(source for source in conditions if _holds(source, bound, reviewer)))


_ALWAYS_SIGNED = ("approved", "reviewer", "reason", "assurance", "issuer")
_condition = lru_cache(maxsize=256)(Condition)


def _holds(source: str, bound: Bound, reviewer: Reviewer) -> bool:
    try:
        return _condition(source, OF_A_REVIEWER).holds(bound)
    except (Unevaluable, BadInput):
        read = {field or index for field, index in _CLAIM_READ.findall(source)}
        for claim in sorted(read - reviewer.missed - set(reviewer.claims or ())):
            reviewer.missed.add(claim)
            log.warning(
                "The provider gave no `%s` claim for %s, and a `reviewer_when` reads it. "
                "Have the provider send it, and name its scope in the policy's `identity.scopes`.",
                claim,
                reviewer.review.reviewer,
            )
        return False


def _objection(tx: Transaction, decision: Decision, review: Review, trace: Trace) -> Refusal | None:
    if refusal := terms.objection(decision.needs, review, decision.parties):
        tx.append(decision.decision_id, refusal.incident(trace, reviewer=review.reviewer))
    return refusal


def _given_before(tx: Transaction, decision: Decision, review: Review, now: str) -> Event | None:
    """While a call waits, the same person counts anew only if they now prove more."""
    # Once the call has ended without enough approvals, one of the few is no answer to repeat.
    stands = decision.review.approved if decision.review else decision.is_unanswered and not decision.is_expired(now)
    for event in tx.events(decision.decision_id):
        body = event.body
        if body.event_type in (APPROVED, REJECTED) or (stands and is_partial_approval(body)):
            given = msgspec.convert(body.payload, Review)
            adds = decision.is_unanswered and (given.issuer, given.met) != (review.issuer, review.met)
            if (given.reviewer, given.approved) == (review.reviewer, review.approved) and not adds:
                return event
    return None
