"""A saved query result of Application Insights. It has no API that gives a trace by its id."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from spanseal.audit.traces.sources.protocol import Incomplete, Source, Span, span

# The trace's id, the span's, its parent's, its name and its attributes: in the resource's tables, and in a workspace's.
_COLUMNS = (
    ("operation_Id", "id", "operation_ParentId", "name", "customDimensions"),
    ("OperationId", "Id", "ParentId", "Name", "Properties"),
)
# A query over every table also finds logs, exceptions and events under a trace's id.
_NOT_SPANS = ("trace", "exception", "customEvent", "AppTraces", "AppExceptions", "AppEvents")


class _Column(Struct):
    name: str


class _Table(Struct):
    columns: list[_Column]
    rows: list[list[Any]]


class ApplicationInsights(Source):
    name = "Application Insights"

    def read(self, document: object) -> Iterable[Span] | None:
        match document:
            case {"tables": _, "error": error} if error:
                raise Incomplete
            case {"tables": tables}:
                return _spans(
                    dict(zip((column.name for column in table.columns), row, strict=True))
                    for table in msgspec.convert(tables, list[_Table])
                    for row in table.rows
                )
            case {"operation_Id": _} | {"OperationId": _} if isinstance(document, dict):
                return _spans([document])  # One row, from a CSV file or from `az monitor log-analytics query`.
        return None


def csv_rows(text: str) -> Iterator[tuple[int, object]] | None:
    """Each row of the portal's export with its line, or None if the text is no such file."""
    header = text.partition("\n")[0]
    if header.lstrip().startswith(("{", "[")) or not any(columns[0] in header for columns in _COLUMNS):
        return None
    # A spreadsheet may have saved it again, with the delimiter of its locale.
    delimiter = max(",;\t", key=header.count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)

    def rows() -> Iterator[tuple[int, object]]:
        names = [name.strip() for name in next(reader)]
        for values in (row for row in reader if "".join(row).strip()):
            if len(values) != len(names):
                raise csv.Error("a row does not fit the columns")
            yield reader.line_num, dict(zip(names, values, strict=True))

    return rows()


def _spans(rows: Iterable[Mapping[str, Any]]) -> Iterator[Span]:
    for row in rows:
        if (row.get("itemType") or row.get("Type")) in _NOT_SPANS:
            continue
        columns = _COLUMNS[_COLUMNS[1][0] in row]
        if missing := [name for name in columns if name not in row]:
            raise ValueError(f"the query must also give {', '.join(missing)}")
        trace_id, span_id, parent_id, name = (msgspec.convert(row[name] or "", str) for name in columns[:4])
        found = row[columns[4]] or {}
        try:
            found = msgspec.convert(json.loads(found) if isinstance(found, str) else found, dict[str, Any])
        except ValueError:
            raise ValueError(f"a row's {columns[4]} is not a whole JSON object") from None
        # A root has the trace's id for its parent's.
        yield span(trace_id, span_id, None if parent_id == trace_id else parent_id, name, found)
