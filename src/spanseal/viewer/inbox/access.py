"""What a signed-in person may see of a call, and do about it. Each function is a job for the ledger's writer."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from spanseal.approvals import reviews
from spanseal.approvals.desk import describe
from spanseal.approvals.identity import Reviewer
from spanseal.errors import BadInput, Invalid
from spanseal.evidence import refusals, terms
from spanseal.evidence.events import APPROVED, INCIDENT, REJECTED, Body
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import Need, Review, is_partial_approval
from spanseal.evidence.states import ApprovalStatus
from spanseal.ledger.keyring import MissingKey
from spanseal.ledger.state import approvals
from spanseal.ledger.transaction import Transaction
from spanseal.protocol.messages import Approval

MAX_RECENT_ANSWERS = 20
SEARCHED_CALLS = 1000  # Writers wait while these are searched for a person's answers.


class Share(NamedTuple):
    """One of several rules that each count their own approvals."""

    need: Need
    missing: int
    is_yours: bool


class Given(NamedTuple):
    """An answer that a person gave."""

    kind: Literal["Approved", "Rejected", "Taken back"]
    review: Review
    at: datetime
    is_yours: bool


@dataclass(frozen=True)
class Case:
    """A call that is this person's to answer, or was."""

    call: Approval
    subject_name: str | None  # The `name` among the subject's claims, since an id may mean nothing to a person.
    asked_at: datetime
    answers: tuple[Given, ...]
    has_approved: bool
    may_approve: bool
    shares: tuple[Share, ...]


def case_for(tx: Transaction, decision: Decision, reviewer: Reviewer) -> Case | None:
    if decision.by_host or decision.terms is None:  # No arguments are held for a host's own decision.
        return None
    review = reviews.weighed(tx, decision, reviewer)
    answers = tuple(_answers(tx, decision, review))
    answered = any(each.is_yours for each in answers) and not decision.is_unanswered
    if not answered and not terms.is_reviewer(_open_to(reviewer, decision), review, decision.parties):
        return None
    call, name = describe(tx, decision), approvals.circumstances(tx, decision.decision_id).claims.get("name")
    adds = call.status == "waiting" and terms.helps(decision.needs, decision.approvals, review)
    return Case(
        call,
        name if isinstance(name, str) else None,
        datetime.fromisoformat(decision.opening.occurred_at),
        answers,
        terms.is_among(review, decision.approvals),
        adds and call.arguments is not None and not terms.objection(decision.needs, review, decision.parties),
        _shares(decision, review),
    )


def bare_status(tx: Transaction, decision: Decision, reviewer: Reviewer) -> ApprovalStatus | None:
    """For a person whom only a rule's condition could have left out. Once a call has ended, what that read is gone."""
    if decision.by_host or decision.terms is None or decision.is_unanswered:
        return None
    hoping = replace(reviewer.review, met=tuple(need.when for need in decision.needs if need.when))
    could_be = terms.is_reviewer(_open_to(reviewer, decision), hoping, decision.parties)
    return describe(tx, decision).status if could_be else None


def is_for_nobody(decision: Decision, reviewer: Reviewer) -> bool:
    """Whether the call waits, and no rule says who may answer it here."""
    return decision.is_unanswered and not _open_to(reviewer, decision)


def _open_to(reviewer: Reviewer, decision: Decision) -> list[Need]:
    """The needs by which a person can come to see the call. To be able to sign in is not enough."""
    is_strict = reviewer.claims is not None and decision.terms is not None and decision.terms.listed_only
    return [need for need in decision.needs if need.says_who or not is_strict]


def answered_lately(tx: Transaction, reviewer: Reviewer, workspace_id: str | None) -> list[Case]:
    """The latest calls that this person answered and that no longer wait, newest answer first."""
    me, named = terms.person(reviewer.review.reviewer), approvals.with_reviewers(tx.records, SEARCHED_CALLS)
    mine = (body for body in named if terms.person(str(body.payload.get("reviewer"))) == me and _kind(body))
    cases: list[Case] = []
    for decision_id in dict.fromkeys(body.decision_id for body in mine if workspace_id in (None, body.workspace_id)):
        with suppress(Invalid, BadInput, MissingKey):  # Its own page says what is wrong with it.
            case = case_for(tx, tx.decision(decision_id), reviewer)
            cases += [case] if case and case.call.status != "waiting" else []
        if len(cases) == MAX_RECENT_ANSWERS:
            break
    return cases


def _answers(tx: Transaction, decision: Decision, mine: Review) -> Iterator[Given]:
    for event in tx.events(decision.decision_id) if decision.approvals or decision.review else ():
        if kind := _kind(body := event.body):
            review = msgspec.convert({"reviewer": None, "approved": False} | body.payload, Review)
            if kind == "Taken back":
                review = replace(review, reason=review.reason.removeprefix(refusals.revoked("").reason).strip())
            yield Given(kind, review, datetime.fromisoformat(body.occurred_at), terms.is_among(mine, [review]))


def _kind(body: Body) -> Literal["Approved", "Rejected", "Taken back"] | None:
    if body.event_type == APPROVED or is_partial_approval(body):
        return "Approved"
    if body.event_type == REJECTED:
        return "Rejected"
    # A later attempt to run the call is refused under the same code, but has no status.
    is_revocation = body.event_type == INCIDENT and body.payload.get("code") == refusals.REVOKED
    return "Taken back" if is_revocation and "status" in body.payload else None


def _shares(decision: Decision, review: Review) -> tuple[Share, ...]:
    """Of rules that accept the same people, only the one that needs the most."""
    by_count = sorted(decision.needs, key=lambda need: need.count or 1)
    most = {replace(need, count=None): need for need in by_count}
    needs, given = [need for need in dict.fromkeys(decision.needs) if need in most.values()], decision.approvals
    if len(needs) < 2 or not any(need.count for need in decision.needs):
        return ()
    return tuple(Share(need, terms.shortfall([need], given), terms.helps([need], given, review)) for need in needs)
