"""A world's spans as a backend would hand them back."""

import json

from agent_framework import Message

from spanseal.testing import call
from spanseal.tracing.exporters import JsonFile

ALTER_A_VERDICT = "UPDATE events SET body = replace(body, 'small-refund', 'other-refund')"


async def support_chat(world, bridge=None):
    """One run with an allowed refund and a denied call. Returns their entries."""
    if bridge is None:
        world.close()  # So that one bridge at a time writes.
        bridge = world.bridge()
    with bridge.acting_for("user:alice"):
        await world.agent(bridge, call("refund", order=7, amount=25), call("delete_order", order=7), "Done.").run("Go")
    return world.decisions()[-2:]


async def approved_refund(world, resumed_for="user:alice"):
    """Asked for in one trace and resumed in another. Returns its entry."""
    bridge = world.bridge()
    agent = world.agent(bridge, call("refund", order=7, amount=250), "Done.")
    session = agent.create_session()
    with bridge.acting_for("user:alice"):
        (request,) = (await agent.run("Go", session=session)).user_input_requests
    answer = await bridge.review(request, approved=True, reviewer="user:dana", reason="Damaged.")
    with bridge.acting_for(resumed_for):
        await agent.run(Message("user", [answer]), session=session)
    return world.decisions()[-1]


def back_up(world):
    """Returns a function that puts the ledger back as it is now, signed head and all, as the keys' holder could."""
    world.close()
    saved = (path := world.folder / "evidence.db").read_bytes()

    def restore():
        world.close()
        for leftover in (*world.folder.glob("evidence.db-*"), *world.keys.glob("seen-*")):
            leftover.unlink()
        path.write_bytes(saved)

    return restore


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
    exporter = JsonFile(path := world.folder / "otlp.json")
    exporter.export(spans)
    exporter.shutdown()
    return path.read_text()


def verify_spans(world, *flags, spans=None):
    """The exit status and the JSON report of verifying the world's spans, or the given ones from `as_jaeger`."""
    path = world.folder / "trace.json"
    path.write_text(jaeger_json(as_jaeger(world.spans()) if spans is None else spans))
    result = world.cli("verify", path, "--json", *flags)
    return result.exit_code, json.loads(result.stdout)
