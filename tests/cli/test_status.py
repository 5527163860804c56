"""`spanseal status`."""

from spanseal.testing import call

from support.conversations import LINE
from support.world import POLICY

LIMITED = f"""{POLICY}limits:
  - {{id: daily, tools: [refund], per: subject, window: 24h, sum: args.amount, max: 500}}
  - {{id: per-order, tools: [refund], per: workspace, by: args.order, max: 1 + 1}}
  - {{id: runaway, per: run, max: 20}}
  - {{id: unused, per: workspace, measure: tokens, max: 1000}}
"""


def refund(bridge, subject, order, amount):
    with bridge.acting_for(subject), bridge.run(), bridge.authorize("refund", {"order": order, "amount": amount}):
        pass


async def test_it_shows_halts_policies_budgets_and_waiting_calls(any_world, skip_ahead):
    world, bridge = any_world, any_world.bridge(LIMITED)
    refund(bridge, "user:6", 0, 99)
    skip_ahead(hours=23)
    for n in range(7):
        refund(bridge, f"user:{n}", n, n + 0.5)
    with bridge.acting_for("user:alice"):
        await world.agent(bridge, call("refund", order=1, amount=250)).run("Go")
    halt_id = world.cli_json("halt", "--tool", "refund", "--reason", "Fraud\x1b[2J", "--by", "dana")["decision_id"]
    skip_ahead(hours=25)

    report, text = world.cli_json("status"), world.cli("status").stdout

    assert [(each["decision_id"], each["tools"], each["by"]) for each in report["halts"]] == [
        (halt_id, ["refund"], "dana")
    ]
    assert [(each["name"], each["version"]) for each in report["policies"]] == [("support", "3")]
    daily, per_order, unused = report["budgets"]
    assert (daily["max"], daily["totals"], len(daily["fullest"])) == ("500", 7, 5)
    assert daily["fullest"][0] == {"subject": "user:6", "by": None, "used": "6.5"}
    assert (per_order["max"], per_order["fullest"][0]["used"], unused["totals"]) == ("1 + 1", "2", 0)
    assert report["approvals"]["waiting"] == 1
    for words in ("HALTED: all calls of refund in every workspace", "Fraud\\x1b", "2 more", "review: 1 call."):
        assert words in text


def test_without_the_secret_it_counts_the_totals_and_says_why(world):
    refund(world.bridge(LIMITED), "user:alice", 1, 25)
    world.close()
    world.bridges.clear()
    (world.keys / "commitment.secret").unlink()
    assert [(each["totals"], each["fullest"]) for each in world.cli_json("status")["budgets"][:1]] == [(1, [])]
    assert "The amounts are encrypted." in world.cli("status").stdout


def test_it_shows_one_workspace_if_asked_and_leaves_out_replays(world):
    (world.folder / "c.jsonl").write_text(LINE)
    assert world.cli("replay", world.folder / "c.jsonl", "--policy", world.policy(LIMITED)).exit_code == 0
    assert "No policy file has been put in force." in world.cli("status").stdout
    for name in ("acme", "globex"):
        world.bridge(workspace_id=name)
        world.cli("halt", "--workspace", name, "--reason", name)
    report = world.cli_json("status", "--workspace", "acme")
    assert [each["reason"] for each in report["halts"]] == [each["workspace_id"] for each in report["policies"]]
    assert len(world.cli_json("status")["halts"]) == 2 * len(report["halts"]) == 2


def test_a_halt_that_was_edited_fails(world):
    world.bridge()
    world.cli("halt", "--tool", "refund", "--reason", "x")
    world.sql("UPDATE events SET body = replace(body, 'refund', 'other')")
    assert world.cli("status").exit_code == 1
