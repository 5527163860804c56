"""A decision's events in plain words. The sentences hold recorded text, which whoever shows them must escape."""

from collections.abc import Sequence
from typing import NamedTuple

from spanseal.evidence import events as ev
from spanseal.evidence.canonical import Json
from spanseal.evidence.events import Event
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import ALLOWED, APPROVAL_REQUIRED, BLOCKED, Trace, trace_of

_VERDICTS = {ALLOWED: "allowed it", APPROVAL_REQUIRED: "asked for a person's approval", BLOCKED: "denied it"}
_UNGOVERNED = {
    "span": "It did not pass the gate: only its span was seen.",
    "provider": "The model's provider ran it, where no gate can see.",
    "host": "The application was handed the call to run itself, where no gate can see.",
    "middleware": "Other middleware changed or repeated a call that was only observed.",
    "no_policy": "The bridge had no policy, and let it through.",
}
_ENDS = {
    "pending": "No run of it was found. Only `spanseal verify` on the whole ledger can rule one out.",
    "denied": "It did not run.",
    "rejected": "It did not run.",
    "skipped": "It was never started.",
    "started": "It was cleared to run, and no result is recorded.",
    "executed": "It ran and returned.",
    "failed": "It ran and failed.",
    "unknown": "It may or may not have acted.",
}


class Step(NamedTuple):
    seq: int
    event_type: str
    occurred_at: str
    sentence: str
    trace: Trace


def timeline(decision: Decision, events: Sequence[Event]) -> list[Step]:
    return [
        Step(event.seq, body.event_type, body.occurred_at, sentence(decision, body), trace_of(body))
        for event in events
        for body in [event.body]
    ]


def authority(decision: Decision) -> str:
    """For a tool call, in a line: who let it run or stopped it, and what came of it."""
    header, ruling, review = decision.header, decision.ruling, decision.review
    if header.ungoverned:
        return f"Nobody authorized it. {_UNGOVERNED[header.ungoverned]}"
    if would := header.would_have:
        answer = f"Observed only. If enforced: {_ruler(would)} {_VERDICTS.get(str(would.get('decision')))}."
    elif review:
        answer = _review(review.approved, review.reviewer, review.issuer)
    else:
        answer = f"{_ruler(ruling)} {_VERDICTS[ruling['decision']]}." if ruling else "It has no verdict."
    refused_later = decision.status == "denied" and decision.verdict != BLOCKED
    return f"{answer} {'It was then refused or expired, and did not run.' if refused_later else _ENDS[decision.status]}"


def doubt(decision: Decision) -> str | None:
    """What an auditor should be warned of, although the record is intact. It follows the call's name."""
    if decision.header.ungoverned:
        return "is ungoverned: it ran without passing the gate"
    return "began, and no result is known" if decision.status in ("started", "unknown") else None


def _review(approved: bool, reviewer: str | None, issuer: str | None) -> str:
    answer = "approved" if approved else "rejected"
    if reviewer is None:
        return f"The host {answer} it, and named no reviewer."
    return f"{reviewer} {answer} it ({f'verified by {issuer}' if issuer else 'name asserted, not checked'})."


def sentence(decision: Decision, body: ev.Body) -> str:
    return _sentence(decision, body).strip()


def _sentence(decision: Decision, body: ev.Body) -> str:
    payload, tool = body.payload, decision.tool
    match body.event_type:
        case ev.CREATED:
            return _opening(decision)
        case ev.MODEL_COMPLETED:
            return f"The model {payload.get('model') or '(unnamed)'} replied{_tokens(payload)}."
        case ev.POLICY_EVALUATED:
            return f"{_ruler(payload)} {_VERDICTS[payload['decision']]}. {payload.get('reason') or ''}"
        case ev.APPROVED | ev.REJECTED:
            answer = _review(body.event_type == ev.APPROVED, payload.get("reviewer"), payload.get("issuer"))
            return answer + _reason(payload)
        case ev.REQUESTED:
            return f"{tool} was cleared to start."
        case ev.EXECUTED:
            return f"{tool} returned a result."
        case ev.RESULT if payload["status"] == "failed":
            return f"{tool} failed with {payload.get('error_type') or 'an error'}."
        case ev.RESULT:
            return f"No result of {tool} was seen. It may or may not have acted."
        case ev.OUTCOME:
            return f"{body.actor.id} reported the outcome: {', '.join(f'{k}={v}' for k, v in payload.items())}."
        case ev.CLOSED:
            ending = f"failed with {payload['error_type']}" if payload.get("error_type") else payload["status"]
            return f"The run {ending}{_tokens(payload)}. Child decisions: {len(payload['children'])}."
    return f"Incident ({payload.get('code')}): {payload.get('reason') or ''}"


def _opening(decision: Decision) -> str:
    header, action = decision.header, decision.action
    subject = f" for {header.subject}" if header.subject else ""
    if header.kind == "run":
        return f"{decision.agent} began a run{subject}."
    if header.kind == "pin":
        return (
            f"{decision.opening.actor.id} accepted {decision.tool} of {action.get('server')} as {action.get('digest')}."
        )
    if header.kind == "key":
        return f"The ledger's key was rotated to {action.get('key_id')}."
    if header.ungoverned:
        return f"{decision.agent} called {decision.tool}{subject}. {_UNGOVERNED[header.ungoverned]}"
    proposed = f"{'The host' if decision.by_host else decision.agent} proposed {decision.tool}{subject}."
    if would := header.would_have:
        return f"{proposed} Observed only. If enforced: {_ruler(would)} {_VERDICTS.get(str(would.get('decision')))}."
    return proposed


def _ruler(verdict: Json) -> str:
    policy = f"{verdict.get('policy_id')} v{verdict.get('version')}"
    return f"The rule {verdict['rule_id']} of {policy}" if verdict.get("rule_id") else f"The policy {policy}"


def _reason(payload: Json) -> str:
    """In quotes, so that a reviewer's words are not taken for the verifier's."""
    return f' Reason: "{payload["reason"]}"' if payload.get("reason") else ""


def _tokens(payload: Json) -> str:
    usage = payload.get("usage")
    if not isinstance(usage, dict) or not (usage.get("input") or usage.get("output")):
        return ""
    return f" ({usage.get('input') or 0} tokens in, {usage.get('output') or 0} out)"
