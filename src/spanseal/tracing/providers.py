"""Joins providers that something else built, whose exporters are out of reach.

The SDK has no public way to stand in front of a processor that was already added. Each provider hands everything to
one private fan-out processor, so its one method is wrapped. This is the only use of the SDK's private names.
"""

import logging
from collections.abc import Iterable
from typing import Any, Protocol

from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from spanseal.errors import SpansealError
from spanseal.tracing.scrubbing import Scrubber

try:
    from opentelemetry.logs import get_logger_provider
except ImportError:  # Its name before OpenTelemetry 1.46.
    from opentelemetry._logs import get_logger_provider

log = logging.getLogger("spanseal")


class _Bridge(Protocol):
    @property
    def span_processor(self) -> SpanProcessor: ...


def join_providers(
    bridge: _Bridge, *, key: bytes | None = None, keep: Iterable[str] = (), also: Iterable[str] = ()
) -> None:
    """Gives spans their decision's id, and scrubs all spans and log records of the global providers.

    Call it once, after Agent Framework's `configure_otel_providers()` or whatever else sets them up. `key`, `keep` and
    `also` are those of `scrubbed`.
    """
    scrubber, spans, logs = Scrubber(key, keep, also), trace.get_tracer_provider(), get_logger_provider()
    if hasattr(logs, "add_log_record_processor"):
        _scrub_logs(_fan_out(logs, "_multi_log_record_processor"), scrubber)
    if isinstance(spans, TracerProvider):
        _scrub_spans(_fan_out(spans, "_active_span_processor"), scrubber)
        spans.add_span_processor(bridge.span_processor)
    elif not isinstance(spans, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        raise SpansealError(f"join_providers() cannot scrub a {type(spans).__name__}. Wrap exporters in scrubbed().")
    else:  # No error: the framework sets none if it has no exporter, as on a developer's machine.
        log.warning(
            "No tracer provider is set, and one that is set later will not be scrubbed. "
            "If spans are to be exported, call join_providers() after configure_otel_providers()."
        )


def _fan_out(provider: object, name: str) -> Any:
    if not hasattr(provider, name):
        raise SpansealError("join_providers() cannot scrub on this OpenTelemetry SDK. Wrap exporters in scrubbed().")
    return getattr(provider, name)


def _scrub_spans(processor: Any, scrubber: Scrubber) -> None:
    on_end = processor.on_end
    processor.on_end = lambda span: on_end(scrubber.span(span))


def _scrub_logs(processor: Any, scrubber: Scrubber) -> None:
    on_emit = processor.on_emit

    def scrub_first(emitted: Any) -> None:
        scope = emitted.instrumentation_scope
        scrubber.log(emitted.log_record, scope.name if scope else "")
        on_emit(emitted)

    processor.on_emit = scrub_first
