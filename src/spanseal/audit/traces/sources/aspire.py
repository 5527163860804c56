"""The Aspire dashboard's telemetry API, and the archive that it exports."""

import re
from collections.abc import Iterable

import httpx

from spanseal.audit.traces.sources.otlp import spans_of
from spanseal.audit.traces.sources.protocol import Incomplete, Located, Source, Span, by_path

EXPORTED_TRACES = re.compile(r"traces/[^/]+\.json")  # In OTLP JSON, a file for each resource.


class Aspire(Source):
    name = "Aspire"

    def read(self, document: object) -> Iterable[Span] | None:
        match document:
            case {"data": {"resourceSpans": _}, "totalCount": total, "returnedCount": returned} if total != returned:
                raise Incomplete
            case {"data": {"resourceSpans": resources}}:
                return spans_of(resources)
        return None

    def locate(self, link: httpx.URL) -> Located | None:
        return by_path(link, "traces/detail|api/telemetry/traces", "api/telemetry/traces/")
