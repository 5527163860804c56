"""What a signed-in person may see of a call, and do about it. Each function is a job for the ledger's writer."""

from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from spanseal.approvals import reviews
from spanseal.approvals.desk import Approval, Status, describe
from spanseal.approvals.identity import Reviewer
from spanseal.evidence import terms
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import Need, Review
from spanseal.ledger.state import approvals
from spanseal.ledger.transaction import Transaction


class Share(NamedTuple):
    """One of several rules that each count their own approvals."""

    need: Need
    missing: int
    is_yours: bool


@dataclass(frozen=True)
class Case:
    """A call that is this person's to answer, or was."""

    call: Approval
    subject_name: str | None  # The `name` among the subject's claims, since an id may mean nothing to a person.
    approvals: tuple[Review, ...]
    has_approved: bool
    may_approve: bool
    shares: tuple[Share, ...]


def case_for(tx: Transaction, decision: Decision, reviewer: Reviewer) -> Case | None:
    if decision.by_host or decision.terms is None:  # No arguments are held for a host's own decision.
        return None
    review = reviews.weighed(tx, decision, reviewer)
    answered = terms.is_among(review, [*decision.approvals, *filter(None, [decision.review])])
    if not terms.is_reviewer(decision.needs, review, decision.parties) and (decision.is_unanswered or not answered):
        return None
    call, name = describe(tx, decision), approvals.circumstances(tx, decision.decision_id).claims.get("name")
    has_approved = terms.is_among(review, decision.approvals)
    adds = terms.helps(decision.needs, decision.approvals, review)
    may_approve = call.arguments is not None and adds and not terms.objection(decision.needs, review, decision.parties)
    name, shares = name if isinstance(name, str) else None, _shares(decision, review)
    return Case(call, name, decision.approvals, has_approved, may_approve, shares)


def bare_status(tx: Transaction, decision: Decision, reviewer: Reviewer) -> Status | None:
    """For a person whom only a rule's condition could have left out. Once a call has ended, what that read is gone."""
    if decision.by_host or decision.terms is None or decision.is_unanswered:
        return None
    hoping = replace(reviewer.review, met=tuple(need.when for need in decision.needs if need.when))
    return describe(tx, decision).status if terms.is_reviewer(decision.needs, hoping, decision.parties) else None


def _shares(decision: Decision, review: Review) -> tuple[Share, ...]:
    needs, given = dict.fromkeys(decision.needs), decision.approvals
    if len(needs) < 2 or not any(need.count for need in needs):
        return ()
    return tuple(Share(need, terms.shortfall([need], given), terms.helps([need], given, review)) for need in needs)
