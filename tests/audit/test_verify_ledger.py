"""`spanseal verify` on a ledger that someone without the key has edited."""

import sqlite3

import pytest

from spanseal import LedgerUnavailable
from spanseal.evidence.merkle import Frontier
from spanseal.testing import call


@pytest.fixture
async def filled(any_world):
    bridge = any_world.bridge()
    for order in range(3):
        await any_world.agent(bridge, call("refund", order=order, amount=5), "Done.").run("Go")
    any_world.close()
    any_world.assert_verifies()
    return any_world


def delete_decision(world, entry):
    world.sql("DELETE FROM events WHERE decision = ?", entry.seq)
    world.sql("DELETE FROM traces WHERE decision = ?", entry.seq)
    world.sql("DELETE FROM decisions WHERE seq = ?", entry.seq)


def test_a_decision_deleted_from_the_middle_shows(filled, archived_first):
    entry = filled.decisions()[1]
    delete_decision(filled, entry)

    whole, parent = filled.cli("verify"), filled.cli("verify", entry.parent_decision_id)
    words = "is to stay in the ledger, and is missing" if archived_first(filled) else "missing from the log"
    assert (whole.exit_code, words in whole.output) == (1, True)
    assert parent.exit_code == 1


def test_renumbering_and_rebuilding_the_tree_does_not_hide_a_deletion(filled):
    run, tool = filled.decisions("run")[1], filled.decisions()[1]
    delete_decision(filled, run)
    delete_decision(filled, tool)
    filled.sql("UPDATE events SET seq = seq - 8, decision = decision - 8 WHERE seq > 17")
    filled.sql("UPDATE decisions SET seq = seq - 8 WHERE seq > 17")
    frontier = Frontier()
    for seq, chain_hash in filled.sql("SELECT seq, chain_hash FROM events ORDER BY seq"):
        filled.sql("UPDATE events SET subtrees = ? WHERE seq = ?", frontier.append(chain_hash), seq)
    filled.sql("UPDATE head SET size = ?, tree = ?", frontier.size, frontier.peaks)

    result = filled.cli("verify")
    assert (result.exit_code, "head of the log was altered" in result.output) == (1, True)
    with pytest.raises(LedgerUnavailable, match="cannot be extended"):
        filled.bridge()


@pytest.mark.parametrize(
    ("edit", "spoils_the_first_call"),
    [
        ("UPDATE events SET body = replace(body, 'small-refund', 'other') WHERE seq = 5", True),
        ("UPDATE events SET body = 'not json' WHERE seq = 5", True),
        ("UPDATE events SET signature = (SELECT signature FROM events WHERE seq = 1) WHERE seq = 5", True),
        ("UPDATE events SET key_id = 'ed25519:0' WHERE seq = 5", True),
        ("UPDATE decisions SET status = 'denied' WHERE seq = 4", True),
        ("UPDATE decisions SET subject = 'user:bob' WHERE seq = 4", True),
        ("DELETE FROM events WHERE seq = 7", True),
        ("DELETE FROM head", True),
        ("UPDATE public_keys SET pem = 'x'", True),
        ("UPDATE ledger SET origin = 'spanseal/other'", True),
        ("UPDATE events SET subtrees = chain_hash WHERE seq = 16", True),
        ("DELETE FROM decisions WHERE seq = 12", False),
        ("DELETE FROM traces WHERE decision = 12", False),
        ("UPDATE traces SET trace_id = 'other' WHERE decision = 12", False),
        ("DELETE FROM events WHERE seq > 23", False),
    ],
)
def test_any_edit_fails_the_ledger(filled, edit, spoils_the_first_call):
    decision_id = filled.decisions()[0].decision_id
    filled.sql(edit)

    result = filled.cli_json("verify")
    assert (result["valid"], result["result"]) == (False, "failed")
    if spoils_the_first_call:
        assert filled.cli("verify", decision_id).exit_code == filled.cli("show", decision_id).exit_code == 1


def test_an_altered_decision_is_not_exported(filled):
    filled.sql("UPDATE events SET body = replace(body, 'small-refund', 'other')")
    result = filled.cli("export", filled.decisions()[0].decision_id, "-o", "out.zip")
    assert (result.exit_code, (filled.folder.parent / "out.zip").exists()) == (1, False)


def test_reading_and_verifying_need_no_private_key(filled):
    decision_id = filled.decisions()[0].decision_id
    for path in filled.keys.iterdir():
        if path.name != "public-key.pem":
            path.unlink()

    commands = [
        ["verify"],
        ["verify", decision_id],
        ["log"],
        ["show", decision_id],
        ["export", decision_id, "-o", "x.zip"],
    ]
    assert [filled.cli(*command).exit_code for command in commands] == [0, 0, 0, 0, 2]
    (filled.keys / "public-key.pem").unlink()
    assert (filled.cli("verify").exit_code, filled.cli("verify", "--any-signer").exit_code) == (2, 0)


def test_a_newer_ledger_is_refused_untouched(world):
    world.bridge().close()
    world.sql("UPDATE ledger SET version = 4")
    before = (world.folder / "evidence.db").read_bytes()

    with pytest.raises(LedgerUnavailable, match="format version 4"):
        world.bridge()
    assert world.cli("verify").exit_code == 2
    assert (world.folder / "evidence.db").read_bytes() == before


@pytest.mark.parametrize("kind", ["another database", "text"])
def test_a_file_that_is_not_a_ledger_is_left_alone(world, kind):
    path = world.folder / "evidence.db"
    if kind == "text":
        path.write_text("Not a database. " * 20)
    else:
        sqlite3.connect(path).execute("CREATE TABLE orders (id)").connection.close()
    before = path.read_bytes()

    with pytest.raises(LedgerUnavailable):
        world.bridge()
    assert (world.cli("log").exit_code, path.read_bytes(), world.keys.exists()) == (2, before, False)


def test_reading_a_missing_ledger_does_not_make_one(world):
    commands = [["verify"], ["log"], ["show", "dec_1"], ["export", "dec_1", "-o", "x.zip"]]
    assert [world.cli(*command).exit_code for command in commands] == [2] * 4
    assert list(world.folder.iterdir()) == []
