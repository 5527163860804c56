"""`spanseal verify` holds a trace and the ledger to each other."""

import asyncio
import sys
from typing import get_args, get_type_hints

import pytest
from agent_framework import Content, FunctionTool, MCPStdioTool
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from spanseal.audit.verifying import timeline
from spanseal.evidence.payloads import Header
from spanseal.testing import call

from support.backends import Scripted
from support.traces import (
    ALTER_A_VERDICT,
    approved_refund,
    as_jaeger,
    back_up,
    span_id,
    support_chat,
    trace_id,
    verify_spans,
)
from support.world import ALLOW_ALL, ROOT


def named(spans, prefix):
    return next(span for span in spans if span["operationName"].startswith(prefix))


def assert_holds(world, spans=None):
    status, report = verify_spans(world, "--strict", spans=spans)
    assert (status, report["problems"]) == (0, [])
    return report


def assert_warns(world, words, spans=None):
    status, report = verify_spans(world, spans=spans)
    assert (status, words in " ".join(report["warnings"])) == (0, True), report
    status, strict = verify_spans(world, "--strict", spans=spans)
    assert (status, strict["problems"]) == (1, report["warnings"])


def assert_fails(world, words, spans=None):
    status, report = verify_spans(world, spans=spans)
    assert (status, words in " ".join(report["problems"])) == (1, True), report


async def test_a_trace_says_who_authorized_each_call_and_how_far_it_witnesses_the_log(any_world):
    await support_chat(any_world)

    report = assert_holds(any_world)

    calls = [(each["tool"], each["verdict"], each["status"]) for each in report["calls"]]
    assert calls == [("refund", "auto_allowed", "executed"), ("delete_order", "blocked", "denied")]
    size = any_world.spans("authorize_tool")[-1].attributes["spanseal.log.size"]
    assert (report["spans"], report["decisions"], report["witnessed_events"]) == (7, 3, size)
    said = any_world.cli("verify", any_world.folder / "trace.json").stdout
    assert "refund: The rule small-refund of support v3 allowed it. It ran and returned." in said
    assert f"witnesses the log up to event {size} of {report['log_events']}" in said


async def test_parallel_calls_and_failing_tools_hold(world, run):
    def get_broken() -> str:
        raise ValueError

    script = [call("get_order", order=1), call("get_order", order=2), call("get_broken")], "Done."
    await run(world.agent(world.bridge(), *script, tools=[world.get_order, get_broken]))
    assert sorted(each["status"] for each in assert_holds(world)["calls"]) == ["executed", "executed", "failed"]


async def test_a_cancelled_call_holds_with_a_warning(world):
    started = asyncio.Event()

    async def get_slow() -> str:
        started.set()
        await asyncio.sleep(60)

    task = asyncio.ensure_future(world.agent(world.bridge(), call("get_slow"), tools=[get_slow]).run("Go"))
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    assert_warns(world, "(get_slow) began, and no result is known")


async def test_a_sub_agents_run_holds(world):
    bridge = world.bridge(ALLOW_ALL)
    helper = world.agent(bridge, call("get_order", order=1), "Found.", name="helper")
    await world.agent(bridge, call("helper", task="Look"), "Done.", tools=[helper.as_tool()]).run("Go")
    assert [each["tool"] for each in assert_holds(world)["calls"]] == ["helper", "get_order"]


async def test_each_of_an_approved_calls_two_traces_holds_by_itself(world):
    entry = await approved_refund(world)

    traces = {trace_id(span) for span in world.spans()}
    assert len(traces) == assert_holds(world)["traces"] == 2
    for each in traces:
        report = assert_holds(world, as_jaeger(span for span in world.spans() if trace_id(span) == each))
        assert [(c["decision_id"], c["reviewer"]) for c in report["calls"]] == [(entry.decision_id, "user:dana")]


async def test_a_refused_resume_agrees_with_its_incident(world):
    entry = await approved_refund(world, resumed_for="user:mallory")

    (incident,) = world.payloads(entry, "incident_flagged")
    spans = as_jaeger(world.spans())
    (refused,) = (span for span in spans if "spanseal.refused" in span["tags"])
    assert (world.ran, refused["tags"]["spanseal.refused"]) == ([], incident["code"])
    assert_holds(world)
    said = world.cli("verify", trace_id(world.spans()[-1])).stdout
    assert ("did not run" in said, "In this trace: Incident (subject_changed)" in said) == (True, True)
    refused["tags"]["spanseal.refused"] = "expired"
    assert_fails(world, "spanseal.refused = expired", spans)


async def test_an_mcp_calls_two_spans_share_one_decision(world):
    arguments = [str(ROOT / "tests" / "programs" / "mcp_server.py"), "Searches."]
    async with MCPStdioTool("docs", sys.executable, args=arguments, load_prompts=False) as docs:
        await world.agent(world.bridge(ALLOW_ALL), call("ping"), call("ping"), "Done.", tools=[docs]).run("Go")

    first, second = assert_holds(world)["calls"]
    spans = as_jaeger(world.spans())
    inner = named(spans, "tools/call")
    assert inner["tags"]["loopgrid.decision_id"] == first["decision_id"]
    inner["tags"]["loopgrid.decision_id"] = second["decision_id"]
    assert_fails(world, inner["spanID"], spans)


async def test_an_observed_call_is_not_shown_as_authorized(world):
    await support_chat(world, world.bridge(mode="observe"))

    assert [(each["verdict"], each["status"]) for each in assert_holds(world)["calls"]] == [(None, "executed")] * 2
    assert "Observed only. If enforced: The rule no-deleting" in world.cli("verify", world.folder / "trace.json").stdout
    spans = as_jaeger(world.spans())
    named(spans, "authorize_tool delete")["tags"]["loopgrid.verdict"] = "auto_allowed"
    assert_fails(world, "has none", spans)


async def test_a_host_created_decision_holds(world, run):
    bridge = world.bridge(None)
    decision_id = bridge.start_decision(
        decision_type="refund",
        agent={"id": "support"},
        authority={"role": "agent"},
        model={"name": "scripted"},
        context={"version": "1"},
        proposed_action={"tool": "refund", "arguments": {"order": 7, "amount": 25}},
        policy={"decision": "auto_allowed", "policy_id": "host", "version": "1"},
    )["decision_id"]
    with bridge.decision_context(decision_id):
        await run(world.agent(bridge, call("refund", order=7, amount=25), "Done."))

    assert [(c["decision_id"], c["status"]) for c in assert_holds(world)["calls"]] == [(decision_id, "executed")]


async def test_without_the_processor_each_result_answers_for_one_tool_span(world):
    await support_chat(world, world.bridge(traced=False))

    assert_warns(world, "Add bridge.span_processor")
    spans = as_jaeger(world.spans())
    assert_fails(world, "no decision", [*spans, named(spans, "execute_tool") | {"spanID": "1234"}])


@pytest.mark.parametrize("convert", [str, lambda value: float(value) if type(value) is int else value])
async def test_a_backend_may_keep_attributes_as_text_or_as_doubles(world, convert):
    await support_chat(world)
    spans = [
        s | {"tags": {name: convert(value) for name, value in s["tags"].items()}} for s in as_jaeger(world.spans())
    ]
    assert assert_holds(world, spans)["witnessed_events"] == assert_holds(world)["witnessed_events"] > 0


async def test_attributes_that_the_sdk_cut_short_are_a_warning_and_witness_nothing(world, use_provider):
    world.provider = TracerProvider(span_limits=SpanLimits(max_span_attribute_length=20), shutdown_on_exit=False)
    world.provider.add_span_processor(SimpleSpanProcessor(world.exporter))
    use_provider(world.provider)
    await support_chat(world)

    assert_warns(world, "cut to 20 characters")
    assert verify_spans(world)[1]["witnessed_events"] == 0


async def test_a_span_that_was_sent_twice_counts_once(world):
    await support_chat(world)
    assert assert_holds(world, as_jaeger(world.spans()) * 2)["spans"] == 7


@pytest.mark.parametrize("dropped", ["invoke_agent", "chat", "authorize_tool delete", "execute_tool"])
async def test_a_missing_span_is_a_warning(world, dropped):
    await support_chat(world)
    spans = as_jaeger(world.spans())
    spans.remove(missing := named(spans, dropped))
    assert_warns(world, f"the trace lacks: {missing['spanID']}", spans)


async def test_an_ungoverned_call_is_a_warning(world):
    world.bridge()
    await world.agent(None, call("delete_order", order=1), "Done.").run("Go")
    assert_warns(world, "is ungoverned")


@pytest.mark.parametrize("beside_a_gated_run", [True, False])
async def test_a_tool_span_with_no_decision_is_named(world, beside_a_gated_run):
    bridge = world.bridge(traced=False)
    with trace.get_tracer("shop").start_as_current_span("POST /chat"):
        if beside_a_gated_run:
            await support_chat(world, bridge)
        await world.agent(None, call("refund", order=9, amount=900), "Done.").run("Go")

    stray = span_id(world.spans("execute_tool")[-1])
    assert_fails(world, f'{stray} "execute_tool refund" shows a tool call that has no decision')


async def test_a_tool_span_cannot_borrow_another_calls_decision(world):
    refund, denied = await support_chat(world)
    spans = as_jaeger(world.spans())
    real = named(spans, "execute_tool")
    for entry in (refund, denied):
        stray = real | {"spanID": "1234", "tags": real["tags"] | {"loopgrid.decision_id": entry.decision_id}}
        assert_fails(world, "1234", [*spans, stray])


@pytest.mark.parametrize(
    ("span", "name", "value", "words"),
    [
        ("authorize_tool delete", "loopgrid.verdict", "auto_allowed", "has blocked"),
        ("authorize_tool refund", "loopgrid.verdict", "auto", "has auto_allowed"),
        ("authorize_tool refund", "spanseal.rule_id", "look-ups", "has small-refund"),
        ("authorize_tool refund", "spanseal.log.root", "ab" * 32, "rewritten"),
        ("authorize_tool refund", "spanseal.log.size", 2, "rewritten"),
        ("authorize_tool refund", "spanseal.log.size", 999, "cut short"),
        ("authorize_tool refund", "spanseal.log.size", "many", "not a whole number"),
        ("execute_tool", "gen_ai.tool.name", "get_order", "has refund"),
        ("execute_tool", "spanseal.ungoverned", True, "passed the gate"),
        ("chat", "loopgrid.workspace_id", "other", "has default"),
        ("chat", "loopgrid.decision_id", "dec_" + "0" * 20, "missing from the ledger"),
    ],
)
async def test_a_span_that_disagrees_with_the_ledger_fails(world, span, name, value, words):
    await support_chat(world)
    spans = as_jaeger(world.spans())
    named(spans, span)["tags"][name] = value
    assert_fails(world, words, spans)


async def test_spans_moved_to_another_trace_fail(world):
    await support_chat(world)
    assert_fails(world, "do not name that span", [span | {"traceID": "abc"} for span in as_jaeger(world.spans())])


@pytest.mark.parametrize(
    "edit",
    [
        ALTER_A_VERDICT,
        "DELETE FROM traces",
        "DELETE FROM decisions WHERE tool = 'delete_order'",
        "DELETE FROM events WHERE body LIKE '%tool_executed%'",
    ],
)
async def test_an_edited_ledger_fails_its_trace(world, edit):
    await support_chat(world)
    world.sql(edit)
    assert verify_spans(world)[0] == 1


@pytest.mark.parametrize("refilled", [False, True], ids=["cut short", "rewritten by the key's holder"])
async def test_a_trace_shows_that_the_newest_rows_are_gone(world, refilled):
    await support_chat(world)
    restore = back_up(world)
    world.exporter.clear()
    await support_chat(world)
    spans = as_jaeger(world.spans())
    restore()
    if refilled:
        await support_chat(world)

    world.assert_verifies()
    assert_fails(world, "rewritten" if refilled else "cut short", spans)


async def test_a_trace_without_evidence_is_not_verified(world):
    await support_chat(world)
    with trace.get_tracer("shop").start_as_current_span("GET /health"):
        pass

    for spans in ([], as_jaeger(world.spans("GET"))):
        status, report = verify_spans(world, spans=spans)
        assert (status, report["valid"], report["result"]) == (2, False, "could not check")
    assert assert_holds(world)["spans"] == 7


async def test_a_trace_is_verified_only_under_a_trusted_signer(world):
    await support_chat(world)
    assert verify_spans(world, "--key-id", "ed25519:0000000000000000")[0] == 1
    world.close()
    for path in world.keys.iterdir():
        path.unlink()
    assert (verify_spans(world)[0], verify_spans(world, "--any-signer")[0]) == (2, 0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("runner", ["provider", "host"])
async def test_a_call_without_a_span_marks_its_runs_span_and_is_a_warning(world, runner, stream):
    declared = FunctionTool(name="wire", description="Wires money.", input_model={"type": "object", "properties": {}})
    hosted = [Content.from_mcp_server_tool_call("c1", "wire", server_name="bank", arguments="{}"), "Done."]
    agent = world.agent(world.bridge(ALLOW_ALL), hosted if runner == "provider" else call("wire"), tools=[declared])

    await (agent.run("Go", stream=True).get_final_response() if stream else agent.run("Go"))

    assert world.spans("invoke_agent")[0].attributes["spanseal.ungoverned"] is True
    assert_warns(world, "(wire) is ungoverned")
    assert (
        f"The {'application' if runner == 'host' else 'model'}"
        in world.cli("show", world.decisions()[0].decision_id).stdout
    )


def test_every_way_past_the_gate_has_its_words():
    ways, _ = get_args(get_type_hints(Header)["ungoverned"])
    assert set(get_args(ways)) == timeline._UNGOVERNED.keys()


async def test_a_call_whose_later_events_are_hidden_is_not_said_not_to_have_run(world):
    entry = await approved_refund(world)
    first = [span for span in as_jaeger(world.spans()) if span["traceID"] == entry.trace_id]
    world.sql("UPDATE events SET decision = 0 WHERE decision = ? AND seq > ?", entry.seq, entry.seq + 1)
    world.sql("UPDATE decisions SET status = 'pending', reviewer = NULL WHERE seq = ?", entry.seq)
    world.sql("DELETE FROM traces WHERE decision = ? AND trace_id != ?", entry.seq, entry.trace_id)
    verify_spans(world, spans=first)

    for target in (entry.decision_id, world.folder / "trace.json"):
        assert "Only a later trace or checkpoint can rule one out." in world.cli("verify", target).stdout
    assert world.cli("verify").exit_code == 1


async def test_a_file_of_a_few_traces_tells_each_call_once(world):
    await approved_refund(world)
    verify_spans(world)
    assert world.cli("verify", world.folder / "trace.json").stdout.count("user:dana approved it") == 1


@pytest.mark.parametrize("target", ["dec_" + "a" * 300, "a" * 300, "http://127.0.0.1:{port}/a%3Fb/trace/abc"])
async def test_an_odd_target_cannot_be_checked(world, target):
    await support_chat(world)
    with Scripted() as backend:
        assert world.cli("verify", target.format(port=backend.url.rpartition(":")[2])).exit_code == 2
