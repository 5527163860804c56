"""A decision's events in plain words. The sentences hold recorded text, which whoever shows them must escape."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from spanseal.audit.text import counted
from spanseal.evidence import events as ev
from spanseal.evidence.canonical import Json
from spanseal.evidence.events import Event
from spanseal.evidence.halts import Halt
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import (
    ALLOWED,
    APPROVAL_REQUIRED,
    BLOCKED,
    PARTIAL_APPROVAL,
    Review,
    Trace,
    also_matched,
    is_partial_approval,
    trace_id_of,
    trace_of,
)
from spanseal.evidence.refusals import REVOKED, too_few
from spanseal.evidence.states import State, halt_behind
from spanseal.evidence.terms import in_words, shortfall
from spanseal.evidence.times import in_utc

_VERDICTS = {ALLOWED: "allowed it", APPROVAL_REQUIRED: "asked for a person's approval", BLOCKED: "denied it"}
_UNGOVERNED = {
    "span": "It did not pass the gate: only its span was seen.",
    "provider": "The model's provider ran it, where no gate can see.",
    "host": "The application was handed the call to run itself, where no gate can see.",
    "middleware": "Other middleware changed or repeated a call that was only observed.",
    "no_policy": "The bridge had no policy, and let it through.",
}
_ENDS = {
    # A ledger that was restored from an older copy verifies, and lacks the run.
    "pending": "No run of it is recorded. Only a later trace or checkpoint can rule one out.",
    "denied": "It did not run.",
    "rejected": "It did not run.",
    "skipped": "It was never started.",
    "started": "It was cleared to run, and no result is recorded.",
    "executed": "It ran and returned.",
    "failed": "It ran and failed.",
    "paused": "It began, and its tool paused the run. A resumed call has a record of its own.",
    "unknown": "It may or may not have acted.",
}


class Step(NamedTuple):
    seq: int
    event_type: str
    occurred_at: str
    sentence: str
    trace: Trace
    approves: bool
    named: tuple[str, ...]  # The other decisions that the sentence names.


def timeline(decision: Decision, events: Sequence[Event]) -> list[Step]:
    return [
        Step(
            *(event.seq, body.event_type, body.occurred_at, sentence(decision, body), trace_of(body)),
            approves=body.event_type == ev.APPROVED or is_partial_approval(body),
            named=_named(decision, body),
        )
        for event in events
        for body in [event.body]
    ]


def story(decision: Decision, events: Sequence[Event], state: State, trace_id: str | None = None) -> str:
    """How it stands, in a line. It is empty where the state's word says it all."""
    if decision.header.kind == "tool":
        told = _authority(decision, events, state, trace_id)
    elif not (halt := decision.halt):
        told = f"It lifts the halt {state.halt_id}." if state.halt_id else ""
    elif state.lifted_by:
        told = f"This halt was lifted by {state.lifted_by}."
    elif state.word == "ended":
        told = f"This halt ended at {in_utc(str(halt.until))}."
    else:
        told = f"This halt is in force until {in_utc(halt.until) if halt.until else 'it is lifted'}."
    return f"{told} Its values were erased, and can no longer be disclosed.".strip() if state.erased else told


def _authority(decision: Decision, events: Sequence[Event], state: State, trace_id: str | None) -> str:
    """Who let a call run or stopped it, and what came of it. For a trace, what it did there comes first."""
    header, ruling, review = decision.header, decision.ruling, decision.review
    if header.ungoverned:
        return f"Nobody authorized it. {_UNGOVERNED[header.ungoverned]}"
    if would := header.would_have:
        answer = f"Observed only. If enforced: {_ruler(would)} {_VERDICTS.get(str(would.get('decision')))}."
    elif review:
        answer = _answers(decision.approvals if review.approved else [review])
    else:
        answer = _verdict(ruling) if ruling else "It has no verdict."
        answer += f" {_answers(decision.approvals)}" if decision.approvals else ""
    told = f"{answer} {_ending(decision, events, state)}"
    here = [event.body for event in events if trace_id and trace_id_of(event.body) == trace_id]
    if not here or any(body.event_type in (ev.REQUESTED, ev.EXECUTED, ev.RESULT) for body in here):
        return told
    if decision.requests:
        told = f"{told} That was in another trace."
    if refusals := [body for body in here if body.event_type == ev.INCIDENT and "reviewer" not in body.payload]:
        return f"It did not run in this trace. {_own_words(refusals[-1].payload)} {told}"
    return told


def _ending(decision: Decision, events: Sequence[Event], state: State) -> str:
    terms, status = decision.terms, decision.status
    if state.word == "expired":
        when = f" at {in_utc(terms.expires_at)}" if terms and status == "pending" else ""
        what = "The request expired with too few approvals" if decision.approvals else "The request expired unanswered"
        what = "The approval expired unused" if decision.review else what
        return f"{what}{when}. {_ENDS[status]}"
    if status == "pending":
        return " ".join([*_prospects(decision, state), _ENDS[status]])
    if state.word == "revoked":
        who = (state.answer and state.answer.reviewer) or "The host"
        return f"{who} then revoked the approval, and it did not run."
    if status == "denied" and decision.verdict != BLOCKED:
        by = f" by the halt {state.halt_id}" if state.halt_id else ""
        return f"It was then refused{by}, and did not run."
    if decision.requests < 2:
        return _ENDS[status]
    types = Counter((event.body.event_type, event.body.payload.get("status") == "failed") for event in events)
    returned, failed = types[ev.EXECUTED, False], types[ev.RESULT, True]
    ends = {"returned": returned, "failed": failed, "without a known result": decision.requests - returned - failed}
    each = " and ".join(f"{number:,} {end}" for end, number in ends.items() if number > 0)
    return f"It was started {counted(decision.requests, 'time')}: {each}."


def _prospects(call: Decision, state: State) -> Iterator[str]:
    until = in_utc(call.terms.expires_at) if call.terms else None
    if until and not call.review:
        yield f"It waits until {until} for {in_words(call.needs)}."
        if call.approvals:
            yield too_few(shortfall(call.needs, call.approvals)).reason
    if state.halt_id:
        yield f"It cannot run while the halt {state.halt_id} is in force."
    if until and call.review:
        yield f"The approval expires at {until}." if state.halt_id else f"It may run until {until}."


def _named(decision: Decision, body: ev.Body) -> tuple[str, ...]:
    payload = body.payload
    if body.event_type == ev.CREATED:
        ids = [decision.action.get("lifts")] if decision.header.kind == "halt" else []
    elif body.event_type == ev.CLOSED:
        ids = list(payload.get("resumed") or ())
    else:
        verdict = payload.get("bridge_policy") if body.event_type == ev.REQUESTED else payload
        ids = [halt_behind(payload), *_teachers(verdict)]
    return tuple(str(each) for each in ids if each)


def doubt(decision: Decision) -> str | None:
    """What an auditor should be warned of, although the record is intact. It follows the call's name."""
    if decision.header.ungoverned:
        return "is ungoverned: it ran without passing the gate"
    unfinished = ["began, and no result is known"] if decision.status in ("started", "unknown") else []
    return ", and ".join([*decision.warnings, *unfinished]) or None


def _answers(reviews: Sequence[Review]) -> str:
    met = " That they met the rule's condition is the signer's word." if any(each.met for each in reviews) else ""
    return " ".join(dict.fromkeys(_review(each.approved, each.reviewer, each.issuer) for each in reviews)) + met


def _verdict(ruling: Json) -> str:
    by_application = " The application approved it, and no person did." if ruling.get("approved_by") else ""
    return f"{_ruler(ruling)} {_VERDICTS[ruling['decision']]}.{by_application}"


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
            return f"{_verdict(payload)} {_line(payload.get('reason'))}".strip() + _others(payload) + _sources(payload)
        case ev.APPROVED | ev.REJECTED:
            return _answer(body.event_type == ev.APPROVED, payload)
        case ev.INCIDENT if payload.get("code") == PARTIAL_APPROVAL:
            return f"{_answer(True, payload)} More approvals were needed."
        case ev.INCIDENT if payload.get("code") == REVOKED and "status" in payload:
            return f"Revoked by {payload.get('reviewer') or 'the host'}: {_own_words(payload)}"
        case ev.REQUESTED:
            acting = f" for {payload['subject']}" if payload.get("subject") else ""
            return f"{tool} was cleared to start{acting}.{_sources(payload.get('bridge_policy'))}"
        case ev.EXECUTED:
            return f"{tool} returned a result.{_screening(decision, payload)}"
        case ev.RESULT if payload["status"] == "failed":
            return f"{tool} failed with {payload.get('error_type') or 'an error'}.{_screening(decision, payload)}"
        case ev.RESULT:
            return f"No result of {tool} was seen. It may or may not have acted."
        case ev.OUTCOME:
            return f"{body.actor.id} reported the outcome: {_fields(payload)}."
        case ev.CLOSED:
            ending = f"failed with {payload['error_type']}" if payload.get("error_type") else payload["status"]
            resumed = f" It resumed {', '.join(payload['resumed'])}." if payload.get("resumed") else ""
            return f"The run {ending}{_tokens(payload)}. Child decisions: {len(payload['children'])}.{resumed}"
    whose = f"The answer of {payload['reviewer']} was refused. " if payload.get("reviewer") else ""
    attempt = f" The attempt was made for {payload['subject']}." if payload.get("subject") else ""
    return f"Incident ({payload.get('code')}): {whose}{_own_words(payload)}{attempt}"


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
    if header.kind == "policy":
        digest = str(action.get("policy_sha256"))[:16]
        return f"The policy {action.get('policy_id')} v{action.get('version')} ({digest}) came into force."
    if header.kind == "erasure":
        whose = f" for {action['subject']}" if action.get("subject") else ""
        erased = counted(len(listed) if isinstance(listed := action.get("erased"), list) else 0, "decision")
        return f"{decision.opening.actor.id} erased the values of {erased}{whose}.{_reason(action)}"
    if header.kind == "client":
        what = "revoked the client" if "revokes" in action else f"added the {action.get('role')}"
        return f"{decision.opening.actor.id} {what} {action.get('name')}."
    if header.kind == "reset":
        whose = action.get("subject") or "calls with no subject"
        return f"{decision.opening.actor.id} started the conversation of {whose} anew.{_reason(action)}"
    if header.kind == "restored":
        lacking = f"{action.get('events')} events, where its keys folder had seen {action.get('seen')}"
        return f"{decision.opening.actor.id} accepted a restored ledger of {lacking}. Open approvals were voided."
    if header.kind == "archive":
        return f"Events {action.get('first')} to {action.get('last')} were moved to the archive {action.get('file')}."
    if header.kind == "halt":
        what = f"halted {_halted(decision.halt)}" if decision.halt else f"lifted the halt {action.get('lifts')}"
        return f"{decision.opening.actor.id} {what}.{_reason(action)}"
    if header.ungoverned:
        return f"{decision.agent} called {decision.tool}{subject}. {_UNGOVERNED[header.ungoverned]}"
    server = f" of {action['server']}" if action.get("server") else ""
    proposed = f"{'The host' if decision.by_host else decision.agent} proposed {decision.tool}{server}{subject}."
    if would := header.would_have:
        verdict = f"{_ruler(would)} {_VERDICTS.get(str(would.get('decision')))}.{_others(would)}"
        return f"{proposed} Observed only. If enforced: {verdict}"
    return proposed


def _halted(halt: Halt) -> str:
    return f"{halt.scope()}{f' until {in_utc(halt.until)}' if halt.until else ''}"


def _answer(approved: bool, payload: Json) -> str:
    met = f" By the signer's word, their token met: {'; '.join(payload['met'])}." if payload.get("met") else ""
    return _review(approved, payload.get("reviewer"), payload.get("issuer")) + met + _reason(payload)


def _others(verdict: object) -> str:
    return f" Also matched: {', '.join(names)}." if (names := also_matched(verdict)) else ""


def _sources(verdict: object) -> str:
    facts = f" It could read facts from {', '.join(sources)}." if (sources := _teachers(verdict)) else ""
    return facts + (f" It allowed for the marks {marks}." if (marks := _marks(verdict)) else "")


def _marks(payload: object) -> str:
    marks = payload.get("marks") if isinstance(payload, dict) else None
    return ", ".join(map(str, marks)) if isinstance(marks, list) else ""


def _screening(decision: Decision, payload: Json) -> str:
    listed = payload.get("result_rules")
    rules = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    verbs = {
        "mask": "masked a part of it",
        "withhold": "withheld it",
        "failed": "withheld it, as it could not be evaluated",
    }
    said = (
        f" The rule {rule.get('rule_id')} {'' if decision.enforced else 'would have '}{verb}."
        for rule in rules
        if (verb := verbs.get(str(rule.get("effect"))))
    )
    return "".join(said) + (f" It left the marks {marks}." if (marks := _marks(payload)) else "")


def _teachers(verdict: object) -> list[str]:
    sources = verdict.get("facts_from") if isinstance(verdict, dict) else None
    return list(map(str, sources)) if isinstance(sources, list) else []


def _ruler(verdict: Json) -> str:
    if halt_id := halt_behind(verdict):
        return f"The halt {halt_id}"
    policy = f"{verdict.get('policy_id')} v{verdict.get('version')}"
    return f"The rule {verdict['rule_id']} of {policy}" if verdict.get("rule_id") else f"The policy {policy}"


def _reason(payload: Json) -> str:
    """In quotes, so that a reviewer's words are not taken for the verifier's."""
    return f' Reason: "{_line(payload["reason"])}"' if payload.get("reason") else ""


def _own_words(incident: Json) -> str:
    """An incident's reason is also an error's message, where backticks mark code."""
    return _line(incident.get("reason")).replace("`", "")


def _line(text: object) -> str:
    return " ".join(str(text or "").split())


def _fields(values: Json, prefix: str = "") -> str:
    """As in: status is "paid", amount.total is 25."""
    return ", ".join(
        _fields(value, f"{prefix}{key}.")
        if isinstance(value, dict) and value
        else f"{prefix}{key} is {json.dumps(_line(value) if isinstance(value, str) else value, ensure_ascii=False)}"
        for key, value in values.items()
    )


def _tokens(payload: Json) -> str:
    usage = payload.get("usage")
    if not isinstance(usage, dict) or not (usage.get("input") or usage.get("output")):
        return ""
    return f" ({usage.get('input') or 0} tokens in, {usage.get('output') or 0} out)"
