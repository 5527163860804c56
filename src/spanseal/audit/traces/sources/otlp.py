"""OTLP JSON, which most backends wrap in an envelope of their own."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

from spanseal.audit.traces.sources.protocol import Source, Span, span

_BESIDE_SPANS = {"resource", "scope", "instrumentationLibrary", "schemaUrl"}


class Pair(Struct):
    key: str
    value: dict[str, Any] | None = None


class _Span(Struct, rename="camel"):
    trace_id: str
    span_id: str
    parent_span_id: str | None = None
    name: str = ""
    attributes: list[Pair] | None = None


class Otlp(Source):
    name = "OTLP"

    def read(self, document: object) -> Iterable[Span] | None:
        match document:
            case {"resourceSpans": resources}:
                return spans_of(resources)
            case {"resourceLogs": _} | {"resourceMetrics": _}:
                return ()  # A Collector can write all its signals to one file.
        return None


def spans_of(resources: object) -> Iterator[Span]:
    # The second name is from before OTLP 1.0. An older Jaeger and Grafana's download use it.
    scopes = _inside(resources, "scopeSpans", "instrumentationLibrarySpans")
    for each in msgspec.convert(_inside(scopes, "spans"), list[_Span]):
        yield span(each.trace_id, each.span_id, each.parent_span_id, each.name, values_of(each.attributes or ()))


def values_of(pairs: Iterable[Pair]) -> dict[str, object]:
    return {pair.key: value for pair in pairs for value in (pair.value or {}).values()}


def _inside(holders: object, *names: str) -> list[Any]:
    """An empty list may be left out. But then an unknown field could be that list, under another name."""
    found: list[Any] = []
    for holder in msgspec.convert(holders, list[dict[str, Any]]):
        if holder.keys().isdisjoint(names) and holder.keys() - _BESIDE_SPANS:
            raise ValueError(f"an unknown field stands where `{names[0]}` belongs")
        for name in names:
            found += msgspec.convert(holder.get(name) or [], list[Any])
    return found
