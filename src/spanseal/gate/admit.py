"""Whether a call may run. These are pure functions, for the gate, `replay`, `policy test` and `explain` alike.

`admit` judges new, resumed, observed and host-created tool calls:

1. A call that continues a decision must be that decision's call, and the decision must still give authority.
2. No halt stops it, and it names none of the gate's own files.
3. The policy does not deny it, its arguments are sound, and it can have any warrant that it needs.
4. Its tool is pinned, if it has to be, and each limit has room.
5. If the policy asks, a new call waits. A call that continues needs the approvals that the policy demands now.

In observe mode, steps 3 to 5 only say what would have happened. `evidence/refusals.py` words each refusal.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from typing import Literal

from msgspec import Struct

from spanseal.evidence import refusals, terms
from spanseal.evidence.canonical import is_finite, label
from spanseal.evidence.clock import Clock
from spanseal.evidence.events import timestamp
from spanseal.evidence.halts import Halt
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.names import UNKNOWN_AGENT
from spanseal.evidence.payloads import APPROVAL_REQUIRED, BLOCKED, Need
from spanseal.evidence.refusals import Refusal
from spanseal.evidence.warrants import arguments_digest
from spanseal.policy.combined import Policies
from spanseal.policy.patterns import Patterns
from spanseal.policy.protocol import Limit, Ruling
from spanseal.protocol.messages import Authorize, CheckModelCall, Definition

ALWAYS_REQUIRE = "always-require"
LOCAL_SERVER = "(local)"
_NO_POLICY_OBJECTS = Ruling("allow", "none", "", "none")


class Caller(Struct, frozen=True):
    """Whose calls these are."""

    workspace_id: str = "default"
    observe: bool = False
    require_scope: bool = True  # Whether, without a policy, a call must be under a host's decision.
    # Whether it can outlive the gate, or lose an answer and ask again. Then what is open is kept in the ledger.
    is_remote: bool = False
    name: str | None = None  # Behind the gate service: the client's, and the decision that gave it its credential.
    granted_by: str | None = None
    audiences: Patterns | None = None  # The services that it gets warrants for. None for any.
    subjects: Patterns | None = None  # Those that it may act for. None for any.


class Attempt(Struct, frozen=True, kw_only=True):
    """A call, with the policy's ruling on it or the reason why there is none."""

    tool: Definition
    ruling: Ruling | Refusal
    workspace_id: str = "default"
    agent: str | None = None
    subject: str | None = None
    flaw: Refusal | None = None
    always_ask: bool = False
    mode: Literal["enforce", "observe", "ungoverned"] = "enforce"
    audiences: tuple[str, ...] = ()  # Of the warrant that it gets if it is admitted.


class Budget(Struct, frozen=True):
    """A limit as it stands. `amount` is what the call would take, and None for tokens, cost and time."""

    limit: Limit
    amount: Decimal | None
    room: Decimal | None  # None if the call lacks the run, subject or agent whose total this would be.
    frees_at: str | None = None


class State(Struct, frozen=True, kw_only=True):
    """What the ledger holds that bears on the call."""

    clock: Clock
    earlier: Decision | None = None  # The approval that it resumes, or the host's decision.
    same_arguments: bool = False
    restored_since: bool = False  # Whether the ledger may have lost later events of `earlier`.
    halts: Mapping[str, Halt] = {}
    pin: Literal["accepted", "changed", "new"] = "accepted"
    budgets: Sequence[Budget] = ()


class Allow(Struct, frozen=True):
    despite: Refusal | None = None  # What would have stopped it, had it not only been observed.


class Ask(Struct, frozen=True):
    lacking: Refusal | None = None  # For a call that has some of its approvals.


class Refuse(Struct, frozen=True):
    """What becomes of an earlier decision: it `ends`, `stands` for the right call, or `waits` for this very one."""

    refusal: Refusal
    decision: Literal["ends", "stands", "waits"] = "ends"


def unjudged(request: Authorize, policies: Policies) -> Refusal | None:
    """Why the policy is not even asked."""
    if request.names_own_file:
        return refusals.OWN_FILES
    if request.blocked_by:
        return refusals.BY_FIDES
    if request.arguments is None:
        return refusals.unreadable(label(request.flaw or "The arguments cannot be read."))
    is_lost = not (request.run.id or request.run.conversations) and policies.needs_run(label(request.tool.name))
    return refusals.NO_RUN if is_lost else None


def attempt_of(request: Authorize, caller: Caller, ruling: Ruling | Refusal | None, policies: Policies) -> Attempt:
    arguments, unscoped = request.arguments, not policies.members and request.under is None
    ungoverned = unscoped and not caller.require_scope
    flaw = refusals.unreadable(label(request.flaw)) if request.flaw else None
    if arguments and b'"$number"' in arguments.encoded and not is_finite(arguments.value):
        flaw = refusals.NOT_A_NUMBER
    if audiences := policies.settings.audiences(label(request.tool.name)):
        flaw = flaw or _unwarrantable(request, caller, audiences)
    return Attempt(
        tool=request.tool,
        ruling=ruling or (refusals.NO_POLICY if unscoped and not ungoverned else _NO_POLICY_OBJECTS),
        workspace_id=caller.workspace_id,
        agent=request.agent and label(request.agent),
        subject=request.subject,
        flaw=flaw,
        always_ask=request.always_ask and not request.approved_by_application and request.under is None,
        mode="observe" if caller.observe else "ungoverned" if ungoverned else "enforce",
        audiences=() if caller.observe or flaw else audiences,
    )


def admit(attempt: Attempt, state: State) -> Allow | Ask | Refuse:
    earlier = state.earlier
    if earlier and earlier.ended_by == refusals.ERASED:  # Else its arguments would look changed.
        return Refuse(refusals.ERASED)
    if state.restored_since:
        return Refuse(refusals.RESTORED)
    if earlier and (outcome := _mismatch(attempt, state, earlier) or standing(earlier, state.clock)):
        return outcome
    now = state.clock.now
    if halt := halted(state.halts, now, attempt.workspace_id, attempt.tool.name, attempt.agent, attempt.subject):
        return Refuse(halt, "waits" if earlier else "ends")
    if isinstance(ruling := attempt.ruling, Refusal) and (
        ruling == refusals.OWN_FILES or ruling.code == refusals.CREDENTIAL
    ):
        return Refuse(ruling)
    if isinstance(attempt.ruling, Refusal) and attempt.ruling.code == refusals.POLICY_FAILED:
        return Refuse(attempt.ruling, "stands")
    # Whoever approves a call cannot be the one it runs for, even where the decision named nobody.
    if earlier and earlier.approvals and (own := _lack(attempt, earlier, earlier.needs)):
        return Refuse(own, "stands")
    refusal = _obstacle(attempt, state) or (_unmet_demands(attempt, state, earlier) if earlier else None)
    if attempt.mode != "enforce" and (earlier is None or earlier.by_host):
        return Allow(despite=refusal)
    if refusal:
        return Refuse(refusal)
    return Ask() if asking(attempt) and not earlier else Allow()


def admit_model_call(
    request: CheckModelCall, caller: Caller, policies: Policies, budgets: Sequence[Budget]
) -> Refusal | None:
    """`budgets` are those of the limits on tokens, cost and time."""
    if not policies.members and not request.under_host and caller.require_scope:
        return refusals.MODEL_WITHOUT_POLICY
    if request.offers_hosted_tools and policies.settings.hosted_tools == "deny":
        return refusals.HOSTED_TOOL
    for budget in budgets:
        if budget.limit.measure == "cost" and not policies.settings.price_of(request.model):
            return refusals.unpriced(budget.limit.id, request.model and label(request.model))
    return over_budget(budgets)


def too_early(earlier: Decision, state: State, agent: str | None, subject: str | None) -> Refusal | None:
    """Why a session should not be resumed yet, although it can be later."""
    if outcome := standing(earlier, state.clock):
        return outcome.refusal if isinstance(outcome, Refuse) and outcome.decision == "waits" else None
    about = earlier.opening.workspace_id, str(earlier.tool), agent, earlier.header.subject or subject
    return halted(state.halts, state.clock.now, *about)


def is_superseded(earlier: Decision, attempt: Attempt) -> bool:
    """Whether the application's own approval ends a request that only the tool's own setting had raised."""
    allowed = isinstance(attempt.ruling, Ruling) and attempt.ruling.effect == "allow" and not attempt.flaw
    return allowed and earlier.is_unanswered and (earlier.ruling or {}).get("rule_id") == ALWAYS_REQUIRE


def overlooks_pin(attempt: Attempt, state: State) -> bool:
    """While calls are only observed every tool is new, and that must not hide what the rules would say."""
    return state.pin == "new" and attempt.mode == "observe" and (state.earlier is None or state.earlier.by_host)


def asking(attempt: Attempt) -> Ruling | None:
    """The ruling under which the call needs a person."""
    ruling = attempt.ruling
    if isinstance(ruling, Ruling) and ruling.effect == "allow" and attempt.always_ask:
        return replace(ruling, effect="ask", rule_id=ALWAYS_REQUIRE, reason="The tool always needs approval.")
    return ruling if isinstance(ruling, Ruling) and ruling.effect == "ask" else None


def standing(earlier: Decision, clock: Clock) -> Ask | Refuse | None:
    """None if the decision gives authority for one more call."""
    review, ruling = earlier.review, earlier.ruling or {}
    if earlier.verdict is None:
        return Refuse(refusals.NO_VERDICT)
    if earlier.verdict == BLOCKED:
        reason = str(ruling.get("reason") or "The verdict blocks this call.")
        return Refuse(refusals.by_policy(str(ruling.get("rule_id") or ruling.get("policy_id")), reason))
    if earlier.requests >= (earlier.header.max_calls or 1):
        return Refuse(refusals.USED_UP)
    if review and not review.approved:
        return Refuse(refusals.rejected(review.reason))
    if earlier.ended_by and earlier.ended_by.code in (refusals.REVOKED, refusals.UNFIT_REVIEW):
        return Refuse(earlier.ended_by)
    if earlier.terms and (lapsed := _lapse(earlier.ruled_at, earlier.terms.expires_at, clock)):
        return Refuse(lapsed, "ends" if lapsed == refusals.EXPIRED else "stands")
    if earlier.status == "denied" and not earlier.by_host:
        return Refuse(refusals.VOID)
    if earlier.verdict != APPROVAL_REQUIRED or review:
        return None
    if earlier.approvals and not earlier.by_host:
        return Ask(refusals.too_few(terms.shortfall(earlier.needs, earlier.approvals)))
    return Refuse(refusals.NOT_REVIEWED, "waits")


def halted(
    halts: Mapping[str, Halt], now: datetime, workspace_id: str, tool: str, agent: str | None, subject: str | None
) -> Refusal | None:
    if not halts:
        return None
    at, name = timestamp(now), label(tool)
    for halt_id, halt in halts.items():
        if halt.stops(at, workspace_id, name, agent, subject):
            return refusals.halted(halt_id, halt.reason)
    return None


def over_budget(budgets: Sequence[Budget]) -> Refusal | None:
    for budget in budgets:
        limit = budget.limit
        if budget.room is None:
            owner = "subject" if limit.subjects else {"run": "run", "agent": "named agent"}.get(limit.per, "subject")
            return refusals.limit_lacks(limit.id, owner)
        if not fits(budget.amount, budget.room):
            return refusals.limit_reached(limit.id, limit.reason, budget.frees_at)
    return None


def fits(amount: Decimal | None, room: Decimal) -> bool:
    return room > 0 if amount is None else amount <= room


def _unwarrantable(request: Authorize, caller: Caller, audiences: Sequence[str]) -> Refusal | None:
    for audience in audiences:
        if caller.audiences and audience not in caller.audiences:
            return refusals.beyond_credential(f"the warrant for {audience} that this call needs (`--audiences`)")
    is_exact = request.arguments and arguments_digest("", request.arguments.value)
    return None if is_exact else refusals.NOT_WARRANTABLE


def _mismatch(attempt: Attempt, state: State, earlier: Decision) -> Refuse | None:
    """Changed arguments end an approval. The rest can be a host's slip, after which the right call still runs."""
    if label(attempt.tool.name) != earlier.tool or not state.same_arguments:
        return Refuse(refusals.OTHER_CALL)
    subject = earlier.header.subject
    if attempt.subject != subject and not (earlier.by_host and subject is None):
        return Refuse(refusals.OTHER_SUBJECT, "stands")
    if earlier.by_host or earlier.terms is None:
        return None
    if earlier.action.get("server") not in (None, label(attempt.tool.server or "")):
        return Refuse(refusals.OTHER_CALL)
    if not terms.is_same_agent(earlier.agent, attempt.agent or UNKNOWN_AGENT):
        return Refuse(refusals.OTHER_AGENT, "stands")
    if earlier.terms.schema_sha256 not in (None, attempt.tool.schema_sha256):
        return Refuse(refusals.OTHER_SCHEMA, "stands")
    return None


def _obstacle(attempt: Attempt, state: State) -> Refusal | None:
    ruling = attempt.ruling
    if isinstance(ruling, Refusal):
        return ruling
    if ruling.effect == "deny":
        return refusals.by_policy(label(ruling.rule_id), label(ruling.reason))
    if attempt.flaw:
        return attempt.flaw
    if state.pin != "accepted" and not overlooks_pin(attempt, state):
        return refusals.not_pinned(label(attempt.tool.server or LOCAL_SERVER), state.pin == "changed")
    return over_budget(state.budgets)


def _unmet_demands(attempt: Attempt, state: State, earlier: Decision) -> Refusal | None:
    """The policy in force now has the last word on who may approve. A host's verdict also takes its expiry."""
    if not (ruling := asking(attempt)):
        return None
    if not earlier.approvals:
        return refusals.never_asked(label(ruling.rule_id))
    until = timestamp(datetime.fromisoformat(str(earlier.ruled_at)) + ruling.expires)
    if earlier.terms is None and (lapsed := _lapse(earlier.ruled_at, until, state.clock)):
        return lapsed
    return _lack(attempt, earlier, ruling.all_needs)


def _lapse(ruled_at: str | None, expires_at: str, clock: Clock) -> Refusal | None:
    period = datetime.fromisoformat(str(ruled_at)), datetime.fromisoformat(expires_at)
    return (
        refusals.EXPIRED if clock.is_over(*period) else refusals.DATED_AHEAD if clock.is_yet_to_come(*period) else None
    )


def _lack(attempt: Attempt, earlier: Decision, needs: Sequence[Need]) -> Refusal | None:
    return terms.lack(needs, earlier.approvals, (*earlier.parties, attempt.subject, attempt.agent))
