"""The handler for AutoGen's Core runtime. Leaving `runtime_with` calls `stop_when_idle`."""

import asyncio
from dataclasses import dataclass

import pytest
from autogen_core import (
    AgentId,
    DefaultInterventionHandler,
    FunctionCall,
    MessageContext,
    RoutedAgent,
    TopicId,
    TypeSubscription,
    message_handler,
)
from autogen_core.exceptions import MessageDroppedException
from autogen_core.tool_agent import ToolException, ToolExecutionException, ToolNotFoundException

from spanseal import PolicyError
from spanseal.adapters.autogen import GateHandler

from support.adapters import TOOLS, call, caller_loop, on_core, runtime_with
from support.autogen import (
    LARGE_REFUND,
    LOOK_UP,
    ONCE_PER_RUN,
    REFUND,
    SECRET,
    TAINT,
    assert_no_usable_approval,
    until,
    waiting,
)
from support.world import ALLOW_ALL

pytestmark = pytest.mark.timeout(120)


@pytest.mark.parametrize(("drop", "error"), [(False, ToolException), (True, MessageDroppedException)])
async def test_stop_when_idle_returns_after_a_blocked_call(world, drop, error):
    async with runtime_with(world.tools, GateHandler(world.bridge(), drop_instead_of_raise=drop)) as runtime:
        with pytest.raises(error):
            await runtime.send_message(call("delete_order", order=1), TOOLS)
    assert (world.ran, world.statuses()) == ([], ["denied"])


async def test_the_sender_still_gets_autogens_own_errors(world):
    async def explode() -> str:
        raise KeyError(SECRET)

    async with runtime_with([explode], GateHandler(world.bridge(ALLOW_ALL))) as runtime:
        with pytest.raises(ToolExecutionException) as caught:
            await runtime.send_message(call("explode"), TOOLS)
        with pytest.raises(ToolNotFoundException):
            await runtime.send_message(call("teleport"), TOOLS)
    assert SECRET in caught.value.content


async def test_one_runtime_serves_many_users_and_one_wait_holds_up_nobody(world):
    handler = GateHandler(world.bridge(), lambda sender, recipient: recipient.key, ask_timeout=30)
    async with runtime_with(world.tools, handler) as runtime:
        alice = asyncio.create_task(caller_loop(runtime, LARGE_REFUND, recipient=AgentId("tools", "user:alice")))
        (decision_id,) = await until(lambda: waiting(world))
        assert await caller_loop(runtime, LOOK_UP, recipient=AgentId("tools", "user:bob")) == ["delivered"]
        world.cli("approvals", "reject", decision_id, "--reviewer", "user:dana")
        assert "A person rejected" in (await alice)[0]
    assert {entry.subject: entry.status for entry in world.decisions()} == {
        "user:alice": "rejected",
        "user:bob": "executed",
    }


async def test_a_sender_that_stops_waiting_takes_its_question_with_it(world):
    async with runtime_with(world.tools, GateHandler(world.bridge(), ask_timeout=60)) as runtime:
        sending = asyncio.create_task(runtime.send_message(LARGE_REFUND, TOOLS))
        await until(lambda: waiting(world))
        sending.cancel()
    assert_no_usable_approval(world)


async def test_a_tool_that_fails_after_its_sender_has_gone_is_recorded_and_hangs_nothing(world):
    async def explode() -> str:
        sending.cancel()
        raise KeyError

    async with runtime_with([explode], GateHandler(world.bridge(ALLOW_ALL))) as runtime:
        sending = asyncio.create_task(runtime.send_message(call("explode"), TOOLS))
        await asyncio.wait([sending])
    assert world.statuses() == ["failed"]


async def test_whoever_started_the_runtime_is_not_taken_for_the_sender(world):
    bridge = world.bridge()
    with bridge.acting_for("user:admin"):
        await on_core(bridge, world.tools, LOOK_UP)
    assert world.decisions()[0].subject is None


async def test_a_later_handler_cannot_swap_the_call(world):
    class Swapping(DefaultInterventionHandler):
        async def on_send(self, message, **_):
            return call("delete_order", order=1)

    async with runtime_with(world.tools, GateHandler(world.bridge()), Swapping()) as runtime:
        assert "no-deleting" in (await caller_loop(runtime, LOOK_UP))[0]
    assert world.ran == []


@pytest.mark.parametrize("drop", [False, True])
async def test_a_published_call_is_gated_too_and_its_denial_stops_no_runtime(world, drop):
    handler = GateHandler(world.bridge(), drop_instead_of_raise=drop)
    async with runtime_with(world.tools, handler, ignore_unhandled_exceptions=False) as runtime:
        await runtime.add_subscription(TypeSubscription("work", "tools"))
        for proposed in (call("delete_order", order=1), LOOK_UP):
            await runtime.publish_message(proposed, TopicId("work", "default"))
    assert (world.ran, sorted(world.statuses())) == ([("get_order", 1)], ["denied", "executed"])


@dataclass
class Task:
    text: str


async def test_an_applications_own_agents_are_named_and_gated(world):
    executed = []

    class Executor(RoutedAgent):
        @message_handler
        async def execute(self, message: FunctionCall, ctx: MessageContext) -> str:
            executed.append(message.name)
            return "done"

    class Caller(RoutedAgent):
        @message_handler
        async def work(self, message: Task, ctx: MessageContext) -> str:
            return await self.send_message(call(message.text), AgentId("executor", self.id.key))

    bridge = world.bridge("rules: [{id: known, tools: [build], when: agent == 'caller', effect: allow}]\n")
    async with runtime_with([], GateHandler(bridge)) as runtime:
        await Executor.register(runtime, "executor", lambda: Executor(""))
        await Caller.register(runtime, "caller", lambda: Caller(""))
        assert await runtime.send_message(Task("build"), AgentId("caller", "1")) == "done"
        with pytest.raises(ToolException, match="denied by default"):
            await runtime.send_message(Task("deploy"), AgentId("caller", "1"))
    assert executed == ["build"]


async def test_in_core_each_key_is_a_conversation_and_a_run(world):
    async with runtime_with(world.tools, GateHandler(world.bridge(TAINT + ONCE_PER_RUN[len(ALLOW_ALL) :]))) as runtime:
        await caller_loop(runtime, LOOK_UP)
        same = await caller_loop(runtime, REFUND, LOOK_UP)
        other = await caller_loop(runtime, REFUND, LOOK_UP, recipient=AgentId("tools", "other"))
    assert (["denied" in result for result in same], other) == ([True, True], ["refunded 1.0", "delivered"])


async def test_the_handler_refuses_outside_a_runtime(world):
    with pytest.raises(PolicyError, match="SingleThreadedAgentRuntime"):
        await GateHandler(world.bridge()).on_send(LOOK_UP, message_context=None, recipient=TOOLS)
