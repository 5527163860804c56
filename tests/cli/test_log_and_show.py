"""`spanseal log`, `show` and `export`."""

import json

import pytest

from spanseal.testing import call

from support.traces import support_chat


@pytest.fixture
async def filled(any_world):
    bridge = any_world.bridge()
    for subject, proposed in [
        ("user:alice", call("refund", order=1, amount=5)),
        ("user:bob", call("delete_order", order=1)),
    ]:
        with bridge.acting_for(subject):
            await any_world.agent(bridge, proposed, "Done.").run("Go")
    return any_world


def listed(world, *filters):
    return [json.loads(line) for line in world.cli("log", "--json", *filters).stdout.splitlines()]


def test_log_filters(filled):
    first_run, refund, second_run, deletion = listed(filled)
    assert refund.keys() >= {
        "decision_id",
        "kind",
        "tool",
        "subject",
        "verdict",
        "status",
        "trace_id",
        "parent_decision_id",
        "also_matched",
    }
    assert listed(filled, "--tool", "refund") == [refund]
    assert listed(filled, "--subject", "user:bob") == [second_run, deletion]
    assert listed(filled, "--status", "denied", "--kind", "tool") == [deletion]
    assert listed(filled, "--trace", refund["trace_id"].upper()) == [first_run, refund]
    assert listed(filled, "--since", second_run["created_at"]) == listed(filled, "-n", "2") == [second_run, deletion]
    assert listed(filled, "--until", second_run["created_at"], "--since", "1h") == [first_run, refund]
    assert listed(filled, "--tool", "' OR 1=1 --") == []
    assert filled.cli("log", "--since", "01/02/2026").exit_code == 2


def test_show_tells_the_story_and_lists_a_runs_children(filled):
    _, _, run, deletion = listed(filled)
    assert (
        "The rule no-deleting of support v3 denied it. Nothing is ever deleted."
        in filled.cli("show", deletion["decision_id"]).output
    )
    assert deletion["decision_id"] in filled.cli("show", run["decision_id"]).output
    assert filled.cli_json("show", deletion["decision_id"])["summary"]["lifecycle"]["state"] == "blocked"
    assert "has no decision dec_0. `spanseal log` lists" in filled.cli("show", "dec_0").stderr


def test_export_does_not_overwrite_a_file(filled):
    path = filled.folder / "kept.zip"
    path.write_text("mine")
    assert (filled.cli("export", listed(filled)[0]["decision_id"], "-o", path).exit_code, path.read_text()) == (
        2,
        "mine",
    )


def test_a_ledger_under_an_unknown_home_folder_is_refused(world):
    result = world.cli("log", "--ledger", "~no-such-user/evidence.db", locate=False)
    assert (result.exit_code, "home folder" in result.stderr) == (2, True)


@pytest.mark.parametrize("edit", ["UPDATE events SET key_id = x'ff'", "UPDATE decisions SET status = x'ff'"])
async def test_bytes_in_a_column_of_text_are_listed_and_fail(world, edit):
    refund, _ = await support_chat(world)
    world.sql(edit)
    assert (len(listed(world)), world.cli("show", refund.decision_id, "--json").exit_code) == (3, 1)
