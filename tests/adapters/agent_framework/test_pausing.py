"""Runs that pause for a person, where the framework's own handling is easy to trip over."""

import pytest
from agent_framework import AgentSession, Message, tool
from agent_framework_orchestrations import SequentialBuilder

from spanseal.testing import call

from support.paused import LARGE
from support.world import tool_results


@pytest.mark.parametrize("approved", [True, False])
async def test_the_documented_loop_survives_an_invented_tool(world, run, approved):
    bridge, session = world.bridge(), AgentSession()
    marked = tool(world.get_order, approval_mode="always_require")
    agent = world.agent(bridge, [call("invented"), call("get_order", order=1)], "Done.", tools=[marked])

    reply = await run(agent, session=session)
    while reply.user_input_requests:
        answers = [
            await bridge.review(each, approved=approved, reviewer="user:dana") for each in reply.user_input_requests
        ]
        reply = await run(agent, Message("user", answers), session=session)

    assert (reply.text, len(tool_results(agent.client))) == ("Done.", 2)
    assert world.statuses() == ["executed" if approved else "rejected"]


@pytest.mark.parametrize("mode", ["never_require", "always_require"])
@pytest.mark.parametrize("approved", [True, False])
async def test_a_workflow_that_is_resumed_before_its_review_asks_again(world, run, mode, approved):
    bridge, tools = world.bridge(), [world.get_order, tool(world.refund, approval_mode=mode)]
    agent = world.agent(None, [call("get_order", order=7), LARGE], "Done.", tools=tools)
    workflow = bridge.protect(SequentialBuilder(participants=[agent]).build())
    result, asked = await run(workflow), set()

    for early in (True, True, False):
        (event,) = result.get_request_info_events()
        asked.add(event.data.additional_properties["loopgrid.decision_id"])
        assert (len(asked), [each for each in world.ran if each[0] == "refund"]) == (1, [])
        if not early:
            bridge.record_human_review(*asked, reviewer="user:dana", approved=approved)
        result = await run(workflow, None, responses={event.request_id: event.data.to_function_approval_response(True)})

    assert (result.get_request_info_events(), len(tool_results(agent.client))) == ([], 2)
    assert sorted(world.statuses()) == ["executed", "executed" if approved else "rejected"]
    world.assert_verifies()


async def test_no_request_of_a_reply_runs_until_all_are_answered(world, run):
    bridge, session = world.bridge(), AgentSession()
    agent = world.agent(bridge, [LARGE, call("refund", order=8, amount=300)], "Done.")
    first, second = (await run(agent, session=session)).user_input_requests

    answer = await bridge.review(first, approved=True, reviewer="user:dana")
    (again,) = (await run(agent, Message("user", [answer]), session=session)).user_input_requests
    assert (again.id, world.ran) == (second.id, [])

    answer = await bridge.review(again, approved=True, reviewer="user:dana")
    await run(agent, Message("user", [answer]), session=session)
    assert world.statuses() == ["executed", "executed"]


async def test_a_paused_batch_leaves_nothing_in_the_session(world, run):
    bridge, session = world.bridge(), AgentSession()
    agent = world.agent(bridge, [call("get_order", order=7), LARGE], "Done.")
    (request,) = (await run(agent, session=session)).user_input_requests
    assert "spanseal.paused_batch" in session.state

    answer = await bridge.review(request, approved=True, reviewer="user:dana")
    await run(agent, Message("user", [answer]), session=session)
    assert "spanseal.paused_batch" not in session.state


@pytest.mark.parametrize("mode", ["never_require", "always_require"])
async def test_a_denied_calls_span_has_the_models_id_for_it(world, run, mode):
    proposed = call("delete_order", order=1)
    agent = world.agent(world.bridge(), proposed, "Done.", tools=[tool(world.tools[2], approval_mode=mode)])
    await run(agent, session=AgentSession())

    assert world.statuses() == ["denied"]
    assert [span.attributes["gen_ai.tool.call.id"] for span in world.spans("authorize_tool")] == [proposed.call_id]
