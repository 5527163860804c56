"""Every rule that matched is on record, and calls are found and limited by agent."""

import json

import pytest

from spanseal import Denied
from spanseal.testing import call

from support.plain import denial
from support.usage import usage
from support.world import POLICY

OVERLAPPING = """\
rules:
  - {id: any, effect: allow}
  - {id: Any, tools: [other], effect: allow}
  - {id: big, tools: [refund], when: args.amount > 100, effect: deny}
  - {id: 'very "big', tools: [refund], when: args.amount > 1000, effect: deny}
limits:
  - {id: once, tools: [refund], per: workspace, max: 1}
"""


def logged(world, *options):
    rows = map(json.loads, world.cli("log", "--kind", "tool", "--json", *options).stdout.splitlines())
    return [(row["rule_id"], row["also_matched"]) for row in rows]


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_log_finds_a_call_by_every_rule_that_matched(any_world, mode):
    world, bridge = any_world, any_world.bridge(OVERLAPPING, mode=mode)
    for amount in (5, 5, 5000):
        denial(bridge, "refund", amount=amount)
    alone, limited, huge = ("any", []), ("once", ["any"]), ("big", ["any", 'very "big'])
    assert logged(world, "--rule", "any") == [alone, limited, huge]
    assert logged(world, "--rule", 'very "big', "--tool", "refund", "--workspace", "default") == [huge]
    assert logged(world, "--rule", "Any") == logged(world, "--rule", "very") == []
    assert "No decision has" not in world.cli("log", "--rule", 'very "big', "--tool", "refund", "--until", "1d").output
    assert 'Also matched: any, very "big.' in world.cli("show", world.decisions()[-1].decision_id).output
    world.assert_verifies()


def test_the_matches_of_all_files_are_signed_and_the_index_cannot_hide_one(world):
    (base := world.folder / "base.yaml").write_text("id: base\nrules: [{id: all, effect: allow}]")
    (lax := world.folder / "lax.yaml").write_text("id: lax\ndefault: allow")
    denial(world.bridge([base, lax, world.policy(POLICY)]), "delete_order", order=1)
    (verdict,) = world.payloads(world.decisions()[0], "policy_evaluated")
    assert (verdict["rule_id"], verdict["also_matched"]) == ("no-deleting", ["all"])
    world.assert_bundles_verify()
    world.sql("UPDATE decisions SET also_matched = NULL")
    assert world.cli("verify").exit_code == 1


async def test_a_missing_pin_does_not_hide_an_observed_verdict(world):
    limit = "pins: all\nlimits: [{id: once, tools: [get_order], per: workspace, max: 1}]"
    calls = call("refund", order=1, amount=900), call("get_order", order=1), call("get_order", order=2)
    await world.agent(world.bridge(POLICY + limit, mode="observe"), *calls, "Done.").run("Go")
    assert [(each.would_have, each.rule_id) for each in world.decisions(rule_id="pins")] == [
        ("human_approval_required", "large-refund"),
        ("auto_allowed", "look-ups"),
        ("blocked", "once"),
    ]
    await world.agent(world.bridge(POLICY + limit), calls[1], "Done.").run("Go")
    assert logged(world, "--verdict", "deny") == [("pins", ["look-ups"])]


async def test_each_agent_has_its_own_total_and_its_own_list(any_world):
    world = any_world
    bridge = world.bridge("default: allow\nlimits: [{id: once, per: agent, max: 1}]")
    for name in ("billing", "support", "billing"):
        await world.agent(bridge, call("get_order", order=1), "Done.", name=name).run("Go")
    assert logged(world, "--agent", "billing") == [("default", []), ("once", [])]
    assert logged(world, "--agent", "support") == [("default", [])]
    assert 'Did you mean "billing"?' in world.cli("log", "--agent", "Billing").output
    assert {total["agent"] for total in world.cli_json("status")["budgets"][0]["fullest"]} == {"billing", "support"}
    assert "needs a named agent" in denial(bridge, "get_order")


@pytest.mark.parametrize("limit", ["measure: tokens, max: 1", "measure: seconds, max: 0"])
async def test_an_agent_is_stopped_by_its_own_meter(world, limit):
    bridge = world.bridge(f"default: allow\nlimits: [{{id: meter, per: agent, {limit}}}]")
    for name in ("billing", "support") if "tokens" in limit else ():
        await world.agent(bridge, ["Done.", usage(100)], name=name).run("Go")
    with pytest.raises(Denied, match="meter has been reached"):
        await world.agent(bridge, "Done.", name="billing").run("Go")
