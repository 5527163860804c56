"""Holds a trace and the ledger to each other, in both directions.

Neither the spans nor the ledger's index is signed. They say where to look; only signed events say what is so.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from spanseal.audit.traces.claims import Claims, named
from spanseal.audit.traces.spans import Span
from spanseal.audit.verifying.ledger import Checked, LedgerAudit
from spanseal.audit.verifying.left_by_archive import moved_note
from spanseal.audit.verifying.timeline import doubt
from spanseal.errors import Invalid
from spanseal.evidence import attributes
from spanseal.evidence import events as ev
from spanseal.evidence.events import Event
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import APPROVAL_REQUIRED, trace_id_of, trace_of
from spanseal.ledger.records import Entry, Filter

_RESULTS = (ev.EXECUTED, ev.RESULT)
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
    archived: dict[str, str] = field(default_factory=dict)  # The archive of each removed decision that a span names.

    @property
    def has_evidence(self) -> bool:
        return bool(self.decisions or self.problems)


def check_trace(audit: LedgerAudit, trace_id: str, spans: Sequence[Span] | None) -> Findings:
    """1. Verify each decision that the index, a span or a signed event ties to the trace.
    2. Each span agrees with its decision, each head with the log, and each tool span has a result.
    3. Each span that an event names is there.
    """
    return _Check(audit, trace_id, spans).run()


class _Check:
    def __init__(self, audit: LedgerAudit, trace_id: str, spans: Sequence[Span] | None) -> None:
        self._audit = audit
        self._trace_id = trace_id
        self._spans: dict[str, Span] = {}
        self._found = Findings(trace_id, None if spans is None else len({span.span_id for span in spans}))
        self._claims = Claims(audit, self._found.warnings)
        self._checked: dict[str, Checked | None] = {}  # None for one that failed, and has been reported.
        self._in_trace: dict[str, Checked] = {}
        self._naming: dict[str | None, list[Event]] = defaultdict(list)  # Signed events, by the span that they name.
        self._bare: list[Span] = []  # Tool spans that neither carry a decision nor are named by one.
        self._inner: dict[str, str] = {}  # By tool span, the one span inside it that is the same call.
        self._layers: set[str] = set()  # Stamped spans that are a part of another span's call.
        self._copies: list[Span] = []
        for span in spans or ():
            if self._spans.setdefault(span.span_id, span) != span:  # An exporter's retry sends equal ones.
                self._copies.append(span)
        # The gate's spans, by the tool span around them. That is where they are when a guard speaks up inside a tool.
        self._guards: dict[str, list[Span]] = defaultdict(list)
        for span in self._spans.values():
            if span.operation == attributes.AUTHORIZE_TOOL:
                for outer in self._layers_above(span):
                    self._guards[outer.span_id].append(span)

    def run(self) -> Findings:
        found, spans = self._found, [*self._spans.values(), *self._copies]
        self._gather(spans)
        for span in spans:
            try:
                head_size = self._claims.check_head(span)
                self._check_span(span, head_size)
            except Invalid as error:
                found.problems += error.problems
        self._match_bare_spans()
        found.witnessed = self._claims.witnessed
        found.decisions = sorted(self._in_trace.values(), key=lambda checked: checked.events[0].seq)
        for decision, events in found.decisions:
            span_ids = {trace.span_id for e in events if (trace := trace_of(e.body)).trace_id == self._trace_id}
            if found.spans is not None and (missing := sorted(filter(None, span_ids - self._spans.keys()))):
                found.warnings.append(f"{named(decision)} has a span that the trace lacks: {', '.join(missing)}.")
            if what := doubt(decision):
                found.warnings.append(f"{named(decision)} {what}.")
        if (seen := self._claims.largest_head) > (size := self._audit.head.size):
            found.problems.insert(
                0,
                f"This trace saw {seen:,} events in the log, and the ledger has {size:,}. "
                "It was cut short or restored from an older copy, or the trace belongs to another ledger.",
            )
        if found.archived:
            found.warnings.append(f"{moved_note(found.archived)} Their spans were not compared.")
        if found.spans is None:
            found.warnings.append(NOT_COMPARED)
        found.problems, found.warnings = list(dict.fromkeys(found.problems)), list(dict.fromkeys(found.warnings))
        return found

    def _gather(self, spans: Sequence[Span]) -> None:
        records, problems = self._audit.records, self._found.problems
        indexed = {entry.decision_id: entry for entry in records.entries(Filter(trace_id=self._trace_id))}
        stamps = {span.attributes.get(attributes.DECISION_ID, "") for span in spans} - indexed.keys() - {""}
        due = [*indexed.values(), *filter(None, map(records.find, sorted(stamps)))]
        repeated = {_still_waits_for(span) for span in spans}
        for entry in due:  # It grows by the relatives that signed events name, which the index cannot hide.
            if entry.decision_id in self._checked or not (checked := self._verify(entry)):
                continue
            decision = checked.decision
            here = [event for event in checked.events if trace_id_of(event.body) == self._trace_id]
            if bool(here) != (entry.decision_id in indexed):
                problems.append(f"The index of traces was altered for {entry.decision_id}.")
            if not here and entry.decision_id not in repeated:
                continue
            self._in_trace[entry.decision_id] = checked
            for event in here:
                self._naming[trace_of(event.body).span_id].append(event)
            children = decision.closing.children if decision.closing else ()
            for relative in filter(None, (decision.header.parent_decision_id, *children)):
                if relative not in indexed:
                    if other := records.find(relative):
                        due.append(other)
                    elif not self._audit.may_lack(relative, checked.events):
                        problems.append(f"{entry.decision_id} names {relative}, which is missing from the ledger.")

    def _verify(self, entry: Entry) -> Checked | None:
        self._checked[entry.decision_id] = None
        try:
            self._checked[entry.decision_id] = self._audit.decision(entry)
        except Invalid as error:
            self._found.problems += error.problems
        return self._checked[entry.decision_id]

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
        self._claims.compare(span, decision, own, is_layer=span.span_id in self._layers)
        if head_size is not None and own and head_size < own[0].seq:
            raise Invalid(f"The {span} carries a log head from before its own decision.")

    def _resolve(self, span: Span, stamp: str) -> Checked | None:
        if stamp in self._checked:
            return self._checked[stamp]
        if entry := self._audit.records.find(stamp):  # LoopGrid Core's id for it.
            return self._checked[entry.decision_id]
        if file := self._audit.archive_of(stamp):
            self._found.archived[stamp] = file
            return None
        # The id may have been cut short. If so, the events that name the span say whose it is.
        for decision_id in (*(event.body.decision_id for event in self._naming[span.span_id]), *self._in_trace):
            if self._claims.agrees(span, stamp, [decision_id]):
                return self._in_trace[decision_id]
        raise Invalid(f"The {span} names the decision {stamp}, which is missing from the ledger, or is in another.")

    def _check_tie(self, span: Span, decision: Decision, own: Sequence[Event]) -> None:
        """That the span is this decision's, and no other's."""
        operation, is_run = span.operation, decision.header.kind == "run"
        in_trace = decision.decision_id in self._in_trace
        is_eventless = not own and not self._was_stopped_inside(span, decision)
        if is_eventless and (operation == attributes.MCP_CALL or self._shares_a_stamp(span)):
            # The same call one layer down, which has no event to itself.
            self._layers.add(span.span_id)
            outer = next((up for up in self._above(span) if up.operation in attributes.TOOL_OPERATIONS), span)
            stamps = {each.attributes.get(attributes.DECISION_ID) for each in (span, outer)}
            ran = in_trace and not is_run and bool(decision.started_at or decision.header.ungoverned)
            naming = (self._in_trace[event.body.decision_id].decision for event in self._naming[span.span_id])
            is_another = any(other.header.ungoverned for other in naming)  # It has a record of its own.
            tied = ran and not is_another and (len(stamps) == 1 or self._was_admitted_inside(outer, decision))
        elif operation in attributes.TOOL_OPERATIONS:
            if in_trace and not is_run and not any(event.body.event_type in _RESULTS for event in own):
                if not self._was_stopped_inside(span, decision):
                    self._lacks_result(span, decision)
                return
            tied = bool(own) and not is_run
        elif _still_waits_for(span) and not self._naming[span.span_id]:
            tied = decision.verdict == APPROVAL_REQUIRED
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
            raise Invalid(f"The {span} names {named(decision)}, whose signed events do not name that span.")

    def _shares_a_stamp(self, span: Span) -> bool:
        """Whether the span processor took it for a second library's span of the call around it."""
        stamp = span.attributes.get(attributes.DECISION_ID)
        return bool(stamp) and self._is_part_of(span, lambda up: up.attributes.get(attributes.DECISION_ID) == stamp)

    def _is_part_of(self, span: Span, fits: Callable[[Span], bool]) -> bool:
        """Whether the span of the same tool around it answers for it, which that can do for only one."""
        outer = next(self._layers_above(span), None) if span.operation == attributes.EXECUTE_TOOL else None
        return bool(outer and fits(outer) and self._inner.setdefault(outer.span_id, span.span_id) == span.span_id)

    def _was_admitted_inside(self, span: Span, decision: Decision) -> bool:
        """Whether the span's tool made this further call, through a guard of its own."""
        events = self._in_trace[decision.decision_id].events
        guards = (self._spans.get(trace_of(e.body).span_id or "") for e in events if e.body.event_type == ev.REQUESTED)
        return any(span in self._above(guard) for guard in guards if guard)

    def _was_stopped_inside(self, span: Span, decision: Decision | None) -> bool:
        """Whether the library began the span, and the guard inside it then did not let the call start."""
        named_by = [event.body for guard in self._guards[span.span_id] for event in self._naming[guard.span_id]]
        if decision and not (named_by := [body for body in named_by if body.decision_id == decision.decision_id]):
            return decision.decision_id in map(_still_waits_for, self._guards[span.span_id])
        admitted = {body.decision_id for body in named_by if body.event_type == ev.REQUESTED}
        ended = {body.decision_id for body in named_by if body.event_type == ev.INCIDENT and "status" in body.payload}
        return bool(self._guards[span.span_id]) and admitted <= ended

    def _lacks_result(self, span: Span, decision: Decision) -> None:
        events = self._in_trace[decision.decision_id].events
        if not any(event.body.event_type in _RESULTS and not trace_of(event.body).span_id for event in events):
            raise Invalid(f"The {span} shows that the tool ran, but {named(decision)} has no result for it.")
        self._found.warnings.append(f"The result of the {span} was lost, and the host recorded it as unknown.")

    def _check_unstamped(self, span: Span) -> None:
        naming = self._naming[span.span_id]
        in_its_run = takewhile(lambda up: up.operation != attributes.INVOKE_AGENT, self._above(span))
        if span.operation == attributes.MCP_CALL and any(
            up.operation in attributes.TOOL_OPERATIONS for up in in_its_run
        ):
            return  # The same call one layer down, perhaps as the server saw it.
        is_eventless = not naming and not self._was_stopped_inside(span, None)
        if is_eventless and self._is_part_of(
            span, lambda up: up.operation == attributes.MCP_CALL and not self._was_stopped_inside(up, None)
        ):
            return  # As the framework behind that server saw it.
        if span.operation not in (*attributes.TOOL_OPERATIONS, attributes.AUTHORIZE_TOOL):
            return
        if calls := [c for e in naming if (c := self._in_trace[e.body.decision_id].decision).header.kind == "tool"]:
            own = [event for event in naming if event.body.decision_id == calls[0].decision_id]
            self._check_tie(span, calls[0], own)
            self._claims.compare(span, calls[0], own)
        elif span.operation == attributes.AUTHORIZE_TOOL:
            self._found.warnings.append(f"The {span} has no decision: the gate failed, or the run was cancelled.")
        elif not self._was_stopped_inside(span, None):
            self._bare.append(span)

    def _match_bare_spans(self) -> None:
        """Without the span processor, a result names the gate's span. Each such result answers for one tool span."""
        results: dict[object, list[str | None]] = defaultdict(list)  # By tool, the parents of the gate's spans.
        for span_id, events in self._naming.items():
            gate_span = self._spans.get(span_id or "")
            if any(event.body.event_type == ev.REQUESTED for event in events):
                for body in (event.body for event in events if event.body.event_type in _RESULTS):
                    results[body.payload.get("tool")].append(gate_span.parent_id if gate_span else None)
        for span in self._spans.values():
            is_archived = span.attributes.get(attributes.DECISION_ID) in self._found.archived
            if is_archived and span.operation == attributes.AUTHORIZE_TOOL:
                results[span.tool].append(span.parent_id)
        for span in self._bare:
            # The tool's span is the sibling of the gate's, unless that is missing, or one is inside the other.
            parents = results[span.tool]
            inside = (guard.parent_id for guard in self._guards[span.span_id])
            places = (span.span_id, *inside, span.parent_id, *(up.parent_id for up in self._above(span)), None)
            if fitting := [place for place in places if place in parents]:
                parents.remove(fitting[0])
                self._found.warnings.append(
                    "Tool spans carry no decision id, so they were matched to results by name and place. "
                    "Add bridge.span_processor to the tracer provider."
                )
            else:
                self._found.problems.append(f"The {span} shows a tool call that has no decision.")

    def _layers_above(self, span: Span) -> Iterator[Span]:
        """The spans of the same tool around it, up to its run or another tool."""
        for up in self._above(span):
            if up.operation in attributes.TOOL_OPERATIONS and up.tool == span.tool:
                yield up
            elif up.operation in (*attributes.TOOL_OPERATIONS, attributes.INVOKE_AGENT):
                return

    def _above(self, span: Span) -> Iterator[Span]:
        seen = {span.span_id}
        while span.parent_id in self._spans and span.parent_id not in seen:
            span = self._spans[span.parent_id]
            seen.add(span.span_id)
            yield span


def _still_waits_for(span: Span) -> str | None:
    """The decision, if the span is of a deferred call that was made again before its answer. That adds no event."""
    is_marked = span.attributes.get(attributes.STILL_WAITING, "").lower() == "true"
    if is_marked and span.operation == attributes.AUTHORIZE_TOOL:
        return span.attributes.get(attributes.DECISION_ID)
    return None
