"""MLflow's API, and the JSON that its client and `mlflow traces get` write."""

import json
import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

import httpx
import msgspec
from msgspec import Struct

from spanseal.audit.traces.sources.otlp import Pair, values_of
from spanseal.audit.traces.sources.protocol import Located, Source, Span, path_of, span

_API = "api/3.0/mlflow/traces/get"


class _Span(Struct):
    trace_id: str
    span_id: str
    parent_span_id: str | None = None
    name: str = ""
    attributes: list[Pair] | dict[str, str] = []  # The client writes a map, with each value as JSON text.


class Mlflow(Source):
    name = "MLflow"

    def read(self, document: object) -> Iterable[Span] | None:
        match document:
            case {"trace": {"spans": spans}} | {"info": _, "data": {"spans": spans}}:
                return _spans(spans)
        return None

    def locate(self, link: httpx.URL) -> Located | None:
        """Its page keeps the route in the fragment."""
        ids = set(re.findall(r"[=/]tr-([0-9a-f]{32})\b", f"{unquote(link.query)}#{link.fragment}"))
        base = path_of(link).removesuffix(_API).rstrip("/")
        return Located(ids.pop(), base, (f"{_API}?trace_id=tr-",)) if len(ids) == 1 else None


def _spans(spans: object) -> Iterator[Span]:
    for each in msgspec.convert(spans, list[_Span]):
        given = each.attributes
        found = values_of(given) if isinstance(given, list) else {key: json.loads(given[key]) for key in given}
        yield span(each.trace_id, each.span_id, each.parent_span_id, each.name, found)
