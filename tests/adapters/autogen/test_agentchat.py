"""The workbench for AgentChat's agents and teams."""

import asyncio
import logging
from contextvars import ContextVar

import pytest
from agent_framework import Agent
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat, Swarm
from autogen_agentchat.tools import AgentTool
from autogen_core import SingleThreadedAgentRuntime
from autogen_core.tools import BaseStreamTool, StaticWorkbench, ToolOverride
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from pydantic import BaseModel

import spanseal
from spanseal import LedgerUnavailable, PolicyError
from spanseal.adapters.autogen import Answer, GatedWorkbench
from spanseal.testing import ScriptedClient
from spanseal.testing import call as framework_call

from support.adapters import PATIENCE_SECONDS, as_tools, assistant, call, gated, model, on_agentchat, told
from support.autogen import LOOK_UP, ONCE_PER_RUN, OUTAGE, REFUND, SECRET, TAINT, failing, in_a_team
from support.core import declare
from support.world import ALLOW_ALL

pytestmark = pytest.mark.timeout(120)


async def test_a_call_is_a_child_of_its_agents_traced_run(world):
    await on_agentchat(world.bridge(), world.tools, LOOK_UP)

    (decision,), (run,) = world.decisions(), world.decisions("run")
    assert (decision.parent_decision_id, decision.agent, run.status) == (run.decision_id, "support", "completed")
    assert world.payloads(run, "telemetry_ingested")[0]["children"] == [decision.decision_id]


async def test_a_rule_knows_the_agent_without_any_span(world, use_provider):
    use_provider(TracerProvider(ALWAYS_OFF, shutdown_on_exit=False))
    bridge = world.bridge("rules: [{id: known, when: agent == 'support', effect: allow}]\n")
    assert await in_a_team(bridge, world.tools, LOOK_UP, subject="user:alice") == ["delivered"]
    assert world.decisions("run") == []


async def test_history_outlasts_a_run_and_a_limit_per_run_does_not(world):
    client = model(LOOK_UP, "Done.", REFUND, LOOK_UP, "Done.")
    workbench = gated(world.bridge(TAINT + ONCE_PER_RUN[len(ALLOW_ALL) :]), world.tools)
    agent = assistant(workbench, client)

    await agent.run(task="First")
    await agent.run(task="Second")

    assert ["denied" in result for result in told(client)] == [False, True, False]
    await workbench.reset()
    assert not (await workbench.call_tool("refund", {"order": 1, "amount": 1})).is_error


async def test_a_teams_members_share_its_limit_per_run_and_its_history(world):
    bridge = world.bridge(TAINT + ONCE_PER_RUN[len(ALLOW_ALL) :])
    first, second = model(LOOK_UP, "Done.", "Nothing."), model(LOOK_UP, "Done.", REFUND, LOOK_UP, "Done.")
    members = [assistant(gated(bridge, world.tools), client, name) for name, client in (("a", first), ("b", second))]
    team = RoundRobinGroupChat(members, max_turns=2)

    await team.run(task="First")
    await team.run(task="Second")

    limited, tainted, next_run = told(second)
    assert ("by once" in limited, "by taint" in tainted, next_run) == (True, True, "delivered")


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("by_host", [False, True])
async def test_whoever_started_a_teams_own_runtime_is_not_taken_for_its_caller(world, by_host, nested):
    bridge, runtime, errors = world.bridge(), SingleThreadedAgentRuntime(), []
    member = assistant(gated(bridge, world.tools, on_error=errors.append), model(REFUND, "Done."))
    member = RoundRobinGroupChat([member], max_turns=1) if nested else member
    decision_id = declare(bridge, arguments={"order": 1, "amount": 1})["decision_id"]
    with bridge.decision_context(decision_id) if by_host else bridge.acting_for("user:alice"):
        runtime.start()

    with bridge.acting_for("user:bob"):
        await RoundRobinGroupChat([member], max_turns=1, runtime=runtime).run(task="Go")
    assert (world.ran, [type(error) for error in errors]) == ([], [PolicyError])

    assert await in_a_team(bridge, world.tools, LOOK_UP, subject="user:bob") == ["delivered"]
    await runtime.stop()


async def test_a_named_conversation_outlasts_its_bridge(world, send):
    await send(world.bridge(TAINT), world.tools, LOOK_UP, conversation="ticket-7")
    world.close()
    bridge, world.bridges = world.bridge(TAINT), world.bridges[-1:]

    assert "by taint" in await send(bridge, world.tools, REFUND, conversation="ticket-7")
    assert await send(bridge, world.tools, REFUND, conversation="ticket-8") == "refunded 1.0"


async def test_one_workbench_keeps_its_subjects_apart(world):
    user = ContextVar("user")
    workbench = gated(world.bridge(TAINT), world.tools, user.get)
    for name, proposed in (("user:alice", LOOK_UP), ("user:bob", REFUND), ("user:alice", REFUND)):
        user.set(name)
        await assistant(workbench, model(proposed, "Done.")).run(task="Go")
    assert [(entry.subject, entry.tool) for entry in world.decisions(status="denied")] == [("user:alice", "refund")]


@pytest.mark.parametrize("subject", [lambda: failing(None), lambda: 7, lambda: ""])
async def test_a_broken_subject_function_refuses_the_call(world, subject):
    with pytest.raises(PolicyError, match="subject function") as caught:
        await on_agentchat(world.bridge(), world.tools, LOOK_UP, subject=subject)
    assert (world.ran, SECRET in str(caught.value)) == ([], False)


async def test_a_limit_per_run_refuses_a_call_that_belongs_to_no_run(world):
    result = await gated(world.bridge(ONCE_PER_RUN), world.tools).call_tool("get_order", {"order": 1})
    assert (result.is_error, "needs a run" in result.to_text()) == (True, True)


async def test_a_sub_agent_streams_through_the_gate_and_shares_the_run(world):
    bridge, inner = world.bridge(ONCE_PER_RUN), model(LOOK_UP, "Could not.")
    helper = AgentTool(assistant(gated(bridge, world.tools), inner, "helper"))
    agent = assistant(gated(bridge, [*world.tools, helper]), model(LOOK_UP, call("helper", task="Look"), "Done."))

    sources = {getattr(event, "source", None) async for event in agent.run_stream(task="Go")}

    assert ("helper" in sources, "by once" in told(inner)[0]) == (True, True)
    assert sorted(world.statuses()) == ["denied", "executed", "executed"]
    runs = {run.agent: run for run in world.decisions("run")}
    assert runs["helper"].parent_decision_id == runs["support"].decision_id
    assert world.decisions(status="denied")[0].parent_decision_id == runs["helper"].decision_id
    world.assert_verifies()


async def test_an_agent_framework_agent_inside_a_tool_shares_the_run(world):
    bridge = world.bridge(ONCE_PER_RUN, traced=False)

    async def delegate() -> str:
        client = ScriptedClient([framework_call("get_order", order=2), "Could not."])
        return (await Agent(client=client, tools=world.tools, middleware=bridge.middleware).run("Look")).text

    await on_agentchat(bridge, [*world.tools, delegate], LOOK_UP, call("delegate"))

    assert (world.ran, world.statuses("run")) == ([("get_order", 1)], ["completed"])
    world.assert_verifies()


async def test_a_stream_that_is_not_read_to_its_end_is_unknown(world):
    class Step(BaseModel):
        n: int = 0

    class Counting(BaseStreamTool):
        async def run(self, args, cancellation_token):
            return Step()

        async def run_stream(self, args, cancellation_token):
            for n in range(5):
                yield Step(n=n)

    bridge = world.bridge(ALLOW_ALL)
    stream = gated(bridge, [Counting(Step, Step, "count", "")]).call_tool_stream("count")

    assert (await anext(stream), bridge.current_decision_id) == (Step(n=0), None)
    await stream.aclose()
    assert world.statuses() == ["unknown"]


async def test_a_renamed_tool_is_judged_by_its_new_name_and_has_one_decision(world):
    renamed = StaticWorkbench(as_tools(world.tools), {"refund": ToolOverride(name="get_money")})
    workbench = GatedWorkbench(world.bridge(), renamed)

    assert (await workbench.call_tool("refund", {"order": 1, "amount": 5})).is_error
    assert (await workbench.call_tool("get_money", {"order": 1, "amount": "5"})).to_text() == "refunded 5.0"
    assert [(entry.tool, entry.status) for entry in world.decisions()] == [("get_money", "executed")]


async def test_a_handoff_skips_the_workbench_and_is_recorded_as_ungoverned(world):
    first = assistant(gated(world.bridge(), world.tools), model(call("transfer_to_b")), "a", handoffs=["b"])
    await Swarm([first, AssistantAgent("b", model("Here."))], max_turns=2).run(task="Go")
    assert [(entry.tool, entry.status) for entry in world.decisions()] == [("transfer_to_b", "ungoverned")]


async def test_a_hosts_decision_governs_a_workbench_call(world):
    bridge = world.bridge(None)
    decision_id = bridge.start_decision(
        decision_type="look-up",
        agent={"id": "support"},
        authority={"scope": "orders"},
        model={"name": "scripted"},
        context={"ticket": 7},
        proposed_action={"tool": "get_order", "arguments": {"order": 1}},
        policy={"decision": "auto_allowed", "policy_id": "host", "version": "1"},
    )["decision_id"]

    with bridge.decision_context(decision_id), pytest.raises(spanseal.Denied, match="used up"):
        await on_agentchat(bridge, world.tools, LOOK_UP, LOOK_UP)
    assert (world.ran, world.statuses()) == ([("get_order", 1)], ["executed"])


@pytest.mark.parametrize(("approved", "status"), [(True, "executed"), (False, "rejected"), (None, "pending")])
async def test_a_hosts_decision_that_needs_approval_is_put_to_the_callback(world, approved, status):
    bridge, asked, errors = world.bridge(None), [], []
    decision_id = declare(bridge, "human_approval_required")["decision_id"]

    def ask(question):
        asked.append(question.decision_id)
        return None if approved is None else Answer(approved=approved, reviewer="user:dana")

    timeout = 0.3 if approved is None else PATIENCE_SECONDS
    workbench = gated(bridge, world.tools, ask=ask, ask_timeout=timeout, on_error=errors.append)
    with bridge.decision_context(decision_id):
        await workbench.call_tool("refund", {"order": 7, "amount": 2500})
        result = await workbench.call_tool("refund", {"order": 7, "amount": 25})

    assert (asked, world.statuses(), len(errors)) == ([decision_id], [status], 1 if approved else 2)
    assert result.to_text() == ("refunded 25.0" if approved else "refund was denied, and did not run.")


async def test_a_ledger_failure_is_an_error_result_that_is_logged_and_passed_to_the_host(world, caplog):
    bridge, client, errors = world.bridge(), model(LOOK_UP, "Sorry."), []

    async def on_error(error):
        errors.append(error)
        raise RuntimeError(SECRET)

    world.sql(OUTAGE)
    result = await assistant(gated(bridge, world.tools, on_error=on_error), client).run(task="Go")

    assert told(client) == ["get_order did not run, because it could not be authorized (LedgerUnavailable)."]
    assert (result.messages[-1].content, world.ran, [type(e) for e in errors]) == ("Sorry.", [], [LedgerUnavailable])
    logged = [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]
    assert any(line.startswith("LedgerUnavailable in a call to 'get_order'") for line in logged)
    assert SECRET not in caplog.text


async def test_an_unrecorded_result_is_withheld_from_the_model(world):
    async def get_order() -> str:
        world.sql(OUTAGE)
        return SECRET

    result = await gated(world.bridge(), [get_order]).call_tool("get_order")
    assert (result.is_error, "ran, but not" in result.to_text(), SECRET in result.to_text()) == (True, True, False)


def test_a_gated_workbench_cannot_be_dumped_without_its_gate(world):
    with pytest.raises(NotImplementedError, match="without its gate"):
        gated(world.bridge(), world.tools).dump_component()


@pytest.mark.parametrize(("given", "why"), [(None, "agent"), ("intern", "Not the intern."), ("support", None)])
async def test_an_agent_whose_name_is_lost_is_denied_unless_the_name_is_given(world, given, why):
    class Impatient(GatedWorkbench):
        def call_tool_stream(self, *arguments, **options):
            async def events():
                yield await asyncio.wait_for(self.call_tool(*arguments, **options), PATIENCE_SECONDS)

            return events()

    rule = "{id: no, when: agent == 'intern', effect: deny, reason: Not the intern.}"
    bridge, client = world.bridge(f"default: allow\nrules: [{rule}]", traced=False), model(LOOK_UP, "Done.")
    await assistant(Impatient(bridge, StaticWorkbench(as_tools(world.tools)), agent=given), client, "intern").run(
        task="Go"
    )
    assert (why or "delivered") in told(client)[0]
    assert len(world.ran) == (why is None)
