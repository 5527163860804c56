"""One tool call that several libraries trace has one record."""

import asyncio
from contextlib import suppress

import pytest
from agent_framework import tool
from autogen_core import CancellationToken
from autogen_core.tools import FunctionTool
from mcp import Client
from mcp.server.mcpserver import MCPServer
from opentelemetry import trace

from spanseal import Denied
from spanseal.evidence.attributes import DECISION_ID
from spanseal.testing import call

from support.traces import as_jaeger, verify_spans
from support.world import ALLOW_ALL

pytestmark = pytest.mark.filterwarnings("ignore:The logging capability")


def recorded(world):
    return [(entry.tool, entry.status) for entry in world.decisions()]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_call_to_an_agent_that_is_an_mcp_server_is_ungoverned_once(world, mode):
    agent = world.bridge(ALLOW_ALL).protect(world.agent(None, call("get_order", order=1), "Found.", name="helper"))
    async with Client(agent.as_mcp_server(), mode=mode) as client:
        await client.call_tool("helper", {"task": "Look."})

    assert sorted(recorded(world)) == [("get_order", "executed"), ("helper", "ungoverned")]
    assert verify_spans(world)[0] == 0


@pytest.mark.parametrize("traced", [True, False], ids=["with the processor", "without"])
async def test_a_gated_call_to_an_agent_that_is_an_mcp_server_has_one_record(world, traced):
    bridge = world.bridge(ALLOW_ALL, traced=traced)
    async with Client(world.agent(bridge, "Found.", name="helper").as_mcp_server()) as client:

        async def helper(task: str) -> str:
            return (await client.call_tool("helper", {"task": task})).content[0].text

        await world.agent(bridge, call("helper", task="Look."), "Done.", tools=[helper]).run("Go")

    assert recorded(world) == [("helper", "executed")]
    assert verify_spans(world, *["--strict"] * traced)[0] == 0


@pytest.mark.parametrize("traced", [True, False], ids=["with the processor", "without"])
@pytest.mark.parametrize(("amount", "status"), [(5, "executed"), (-5, "denied")])
async def test_a_guard_in_an_mcp_server_answers_for_the_clients_span_too(world, traced, amount, status):
    bridge = world.bridge("rules: [{id: positive, when: args.amount > 0, effect: allow}]", traced=traced)
    server = MCPServer("shop")
    server.tool()(bridge.guard(world.refund))
    async with Client(server, mode="legacy") as client:
        await client.call_tool("refund", {"order": 1, "amount": amount})

    assert recorded(world) == [("refund", status)]
    assert verify_spans(world, *["--strict"] * traced)[0] == 0


@pytest.mark.parametrize("gated_by", ["middleware", "guard"])
async def test_a_tool_that_wraps_another_frameworks_tool_has_one_record(world, gated_by):
    bridge = world.bridge(ALLOW_ALL)
    theirs = FunctionTool(bridge.guard(world.get_order) if gated_by == "guard" else world.get_order, "Looks up.")

    async def get_order(order: int) -> str:
        return await theirs.run_json({"order": order}, CancellationToken())

    gate = bridge if gated_by == "middleware" else None
    await world.agent(gate, call("get_order", order=1), "Done.", tools=[get_order]).run("Go")

    assert len(world.spans("execute_tool")) == 2
    assert recorded(world) == [("get_order", "executed")]
    assert verify_spans(world, "--strict")[0] == 0


async def test_a_tool_that_calls_its_namesake_in_the_same_framework_makes_a_second_call(world):
    async def get_order(order: int) -> None:
        await tool(world.get_order).invoke(arguments={"order": order + 1})

    await world.agent(world.bridge(), call("get_order", order=1), "Done.", tools=[get_order]).run("Go")
    assert recorded(world) == [("get_order", "executed"), ("get_order", "ungoverned")]


@pytest.mark.parametrize(("gated_by", "second"), [("middleware", "ungoverned"), ("guard", "executed")])
async def test_a_wrapper_that_calls_the_other_frameworks_tool_twice_makes_a_second_call(world, gated_by, second):
    bridge = world.bridge(ALLOW_ALL)
    look_up = bridge.guard(world.get_order) if gated_by == "guard" else world.get_order

    async def once_both_have_begun(order: int) -> str:
        await asyncio.sleep(0)
        return await look_up(order)

    theirs = FunctionTool(once_both_have_begun, "Looks up.", name="get_order")

    async def get_order(order: int) -> None:
        await asyncio.gather(*(theirs.run_json({"order": order + n}, CancellationToken()) for n in range(2)))

    gate = bridge if gated_by == "middleware" else None
    await world.agent(gate, call("get_order", order=1), "Done.", tools=[get_order]).run("Go")

    assert verify_spans(world)[0] == 0
    assert recorded(world) == [("get_order", "executed"), ("get_order", second)]


@pytest.mark.parametrize(("times", "status"), [(1, 0), (2, 1)])
def test_an_mcp_call_answers_for_only_one_tool_span_of_its_server(world, times, status):
    bridge, tracer = world.bridge(ALLOW_ALL, traced=False), trace.get_tracer("server")
    with bridge.run("bot"), bridge.authorize("refund", {}), tracer.start_as_current_span("tools/call refund"):
        for _ in range(times):
            tracer.start_span("execute_tool refund").end()
    assert verify_spans(world)[0] == status


def run_nested(bridge, steps):
    """The first of a list is around the rest. A word that is no guard is a library that traces the tool."""
    for step in steps:
        name, *inside = [step] if isinstance(step, str) else step
        if name in ("allow", "deny", "allow another"):
            tool_name = "shop_refund" if "another" in name else "refund"
            with suppress(Denied), bridge.authorize(tool_name, {"wish": name.split()[0]}):
                run_nested(bridge, inside)
        else:
            operation = "tools/call" if name == "mcp" else "execute_tool"
            with trace.get_tracer(name).start_as_current_span(f"{operation} refund"):
                run_nested(bridge, inside)


@pytest.mark.parametrize(
    ("traced", "steps", "statuses"),
    [
        (True, ["outer", "mcp", "allow"], ["executed", "ungoverned"]),
        (True, ["outer", "inner", "deny"], ["denied", "ungoverned"]),
        (True, ["outer", ["allow", ["allow", "mcp"]]], ["executed", "executed"]),
        (True, ["outer", "deny", ["allow", "mcp"]], ["denied", "executed"]),
        (True, ["outer", "allow", ["mcp", "deny"]], ["denied", "executed"]),
        (True, ["allow another", ["mcp", "inner"]], ["executed"]),
        (True, ["mcp", ["allow", ["allow another", "inner"]]], ["executed", "executed", "ungoverned"]),
        (True, ["allow another", ["outer", "allow", "mcp"]], ["executed", "executed", "ungoverned"]),
        (False, ["mcp", ["inner", "deny"], ["inner", "allow"]], ["denied", "executed"]),
    ],
    ids=str,
)
def test_a_trace_verifies_wherever_its_guards_stand_among_the_layers(world, traced, steps, statuses):
    bridge = world.bridge("rules: [{id: wished, when: args.wish == 'allow', effect: allow}]", traced=traced)
    with trace.get_tracer("app").start_as_current_span("request"), bridge.run("bot"):
        run_nested(bridge, [steps])
    assert verify_spans(world)[0] == 0
    assert sorted(status for _, status in recorded(world)) == statuses


@pytest.mark.parametrize("other", [0, 1], ids=["admitted elsewhere", "denied inside"])
def test_an_mcp_call_cannot_name_a_call_that_its_tool_was_not_allowed(world, other):
    bridge = world.bridge("rules: [{id: wished, when: args.wish == 'allow', effect: allow}]")
    with trace.get_tracer("app").start_as_current_span("request"), bridge.run("bot"):
        run_nested(bridge, ["allow", ["outer", ["allow", "mcp"], "deny"]])
    spans, stamp = as_jaeger(world.spans()), world.decisions()[2 * other].decision_id
    next(span for span in spans if span["operationName"] == "tools/call refund")["tags"][DECISION_ID] = stamp
    assert (verify_spans(world)[0], verify_spans(world, spans=spans)[0]) == (0, 1)


@pytest.mark.parametrize(
    "steps", [[["outer", ["inner", "deny"], "again"]], [["outer", "deny", "mcp"]], ["deny", "mcp"]], ids=str
)
def test_a_span_that_ran_cannot_be_a_layer_of_a_denied_call(world, steps):
    bridge = world.bridge("default: deny", traced=False)
    with trace.get_tracer("app").start_as_current_span("request"), bridge.run("bot"):
        run_nested(bridge, steps)
    spans, (denied,) = as_jaeger(world.spans()), world.decisions()
    for span in spans:
        if span["operationName"].endswith("refund"):
            span["tags"][DECISION_ID] = denied.decision_id
    assert verify_spans(world, spans=spans)[0] == 1


@pytest.mark.parametrize("refused", ["deny", ["inner", "deny"]], ids=str)
def test_an_mcp_call_whose_guard_said_no_answers_for_no_tool_span(world, refused):
    bridge = world.bridge("default: deny", traced=False)
    with trace.get_tracer("app").start_as_current_span("request"), bridge.run("bot"):
        run_nested(bridge, [["mcp", refused, "inner"]])
    assert verify_spans(world)[0] == 1


def test_an_ungoverned_mcp_call_cannot_name_a_call_that_was_allowed(world):
    bridge = world.bridge(ALLOW_ALL)
    with trace.get_tracer("app").start_as_current_span("request"), bridge.run("bot"):
        run_nested(bridge, ["allow", "mcp"])
    spans, stamp = as_jaeger(world.spans()), world.decisions()[0].decision_id
    next(span for span in spans if span["operationName"] == "tools/call refund")["tags"] = {DECISION_ID: stamp}
    assert (verify_spans(world)[0], verify_spans(world, spans=spans)[0]) == (0, 1)
