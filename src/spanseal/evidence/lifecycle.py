"""What may follow what in a decision. The writer and every verifier use this one table."""

from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from spanseal.errors import BadInput, Invalid
from spanseal.evidence import events as ev
from spanseal.evidence import refusals, terms
from spanseal.evidence.canonical import Json
from spanseal.evidence.events import Body, Draft, timestamp
from spanseal.evidence.halts import Halt
from spanseal.evidence.payloads import (
    ABANDONED,
    ALLOWED,
    APPROVAL_REQUIRED,
    BLOCKED,
    KINDS,
    NEWEST_FORMAT,
    PARTIAL_APPROVAL,
    Closing,
    Header,
    Need,
    Review,
    Terms,
    is_ours,
    trace_id_of,
)
from spanseal.evidence.refusals import Refusal

STATUSES = (
    *("open", "completed", ABANDONED, "pending", "denied", "rejected", "started"),
    *("executed", "failed", "paused", "unknown", "skipped", "ungoverned"),
)
# Stands for the verdict in a Core bundle whose payloads are withheld.
HIDDEN = "hidden"

# The first release read the clock once to check an expiry, and again to date the event.
_LATE_DATING = timedelta(seconds=1)

_REVIEWS = (ev.APPROVED, ev.REJECTED)
_EXECUTIONS = (ev.EXECUTED, ev.RESULT, "mcp_tool_result")
_TOOL_EVENTS = (ev.REQUESTED, "mcp_tool_requested", *_EXECUTIONS)
_CORE_ONLY = (
    *(ev.ADJUDICATED, "mcp_tool_requested", "mcp_tool_result"),
    *("replay_executed", "checkpoint_created", "payload_erased"),
)


class Impossible(Invalid, ValueError):
    """An event cannot follow the ones before it. `code` names the rule, as Core does where it has one."""

    def __init__(self, problem: str, code: str = "malformed") -> None:
        super().__init__(problem)
        self.code = code


class Progress(Struct, frozen=True, gc=False, kw_only=True):
    """How far a decision has come, as LoopGrid sees it."""

    verdict: str | None = None
    last_review: str | None = None  # An event type.
    has_model_call: bool = False
    has_execution: bool = False
    has_outcome: bool = False


class Decision(Progress, frozen=True, gc=False, kw_only=True):
    """What the events of one of spanseal's decisions add up to."""

    opening: Body
    header: Header
    status: str
    ruling: Json | None = None  # The verdict's payload.
    ruled_at: str | None = None
    terms: Terms | None = None
    review: Review | None = None  # The rejection, or the approval that made them enough.
    approvals: tuple[Review, ...] = ()
    revocation: Review | None = None  # Who took the approval back.
    ended_by: Refusal | None = None  # What ended it before its tool started, other than the verdict or the review.
    warnings: tuple[str, ...] = ()  # What an auditor should know. Each follows the name of the call.
    requests: int = 0
    open_requests: int = 0
    closing: Closing | None = None
    started_at: str | None = None  # When it was first cleared to run.
    outcome: Json | None = None  # The latest that the host reported.
    incidents: tuple[str, ...] = ()  # The code of each kind of refusal that it met.

    @property
    def decision_id(self) -> str:
        return self.opening.decision_id

    @property
    def action(self) -> Json:
        action: Json = self.opening.payload["proposed_action"]
        return action

    @property
    def tool(self) -> str | None:
        return self.action.get("tool")

    @property
    def agent(self) -> str:
        return str(self.opening.payload["agent"]["id"])

    @property
    def trace_id(self) -> str | None:
        return trace_id_of(self.opening)

    @property
    def by_host(self) -> bool:
        return self.header.max_calls is not None

    @property
    def enforced(self) -> bool:
        return self.header.would_have is None and self.header.ungoverned is None

    @property
    def needs(self) -> tuple[Need, ...]:
        return self.terms.all_needs if self.terms else (Need(),)

    @property
    def parties(self) -> tuple[str | None, ...]:
        """Those whose own call it is."""
        return self.header.subject, self.agent

    @property
    def is_unanswered(self) -> bool:
        return self.verdict == APPROVAL_REQUIRED and self.review is None and self.status == "pending"

    @property
    def is_revoked(self) -> bool:
        return self.ended_by is not None and self.ended_by.code == refusals.REVOKED

    @property
    def halt(self) -> Halt | None:
        """None for any other decision, such as one that lifts a halt."""
        return msgspec.convert(self.action, Halt) if self.header.kind == "halt" and "lifts" not in self.action else None

    def is_expired(self, now: str) -> bool:
        return self.terms is not None and self.terms.expires_at <= now


class _Rule(NamedTuple):
    code: str
    event_types: tuple[str, ...]
    broken: Callable[..., bool]
    meaning: str


def _is_blocked(so_far: Progress) -> bool:
    return so_far.verdict in (BLOCKED, "block")


def _lacks_execution(so_far: Progress) -> bool:
    stopped = _is_blocked(so_far) or so_far.last_review == ev.REJECTED
    return so_far.verdict not in (None, HIDDEN) and not stopped and not so_far.has_execution


# fmt: off
# LoopGrid Core's rules, in its order and under its codes. They bind every decision.
_LOOPGRID_RULES = (
    _Rule("decision_already_created", (ev.CREATED,), lambda d: True, "the decision already began"),
    _Rule("policy_already_evaluated", (ev.POLICY_EVALUATED,), lambda d: d.verdict is not None,
          "the decision already has a verdict"),
    _Rule("review_without_policy", _REVIEWS, lambda d: d.verdict is None, "there is no verdict to review"),
    _Rule("review_not_required", _REVIEWS, lambda d: d.verdict not in (APPROVAL_REQUIRED, HIDDEN),
          "the verdict does not ask for a review"),
    _Rule("review_already_recorded", _REVIEWS, lambda d: d.last_review in _REVIEWS,
          "the decision was already reviewed"),
    _Rule("action_blocked", _TOOL_EVENTS, _is_blocked, "the call was blocked"),
    _Rule("approval_required", _TOOL_EVENTS,
          lambda d: d.verdict == APPROVAL_REQUIRED and d.last_review != ev.APPROVED, "nobody approved the call"),
    _Rule("action_rejected", _TOOL_EVENTS, lambda d: d.last_review == ev.REJECTED, "the call was rejected"),
    _Rule("approval_required", (ev.OUTCOME,), lambda d: d.verdict == APPROVAL_REQUIRED and not d.last_review,
          "the call still waits for a review"),
    _Rule("execution_missing", (ev.OUTCOME,), _lacks_execution, "the call did not run"),
)
# What spanseal's own decisions promise on top.
_OWN_RULES = (
    _Rule("foreign_event", _CORE_ONLY, lambda d: True, "spanseal writes no such event"),
    _Rule("not_a_call", (ev.POLICY_EVALUATED, *_TOOL_EVENTS), lambda d: d.header.kind != "tool",
          "the decision is not a tool call"),
    _Rule("not_a_run", (ev.CLOSED,), lambda d: d.header.kind != "run", "the decision is not a run"),
    _Rule("run_closed", (ev.MODEL_COMPLETED, ev.CLOSED), lambda d: d.closing is not None, "the run has ended"),
    _Rule("not_enforced", (ev.POLICY_EVALUATED,), lambda d: not d.enforced, "the call was only observed"),
    _Rule("verdict_missing", _TOOL_EVENTS, lambda d: d.enforced and d.verdict is None, "there is no verdict"),
    _Rule("already_used", (ev.REQUESTED,), lambda d: d.requests >= (d.header.max_calls or 1),
          "the decision has been used up"),
    _Rule("decision_void", (ev.REQUESTED, *_REVIEWS), lambda d: d.status == "denied" and not d.by_host,
          "the call was refused"),
    _Rule("revoked", (ev.REQUESTED,), lambda d: d.is_revoked, "the approval was revoked"),
    # A result may still arrive for a call that was given up as unknown.
    _Rule("request_missing", _EXECUTIONS,
          lambda d: not d.open_requests and d.status != "unknown" and (d.has_execution or not d.header.ungoverned),
          "no call is under way"),
    _Rule("execution_missing", (ev.OUTCOME,), lambda d: d.status == "pending", "the call did not run"),
)
# fmt: on
_EVENT_TYPES = (
    *(ev.CREATED, ev.MODEL_COMPLETED, ev.POLICY_EVALUATED, ev.OUTCOME, ev.INCIDENT, ev.CLOSED),
    *(*_REVIEWS, *_TOOL_EVENTS, *_CORE_ONLY),
)


def _by_type(rules: tuple[_Rule, ...]) -> dict[str, list[_Rule]]:
    return {name: [rule for rule in rules if name in rule.event_types] for name in _EVENT_TYPES}


_FOR_LOOPGRID, _FOR_OURS = _by_type(_LOOPGRID_RULES), _by_type(_LOOPGRID_RULES + _OWN_RULES)


class _Action(Struct):
    tool: str | None = None


class _Agent(Struct):
    id: str


class _Metadata(Struct):
    spanseal: Header


class _Opening(Struct):
    agent: _Agent
    proposed_action: _Action
    metadata: _Metadata


def begin(opening: Body) -> Decision:
    """The state after the first event of one of spanseal's decisions."""
    require_opening(opening)
    foreign = f"The first event of {opening.decision_id} is not one that spanseal writes."
    if not is_ours(opening):
        raise Impossible(foreign)
    match opening.payload["metadata"]["spanseal"]:
        case {"format": int(version)} if version > NEWEST_FORMAT:
            raise BadInput(f"{opening.decision_id} has evidence format {version}. Upgrade spanseal to read it.")
        case {"kind": str(kind)} if kind not in KINDS:
            raise BadInput(f"{opening.decision_id} is of a newer kind, {kind!r}. Upgrade spanseal to read it.")
    try:
        header = msgspec.convert(opening.payload, _Opening).metadata.spanseal
        status = {"run": "open", "tool": "ungoverned" if header.ungoverned else "pending"}.get(header.kind)
        decision = Decision(opening=opening, header=header, status=status or "completed")
        _ = decision.halt
    except msgspec.ValidationError:
        raise Impossible(foreign) from None
    return decision


def advance(decision: Decision, event: Body | Draft) -> Decision:
    """The state after one more event. Raises `Impossible` if that event cannot come next, or breaks the terms."""
    event_type = event.event_type
    _apply(_FOR_OURS, decision, event_type)
    if event_type in _TOOL_EVENTS and event.payload.get("tool") != decision.tool:
        _breach(event, refusals.OTHER_CALL if decision.approvals else None)
        decision = replace(decision, warnings=(*decision.warnings, f"names another tool in its {event_type}"))
    try:
        changes = _loopgrid_changes(event_type, event.payload) | _own_changes(decision, event)
    except msgspec.ValidationError as error:
        raise Impossible(f"The payload of {event_type} is malformed: {error}.") from None
    if event_type == ev.INCIDENT and (code := str(event.payload.get("code"))) != PARTIAL_APPROVAL:
        changes["incidents"] = tuple(dict.fromkeys((*decision.incidents, code)))
    if decision.header.ungoverned:
        changes.pop("status", None)
    return replace(decision, **changes) if changes else decision


def require_opening(first: Body) -> None:
    if first.event_type != ev.CREATED:
        code = "opening_missing"
        raise Impossible(f"The decision begins with {first.event_type}, not {ev.CREATED} ({code}).", code)


def follow_loopgrid(later_events: Iterable[tuple[str, Json]]) -> Progress:
    """Holds the events after a decision's first to LoopGrid's rules alone."""
    progress = Progress()
    for event_type, payload in later_events:
        _apply(_FOR_LOOPGRID, progress, event_type)
        progress = replace(progress, **_loopgrid_changes(event_type, payload))
    return progress


def _apply(rules: dict[str, list[_Rule]], so_far: Progress, event_type: str) -> None:
    if event_type not in rules:
        raise Impossible(f"{event_type} is not a LoopGrid event type.", "unknown_event_type")
    for rule in rules[event_type]:
        if rule.broken(so_far):
            raise Impossible(f"{event_type} is impossible here: {rule.meaning} ({rule.code}).", rule.code)


def _loopgrid_changes(event_type: str, payload: Json) -> Json:
    if event_type == ev.MODEL_COMPLETED:
        return {"has_model_call": True}
    if event_type == ev.POLICY_EVALUATED:
        return {"verdict": str(payload.get("decision", HIDDEN))}
    if event_type in (*_REVIEWS, ev.ADJUDICATED):
        return {"last_review": event_type}
    if event_type in _EXECUTIONS:
        return {"has_execution": True}
    return {"has_outcome": True} if event_type == ev.OUTCOME else {}


def _own_changes(decision: Decision, event: Body | Draft) -> Json:
    event_type, payload = event.event_type, event.payload
    match event_type:
        case ev.MODEL_COMPLETED:
            return {}
        case ev.POLICY_EVALUATED:
            verdict = payload.get("decision")
            if verdict not in (ALLOWED, APPROVAL_REQUIRED, BLOCKED):
                raise Impossible("The verdict is not one of LoopGrid's three.", "unknown_verdict")
            asked = msgspec.convert(payload["approval_terms"], Terms) if "approval_terms" in payload else None
            status = "denied" if verdict == BLOCKED else "pending"
            return {"ruling": payload, "ruled_at": event.occurred_at, "terms": asked, "status": status}
        case ev.REJECTED:
            return {"review": replace(msgspec.convert(payload, Review), approved=False), "status": "rejected"}
        case ev.APPROVED:
            changes = _approved(decision, event)
            _breach(event, terms.lack(decision.needs, changes["approvals"], decision.parties, terms.spelling))
            return changes | {"review": changes["approvals"][-1], "status": "pending"}
        case ev.INCIDENT if payload.get("code") == PARTIAL_APPROVAL:
            if not decision.is_unanswered:
                raise Impossible("An approval is impossible here: the call does not wait.", "review_not_required")
            return _approved(decision, event)
        case ev.INCIDENT if payload.get("code") == ABANDONED and decision.status == "open":
            return {"status": ABANDONED}
        case ev.REQUESTED:
            counts = {"requests": decision.requests + 1, "open_requests": decision.open_requests + 1}
            started = {"status": "started", "started_at": decision.started_at or event.occurred_at}
            return started | counts | (_used(decision, event) if decision.approvals else {})
        case ev.EXECUTED:
            return _ended(decision, "executed")
        case ev.RESULT:
            status = msgspec.convert(payload.get("status"), _ResultStatus)
            return _ended(decision, "paused" if status == "unknown" and payload.get("paused") is True else status)
        case ev.INCIDENT if "status" in payload:
            if decision.status not in ("pending", "started"):
                raise Impossible("An incident cannot change a call that has ended.", "already_ended")
            ended_by = msgspec.convert(payload, Refusal)
            changes = _ended(decision, msgspec.convert(payload["status"], _IncidentStatus)) | {"ended_by": ended_by}
            if ended_by.code == refusals.REVOKED:
                changes["revocation"] = msgspec.convert({"reviewer": None} | payload | {"approved": False}, Review)
            return changes
        case ev.OUTCOME:
            return {"outcome": payload}
        case ev.CLOSED:
            closing = msgspec.convert(payload, Closing)
            return {"closing": closing, "status": closing.status}
    return {}


def _approved(decision: Decision, event: Body | Draft) -> Json:
    review = replace(msgspec.convert(event.payload, Review), approved=True)
    _breach(event, terms.objection(decision.needs, review, decision.parties, terms.spelling))
    return {"approvals": (*decision.approvals, review), "warnings": _in_time(decision, event)}


def _used(decision: Decision, event: Body | Draft) -> Json:
    subject = msgspec.convert(event.payload.get("subject"), str | None)
    _breach(event, terms.lack(decision.needs, decision.approvals, (*decision.parties, subject), terms.spelling))
    warnings = _in_time(decision, event)
    if terms.lack(decision.needs, decision.approvals, (*decision.parties, subject)):  # Earlier releases let it run.
        warnings += ("was approved under a name that looks the same as that of another of its people",)
    if decision.terms and not decision.by_host and not terms.is_same_agent(decision.agent, event.actor.id):
        if decision.terms.schema_sha256:  # The first release signed none, and let any agent resume.
            _breach(event, refusals.OTHER_AGENT)
        warnings += (f"was approved for the agent {decision.agent}, and run by {event.actor.id}",)
    return {"warnings": warnings}


def _in_time(decision: Decision, event: Body | Draft) -> tuple[str, ...]:
    """The decision's warnings, with one more if the event is only just late."""
    if not decision.is_expired(event.occurred_at):
        return decision.warnings
    if decision.is_expired(timestamp(msgspec.convert(event.occurred_at, datetime) - _LATE_DATING)):
        _breach(event, refusals.EXPIRED)
    return (*decision.warnings, f"has its {event.event_type} dated just after the approval's expiry")


def _breach(event: Body | Draft, refusal: Refusal | None) -> None:
    if refusal:
        raise Impossible(f"{event.event_type} breaks the terms ({refusal.code}): {refusal.reason}", refusal.code)


_ResultStatus = Literal["failed", "unknown"]
_IncidentStatus = Literal["denied", "skipped"]


def _ended(decision: Decision, status: str) -> Json:
    still_open = max(decision.open_requests - 1, 0)
    return {"open_requests": still_open, "status": "started" if still_open else status}
