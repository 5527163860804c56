"""A world's spans as a backend would hand them back."""

import json

from spanseal.cli.telemetry import _JsonFile


def trace_id(span):
    return f"{span.context.trace_id:032x}"


def span_id(span):
    return f"{span.context.span_id:016x}"


def as_jaeger(spans):
    """One dictionary a span, with `tags` still a dictionary, so that a test can edit it."""
    return [
        {
            "traceID": trace_id(span),
            "spanID": span_id(span),
            "operationName": span.name,
            "references": [{"refType": "CHILD_OF", "spanID": f"{span.parent.span_id:x}"}] if span.parent else [],
            "tags": dict(span.attributes),
        }
        for span in spans
    ]


def jaeger_json(spans):
    listed = [span | {"tags": [{"key": key, "value": value} for key, value in span["tags"].items()]} for span in spans]
    return json.dumps({"data": [{"spans": listed}]}, indent=2)


def otlp_json(world, spans):
    exporter = _JsonFile(path := world.folder / "otlp.json")
    exporter.export(spans)
    exporter.shutdown()
    return path.read_text()


def verify_spans(world, *flags, spans=None):
    """The exit status and the JSON report of verifying the world's spans, or the given ones from `as_jaeger`."""
    path = world.folder / "trace.json"
    path.write_text(jaeger_json(as_jaeger(world.spans()) if spans is None else spans))
    result = world.cli("verify", path, "--json", *flags)
    return result.exit_code, json.loads(result.stdout)
