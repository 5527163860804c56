"""Says what the checks of one or more traces came to."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from spanseal.audit.kept import archived_note
from spanseal.audit.ledger import MAX_PROBLEMS, LedgerAudit
from spanseal.audit.spans import Span
from spanseal.audit.text import counted, gist
from spanseal.audit.timeline import authority, status_now, timeline
from spanseal.audit.trace import Findings, check_trace
from spanseal.audit.trust import Verified
from spanseal.errors import BadInput, Invalid
from spanseal.evidence.events import INCIDENT

NO_AGENT = "The spans name no decision and show no tool call, so there is nothing to verify."
MAX_TRACES_TOLD = 5  # Of a file with more, the calls are only counted.


def verify_traces(
    audit: LedgerAudit, traces: dict[str, Sequence[Span] | None], advance: Callable[[int], object] = lambda _: None
) -> Verified:
    """Traces without evidence are passed over, but they are not enough."""
    problems: list[str] = []
    warnings: list[str] = []
    stories: list[str] = []
    decision_ids: set[str] = set()
    found = spans = witnessed = 0
    for trace_id, trace in traces.items():
        findings = check_trace(audit, trace_id, trace)
        advance(1)
        prefix = f"Trace {trace_id}: " if len(traces) > 1 else ""
        problems += (prefix + problem for problem in findings.problems)
        warnings += (prefix + warning for warning in findings.warnings)
        if len(problems) > MAX_PROBLEMS:
            raise Invalid(*gist(problems)[:MAX_PROBLEMS], f"Checking stopped after {len(problems):,} problems.")
        if findings.has_evidence:
            last, found, spans = findings, found + 1, spans + (findings.spans or 0)
            witnessed = max(witnessed, findings.witnessed)
            decision_ids.update(checked.decision.decision_id for checked in findings.decisions)
            if found <= MAX_TRACES_TOLD:
                stories += _stories(findings, alone=len(traces) == 1)
    if problems:
        raise Invalid(*problems)
    if not found:
        what = f"the trace {next(iter(traces))}" if len(traces) == 1 else f"these {len(traces):,} traces"
        why = f" {NO_AGENT}" if all(traces.values()) and not warnings else ""
        why += f" {archived_note(removal)}" if (removal := audit.removal()) else ""
        raise BadInput(f"The ledger {audit.records.database.name} holds no evidence of {what}.{why}")
    details = {"traces": found, "spans": spans, "decisions": len(decision_ids)}
    details |= {"witnessed_events": witnessed, "log_events": audit.head.size}
    if found > 1:
        summary = f"{found:,} traces agree with the ledger: {spans:,} spans, {counted(len(decision_ids), 'decision')}."
        told = dict.fromkeys(stories) if found <= MAX_TRACES_TOLD else ()
        notes = [*told, _witnessing("They witness", witnessed, audit.head.size)]
        return Verified(summary, audit.signers, details, tuple(warnings), tuple(notes))
    calls = [checked for checked in last.decisions if checked.decision.header.kind == "tool"]
    notes = [*stories, witness(last, audit)]
    listed = [
        {"decision_id": call.decision_id, "tool": call.tool, "verdict": call.verdict}
        | {"status": status_now(call.status, events), "reviewer": call.review.reviewer if call.review else None}
        for call, events in calls
    ]
    named = {"trace_id": last.trace_id, "calls": listed}
    return Verified(
        f"Trace {last.trace_id}: {agreement(last)}", audit.signers, {**details, **named}, tuple(warnings), tuple(notes)
    )


def by_trace(spans: Sequence[Span]) -> dict[str, Sequence[Span] | None]:
    traces = defaultdict(list)
    for span in spans:
        traces[span.trace_id].append(span)
    return dict(traces)


def agreement(findings: Findings) -> str:
    decisions = counted(len(findings.decisions), "intact decision")
    if findings.spans is None:
        return f"the ledger holds {decisions} for it."
    return f"its {counted(findings.spans, 'span')} {'agrees' if findings.spans == 1 else 'agree'} with {decisions}."


def witness(findings: Findings, audit: LedgerAudit) -> str:
    """How much of the log not even the key's holder can now change unseen."""
    sentence = _witnessing("The trace witnesses", findings.witnessed, audit.head.size)
    later = sum(event.seq > findings.witnessed for checked in findings.decisions for event in checked.events)
    if findings.witnessed and later:
        return f"{sentence} Only the signature protects the {counted(later, 'later event')} of these decisions."
    return sentence


def _stories(findings: Findings, alone: bool) -> Iterator[str]:
    """A call that ran in one trace can be refused in another, so this trace's incidents follow its line."""
    for call, events in findings.decisions:
        if call.header.kind == "tool":
            yield f"  {call.decision_id}  {call.tool}: {authority(call, events, findings.trace_id if alone else None)}"
            for step in timeline(call, events):
                if step.event_type == INCIDENT and step.trace.trace_id == findings.trace_id:
                    yield f"    In this trace: {step.sentence}"


def _witnessing(who: str, witnessed: int, size: int) -> str:
    if not witnessed:
        return f"{who} none of the log: no span with a log head was seen."
    return f"{who} the log up to event {witnessed:,} of {size:,}."
