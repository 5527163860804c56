"""The span processor, with and without the middleware."""

import asyncio
import sys

import pytest
from agent_framework import chat_middleware
from mcp import ClientSession, StdioServerParameters, stdio_client
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.trust import Trust
from spanseal.testing import call

from support.mcp import SERVER
from support.traces import verify_spans
from support.usage import usage
from support.world import ALLOW_ALL

SCRIPT = (call("get_order", order=1), call("delete_order", order=1), "Done.")


def shape(world):
    """Everything in the ledger but the ids, times and digests."""
    return [
        (
            entry.kind,
            entry.tool,
            entry.verdict,
            entry.status,
            [(b.event_type, sorted(b.payload)) for b in world.events(entry)],
        )
        for entry in world.decisions(None)
    ]


async def test_spans_and_events_carry_each_others_ids(world, run):
    await run(world.agent(world.bridge(viewer_url="https://evidence.example/", workspace_id="shop"), *SCRIPT))

    assert sorted(span.name.split()[0] for span in world.spans()) == [
        *["authorize_tool"] * 2,
        *["chat"] * 3,
        "execute_tool",
        "invoke_agent",
    ]
    for span in world.spans():
        decision_id = span.attributes["loopgrid.decision_id"]
        payloads = [body.payload.get("context", body.payload) for body in world.events(decision_id)]
        assert (f"{span.context.trace_id:032x}", f"{span.context.span_id:016x}") in {
            (payload["trace_id"], payload["span_id"]) for payload in payloads
        }
        assert span.attributes["loopgrid.workspace_id"] == "shop"
        assert span.attributes["loopgrid.evidence_url"] == f"https://evidence.example/decisions/{decision_id}"


async def test_an_authorize_span_links_to_its_chat_span_and_witnesses_the_log(world, run):
    await run(world.agent(world.bridge(), *SCRIPT))

    world.flush()
    with world.location.read() as records:
        audit = LedgerAudit(records, Trust())
        for span, chat in zip(world.spans("authorize_tool"), world.spans("chat"), strict=False):
            size = span.attributes["spanseal.log.size"]
            assert [link.context.span_id for link in span.links] == [chat.context.span_id]
            assert span.parent.span_id == world.spans("invoke_agent")[0].context.span_id
            assert audit.root_at(size).hex() == span.attributes["spanseal.log.root"]
            assert records.entry(span.attributes["loopgrid.decision_id"]).seq < size


@pytest.mark.parametrize("telemetry", ["always_off", "no provider", "no processor"])
async def test_the_gates_evidence_does_not_depend_on_telemetry(make_world, use_provider, run, telemetry):
    traced = make_world()
    await run(traced.agent(traced.bridge(), *SCRIPT))
    untraced = make_world()
    if telemetry != "no processor":
        untraced.provider = TracerProvider(ALWAYS_OFF, shutdown_on_exit=False) if telemetry == "always_off" else None
        use_provider(untraced.provider)

    await run(untraced.agent(untraced.bridge(traced=telemetry != "no processor"), *SCRIPT))

    assert shape(untraced) == shape(traced)
    untraced.assert_bundles_verify()


@pytest.mark.parametrize("gated", [True, False])
async def test_added_twice_and_before_a_batch_processor(world, gated):
    bridge, exporter = world.bridge(), InMemorySpanExporter()
    world.provider.add_span_processor(bridge.span_processor)
    world.provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=600_000))

    await world.agent(bridge if gated else None, call("get_order", order=1), "Done.").run("Go")

    assert world.provider.force_flush() is True
    assert len(exporter.get_finished_spans()) == len(world.spans()) == 4 + gated
    (parent,), (child,) = world.decisions("run"), world.decisions()
    assert (world.types(parent).count("model_completed"), world.types(child).count("tool_executed")) == (2, 1)
    world.provider.shutdown()


async def test_the_gate_outlives_the_tracer_provider(world):
    bridge = world.bridge()
    world.provider.shutdown()
    await world.agent(bridge, *SCRIPT).run("Go")
    assert world.statuses() == ["executed", "denied"]


async def test_the_processor_alone_records_a_run_and_its_calls_as_ungoverned(world, run):
    world.bridge()
    await run(world.agent(None, *SCRIPT))

    (parent,) = world.decisions("run")
    assert [(e.tool, e.status, e.verdict, e.parent_decision_id) for e in world.decisions()] == [
        (name, "ungoverned", None, parent.decision_id) for name in ("get_order", "delete_order")
    ]
    assert (parent.agent, parent.status, world.types(parent).count("model_completed")) == ("support", "completed", 3)
    assert all(span.attributes["spanseal.ungoverned"] for span in world.spans("execute_tool"))
    world.assert_bundles_verify()


def test_the_processor_records_any_library_that_follows_the_conventions(world):
    world.bridge()
    tracer = trace.get_tracer("another.library")
    model = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m1", "gen_ai.input.messages": "CANARY"}
    with tracer.start_as_current_span("GET /"):
        with tracer.start_as_current_span("llm", attributes=model) as span:
            span.set_attribute("gen_ai.usage.input_tokens", 5)
        with pytest.raises(ValueError, match="CANARY"), tracer.start_as_current_span("execute_tool send"):
            raise ValueError("CANARY")

    (parent,), (sent,) = world.decisions("run"), world.decisions()
    assert world.payloads(parent, "model_completed")[0]["usage"]["input"] == 5
    assert world.payloads(sent, "tool_result")[0]["status"] == "failed"
    assert dict(world.spans("GET")[0].attributes) == {}
    assert b"CANARY" not in world.stored_bytes()
    world.assert_bundles_verify()


async def test_the_processor_alone_does_not_take_a_cancelled_call_for_a_finished_one(world):
    started = asyncio.Event()

    async def get_slow() -> str:
        started.set()
        await asyncio.sleep(60)

    world.bridge()
    task = asyncio.ensure_future(world.agent(None, call("get_slow"), tools=[get_slow]).run("Go"))
    await started.wait()
    task.cancel()
    await asyncio.wait([task])

    assert world.payloads(world.decisions()[0], "tool_result")[0]["status"] == "unknown"
    assert world.statuses("run") == ["failed"]


async def test_the_processor_alone_does_not_take_a_partly_read_stream_for_a_reply(world):
    world.bridge()
    async with world.agent(None, "A long answer in many words.").run("Go", stream=True) as stream:
        await anext(stream)

    (entry,) = world.decisions("run")
    assert "model_completed" not in world.types(entry)
    assert entry.status == "failed"


async def test_a_retry_inside_chat_middleware_leaves_one_event_per_span(world):
    @chat_middleware
    async def retry(context, call_next):
        try:
            await call_next()
        except TimeoutError:
            await call_next()

    await world.agent(world.bridge(), TimeoutError(), "Done.", after=[retry]).run("Go")

    events = world.events(world.decisions("run")[0])[1:-1]
    assert [body.event_type for body in events] == ["incident_flagged", "model_completed"]
    assert [body.payload["span_id"] for body in events] == [f"{s.context.span_id:016x}" for s in world.spans("chat")]


@pytest.mark.parametrize("gated", [True, False], ids=["middleware and processor", "processor alone"])
async def test_a_model_call_that_the_providers_sdk_traces_too_is_recorded_once(world, run, gated):
    def reply(_messages):
        with trace.get_tracer("sdk").start_as_current_span("chat scripted") as span:
            span.set_attributes({"gen_ai.usage.input_tokens": 11, "gen_ai.usage.output_tokens": 2})
        return ["Done.", usage(11, 2)]

    bridge = world.bridge()
    await run(world.agent(bridge if gated else None, reply))

    (entry,) = world.decisions("run")
    assert [each["usage"] for each in world.payloads(entry, "model_completed")] == [{"input": 11, "output": 2}]
    assert verify_spans(world, "--strict")[0] == 0


async def test_a_gated_model_call_is_recorded_once_whatever_the_sdk_calls_the_model(world):
    def reply(_messages):
        trace.get_tracer("sdk").start_span("chat deployment-7").end()
        return "Done."

    await world.agent(world.bridge(), reply).run("Go")
    assert world.types(world.decisions("run")[0]).count("model_completed") == 1


def test_model_calls_inside_an_applications_own_chat_span_are_each_recorded(world):
    world.bridge()
    tracer = trace.get_tracer("app")
    with tracer.start_as_current_span("chat turn"):
        for tokens in (5, 7):
            tracer.start_span("chat m1", attributes={"gen_ai.usage.input_tokens": tokens}).end()

    assert world.payloads(world.decisions("run")[0], "telemetry_ingested")[0]["usage"]["input"] == 12


@pytest.mark.parametrize("traced", [True, False], ids=["with the processor", "without"])
async def test_a_call_by_the_mcp_sdks_own_client_fails_its_trace_unless_it_passed_the_gate(world, traced):
    bridge = world.bridge(ALLOW_ALL, traced=traced)
    server = StdioServerParameters(command=sys.executable, args=[SERVER, "Searches."])
    async with stdio_client(server) as streams, ClientSession(*streams) as session:

        @bridge.guard
        async def search(query: str) -> None:
            await session.call_tool("search", {"query": query})

        await session.initialize()
        world.exporter.clear()
        with bridge.run(agent="support"):
            await search("cats")
        assert verify_spans(world, *["--strict"] * traced)[0] == 0

        world.exporter.clear()
        with bridge.run(agent="support"):
            await search("dogs")
            await session.call_tool("ping")

    code, report = verify_spans(world, "--strict")
    assert (code, "ping" in str(report["problems"] + report["warnings"])) == (1, True)
    assert [(e.tool, e.status) for e in world.decisions()[2:]] == [("ping", "ungoverned")] * traced
