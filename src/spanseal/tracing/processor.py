"""Stamps GenAI spans with their decisions, and records the ones that no middleware saw."""

import logging
import os
import sys
import time
import weakref
from collections.abc import Iterator
from itertools import takewhile

from msgspec import Struct
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor
from opentelemetry.trace import StatusCode, get_current_span

from spanseal.client.client import Client
from spanseal.client.permit import Permit
from spanseal.client.runs import ModelCall, Reply, Run
from spanseal.client.scope import Scope
from spanseal.client.ungoverned import UngovernedCall
from spanseal.context import trace_of_span
from spanseal.errors import SpansealError
from spanseal.evidence import attributes
from spanseal.evidence.canonical import label
from spanseal.tracing.undecided import PATIENCE_SECONDS, Undecided

_MAX_GUARDED_NAMES = 1000  # Of those that are learned from calls.
_UNGOVERNED = {attributes.UNGOVERNED: True}
_UNSTAMPED: dict[str, str | bool] = {
    attributes.UNGOVERNED: False,
    attributes.DECISION_ID: "",
    attributes.EVIDENCE_URL: "",
}

log = logging.getLogger("spanseal")


_PROCESSORS: "weakref.WeakSet[EvidenceProcessor]" = weakref.WeakSet()


def _forget_places() -> None:
    """A forked child has its parent's current span, but is not in that run."""
    for processor in _PROCESSORS:
        processor._places.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_places)


class _Place(Struct, frozen=True):
    """Where a live span stands, for its children and for its own end."""

    run: Run | None = None
    call: Permit | UngovernedCall | None = None
    unseen: Run | ModelCall | UngovernedCall | None = None  # What the processor itself must finish.
    own_run: bool = False  # The run was made for this one model call.
    model: str = ""  # That of the model call which it is, or is a part of.
    outside: object = None  # The step around a tool span that a guard claimed. What runs in that span is no part of it.


class EvidenceProcessor(SpanProcessor):
    """It never raises: on older SDKs an error here would fail the application's call."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._places: dict[int, tuple[weakref.ref[Span], _Place]] = {}
        self._inner = weakref.WeakKeyDictionary[Span, int]()  # By tool span, the one inside it that is the same call.
        self._layers = weakref.WeakKeyDictionary[UngovernedCall, set[int]]()  # The inner spans that name each.
        self.undecided = Undecided()
        _PROCESSORS.add(self)

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        span_id = span.get_span_context().span_id
        if span_id in self._places or self._client.gate.closed:  # It may have been added twice.
            return
        if self._client.scopes.is_elsewhere():
            return
        try:
            parent = self._places.get(outer.span_id) if (outer := span.parent) else None
            above = _below(parent[1]) if parent else _Place()
            place = self._place(span, above)
            if place.run or place.call:
                # A span that is dropped without ending takes its entry with it.
                self._places[span_id] = (weakref.ref(span, lambda _: self._places.pop(span_id, None)), place)
        except Exception as error:
            _report(span, error)

    def on_end(self, span: ReadableSpan) -> None:
        entry = self._places.pop(context.span_id, None) if (context := span.context) else None
        if entry and entry[1].unseen:
            try:
                if call := self.undecided.take(span.context.span_id):
                    call.write()
                _finish(span, entry[1].unseen)
                if entry[1].own_run and entry[1].run:
                    entry[1].run.close(_error_type(span))
            except Exception as error:
                _report(span, error)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        """Always true: the SDK skips the processors after one that says false, and a failure is logged."""
        self.shutdown()
        return True

    def shutdown(self) -> None:
        """Only flushes. The gate must outlive the application's telemetry."""
        if not self._client.gate.closed:
            try:
                self.undecided.write(due_by=time.monotonic() + PATIENCE_SECONDS)
                self._client.gate.flush()
            except SpansealError as error:
                log.error("Evidence could not be flushed. %s", error)

    def current_run(self) -> Run | None:
        """The innermost run around the running code, even if only its span was seen."""
        entry = self._places.get(get_current_span().get_span_context().span_id)
        return _run_around(self._client.scopes.get(), entry[1] if entry else _Place())

    def expect_guard(self, tool: str) -> None:
        self.undecided.guarded.add(label(tool))

    def claim(self, tool: str) -> list[Span]:
        """The libraries' own spans around the call that is being authorized, outermost last. They get no record."""
        entry = self._places.get(current := get_current_span().get_span_context().span_id)
        call = entry[1].call if entry else None
        if not isinstance(call, UngovernedCall) or call.tool != label(tool):
            return []
        own = self._places.get(span_id := int(call.trace.span_id or "0", 16))
        if not own or not (outermost := own[0]()):
            return []
        inner = takewhile(lambda span: span is not outermost, self._upwards(current))
        spans = [*(span for span in inner if attributes.DECISION_ID in (span.attributes or {})), outermost]
        # A span that is not around the guard ran without it, and already names the ungoverned call.
        is_all = self._layers.get(call, set()) <= {span.get_span_context().span_id for span in spans}
        if not is_all or not self.undecided.take(span_id):
            return []
        call.suspect(False)
        for span in spans:
            if held := self._places.get(span_id := span.get_span_context().span_id):
                self._places[span_id] = (held[0], _Place(held[1].run, outside=self._client.scopes.get().step))
            # An attribute can be changed, but not removed. The gate may fail before there is another decision to name.
            span.set_attributes({name: blank for name, blank in _UNSTAMPED.items() if name in (span.attributes or {})})
        if len(self.undecided.guarded) < _MAX_GUARDED_NAMES:
            self.expect_guard(tool)
        return spans

    def _upwards(self, span_id: int) -> Iterator[Span]:
        """This span and those around it, as far as they are live."""
        while (entry := self._places.get(span_id)) and (span := entry[0]()):
            yield span
            span_id = span.parent.span_id if span.parent else 0

    def _place(self, span: Span, above: _Place) -> _Place:
        kind, _, target = (name := span.name).partition(" ")
        if kind == attributes.AUTHORIZE_TOOL:
            return above
        found = span.attributes or {}
        operation = attributes.operation_of(name, found)
        if operation == attributes.INVOKE_AGENT:
            return self._agent(span, str(found.get(attributes.AGENT_NAME) or target), above)
        if operation in attributes.MODEL_OPERATIONS:
            return self._model(span, str(found.get(attributes.REQUEST_MODEL) or target), above)
        if operation == attributes.MCP_CALL and (place := self._one_layer_down(span, above)):
            return place
        if operation in attributes.TOOL_OPERATIONS:
            return self._tool(span, label(attributes.tool_of(name, found)), above)
        return above

    def _agent(self, span: Span, agent: str, above: _Place) -> _Place:
        scope = self._client.scopes.get()
        if isinstance(run := scope.step, Run) and run.span_name == span.name:
            run.adopt(span)
            return _Place(run)
        run = self._unseen_run(span, agent, scope, above)
        return _Place(run, None, run)

    def _model(self, span: Span, model: str, above: _Place) -> _Place:
        """A framework and the provider's SDK under it may each trace one call. Only the outer span stands for it."""
        if above.model and above.model.endswith(model):  # A router leaves out a prefix, as in `openai/gpt-5`.
            return above
        scope = self._client.scopes.get()
        if isinstance(call := scope.step, ModelCall):
            if isinstance(earlier := call.span, Span):
                if earlier.is_recording():
                    return above
                attempt = ModelCall(call.run, call.model)  # Inner middleware is trying again.
                attempt.span = earlier
                _finish(earlier, attempt)
            call.span = span
            self._client.stamp(span, call.run.decision_id)
            return _Place(call.run, model=model)
        self._client.gate.room_blocking()
        outer = _run_around(scope, above)
        run = outer if outer and not outer.closed else self._unseen_run(span, None, scope, above)
        run.open_locally()
        call = ModelCall(run, label(model) or None)
        call.span = span
        self._client.stamp(span, run.decision_id)
        return _Place(run, None, call, own_run=run is not outer, model=model)

    def _tool(self, span: Span, tool: str, above: _Place) -> _Place:
        scope = self._client.scopes.get()
        run = _run_around(scope, above)
        if isinstance(seen := scope.step, Permit | UngovernedCall) and seen.span is None and seen.span_tool == tool:
            seen.span = span
            self._client.stamp(span, seen.decision_id, None if isinstance(seen, Permit) else _UNGOVERNED)
            return _Place(run, seen)
        if self._is_traced_already(span, tool, above) and (place := self._one_layer_down(span, above)):
            return place
        self._client.gate.room_blocking()
        call = UngovernedCall(self._client, "span", tool, trace_of_span(span), run, at_once=False)
        self.undecided.add(span.get_span_context().span_id, call)
        self._client.stamp(span, call.decision_id, None if tool in self.undecided.guarded else _UNGOVERNED)
        return _Place(run, call, call)

    def _is_traced_already(self, span: Span, tool: str, above: _Place) -> bool:
        """Whether it is the first inside another library's span for this tool. Any other is a second call."""
        span_id, call = span.get_span_context().span_id, self._call_under_way(above)
        for outer in self._upwards(span.parent.span_id if span.parent else 0):
            operation = attributes.operation_of(outer.name, found := outer.attributes or {})
            if operation == attributes.INVOKE_AGENT:
                break
            if operation in attributes.TOOL_OPERATIONS:
                is_same = label(attributes.tool_of(outer.name, found)) == tool
                is_its_call = call is not None and found.get(attributes.DECISION_ID) == call.decision_id
                is_layer = is_same and is_its_call and outer.instrumentation_scope != span.instrumentation_scope
                return is_layer and self._inner.setdefault(outer, span_id) == span_id
        return False

    def _call_under_way(self, above: _Place) -> Permit | UngovernedCall | None:
        step = self._client.scopes.get().step
        return above.call or (step if isinstance(step, Permit) and step is not above.outside else None)

    def _one_layer_down(self, span: Span, above: _Place) -> _Place | None:
        """Makes the span a part of the call that is under way, if there is one."""
        if not (call := self._call_under_way(above)):
            return None
        if isinstance(call, UngovernedCall):
            self._layers.setdefault(call, set()).add(span.get_span_context().span_id)
        self._client.stamp(span, call.decision_id)
        return _Place(above.run, call)

    def _unseen_run(self, span: Span, agent: str | None, scope: Scope, above: _Place) -> Run:
        self._client.gate.room_blocking()
        run = Run(self._client, agent, Scope(scope.subject, None, _run_around(scope, above), permit=scope.permit))
        run.span = span
        run.open_locally()
        self._client.stamp(span, run.decision_id)
        return run


def _below(place: _Place) -> _Place:
    return _Place(place.run, place.call, model=place.model, outside=place.outside)


def _run_around(scope: Scope, above: _Place) -> Run | None:
    """The innermost run: the span tree knows the ungoverned ones, and the scope those without spans."""
    run = above.run
    while run and run is not scope.run:
        run = run.parent
    return above.run if above.run and run is scope.run else scope.run


def _finish(span: ReadableSpan, unseen: Run | ModelCall | UngovernedCall) -> None:
    found, error_type = span.attributes or {}, _error_type(span)
    # A cancelled span ends without an error status, while the cancellation is still being raised.
    unwinding = sys.exception()
    interrupted = type(unwinding).__name__ if unwinding and not isinstance(unwinding, Exception) else None
    if isinstance(unseen, Run):
        unseen.close(error_type or interrupted or unseen.broken_off)
    elif isinstance(unseen, UngovernedCall):
        unseen.ended("failed" if error_type else "unknown" if interrupted else "executed", error_type)
    elif error_type or interrupted:
        unseen.abandon(error_type or interrupted)
    else:
        model, used, made = map(
            found.get, (attributes.RESPONSE_MODEL, attributes.INPUT_TOKENS, attributes.OUTPUT_TOKENS)
        )
        unseen.complete(
            Reply(
                model=model if isinstance(model, str) else None,
                input_tokens=used if isinstance(used, int) else None,
                output_tokens=made if isinstance(made, int) else None,
            )
        )


def _error_type(span: ReadableSpan) -> str | None:
    named = (span.attributes or {}).get(attributes.ERROR_TYPE)
    return label(named) if named else "Error" if span.status.status_code is StatusCode.ERROR else None


def _report(span: ReadableSpan, error: Exception) -> None:
    cause = error if isinstance(error, SpansealError) else type(error).__name__
    log.error("The span %r was not recorded: %s", span.name, cause)
