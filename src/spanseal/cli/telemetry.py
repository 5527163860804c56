"""Tracing for the commands that run an agent."""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider

from spanseal.bridge import Bridge


@contextmanager
def tracing(bridge: Bridge) -> Iterator[None]:
    provider = TracerProvider(resource=Resource.create({"service.name": "spanseal"}), shutdown_on_exit=False)
    provider.add_span_processor(bridge.span_processor)
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()
