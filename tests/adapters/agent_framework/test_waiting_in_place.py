"""An `ask` where the framework cannot pause: in an agent that it starts itself, and in a run without a session."""

import asyncio
import json

import pytest
from agent_framework import AgentSession, BackgroundAgentsProvider, tool
from agent_framework_orchestrations import GroupChatBuilder, MagenticBuilder, SequentialBuilder

from spanseal.testing import call

from support.paused import AWAIT_TASK, LARGE, START_TASK
from support.world import POLICY, tool_results

DELEGATING = POLICY + "  - {id: delegate, tools: [helper, 'background_*'], effect: allow}\n"
pytestmark = pytest.mark.filterwarnings("ignore:.*experimental")


def delegation(world, bridge, *, gated_parent=True, tools=None):
    helper = world.agent(bridge, LARGE, "Handled.", name="helper", tools=tools)
    parent = world.agent(bridge if gated_parent else None, call("helper", task="Go"), "Done.", tools=[helper.as_tool()])
    return parent, helper


async def the_waiting_call(bridge):
    async with asyncio.timeout(60):
        while not (waiting := await asyncio.to_thread(bridge.approvals.pending)):
            await asyncio.sleep(0.02)
    return waiting[0].decision_id


@pytest.mark.parametrize("answer", ["approve", "reject"])
@pytest.mark.parametrize("gated_parent", [True, False])
async def test_a_sub_agent_waits_for_its_answer(world, run, answer, gated_parent):
    bridge = world.bridge(DELEGATING, ask_timeout=60)
    parent, helper = delegation(world, bridge, gated_parent=gated_parent)
    running = asyncio.create_task(run(parent, session=AgentSession()))
    decision_id = await the_waiting_call(bridge)
    assert world.ran == []

    assert world.cli("approvals", answer, decision_id, "--reviewer", "user:dana", "--reason", "Seen.").exit_code == 0

    assert (await running).text == "Done."
    (refund,), (told,) = world.decisions(tool="refund"), tool_results(helper.client)
    if answer == "approve":
        assert (told, len(world.ran), refund.status) == ("refunded 250.0", 1, "executed")
    else:
        assert (told, world.ran) == ("refund was denied: A person rejected the call. Seen.", [])
    assert tool_results(parent.client) == ["Handled."]
    world.assert_verifies()


@pytest.mark.parametrize(("ask_timeout", "why"), [(None, "no way to ask"), (0.05, "Nobody approved the call in time")])
async def test_without_an_answer_the_model_is_told_why_and_nothing_is_left_to_approve(world, run, ask_timeout, why):
    bridge = world.bridge(DELEGATING, ask_timeout=ask_timeout)
    parent, helper = delegation(world, bridge)
    await run(parent, session=AgentSession())

    assert why in tool_results(helper.client)[0]
    assert (world.ran, world.statuses(), bridge.approvals.pending()) == ([], ["executed", "denied"], [])
    refund = world.decisions(tool="refund")[0]
    assert world.cli("approvals", "approve", refund.decision_id, "--reviewer", "user:dana").exit_code != 0


def as_a_tool(world, helper):
    return world.agent(None, call("helper", task="Go"), "Done.", tools=[helper.as_tool()])


def in_the_background(world, helper):
    return world.agent(None, START_TASK, AWAIT_TASK, "Done.", context_providers=[BackgroundAgentsProvider([helper])])


def leading_a_group_chat(world, helper):
    return GroupChatBuilder(participants=[world.agent(None)], orchestrator_agent=helper).build()


def leading_magentic(world, helper):
    return MagenticBuilder(participants=[world.agent(None)], manager_agent=helper).build()


@pytest.mark.parametrize(
    ("start", "how"),
    [
        (as_a_tool, "in a workflow"),
        (in_the_background, "in a workflow"),
        (in_the_background, "gated alone"),
        (in_the_background, "directly"),
        (leading_a_group_chat, "directly"),
        (leading_magentic, "directly"),
    ],
)
async def test_no_request_is_left_waiting_where_the_framework_would_drop_it(world, start, how):
    asked = ["is_request_satisfied", "is_in_loop", "is_progress_being_made", "next_speaker", "instruction_or_question"]
    end = json.dumps({key: {"reason": "", "answer": True} for key in asked})
    end = json.dumps({"terminate": True, "reason": ""}) if start is leading_a_group_chat else end
    bridge = world.bridge(DELEGATING)
    helper = world.agent(bridge if how == "gated alone" else None, LARGE, *[end] * 4, name="helper")
    if how == "in a workflow":
        helper = SequentialBuilder(participants=[helper]).build().as_agent(name="helper")
    outer = start(world, helper)

    await (outer if how == "gated alone" else bridge.protect(outer)).run("Go")

    (refund,) = world.decisions(tool="refund")
    assert (world.ran, refund.status, bridge.approvals.pending()) == ([], "denied", [])


async def test_a_background_task_still_waits_once_the_run_that_started_it_has_ended(world):
    bridge, session = world.bridge(DELEGATING, ask_timeout=60), AgentSession()
    provider = BackgroundAgentsProvider([world.agent(None, LARGE, "Handled.", name="helper")])
    parent = world.agent(None, START_TASK, "Started.", AWAIT_TASK, "Done.", context_providers=[provider])
    await bridge.protect(parent).run("Go", session=session)
    assert world.cli("approvals", "approve", await the_waiting_call(bridge), "--reviewer", "user:dana").exit_code == 0
    await parent.run("And?", session=session)
    assert [entry.status for entry in world.decisions(tool="refund")] == ["executed"]


async def test_a_cancelled_wait_leaves_nothing_to_approve(world):
    bridge = world.bridge(DELEGATING, ask_timeout=60)
    running = asyncio.ensure_future(delegation(world, bridge)[0].run("Go"))
    await the_waiting_call(bridge)
    running.cancel()
    await asyncio.wait([running])
    assert (world.ran, bridge.approvals.pending()) == ([], [])


async def test_a_request_that_the_framework_drops_is_ended(world):
    bridge = world.bridge(DELEGATING, ask_timeout=60)
    parent, _ = delegation(world, bridge, tools=[tool(world.refund, approval_mode="always_require")])
    await parent.run("Go")
    assert (world.ran, world.decisions(tool="refund")[0].status, bridge.approvals.pending()) == ([], "denied", [])


async def test_a_run_without_a_session_waits_and_one_with_a_session_pauses(world, run):
    bridge = world.bridge(ask_timeout=60)
    running = asyncio.create_task(run(world.agent(bridge, LARGE, "Done.")))
    bridge.record_human_review(await the_waiting_call(bridge), reviewer="user:dana", approved=True)
    assert ((await running).text, len(world.ran)) == ("Done.", 1)

    assert len((await run(world.agent(bridge, LARGE), session=AgentSession())).user_input_requests) == 1
