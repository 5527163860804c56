"""How a decision stands. Every page, command and report asks `state_of`, so that they cannot disagree.

A decision's own events do not settle that: the clock, a halt or an erasure can change it without adding one.
"""

import re
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from spanseal.evidence import refusals
from spanseal.evidence.canonical import Json
from spanseal.evidence.halts import Halt
from spanseal.evidence.lifecycle import STATUSES, Decision
from spanseal.evidence.payloads import APPROVAL_REQUIRED, BLOCKED, Review
from spanseal.evidence.refusals import Refusal

ApprovalStatus = Literal["waiting", "approved", "rejected", "revoked", "expired", "used", "ended"]

# The words that say more than a status does, each with the statuses that the index can hold for it.
FINER_WORDS = {
    "approved": ("pending",),
    "halted": ("pending",),
    "expired": ("pending", "denied"),
    "revoked": ("denied",),
    **dict.fromkeys(("in force", "lifted", "ended"), ("completed",)),
}
WORDS = (*STATUSES, *FINER_WORDS)

# A refusal names its halt only in its signed reason.
_HALT_IN_A_REASON = re.compile(re.escape(refusals.halted("ID", "").reason).replace("ID", r"(dec_\w+)"))


class State(Struct, frozen=True, kw_only=True):
    word: str  # One of `WORDS`.
    status: str  # One of `STATUSES`: the signed one, or the one that a sweep of expired approvals would sign.
    approval: ApprovalStatus | None = None  # Only for a call that asked.
    answer: Review | None = None  # The last word of a person: the revocation, the rejection or the last approval.
    cause: Refusal | None = None  # What ended it before its tool started, other than its verdict or a rejection.
    halt_id: str | None = None  # The halt that denied it, that stands in its way now, or that it lifts.
    lifted_by: str | None = None  # For a halt: the decision that lifted it.
    erased: bool = False

    def fields(self) -> Json:
        """As every command's JSON has them."""
        return {"status": self.status, "state": self.word, "halt": self.halt_id, "erased": self.erased}


def state_of(
    decision: Decision, now: str, halts: Mapping[str, Halt], *, lifted_by: str | None = None, erased: bool = False
) -> State:
    """`halts` are those that nobody has lifted, by id. They are read only for a call whose status is `pending`."""
    status, cause = decision.status, decision.ended_by
    if halt := decision.halt:
        word = "lifted" if lifted_by else "ended" if halt.is_over(now) else "in force"
        return State(word=word, status=status, lifted_by=lifted_by)
    if decision.header.kind == "halt":
        return State(word=status, status=status, halt_id=str(decision.action.get("lifts")))
    if status == "pending" and decision.is_expired(now):
        status, cause = "denied", refusals.EXPIRED
    halt_id = _standing_in_the_way(decision, now, halts) if status == "pending" else _denied_by(decision)
    if status == "pending":
        word = status if decision.is_unanswered else "halted" if halt_id else "approved" if decision.review else status
    elif status == "denied" and cause and cause.code in (refusals.EXPIRED.code, refusals.REVOKED):
        word = cause.code
    else:
        word = status
    return State(
        word=word,
        status=status,
        approval=_approval(decision, cause) if decision.verdict == APPROVAL_REQUIRED else None,
        answer=decision.revocation or decision.review,
        cause=cause,
        halt_id=halt_id,
        erased=erased,
    )


def halt_behind(refusal: Json) -> str | None:
    """The halt's id, if one caused this verdict or incident."""
    named = _HALT_IN_A_REASON.match(f"{refusal.get('reason')} ") if refusal.get("rule_id") == "halt" else None
    return named[1] if named else None


def _approval(decision: Decision, cause: Refusal | None) -> ApprovalStatus:
    if decision.requests:
        return "used"
    if decision.status == "rejected":
        return "rejected"
    if decision.is_revoked:
        return "revoked"
    if cause:
        return "expired" if cause.code == refusals.EXPIRED.code else "ended"
    return "approved" if decision.review else "waiting"


def _standing_in_the_way(call: Decision, now: str, halts: Mapping[str, Halt]) -> str | None:
    about = (now, call.opening.workspace_id, str(call.tool), call.agent, call.header.subject)
    return next((halt_id for halt_id, halt in halts.items() if halt.stops(*about)), None)


def _denied_by(call: Decision) -> str | None:
    if call.ended_by:
        return halt_behind(asdict(call.ended_by))
    return halt_behind(call.ruling) if call.ruling and call.verdict == BLOCKED else None
