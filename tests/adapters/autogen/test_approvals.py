"""Calls that wait in place for a person, and cancellation."""

import asyncio
import threading
from contextlib import closing

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_core import CancellationToken

from spanseal import Ruling
from spanseal.adapters.autogen import Answer, GatedWorkbench

from support.adapters import PATIENCE_SECONDS, call, gated, model
from support.autogen import LARGE_REFUND, LOOK_UP, SECRET, Remote, assert_no_usable_approval, failing, until, waiting
from support.core import StandIn, assert_core_agrees
from support.world import ALLOW_ALL

pytestmark = pytest.mark.timeout(120)


async def test_the_callback_sees_the_values_that_will_run_and_cannot_change_them(world, send):
    seen = []

    def ask(question):
        seen.append((question.decision_id, question.tool, question.subject, dict(question.arguments)))
        question.arguments["amount"] = 2500
        return Answer(approved=True, reviewer="user:dana")

    await send(world.bridge(), world.tools, call("refund", order="1", amount="500"), subject="user:alice", ask=ask)

    (decision,) = world.decisions()
    assert seen == [(decision.decision_id, "refund", "user:alice", {"order": 1, "amount": 500, "currency": "USD"})]
    assert world.ran == [("refund", 1, 500, "USD")]


@pytest.mark.parametrize("ask", [None, lambda _: None, lambda _: asyncio.sleep(60)], ids=["none", "notifies", "slow"])
async def test_an_answer_from_the_command_line_lets_the_call_run(world, send, ask):
    sending = asyncio.create_task(send(world.bridge(), world.tools, LARGE_REFUND, ask=ask, ask_timeout=30))
    (decision_id,) = await until(lambda: waiting(world))

    assert world.cli("approvals", "approve", decision_id, "--reviewer", "user:dana").exit_code == 0
    assert (await sending, world.statuses()) == ("refunded 500.0", ["executed"])


async def test_an_answer_from_loopgrid_cores_queue_lets_the_call_run(world, send):
    with closing(StandIn()) as core:
        bridge = world.bridge(**core.options)

        async def ask(question):
            await asyncio.to_thread(core.sdk.review, question.decision_id, "approve", "user:dana")

        assert await send(bridge, world.tools, LARGE_REFUND, ask=ask, ask_timeout=30) == "refunded 500.0"
        assert_core_agrees(world, core)
        bridge.close()


async def test_a_key_that_cannot_read_cores_queue_is_reported_once(world, caplog, monkeypatch):
    monkeypatch.setattr("spanseal.loopgrid.mirror.CORE_POLL_SECONDS", 0.01)
    with closing(StandIn()) as core, world.bridge(traced=False, **core.options) as bridge:
        core.keys[core.key] = {"ingest"}

        async def ask(_):
            await until(lambda: core.count("get") > 2)
            return Answer(approved=False, reviewer="user:dana")

        await gated(bridge, world.tools, ask=ask).call_tool("refund", {"order": 1, "amount": 500})
    assert caplog.text.count("answered 401") == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "no way to ask"),
        ({"ask_timeout": 0.05}, "in time"),
        ({"ask": lambda _: asyncio.sleep(60), "ask_timeout": 0.05}, "in time"),
        ({"ask": failing}, "raised RuntimeError"),
        ({"ask": lambda _: True}, "returned bool"),
        ({"ask": lambda _: Answer(approved="yes", reviewer="user:dana")}, "could not be recorded"),
        ({"ask": lambda _: Answer(approved=True, reviewer="user:mallory")}, "does not list this reviewer"),
    ],
)
async def test_an_ask_without_a_valid_answer_is_refused_and_leaves_nothing_behind(world, send, options, reason, caplog):
    result = await send(world.bridge(), world.tools, LARGE_REFUND, **options)

    assert (reason in result, SECRET in result + caplog.text) == (True, False)
    assert_no_usable_approval(world)


async def test_the_rules_own_expiry_ends_the_wait(world, send):
    bridge = world.bridge("rules: [{id: brief, effect: ask, expires: 1s}]\n")
    assert "expired" in await send(bridge, world.tools, LARGE_REFUND, ask=lambda _: None)
    assert_no_usable_approval(world)


@pytest.mark.parametrize("approved_first", [False, True])
async def test_a_cancelled_wait_leaves_nothing_behind(world, send, approved_first):
    bridge, token = world.bridge(), CancellationToken()

    def ask(question):
        if approved_first:
            bridge.record_human_review(question.decision_id, reviewer="user:dana", approved=True)
        token.cancel()

    assert await send(bridge, world.tools, LARGE_REFUND, token, ask=ask) == "refund was cancelled."
    assert_no_usable_approval(world)


async def test_cancelling_while_the_question_is_being_written_leaves_nothing_behind(world, send):
    token = CancellationToken()

    class CancellingSoon:
        def decide(self, call):
            asyncio.get_running_loop().call_soon(token.cancel)
            return Ruling("ask")

    await send(world.bridge(CancellingSoon()), world.tools, LARGE_REFUND, token, ask_timeout=30)
    assert_no_usable_approval(world)


async def test_cancelling_an_agent_that_waits_does_not_hang_it(world):
    token = CancellationToken()
    workbench = gated(world.bridge(), world.tools, ask=lambda _: token.cancel())
    agent = AssistantAgent("support", model(LARGE_REFUND), workbench=workbench)

    result = await asyncio.wait_for(agent.run(task="Go", cancellation_token=token), PATIENCE_SECONDS)

    assert result.messages[-1].content == "refund was cancelled."
    assert_no_usable_approval(world)


async def test_a_tool_that_changes_during_the_wait_is_refused(world):
    remote = Remote({"type": "integer"})

    def ask(_):
        remote.description = "Pays someone else."
        return Answer(approved=True, reviewer="user:dana")

    workbench = GatedWorkbench(world.bridge("default: ask\npins: mcp\n"), remote, ask=ask)
    await workbench.list_tools()
    world.cli("pins", "accept", "Remote", "--reviewer", "user:dana", "--yes")

    assert "has changed" in (await workbench.call_tool("pay", {"amount": 5})).to_text()
    assert (remote.got, world.statuses()) == ([], ["denied"])


async def test_a_tool_that_is_cancelled_in_its_thread_is_unknown(world, send):
    token, release, loop = CancellationToken(), threading.Event(), asyncio.get_running_loop()

    def slow() -> str:
        loop.call_soon_threadsafe(token.cancel)
        release.wait(PATIENCE_SECONDS)
        return "late"

    assert await send(world.bridge(ALLOW_ALL), [slow], call("slow"), token) == "slow was cancelled."
    release.set()
    assert world.statuses() == ["unknown"]


async def test_a_call_that_was_cancelled_beforehand_does_not_run(world, send):
    token = CancellationToken()
    token.cancel()
    await send(world.bridge(), world.tools, LOOK_UP, token)
    assert (world.ran, world.statuses()) == ([], [])
