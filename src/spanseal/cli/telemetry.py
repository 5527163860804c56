"""Tracing for the commands that run an agent. Nothing is exported unless a flag or a variable asks for it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any

import click
from opentelemetry import trace
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from spanseal.bridge import Bridge
from spanseal.cli.options import FILE, Command
from spanseal.cli.output import say
from spanseal.tracing.exporters import JsonFile, Watched, check_replaceable, otlp_exporter
from spanseal.tracing.scrubbing import scrubbed

MAX_QUEUED_SPANS = 1_000_000  # A replay makes spans much faster than an agent does.


@dataclass(frozen=True)
class Exports:
    otlp: SpanExporter | None
    file: Path | None


def export_options(command: Command) -> Command:
    """Passes `exports`, having checked them before anything is written."""

    @click.option("--otlp", metavar="URL", help="Send spans here. Default: OTEL_EXPORTER_OTLP_ENDPOINT, else nowhere.")
    @click.option("--spans", "spans_file", type=FILE, help="Write the spans to this file, as OTLP JSON.")
    @wraps(command)
    def with_exports(otlp: str | None, spans_file: Path | None, **options: Any) -> Any:
        if spans_file:
            check_replaceable(spans_file)
        return command(exports=Exports(otlp_exporter(otlp), spans_file), **options)

    return with_exports


@contextmanager
def tracing(bridge: Bridge, exports: Exports) -> Iterator[None]:
    resource = Resource.create({SERVICE_NAME: "spanseal"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(bridge.span_processor)
    targets = {"the OTLP endpoint": exports.otlp, str(exports.file): exports.file and JsonFile(exports.file)}
    watched = {name: Watched(exporter) for name, exporter in targets.items() if exporter}
    for exporter in watched.values():
        provider.add_span_processor(BatchSpanProcessor(scrubbed(exporter), max_queue_size=MAX_QUEUED_SPANS))
    trace.set_tracer_provider(provider)
    logging.getLogger("opentelemetry.exporter").setLevel(logging.ERROR)  # Not a line for each retry.
    try:
        yield
    finally:
        provider.force_flush()
        provider.shutdown()
    for name, exporter in watched.items():
        if exporter.lost:
            say(f"Warning: {exporter.lost:,} spans did not reach {name}. The evidence is complete.", error=True)
