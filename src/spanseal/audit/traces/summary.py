"""Says what the checks of one or more traces came to."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from spanseal.audit.text import counted, gist
from spanseal.audit.traces.matching import Findings, check_trace
from spanseal.audit.traces.spans import Span
from spanseal.audit.verifying.ledger import MAX_PROBLEMS, LedgerAudit
from spanseal.audit.verifying.left_by_archive import archived_note, moved_note
from spanseal.audit.verifying.timeline import story, timeline
from spanseal.audit.verifying.trust import Verified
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
    archived: dict[str, str] = {}
    found = spans = witnessed = 0
    for trace_id, trace in traces.items():
        findings = check_trace(audit, trace_id, trace)
        advance(1)
        archived |= findings.archived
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
                stories += _stories(audit, findings, alone=len(traces) == 1)
    if problems:
        raise Invalid(*problems)
    if archived:
        left = f" What is left is intact: {counted(len(decision_ids), 'decision')}." if found else ""
        calls_left = "".join(f" {' '.join(line.split())}" for line in dict.fromkeys(stories))
        raise BadInput(f"{moved_note(archived)} Give that file to `verify` or `report`.{left}{calls_left}")
    if not found:
        what = f"the trace {next(iter(traces))}" if len(traces) == 1 else f"these {len(traces):,} traces"
        why = f" {NO_AGENT}" if all(traces.values()) and not warnings else ""
        if removal := audit.removal():
            raise BadInput(f"No decision of {what} is left in the ledger. {archived_note(removal)}{why}")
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
        | state.fields()
        | {"reviewer": state.answer.reviewer if state.answer else None}
        for call, _ in calls
        for state in [audit.state(call)]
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


def _stories(audit: LedgerAudit, findings: Findings, alone: bool) -> Iterator[str]:
    """A call that ran in one trace can be refused in another, so this trace's incidents follow its line."""
    for call, events in findings.decisions:
        if call.header.kind == "tool":
            told = story(call, events, audit.state(call), findings.trace_id if alone else None)
            yield f"  {call.decision_id}  {call.tool}: {told}"
            for step in timeline(call, events):
                if step.event_type == INCIDENT and step.trace.trace_id == findings.trace_id:
                    yield f"    In this trace: {step.sentence}"


def _witnessing(who: str, witnessed: int, size: int) -> str:
    if not witnessed:
        return f"{who} none of the log: no span with a log head was seen."
    return f"{who} the log up to event {witnessed:,} of {size:,}."
