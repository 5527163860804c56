"""Jaeger's query APIs, and the download from its page."""

from collections.abc import Iterable, Iterator
from typing import Any

import httpx
import msgspec
from msgspec import Struct, field

from spanseal.audit.traces.sources.otlp import spans_of
from spanseal.audit.traces.sources.protocol import Incomplete, Located, Source, Span, by_path, span

# Jaeger calls the first API internal, and has begun to retire it. Other backends offer only that one.
APIS = ("api/traces/", "api/v3/traces/")


class _Tag(Struct):
    key: str
    value: Any = None


class _Reference(Struct):
    kind: str = field(name="refType")
    span_id: str = field(name="spanID")


class _Span(Struct):
    trace_id: str = field(name="traceID")
    span_id: str = field(name="spanID")
    name: str = field(name="operationName")
    references: list[_Reference] | None = None
    tags: list[_Tag] | None = None


class _Trace(Struct):
    spans: list[_Span]


class Jaeger(Source):
    name = "Jaeger"

    def read(self, document: object) -> Iterable[Span] | None:
        match document:
            case {"result": {"resourceSpans": resources}}:
                return spans_of(resources)
            case {"data": [_, *_], "errors": [_, *_]}:
                raise Incomplete
            case {"data": list() | None as traces}:
                return _spans(traces or [])
            case {"spans": _}:
                return _spans([document])
        return None

    def locate(self, link: httpx.URL) -> Located | None:
        return by_path(link, "trace|api/traces|api/v3/traces", *APIS)


def _spans(traces: object) -> Iterator[Span]:
    for trace in msgspec.convert(traces, list[_Trace]):
        for each in trace.spans:
            parent = next((to.span_id for to in each.references or () if to.kind == "CHILD_OF"), None)
            yield span(each.trace_id, each.span_id, parent, each.name, {tag.key: tag.value for tag in each.tags or ()})
