"""Tracing for the commands that run an agent. Nothing is exported unless a flag or a variable asks for it."""

import base64
import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any

import click
from google.protobuf.json_format import MessageToDict  # type: ignore[import-untyped, unused-ignore]
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from spanseal.audit.addresses import web_address
from spanseal.bridge import Bridge
from spanseal.cli.options import FILE, Command
from spanseal.cli.output import say
from spanseal.errors import BadInput
from spanseal.tracing.scrubbing import scrubbed

MAX_QUEUED_SPANS = 1_000_000  # A replay makes spans much faster than an agent does.
_DOCUMENT_START = '{"resourceSpans": ['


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
            _check_replaceable(spans_file)
        return command(exports=Exports(_otlp_exporter(otlp), spans_file), **options)

    return with_exports


@contextmanager
def tracing(bridge: Bridge, exports: Exports) -> Iterator[None]:
    resource = Resource.create({SERVICE_NAME: "spanseal"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(bridge.span_processor)
    targets = {"the OTLP endpoint": exports.otlp, str(exports.file): exports.file and _JsonFile(exports.file)}
    watched = {name: _Watched(exporter) for name, exporter in targets.items() if exporter}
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


def _otlp_exporter(url: str | None) -> SpanExporter | None:
    """The exporters read the other OTEL_EXPORTER_OTLP_* variables themselves."""
    if not (url or _setting("ENDPOINT")):
        return None
    protocol, address = _setting("PROTOCOL") or "http/protobuf", web_address(url) if url else None
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter(url)
    if protocol != "http/protobuf":
        raise BadInput(f"The OTLP protocol {protocol} is not supported. Use http/protobuf or grpc.")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    if not address:
        web_address(_setting("ENDPOINT") or "")  # The exporter would find fault with it only in its own thread.
    elif not (path := address.path.rstrip("/")).endswith("/v1/traces"):
        url = str(address.copy_with(path=f"{path}/v1/traces"))
    return http.OTLPSpanExporter(url)


def _setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


def _check_replaceable(path: Path) -> None:
    """A slip of the hand must not overwrite the conversations or the ledger."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_DOCUMENT_START))
    except OSError as error:
        if isinstance(error, FileNotFoundError) and path.parent.is_dir():
            return
        raise BadInput(f"{path}: {error.strerror}.") from None
    if start not in (b"", _DOCUMENT_START.encode()):
        raise BadInput(f"{path} already exists, and --spans did not write it. Name another file.")


class _Watched(SpanExporter):
    """Gives up after a batch that failed all its retries, so that a dead backend costs one timeout."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter
        self.lost = 0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        if not self.lost and self._exporter.export(spans) is SpanExportResult.SUCCESS:
            return SpanExportResult.SUCCESS
        self.lost += len(spans)
        return SpanExportResult.FAILURE

    def shutdown(self) -> None:
        self._exporter.shutdown()


class _JsonFile(SpanExporter):
    """One document on one line, which readers of JSON and of JSON lines both take."""

    def __init__(self, path: Path) -> None:
        self._path, self._separator = path, ""
        if not self._write(_DOCUMENT_START, "w"):
            raise BadInput(f"{path} cannot be written.")

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        resources = MessageToDict(encode_spans(spans), use_integers_for_enums=True)["resourceSpans"]
        for span in (span for resource in resources for scope in resource["scopeSpans"] for span in scope["spans"]):
            for holder in (span, *span.get("links", ())):
                # OTLP departs from protobuf's JSON here: ids are hex, not base64.
                for name in holder.keys() & {"traceId", "spanId", "parentSpanId"}:
                    holder[name] = base64.b64decode(holder[name]).hex()
        text, self._separator = self._separator + ", ".join(map(json.dumps, resources)), ", "
        return SpanExportResult.SUCCESS if self._write(text) else SpanExportResult.FAILURE

    def shutdown(self) -> None:
        self._write("]}\n")

    def _write(self, text: str, mode: str = "a") -> bool:
        try:
            with self._path.open(mode, encoding="utf-8") as file:
                file.write(text)
        except OSError:
            return False
        return True
