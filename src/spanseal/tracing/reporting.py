"""Turns what was committed into metrics and log records.

That happens on a thread of its own, so that no log handler or meter provider can fail a call, or hold one up.
With no meter provider and the logger above INFO, nothing is queued and the thread never starts.
"""

import logging
import os
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from opentelemetry import metrics, trace

from spanseal.audit.text import printable
from spanseal.evidence import attributes
from spanseal.evidence.payloads import ALLOWED, APPROVAL_REQUIRED, BLOCKED, trace_of
from spanseal.ledger.transaction import Written
from spanseal.tracing.metrics import Instruments, describe, incident_code, is_verdict

MAX_QUEUED_REPORTS = 10_000  # More are dropped. The ledger still has every event.
FLUSH_SECONDS = 2
_VERDICTS = {ALLOWED: "allowed", APPROVAL_REQUIRED: "held for approval", BLOCKED: "denied"}

log = logging.getLogger("spanseal")
instruments = Instruments(metrics.get_meter("spanseal"))  # They follow a global provider that is set later.
_queues: dict[int, queue.SimpleQueue[Callable[[], object]]] = {}  # By process, since a fork inherits no thread.


def committed(events: Sequence[Written], seconds: float, error_type: str | None) -> None:
    """The writer's `on_commit`."""
    if _has_meter():
        _later(partial(_count, events, seconds, error_type))
    if events and log.isEnabledFor(logging.INFO):
        _later(partial(_log, events))


def authorized(seconds: float, error_type: str | None) -> None:
    """The gate's `on_answer`."""
    if _has_meter():
        _later(partial(instruments.time, "authorize", seconds, error_type))


def served(request: str, client: str | None, status: int, seconds: float) -> None:
    """The gate service has answered."""
    if _has_meter():
        _later(partial(instruments.served, request, client, status, seconds))


def flush() -> None:
    if reports := _queues.get(os.getpid()):
        done = threading.Event()
        reports.put(done.set)
        done.wait(FLUSH_SECONDS)


def _has_meter() -> bool:
    """Any provider but the API's own, which record nothing. A vendor's need not derive from the SDK's."""
    try:
        return not type(metrics.get_meter_provider()).__module__.startswith(metrics.__name__)
    except Exception:  # The first call loads any provider that the environment names.
        return False


def _later(report: Callable[[], object]) -> None:
    if (reports := _queues.get(os.getpid())) is None:
        new = queue.SimpleQueue[Callable[[], object]]()
        if (reports := _queues.setdefault(os.getpid(), new)) is new:
            try:
                threading.Thread(target=_work, args=[new], name="spanseal-reporting", daemon=True).start()
            except RuntimeError:  # The interpreter is shutting down, or has too many threads.
                del _queues[os.getpid()]
    if reports.qsize() < MAX_QUEUED_REPORTS:
        reports.put(report)


def _work(reports: queue.SimpleQueue[Callable[[], object]]) -> None:
    while True:
        with suppress(Exception):
            reports.get()()


def _count(events: Sequence[Written], seconds: float, error_type: str | None) -> None:
    instruments.time("commit", seconds, error_type)
    for written in events:
        instruments.count(written)


def _log(events: Sequence[Written]) -> None:
    for written in events:
        decision, body, code = written.decision, written.body, incident_code(written)
        if not (code or is_verdict(written)):
            continue
        fields, ids = describe(decision) | {attributes.DECISION_ID: decision.decision_id}, trace_of(body)
        if code:
            fields[attributes.INCIDENT] = code
            text = f"{decision.tool or decision.header.kind} had the incident {code}"
        else:
            verdict = _VERDICTS.get(decision.verdict or fields.get(attributes.WOULD_HAVE, ""))
            text = f"{decision.tool} {'was' if decision.verdict else 'would have been'} {verdict}"
            text += f" by {fields[attributes.RULE_ID]}" if attributes.RULE_ID in fields else ""
        fields |= {attributes.AGENT_NAME: decision.agent} | (
            {"spanseal.trace_id": ids.trace_id} if ids.trace_id else {}
        )
        with trace.use_span(_span(ids.trace_id, ids.span_id)):  # For handlers that read the current trace.
            log.info("%s (%s).", printable(text), decision.decision_id, extra=fields)


def _span(trace_id: str | None, span_id: str | None) -> trace.Span:
    with suppress(ValueError):  # A host's own verdict can hold anything there.
        return trace.NonRecordingSpan(trace.SpanContext(int(trace_id or "", 16), int(span_id or "", 16), False))
    return trace.INVALID_SPAN
