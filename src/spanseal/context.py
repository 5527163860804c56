"""What the calling code brings with it: its place in a trace, and whether it can await."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

from opentelemetry.trace import Span, get_current_span

from spanseal.evidence.payloads import Trace

T = TypeVar("T")


def trace_of_span(span: Span | None) -> Trace:
    context = span.get_span_context() if span else None
    return Trace(f"{context.trace_id:032x}", f"{context.span_id:016x}") if context and context.is_valid else Trace()


def current_trace() -> Trace:
    return trace_of_span(get_current_span())


def blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs one of our coroutines for a caller that cannot await, and leaves that caller's event loop alone."""
    if not _is_in_a_loop():
        return _run(coroutine)
    with ThreadPoolExecutor(1, "spanseal-blocking") as thread:
        return thread.submit(copy_context().run, _run, coroutine).result()


def _is_in_a_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _run(coroutine: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(coroutine)
