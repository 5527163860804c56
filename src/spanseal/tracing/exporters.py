"""The exporters of the commands that run an agent: to an OTLP endpoint, and to a file."""

import base64
import json
import os
from collections.abc import Sequence
from pathlib import Path

from google.protobuf.json_format import MessageToDict  # type: ignore[import-untyped, unused-ignore]
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from spanseal.audit.addresses import web_address
from spanseal.errors import BadInput

_DOCUMENT_START = '{"resourceSpans": ['


def otlp_exporter(url: str | None) -> SpanExporter | None:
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


def check_replaceable(path: Path) -> None:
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


class Watched(SpanExporter):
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


class JsonFile(SpanExporter):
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
