"""Spans in the shapes of the backends that the tests cannot run, as their source code or documentation gives them."""

import csv
import io
import json
import zipfile
from urllib.parse import quote

from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from support.traces import span_id, trace_id

CLASSIC_COLUMNS = ("operation_Id", "id", "operation_ParentId", "name", "customDimensions", "itemType")
WORKSPACE_COLUMNS = ("OperationId", "Id", "ParentId", "Name", "Properties", "Type")


def tempo_v1(spans):
    return {"batches": MessageToDict(encode_spans(spans))["resourceSpans"]}


def tempo_v2(spans):
    return {"trace": MessageToDict(encode_spans(spans)), "metrics": {"inspectedBytes": "9"}}


def _with_hex_ids(spans, value_of):
    return [
        {"traceId": trace_id(span), "spanId": span_id(span), "name": span.name}
        | {"parentSpanId": f"{span.parent.span_id:016x}" if span.parent else ""}
        | {"attributes": [{"key": key, "value": value_of(value)} for key, value in span.attributes.items()]}
        for span in spans
    ]


def grafana_download(spans):
    def value_of(value):
        kinds = {bool: "boolValue", int: "intValue", float: "doubleValue", str: "stringValue"}
        kind = next((name for each, name in kinds.items() if isinstance(value, each)), None)
        return {kind: value} if kind else {"arrayValue": {"values": [{} for _ in value]}}

    library = {"spans": _with_hex_ids(spans, value_of), "instrumentationLibrary": {"name": "a", "version": ""}}
    return {"batches": [{"resource": {"attributes": []}, "instrumentationLibrarySpans": [library]}]}


def grafana_pane(query, uid="tempo-1"):
    queries = [{"refId": "A", "datasource": {"type": "tempo", "uid": uid}, "queryType": "traceql", "query": query}]
    return {"datasource": uid, "queries": queries, "range": {"from": "now-1h", "to": "now"}}


def grafana_link(*panes):
    return f"/grafana/explore?schemaVersion=1&panes={quote(json.dumps(dict(enumerate(panes))), safe=':,')}&orgId=1"


def _aspire_otlp(spans):
    listed = _with_hex_ids(spans, lambda value: {"stringValue": value if isinstance(value, str) else json.dumps(value)})
    return {"resourceSpans": [{"resource": {}, "scopeSpans": [{"scope": {"name": "a"}, "spans": listed}]}]}


def aspire(spans):
    return {"data": _aspire_otlp(spans), "totalCount": len(spans), "returnedCount": len(spans)}


def aspire_export(spans, **more):
    files = {"traces/shop.json": _aspire_otlp(spans[:3]), "traces/pay.json": _aspire_otlp(spans[3:])}
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("consolelogs/shop.txt", "Started.")
        for name, document in (files | {"structuredlogs/shop.json": {"resourceLogs": []}} | more).items():
            archive.writestr(name, json.dumps(document))
    return data.getvalue()


def insights_rows(spans, columns=CLASSIC_COLUMNS):
    """With a log line among them, as a query over every table gives."""
    kinds = ("dependency", "trace") if columns is CLASSIC_COLUMNS else ("AppDependencies", "AppTraces")
    rows = [(trace_id(spans[0]), "", span_id(spans[0]), "", "{}", kinds[1])]
    for span in spans:
        parent = f"{span.parent.span_id:016x}" if span.parent else trace_id(span)
        found = json.dumps({key: str(value) for key, value in span.attributes.items()})
        rows.append((trace_id(span), span_id(span), parent, span.name, found, kinds[0]))
    return [dict(zip(columns, row, strict=True)) for row in rows]


def insights_tables(rows):
    columns = [{"name": name, "type": "string"} for name in rows[0]]
    return {"tables": [{"name": "PrimaryResult", "columns": columns, "rows": [list(row.values()) for row in rows]}]}


def insights_csv(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), ["timestamp [UTC]", *rows[0]], "1/2/2026, 3:04:05 PM", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return "\ufeff" + text.getvalue()
