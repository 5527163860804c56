"""Holds a trace and the ledger to each other, in both directions.

Neither the spans nor the ledger's index is signed. They say where to look; only signed events say what is so.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from spanseal.audit.ledger import MAX_PROBLEMS, Checked, LedgerAudit
from spanseal.audit.spans import Span
from spanseal.audit.text import counted
from spanseal.audit.timeline import authority
from spanseal.audit.trust import Verified
from spanseal.errors import BadInput, Invalid
from spanseal.evidence import attributes
from spanseal.evidence import events as ev
from spanseal.evidence.events import Event
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import BLOCKED, trace_of
from spanseal.ledger.records import Entry, Filter

MIN_ROOT_DIGITS = 32  # A root that was cut shorter than this witnesses nothing.
_TOOL_SPANS = (attributes.EXECUTE_TOOL, attributes.MCP_CALL)
_RESULTS = (ev.EXECUTED, ev.RESULT)
_COMPARED = (
    *(attributes.DECISION_ID, attributes.WORKSPACE_ID, attributes.TOOL_NAME, attributes.VERDICT),
    *(attributes.WOULD_HAVE, attributes.RULE_ID, attributes.REFUSED, attributes.LOG_ROOT),
)
NOT_COMPARED = "No spans were compared, so a tool call that left no evidence, or a ledger cut short, would not show."


@dataclass
class Findings:
    """What one trace showed. `spans` is None if only the ledger was read."""

    trace_id: str
    spans: int | None
    decisions: list[Checked] = field(default_factory=list)  # Those that verified, oldest first.
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    witnessed: int = 0  # The size of the largest head on a span that the ledger still extends.

    @property
    def has_evidence(self) -> bool:
        return bool(self.decisions or self.problems)


def check_trace(audit: LedgerAudit, trace_id: str, spans: Sequence[Span] | None) -> Findings:
    """1. Verify each decision that the index, a span or a signed event ties to the trace.
    2. Each span agrees with its decision, each head with the log, and each tool span has a result.
    3. Each span that an event names is there.
    """
    return _Check(audit, trace_id, spans).run()


def verify_traces(
    audit: LedgerAudit, traces: dict[str, Sequence[Span] | None], advance: Callable[[int], object] = lambda _: None
) -> Verified:
    """Traces without evidence are passed over, but they are not enough."""
    problems: list[str] = []
    warnings: list[str] = []
    decision_ids: set[str] = set()
    found = spans = witnessed = 0
    for trace_id, trace in traces.items():
        findings = check_trace(audit, trace_id, trace)
        advance(1)
        prefix = f"Trace {trace_id}: " if len(traces) > 1 else ""
        problems += (prefix + problem for problem in findings.problems)
        warnings += (prefix + warning for warning in findings.warnings)
        if len(problems) > MAX_PROBLEMS:
            raise Invalid(*problems[:MAX_PROBLEMS], f"Checking stopped after {MAX_PROBLEMS} problems.")
        if findings.has_evidence:
            last, found, spans = findings, found + 1, spans + (findings.spans or 0)
            witnessed = max(witnessed, findings.witnessed)
            decision_ids.update(checked.decision.decision_id for checked in findings.decisions)
    if problems:
        raise Invalid(*problems)
    if not found:
        what = f"the trace {next(iter(traces))}" if len(traces) == 1 else f"these {len(traces):,} traces"
        raise BadInput(f"The ledger {audit.records.database.name} holds no evidence of {what}.")
    details = {"traces": found, "spans": spans, "decisions": len(decision_ids)}
    details |= {"witnessed_events": witnessed, "log_events": audit.head.size}
    if found > 1:
        summary = f"{found:,} traces agree with the ledger: {spans:,} spans, {counted(len(decision_ids), 'decision')}."
        notes = [_witnessing("They witness", witnessed, audit.head.size)]
        return Verified(summary, audit.signers, details, tuple(warnings), tuple(notes))
    calls = [checked.decision for checked in last.decisions if checked.decision.facts.kind == "tool"]
    notes = [*(f"  {call.decision_id}  {call.tool}: {authority(call)}" for call in calls), witness(last, audit)]
    listed = [
        {"decision_id": call.decision_id, "tool": call.tool, "verdict": call.verdict, "status": call.status}
        | {"reviewer": call.review.reviewer if call.review else None}
        for call in calls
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
    return f"its spans ({findings.spans:,}) agree with {decisions}."


def witness(findings: Findings, audit: LedgerAudit) -> str:
    """How much of the log not even the key's holder can now change unseen."""
    sentence = _witnessing("The trace witnesses", findings.witnessed, audit.head.size)
    later = sum(event.seq > findings.witnessed for checked in findings.decisions for event in checked.events)
    if findings.witnessed and later:
        return f"{sentence} That leaves {counted(later, 'later event')} of these decisions to the signature alone."
    return sentence


def _witnessing(who: str, witnessed: int, size: int) -> str:
    if not witnessed:
        return f"{who} none of the log: no span with a log head was seen."
    return f"{who} the log up to event {witnessed:,} of {size:,}."


class _Check:
    def __init__(self, audit: LedgerAudit, trace_id: str, spans: Sequence[Span] | None) -> None:
        self._audit = audit
        self._trace_id = trace_id
        self._spans: dict[str, Span] = {}
        self._found = Findings(trace_id, None if spans is None else len({span.span_id for span in spans}))
        self._checked: dict[str, Checked | None] = {}  # None for one that failed, and has been reported.
        self._in_trace: dict[str, Checked] = {}
        self._naming: dict[str | None, list[Event]] = defaultdict(list)  # Signed events, by the span that they name.
        self._bare: list[Span] = []  # Tool spans that neither carry a decision nor are named by one.
        self._copies: list[Span] = []
        for span in spans or ():
            if self._spans.setdefault(span.span_id, span) != span:  # An exporter's retry sends equal ones.
                self._copies.append(span)

    def run(self) -> Findings:
        found, spans = self._found, [*self._spans.values(), *self._copies]
        self._gather(spans)
        for span in spans:
            try:
                head_size = self._check_head(span)
                self._check_span(span, head_size)
            except Invalid as error:
                found.problems += error.problems
        self._match_bare_spans()
        found.decisions = sorted(self._in_trace.values(), key=lambda checked: checked.events[0].seq)
        for decision, events in found.decisions:
            named = {trace.span_id for e in events if (trace := trace_of(e.body)).trace_id == self._trace_id}
            if found.spans is not None and (missing := sorted(filter(None, named - self._spans.keys()))):
                found.warnings.append(f"{_named(decision)} has a span that the trace lacks: {', '.join(missing)}.")
            if decision.facts.ungoverned:
                found.warnings.append(f"{_named(decision)} is ungoverned: it ran without passing the gate.")
        if found.spans is None:
            found.warnings.append(NOT_COMPARED)
        found.problems, found.warnings = list(dict.fromkeys(found.problems)), list(dict.fromkeys(found.warnings))
        return found

    def _gather(self, spans: Sequence[Span]) -> None:
        records, problems = self._audit.records, self._found.problems
        indexed = {entry.decision_id: entry for entry in records.entries(Filter(trace_id=self._trace_id))}
        stamps = {span.attributes.get(attributes.DECISION_ID, "") for span in spans} - indexed.keys() - {""}
        due = [*indexed.values(), *filter(None, map(records.find, sorted(stamps)))]
        for entry in due:  # It grows by the relatives that signed events name, which the index cannot hide.
            if entry.decision_id in self._checked or not (checked := self._verify(entry)):
                continue
            decision = checked.decision
            here = [event for event in checked.events if trace_of(event.body).trace_id == self._trace_id]
            if bool(here) != (entry.decision_id in indexed):
                problems.append(f"The index of traces was altered for {entry.decision_id}.")
            if not here:
                continue
            self._in_trace[entry.decision_id] = checked
            for event in here:
                self._naming[trace_of(event.body).span_id].append(event)
            children = decision.closing.children if decision.closing else ()
            for relative in filter(None, (decision.facts.parent_decision_id, *children)):
                if relative not in indexed:
                    if other := records.find(relative):
                        due.append(other)
                    else:
                        problems.append(f"{entry.decision_id} names {relative}, which is missing from the ledger.")

    def _verify(self, entry: Entry) -> Checked | None:
        self._checked[entry.decision_id] = None
        try:
            self._checked[entry.decision_id] = self._audit.decision(entry)
        except Invalid as error:
            self._found.problems += error.problems
        return self._checked[entry.decision_id]

    def _check_head(self, span: Span) -> int | None:
        size, root = span.attributes.get(attributes.LOG_SIZE), span.attributes.get(attributes.LOG_ROOT)
        if size is None or root is None:
            if span.operation == attributes.AUTHORIZE_TOOL and attributes.DECISION_ID in span.attributes:
                self._found.warnings.append(f"The {span} has lost its log head.")
            return None
        if not (number := re.fullmatch(r"([0-9]{1,18})(\.0)?", size)):  # Some backends keep only doubles.
            raise Invalid(f"The {span} has a log size that is not a whole number.")
        try:
            signed = self._audit.root_at(int(number[1])).hex()
        except Invalid as error:
            raise Invalid(f"The {span} saw a log that the ledger does not extend. {error}") from None
        if not self._agrees(span, root, [signed]):
            raise Invalid(f"The {span} saw other events than the log's first {size}: the ledger or span was rewritten.")
        if len(root) >= MIN_ROOT_DIGITS:
            self._found.witnessed = max(self._found.witnessed, int(number[1]))
        return int(number[1])

    def _check_span(self, span: Span, head_size: int | None) -> None:
        stamp = span.attributes.get(attributes.DECISION_ID)
        if not stamp:
            self._check_unstamped(span)
            return
        checked = self._resolve(span, stamp)
        if checked is None:
            return
        decision = checked.decision
        own = [event for event in self._naming[span.span_id] if event.body.decision_id == decision.decision_id]
        self._check_tie(span, decision, own)
        self._compare(span, decision, own)
        if head_size is not None and own and head_size < own[0].seq:
            raise Invalid(f"The {span} carries a log head from before its own decision.")

    def _resolve(self, span: Span, stamp: str) -> Checked | None:
        if stamp in self._checked:
            return self._checked[stamp]
        if entry := self._audit.records.find(stamp):  # LoopGrid Core's id for it.
            return self._checked[entry.decision_id]
        # The id may have been cut short. If so, the events that name the span say whose it is.
        for decision_id in (*(event.body.decision_id for event in self._naming[span.span_id]), *self._in_trace):
            if self._agrees(span, stamp, [decision_id]):
                return self._in_trace[decision_id]
        raise Invalid(f"The {span} names the decision {stamp}, which is missing from the ledger.")

    def _check_tie(self, span: Span, decision: Decision, own: Sequence[Event]) -> None:
        """That the span is this decision's, and no other's."""
        operation, is_run = span.operation, decision.facts.kind == "run"
        in_trace = decision.decision_id in self._in_trace
        if operation == attributes.MCP_CALL and not own:
            # The same call one layer down, which has no event to itself.
            outer = next((up for up in self._above(span) if up.operation in _TOOL_SPANS), span)
            stamps = {each.attributes.get(attributes.DECISION_ID) for each in (span, outer)}
            tied = in_trace and not is_run and len(stamps) == 1
        elif operation in _TOOL_SPANS:
            if in_trace and not is_run and not any(event.body.event_type in _RESULTS for event in own):
                self._lacks_result(span, decision)
                return
            tied = bool(own) and not is_run
        elif operation == attributes.AUTHORIZE_TOOL:
            tied = bool(own) and not is_run
        elif own or not (is_run or decision.by_host):
            tied = bool(own) and (is_run or decision.by_host)
        elif operation == attributes.INVOKE_AGENT and in_trace:
            # A run under a host's decision, and a run's second attempt, have no event to themselves.
            tied = all(event.body.event_type != ev.CLOSED for event in self._naming[span.span_id])
        elif tied := decision.closing is None and (in_trace or decision.by_host):
            self._found.warnings.append(f"No event names the {span} yet: its process is still at work, or died.")
        if not tied:
            raise Invalid(f"The {span} names {_named(decision)}, whose signed events do not name that span.")

    def _lacks_result(self, span: Span, decision: Decision) -> None:
        events = self._in_trace[decision.decision_id].events
        if not any(event.body.event_type in _RESULTS and not trace_of(event.body).span_id for event in events):
            raise Invalid(f"The {span} shows that the tool ran, but {_named(decision)} has no result for it.")
        self._found.warnings.append(f"The result of the {span} was lost, and the host recorded it as unknown.")

    def _compare(self, span: Span, decision: Decision, own: Sequence[Event]) -> None:
        """What the span says is compared. What it leaves out may have been dropped by a limit on attributes."""
        incidents = [event.body.payload for event in own if event.body.event_type == ev.INCIDENT]
        would_have = decision.facts.would_have or {}
        rulings = (*incidents, decision.ruling or would_have)
        signed: dict[str, list[object]] = {
            attributes.WORKSPACE_ID: [decision.opening.workspace_id],
            attributes.VERDICT: [decision.verdict],
            attributes.WOULD_HAVE: [would_have.get("decision")],
            attributes.RULE_ID: [ruling.get("rule_id") for ruling in rulings],
        }
        if decision.verdict != BLOCKED:  # A blocked call is refused by its verdict, with no incident.
            signed[attributes.REFUSED] = [incident.get("code") for incident in incidents]
        seen = dict(span.attributes)
        if span.operation in (attributes.EXECUTE_TOOL, attributes.AUTHORIZE_TOOL):
            # A refused attempt can be at another tool than the decision's.
            tools = [incident["tool"] for incident in incidents if "tool" in incident]
            seen[attributes.TOOL_NAME], signed[attributes.TOOL_NAME] = span.tool, tools or [decision.tool]
        if seen.get(attributes.UNGOVERNED, "").lower() == "true" and not decision.facts.ungoverned:
            raise Invalid(f"The {span} is marked as ungoverned, but {_named(decision)} passed the gate.")
        for name, values in signed.items():
            texts = [str(value) for value in values if value is not None]
            if name in seen and not self._agrees(span, seen[name], texts):
                has = " or ".join(dict.fromkeys(texts)) or "none"
                raise Invalid(f"The {span} has {name} = {seen[name]}, but {_named(decision)} has {has}.")

    def _agrees(self, span: Span, seen: str, signed: Collection[str]) -> bool:
        """A limit cuts all values to one length, so only a span's longest can be the start of a longer one."""
        if seen in signed:
            return True
        longest = max(len(span.attributes.get(name, "")) for name in _COMPARED)
        if not seen or len(seen) != longest or not any(text.startswith(seen) for text in signed):
            return False
        self._found.warnings.append(f"Attributes were cut to {longest} characters, and compared only that far.")
        return True

    def _check_unstamped(self, span: Span) -> None:
        naming = self._naming[span.span_id]
        if span.operation == attributes.MCP_CALL and any(up.operation in _TOOL_SPANS for up in self._above(span)):
            return  # The same call one layer down, perhaps as the server saw it.
        if span.operation not in (*_TOOL_SPANS, attributes.AUTHORIZE_TOOL):
            return
        if calls := [c for e in naming if (c := self._in_trace[e.body.decision_id].decision).facts.kind == "tool"]:
            own = [event for event in naming if event.body.decision_id == calls[0].decision_id]
            self._check_tie(span, calls[0], own)
            self._compare(span, calls[0], own)
        elif span.operation == attributes.AUTHORIZE_TOOL:
            self._found.warnings.append(f"The {span} has no decision: the gate failed, or the run was cancelled.")
        else:
            self._bare.append(span)

    def _match_bare_spans(self) -> None:
        """Without the span processor, a result names the gate's span. Each such result answers for one tool span."""
        results: dict[object, list[str | None]] = defaultdict(list)  # By tool, the parents of the gate's spans.
        for span_id, events in self._naming.items():
            gate_span = self._spans.get(span_id or "")
            if any(event.body.event_type == ev.REQUESTED for event in events):
                for body in (event.body for event in events if event.body.event_type in _RESULTS):
                    results[body.payload.get("tool")].append(gate_span.parent_id if gate_span else None)
        for span in self._bare:
            # The tool's span is the sibling of the gate's, unless that is missing or the framework nests them.
            parents = results[span.tool]
            places = (span.parent_id, *(up.parent_id for up in self._above(span)), None)
            if fitting := [place for place in places if place in parents]:
                parents.remove(fitting[0])
                self._found.warnings.append(
                    "Tool spans carry no decision id, so they were matched to results by name and place. "
                    "Add bridge.span_processor to the tracer provider."
                )
            else:
                self._found.problems.append(f"The {span} shows a tool call that has no decision.")

    def _above(self, span: Span) -> Iterator[Span]:
        seen = {span.span_id}
        while span.parent_id in self._spans and span.parent_id not in seen:
            span = self._spans[span.parent_id]
            seen.add(span.span_id)
            yield span


def _named(decision: Decision) -> str:
    return f"{decision.decision_id} ({decision.tool or decision.facts.kind})"
