"""Each agent has its own total of a sum, and of cost."""

import pytest

from spanseal import Denied
from spanseal.testing import call

from support.usage import usage


async def test_each_agent_has_its_own_sum(any_world):
    world = any_world
    bridge = world.bridge("default: allow\nlimits: [{id: cap, per: agent, sum: args.amount, max: 100}]")
    for name, amount in ("billing", 60), ("support", 70), ("billing", 41), ("billing", 40), ("support", 31):
        await world.agent(bridge, call("refund", order=1, amount=amount), "Done.", name=name).run("Go")
    assert [made[2] for made in world.ran] == [60, 70, 40]
    assert [entry.agent for entry in world.decisions(rule_id="cap")] == ["billing", "support"]


async def test_an_agent_pays_for_its_own_model_calls_and_not_for_a_sub_agents(any_world):
    world, prices = any_world, "prices: {scripted: {input: 1, output: 10}}"
    bridge = world.bridge(f"default: allow\n{prices}\nlimits: [{{id: spend, per: agent, measure: cost, max: 2}}]")
    helper = world.agent(bridge, ["Found.", usage(1_000_000, 100_000)], name="helper")
    script = [call("helper", task="Look"), usage(1_000_000)], ["Done.", usage(999_999)]
    assert (await world.agent(bridge, *script, tools=[helper.as_tool()], name="lead").run("Go")).text == "Done."

    await world.agent(bridge, ["Done.", usage(1)], name="lead").run("Go")
    for name in ("helper", "lead"):
        with pytest.raises(Denied, match="spend has been reached"):
            await world.agent(bridge, "Done.", name=name).run("Go")
    assert (await world.agent(bridge, "Done.", name="other").run("Go")).text == "Done."
    found = world.cli_json("stats")
    assert (found["by_agent"]["lead"]["cost"], found["by_rule"]["spend"]["fired"], found["never_fired"]) == (2, 2, [])


async def test_agents_without_a_name_share_one_total_though_each_gets_a_random_id(world):
    limits = "limits: [{id: cap, per: agent, sum: args.amount, max: 100}]"
    bridge = world.bridge(text := f'default: allow\nretain: [{{tools: ["*"], for: 1d}}]\n{limits}')
    for name, amount in (None, 60), (None, 70), ("billing", 80):
        await world.agent(bridge, call("refund", order=1, amount=amount), "Done.", name=name).run("Go")
    assert [made[2] for made in world.ran] == [60, 80]
    (policy := world.folder / "again.yaml").write_text(text)
    assert world.cli_json("replay", "--policy", policy)["denied"] == 1
