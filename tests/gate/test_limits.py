"""Limits on calls, sums, tokens, cost and time."""

import subprocess
import sys
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from spanseal import Denied
from spanseal.testing import call

from support.plain import denial, stored_values
from support.usage import usage
from support.world import tool_results


def limited(*limits):
    return "default: allow\nlimits:\n" + "".join(f"  - {{id: cap{n}, {limit}}}\n" for n, limit in enumerate(limits))


async def refunds(world, bridge, *amounts, subject="user:alice"):
    """The amounts that went through, in one run."""
    before = len(world.ran)
    with bridge.acting_for(subject):
        await world.agent(bridge, *(call("refund", order=1, amount=amount) for amount in amounts), "Done.").run("Go")
    return [made[2] for made in world.ran[before:]]


RACER = """
import asyncio, sys
from agent_framework import Agent
from spanseal import Bridge
from spanseal.testing import ScriptedClient, call

async def refund() -> None:
    print("ran", flush=True)

async def main(bridge):
    clients = [ScriptedClient([call("refund"), "Done."]) for _ in range(10)]
    agents = [Agent(client=client, tools=[refund], middleware=bridge.middleware) for client in clients]
    print("ready", flush=True)
    sys.stdin.read()
    await asyncio.gather(*(agent.run("Go") for agent in agents))

asyncio.run(main(Bridge(sys.argv[1])))
"""


def test_forty_calls_in_four_processes_race_for_a_new_ledger_and_a_limit_of_ten(any_world):
    world = any_world
    command = [sys.executable, "-c", RACER, world.policy(limited("per: workspace, max: 10"))]
    racers = [
        subprocess.Popen(command, env=world.environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        for _ in range(4)
    ]
    assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 4
    for racer in racers:
        racer.stdin.close()

    assert sum(racer.stdout.read().count("ran") for racer in racers) == 10
    assert [racer.wait() for racer in racers] == [0] * 4
    assert sorted(world.statuses()) == ["denied"] * 30 + ["executed"] * 10
    assert len(list(world.keys.glob("*.key"))) == 1
    world.assert_verifies()


async def test_a_negative_amount_never_frees_budget(any_world):
    bridge = any_world.bridge(limited("per: subject, sum: args.amount, max: 100"))
    assert await refunds(any_world, bridge, 80, -80, 80, 20, 0.01) == [80, 20]


async def test_sums_are_exact_for_money(world):
    assert await refunds(world, world.bridge(limited("per: run, sum: args.amount, max: 0.30")), 0.1, 0.2, 0.01) == [
        0.1,
        0.2,
    ]
    assert await refunds(world, world.bridge(limited("per: run, sum: args.amount * 3.0, max: 0.3")), 0.1, 0.1) == [0.1]


@pytest.mark.parametrize(("per", "passed"), [("run", [2, 2, 2]), ("subject", [2, 0, 2]), ("workspace", [2, 0, 0])])
async def test_whose_budget_it_is_and_that_it_survives_a_restart(any_world, per, passed):
    policy, counts = limited(f"per: {per}, max: 2"), []
    for subject in ("user:alice", "user:alice", "user:bob"):
        with any_world.bridge(policy) as bridge:
            counts.append(len(await refunds(any_world, bridge, 1, 1, 1, subject=subject)))
    assert counts == passed
    assert len(await refunds(any_world, any_world.bridge(policy, workspace_id="other"), 1, 1, 1)) == 2


async def test_a_call_that_one_limit_stops_takes_nothing_from_another(world):
    bridge = world.bridge(limited("per: run, max: 2", "per: run, sum: args.amount, max: 10"))
    assert await refunds(world, bridge, 50, 50, 5, 5, 0) == [5, 5]


async def test_a_limit_covers_only_the_calls_that_it_selects(world):
    bridge = world.bridge(
        limited("per: workspace, tools: [refund], subjects: [user:guest*], when: args.amount > 5, max: 1")
    )
    assert await refunds(world, bridge, 9, 9, 1, subject="user:guest1") == [9, 1]
    assert await refunds(world, bridge, 9, 9) == [9, 9]


async def test_a_limit_per_subject_denies_a_call_without_one(world):
    agent = world.agent(world.bridge(limited("per: subject, max: 5")), call("get_order", order=1), "Done.")
    await agent.run("Go")
    assert "The limit cap0 needs a subject" in tool_results(agent.client)[0]


async def test_a_window_slides_and_its_amounts_are_hidden_then_forgotten(any_world, skip_ahead):
    world, policy = any_world, limited("per: subject, window: 24h, sum: args.amount, max: 100")
    bridge, passed = world.bridge(policy), []
    for hours, amounts in [(0, [60.4321]), (12, [60, 30]), (25, [71, 70, 1])]:
        skip_ahead(hours=hours)
        passed += await refunds(world, bridge, *amounts)
    assert passed == [60.4321, 30, 70]
    assert b"60.4321" not in world.stored_bytes()

    skip_ahead(hours=50)
    world.keep_time()
    await refunds(world, world.bridge(policy), 0)
    assert world.sql("SELECT * FROM budgets") == world.sql("SELECT * FROM spending") == []


def test_a_limit_keeps_a_total_for_each_value_however_it_is_spelt_and_stores_none(any_world):
    bridge = any_world.bridge(limited("per: workspace, by: args.customer, sum: args.amount, max: 10"))
    customers = [424242, 424242.0, "424242", "zelda", "zelda", None, {"id": 1}]
    assert [denial(bridge, "refund", customer=each, amount=6) is None for each in customers] == [
        *(True, False, False, True, False, False, False)
    ]
    stored = stored_values(any_world)
    assert [value for value in (b"424242", b"zelda") if value in stored] == []


async def test_racing_calls_cannot_pass_a_computed_max(any_world):
    bridge = any_world.bridge(limited("per: workspace, by: args.order, sum: args.amount, max: 'args.order * 10'"))
    await any_world.agent(bridge, [call("refund", order=n, amount=8) for n in (1, 1, 2, 2, 2)], "Done.").run("Go")
    assert sorted(made[1] for made in any_world.ran) == [1, 2, 2]


@pytest.mark.parametrize("most", ["ten", None, True, -1])
def test_a_computed_max_that_is_no_amount_denies(world, most):
    assert "cap0" in denial(world.bridge(limited("per: workspace, max: args.most")), "refund", most=most)


def test_a_denial_says_when_there_is_room_for_that_very_call(any_world, time_machine):
    bridge = any_world.bridge(limited("per: workspace, window: 1h, sum: args.amount, max: 100"))
    for minute in (0, 10, 20):
        time_machine.move_to(datetime(2030, 1, 1, 9, minute, tzinfo=UTC), tick=False)
        assert denial(bridge, "refund", amount=30) is None
    assert denial(bridge, "refund", amount=40).endswith("There is room again at 2030-01-01 10:00:01 UTC.")
    assert denial(bridge, "refund", amount=41).endswith("There is room again at 2030-01-01 10:10:01 UTC.")
    assert denial(bridge, "refund", amount=101).endswith("has been reached.")
    time_machine.move_to(datetime(2030, 1, 1, 10, 10, 1, tzinfo=UTC), tick=False)
    assert denial(bridge, "refund", amount=41) is None


def test_a_subjects_name_is_not_stored_with_their_total(any_world):
    bridge = any_world.bridge(limited("per: subject, window: 1h, max: 2"))
    with bridge.acting_for("user:alice"):
        assert denial(bridge, "refund") is None
    stored = any_world.sql("SELECT budget FROM budgets UNION ALL SELECT budget FROM spending")
    assert (len(stored), "alice" in str(stored)) == (2, False)
    assert any_world.cli_json("status")["budgets"][0]["fullest"][0]["subject"] == "user:alice"


async def test_observe_mode_reports_limits_as_enforcing_would(world):
    bridge = world.bridge(limited("per: run, sum: args.amount, max: 10"), mode="observe")
    assert await refunds(world, bridge, 6, 6, 4) == [6, 6, 4]
    assert [span.attributes["spanseal.would_have"] for span in world.spans("authorize")] == [
        "auto_allowed",
        "blocked",
        "auto_allowed",
    ]


PRICES = "prices: {'*': {input: 1000, output: 1000}, 'script*': {input: 2.5, output: 10}}\n"


@pytest.mark.parametrize("limit", ["measure: tokens, max: 2200", "measure: cost, max: 0.007"])
async def test_tokens_and_cost_stop_the_next_tool_and_the_next_model_call(world, run, limit):
    turn = [call("get_order", order=1), usage(1000, 100)]
    agent = world.agent(world.bridge(limited(f"per: run, {limit}") + PRICES), turn, turn, "Never said.")

    with pytest.raises(Denied, match="The model call was denied by cap0"):
        await run(agent)

    (parent,) = world.decisions("run")
    assert (world.statuses(), parent.status, len(world.spans("chat"))) == (["executed", "denied"], "failed", 2)
    assert world.payloads(parent, "incident_flagged")[0]["rule_id"] == "cap0"
    world.assert_bundles_verify()


async def test_a_cost_limit_refuses_a_model_without_a_price(world):
    policy = limited("per: run, measure: cost, max: 1") + "prices: {gpt-4o: {input: 1, output: 1}}"
    with pytest.raises(Denied, match="no price for the model scripted"):
        await world.agent(world.bridge(policy), "Never said.").run("Go")


async def test_elapsed_time_stops_the_next_model_call(world, monkeypatch):
    ahead = []

    def get_slow() -> str:
        ahead.append(400)
        return "late"

    monkeypatch.setattr("spanseal.client.runs.time", SimpleNamespace(monotonic=lambda: time.monotonic() + sum(ahead)))
    agent = world.agent(
        world.bridge(limited("per: run, measure: seconds, max: 700")),
        call("get_slow"),
        call("get_slow"),
        "Never said.",
        tools=[get_slow],
    )
    with pytest.raises(Denied, match="cap0"):
        await agent.run("Go")
    assert world.statuses() == ["executed"] * 2


async def test_sub_agents_draw_on_their_parents_budget(world, run):
    bridge = world.bridge(limited("per: run, tools: [refund], max: 3"))
    helper = world.agent(None, *[call("refund", order=2, amount=1)] * 3, "Helped.", name="helper")
    script = [call("refund", order=1, amount=1), call("helper", task="Go"), call("refund", order=1, amount=1), "Done."]
    parent = bridge.protect(world.agent(None, *script, tools=[world.refund, helper.as_tool()]))

    await run(parent)

    assert [made[1] for made in world.ran] == [1, 2, 2]


async def test_a_sub_agents_tokens_stop_its_parent(world):
    bridge = world.bridge(limited("per: run, measure: tokens, max: 100"))
    helper = world.agent(bridge, ["Helped.", usage(100)], name="helper")
    with pytest.raises(Denied, match="model call"):
        await world.agent(bridge, call("helper", task="Go"), "Never said.", tools=[helper.as_tool()]).run("Go")
