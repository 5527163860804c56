"""Zipkin's API, and the download from its page. Zipkin puts span names in lower case, but leaves tags as they are."""

from collections.abc import Iterable

import httpx
import msgspec
from msgspec import Struct

from spanseal.audit.traces.sources.protocol import Located, Source, Span, by_path, span


class _Span(Struct, rename="camel"):
    trace_id: str
    id: str
    parent_id: str | None = None
    name: str = ""
    tags: dict[str, str | int | float | bool] = {}


class Zipkin(Source):
    name = "Zipkin"

    def read(self, document: object) -> Iterable[Span] | None:
        match document:
            case {"traceId": _, "id": _, "binaryAnnotations": _}:
                raise ValueError("it is in the format of API v1, and only v2 is read")
            case {"traceId": _, "id": _}:
                one = msgspec.convert(document, _Span)
                return [span(one.trace_id, one.id, one.parent_id, one.name, one.tags)]
        return None

    def locate(self, link: httpx.URL) -> Located | None:
        """Its API is also served below /zipkin, which may be all that a proxy passes on."""
        return by_path(link, "(?<=/zipkin/)traces|api/v2/trace", "api/v2/trace/")
