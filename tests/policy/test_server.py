"""`server` in conditions."""

import json

from spanseal.testing import call

from support.mcp import server

POLICY = """\
default: deny
rules:
  - {id: ours, tools: [search], when: "server == 'wiki'", effect: allow}
  - {id: local, tools: [get_order], when: "server == ''", effect: allow}
"""


async def test_a_framework_agents_call_is_judged_and_signed_with_its_server(world):
    async with server("wiki") as wiki:
        turns = [call("search", query="a"), call("get_order", order=1), "Done."]
        await world.agent(world.bridge(POLICY), *turns, tools=[wiki, world.get_order]).run("Look.")
    actions = [world.payloads(each, "decision_created")[0]["proposed_action"] for each in world.decisions()]
    assert ([each.get("server") for each in actions], world.statuses()) == (["wiki", None], ["executed"] * 2)
    assert "proposed search of wiki" in world.cli("show", world.decisions()[0].decision_id).output


def test_explain_and_a_table_of_tests_take_a_server(world):
    policy = world.policy(POLICY + "  - {id: later, tools: [send], when: \"'search' in history\", effect: allow}\n")
    for name, effect in (("wiki", "allow"), ("web", "deny")):
        said = world.cli("policy", "explain", policy, "--tool", "search", "--server", name, "--json", locate=False)
        assert json.loads(said.stdout)["effect"] == effect
    (table := world.folder / "tests.yaml").write_text(
        "given: {server: wiki}\ntests:\n"
        "  - {tool: search, expect: allow}\n"
        "  - {tool: search, server: web, expect: deny}\n"
        "  - {tool: send, server: mail, after: [{tool: search}, {tool: get_order, server: ''}], expect: allow}\n"
    )
    result = world.cli("policy", "test", policy, table, locate=False)
    assert result.exit_code == 0, result.output
