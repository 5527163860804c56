"""The seven rules of examples/payments.yaml, in each way of making a call and on both stores."""

import asyncio
import json
from datetime import datetime

import pytest

from spanseal import Denied
from spanseal.adapters.autogen import GateHandler
from spanseal.client.waiting import Answer
from spanseal.testing import call

from support import adapters
from support.world import ROOT, tool_results

PAYMENTS = ROOT / "examples" / "payments.yaml"
STAFF = {"roles": ["support"], "tenant": "acme"}
WEDNESDAY, SATURDAY = (datetime.fromisoformat(f"2026-03-0{day}T09:00Z") for day in (4, 7))
ORDERS = {1: ("acme", "c-7", 80), 2: ("acme", "c-7", 5000), 3: ("globex", "c-9", 80), 4: ("acme", "c-8", 5000)}


def look(order):
    return "get_order", {"order": order}


def pay(order, amount):
    return "refund", {"order": order, "amount": amount}


class Shop:
    def __init__(self, world):
        self.world, self.bridge, self.paid = world, world.bridge(PAYMENTS), []

    async def get_order(self, order: int) -> dict:
        """Look up an order."""
        return dict(zip(("id", "tenant", "customer", "paid"), (order, *ORDERS[order]), strict=True))

    async def refund(self, order: int, amount: float) -> str:
        """Refund an order."""
        self.paid.append((order, amount))
        return "refunded"

    @property
    def tools(self):
        return [self.get_order, self.refund]


async def in_agent_framework(shop, claims, calls, managers):
    agent = shop.world.agent(shop.bridge, *(call(tool, **args) for tool, args in calls), "Done.", tools=shop.tools)
    session = agent.create_session()
    with shop.bridge.acting_for("user:alice", claims=claims):
        for request in (await agent.run("Go", session=session)).user_input_requests:
            for name, approved in managers:
                response = await shop.bridge.review(request, approved=approved, reviewer=name)
            await agent.run(response, session=session)
    return tool_results(agent.client)


def asking(managers):
    answers = iter(Answer(approved=approved, reviewer=name) for name, approved in managers)
    return lambda _: next(answers)


async def in_agentchat(shop, claims, calls, managers):
    client = adapters.model(*(adapters.call(tool, **args) for tool, args in calls), "Done.")
    workbench = adapters.gated(shop.bridge, shop.tools, "user:alice", claims=claims, ask=asking(managers))
    await adapters.assistant(workbench, client).run(task="Go")
    return adapters.told(client)


async def in_autogen_core(shop, claims, calls, managers):
    handler = GateHandler(shop.bridge, "user:alice", claims=claims, ask=asking(managers))
    async with adapters.runtime_with(shop.tools, handler) as runtime:
        return await adapters.caller_loop(runtime, *(adapters.call(tool, **args) for tool, args in calls))


async def under_authorize(shop, claims, calls, managers):
    bridge, told = shop.bridge, []

    async def answer():
        while not (waiting := await asyncio.to_thread(bridge.approvals.pending)):
            await asyncio.sleep(0.02)
        for name, approved in managers:
            await asyncio.to_thread(
                bridge.record_human_review, waiting[0].decision_id, reviewer=name, approved=approved
            )

    answering = asyncio.create_task(answer()) if managers else None
    with bridge.acting_for("user:alice", claims=claims), bridge.run("support"):
        for tool, args in calls:
            try:
                async with bridge.authorize(tool, args, ask_timeout=adapters.PATIENCE_SECONDS) as permit:
                    permit.result = await getattr(shop, tool)(**args)
                told.append(json.dumps(permit.result))
            except Denied as denial:
                told.append(str(denial))
    if answering:
        await answering
    return told


@pytest.mark.parametrize("way", [in_agent_framework, in_agentchat, in_autogen_core, under_authorize])
async def test_the_seven_rules_hold(any_world, time_machine, way):
    time_machine.move_to(WEDNESDAY, tick=True)
    shop = Shop(any_world)

    async def last_told(*calls, claims=STAFF, managers=()):
        return (await way(shop, claims, calls, managers))[-1]

    assert "Only support staff" in await last_told(look(1), pay(1, 5), claims=STAFF | {"roles": ["sales"]})
    assert "a claim" in await last_told(look(1), pay(1, 5), claims={})
    assert "first. The fact orders comes from a call of get_order." in await last_told(look(2), pay(1, 5))
    assert "another tenant" in await last_told(look(3), pay(3, 5))
    assert shop.paid == []

    await last_told(look(1), pay(1, 50))
    assert "what was paid" in await last_told(look(1), pay(1, 30.01))
    told = await last_told(look(1), look(2), pay(1, 30), pay(2, 1000), pay(2, 921))
    assert "at most 2,000 a day. There is room again at 2026-03-05 09:0" in told
    assert shop.paid == [(1, 50), (1, 30), (2, 1000)]

    shop.paid.clear()
    await last_told(look(4), pay(4, 1500), managers=[("user:dana", True), ("user:lee", False)])
    await last_told(look(4), pay(4, 1501), managers=[("user:dana", True), ("user:lee", True)])
    time_machine.move_to(SATURDAY, tick=True)
    await last_told(look(2), pay(2, 921), managers=[("user:kim", False)])
    await last_told(look(2), pay(2, 922), managers=[("user:kim", True)])
    assert shop.paid == [(4, 1501), (2, 922)]
    any_world.assert_verifies()


def test_its_table_passes_and_it_gets_no_warning(world):
    result = world.cli("policy", "test", PAYMENTS, PAYMENTS.with_suffix(".tests.yaml"), locate=False)
    assert (result.exit_code, result.output) == (0, "12 passed, 0 failed\n")
    assert world.cli_json("policy", "check", PAYMENTS, locate=False)["warnings"] == []
