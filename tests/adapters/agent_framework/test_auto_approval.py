"""Approvals that the application's own code gives, through `ToolApprovalMiddleware`."""

import json

import pytest
from agent_framework import (
    AgentSession,
    Content,
    Message,
    ToolApprovalMiddleware,
    create_always_approve_tool_response,
    tool,
)

from spanseal import Denied
from spanseal.testing import call

from support.world import POLICY

LOOK, SMALL, LARGE = call("get_order", order=1), call("refund", order=1, amount=5), call("refund", order=1, amount=500)


@pytest.fixture(params=["before", "after"], ids=["inside-auto-approval", "around-auto-approval"])
def build(request, world):
    """An agent whose tools all need approval, and whose application approves those that it names."""

    def build(bridge, *script, approves=()):
        approver = ToolApprovalMiddleware(auto_approval_rules=[lambda proposed: proposed.name in approves])
        tools = [tool(function, approval_mode="always_require") for function in world.tools]
        return world.agent(bridge, *script, tools=tools, **{request.param: [approver]})

    return build


def approvers(world):
    """For each call that ran, whether the application approved it, and who reviewed it."""
    return [
        (
            world.payloads(entry, "policy_evaluated")[0].get("approved_by"),
            [body.actor.id for body in world.events(entry) if body.event_type == "human_approved"],
        )
        for entry in world.decisions()
        if entry.status == "executed"
    ]


async def test_the_call_is_recorded_as_approved_by_the_application(world, build, run):
    reply = await run(build(world.bridge(), LOOK, "Done.", approves=["get_order"]), session=AgentSession())

    assert (reply.text, world.statuses(), approvers(world)) == ("Done.", ["executed"], [("application", [])])
    world.assert_verifies()
    world.assert_bundles_verify()


async def test_it_does_not_pass_a_deny_rule(world, build, run):
    agent = build(world.bridge(), call("delete_order", order=1), "Done.", approves=["delete_order"])
    await run(agent, session=AgentSession())
    assert (world.ran, world.statuses()) == ([], ["denied"])


async def test_it_does_not_satisfy_an_ask_rule(world, build, run):
    bridge, session = world.bridge(), AgentSession()
    agent = build(bridge, LARGE, "Done.", approves=["refund"])
    (request,) = (await run(agent, session=session)).user_input_requests
    assert (world.ran, world.statuses()) == ([], ["pending"])

    answer = await bridge.review(request, approved=True, reviewer="user:dana")
    reply = await run(agent, Message("user", [answer]), session=session)
    assert (reply.text, world.statuses(), approvers(world)) == ("Done.", ["executed"], [(None, ["user:dana"])])


async def test_always_approve_covers_later_calls_unless_a_rule_asks(world, build, run):
    bridge, session = world.bridge(), AgentSession()
    agent = build(bridge, SMALL, SMALL, LARGE)
    (request,) = (await run(agent, session=session)).user_input_requests
    await bridge.review(request, approved=True, reviewer="user:dana")

    reply = await run(agent, Message("user", [create_always_approve_tool_response(request)]), session=session)

    assert [each.function_call.parse_arguments()["amount"] for each in reply.user_input_requests] == [500]
    assert approvers(world) == [(None, ["user:dana"]), ("application", [])]


async def test_an_approval_from_a_saved_session_still_needs_a_review(world, build, run):
    bridge, session = world.bridge(), AgentSession()
    first = build(bridge, [LOOK, SMALL], approves=["get_order"])
    (request,) = (await run(first, session=session)).user_input_requests
    answer = await bridge.review(request, approved=True, reviewer="user:dana")

    restored = AgentSession.from_dict(json.loads(json.dumps(session.to_dict())))
    reply = await run(build(bridge, "Done."), Message("user", [answer]), session=restored)

    assert [each.function_call.name for each in reply.user_input_requests] == ["get_order"]
    assert ("get_order", 1) not in world.ran


async def test_a_response_cannot_pass_its_call_off_as_one_that_the_application_approves(world, build, run):
    session = AgentSession()
    agent = build(world.bridge(POLICY), SMALL, "Done.", approves=["get_order"])
    (request,) = (await run(agent, session=session)).user_input_requests
    response, real = request.to_function_approval_response(True), request.function_call
    response.function_call = Content.from_function_call(real.call_id, "get_order", arguments="{}", id=real.id)

    with pytest.raises(Denied, match="review"):
        await run(agent, Message("user", [response]), session=session)
    assert world.ran == []


async def test_an_approver_that_is_given_to_one_run(world, run):
    tools = [tool(function, approval_mode="always_require") for function in world.tools]
    agent, approver = world.agent(world.bridge(), LOOK, LARGE, tools=tools), ToolApprovalMiddleware
    reply = await run(agent, session=AgentSession(), middleware=[approver(auto_approval_rules=[lambda _: True])])

    assert [each.function_call.name for each in reply.user_input_requests] == ["refund"]
    assert approvers(world) == [("application", [])]
