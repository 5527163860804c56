"""Tempo's APIs, and Grafana's links and downloads."""

import re
from collections.abc import Iterable, Iterator

import httpx
import msgspec
from msgspec import Struct

from spanseal.audit.traces.sources.otlp import spans_of
from spanseal.audit.traces.sources.protocol import Incomplete, Located, Source, Span, as_trace_id, by_path, path_of

# Through Grafana, the second also reaches a data source that is Jaeger, and the third one that is Zipkin.
_APIS = ("api/v2/traces/", "api/traces/", "api/v2/trace/")


class _DataSource(Struct):
    uid: str


class _Query(Struct):
    query: object = None
    datasource: _DataSource | str | None = None


class _Pane(Struct):
    queries: list[_Query] = []
    datasource: _DataSource | str | None = None


class Tempo(Source):
    name = "Tempo"

    def read(self, document: object) -> Iterable[Span] | None:
        match document:
            case {"trace": {"resourceSpans": _}, "status": status} if status not in ("COMPLETE", 0):
                raise Incomplete
            case {"batches": resources} | {"trace": {"resourceSpans": resources}}:
                return spans_of(resources)
            case {"trace": dict(trace)} if not trace:  # Its answer for an unknown id.
                return ()
        return None

    def locate(self, link: httpx.URL) -> Located | None:
        base, _, page = path_of(link).rstrip("/").rpartition("/")
        if page != "explore":
            return by_path(link, "api/v2/traces", *_APIS[:2])
        try:
            ((uid, trace_id),) = set(_shown(link.params))
        except (ValueError, RecursionError):  # It shows no trace, or two side by side.
            return None
        return Located(trace_id, f"{base}/api/datasources/proxy/uid/{uid}", _APIS)


def _shown(parameters: httpx.QueryParams) -> Iterator[tuple[str, str]]:
    """The data source and id of each trace in Grafana's Explore. Older links have `left` and `right` for `panes`."""
    panes = [*msgspec.json.decode(parameters.get("panes", "{}"), type=dict[str, _Pane]).values()]
    panes += (msgspec.json.decode(parameters[side], type=_Pane) for side in ("left", "right") if side in parameters)
    for pane in panes:
        for query in pane.queries:
            source = query.datasource or pane.datasource or ""
            uid = source if isinstance(source, str) else source.uid
            trace_id = as_trace_id(query.query.strip()) if isinstance(query.query, str) else None
            if trace_id and re.fullmatch(r"[A-Za-z0-9_-]+", uid):
                yield uid, trace_id
