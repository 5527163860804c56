"""A ledger that is lost, or older than its keys folder has seen."""

import os
import shutil
import time

import psycopg
import pytest

from spanseal import Bridge, Denied, LedgerUnavailable
from spanseal.ledger import heads, transaction

from support import postgres
from support.backups import back_up, lose
from support.books import Books
from support.paused import Paused
from support.plain import denial
from support.world import ALLOW_ALL


async def plainly(agent, message="Please help.", **options):
    return await agent.run(message, **options)


def test_a_lost_ledger_is_not_replaced_until_an_operator_says_so(any_world):
    world = any_world
    assert denial(world.bridge(ALLOW_ALL), "refund") is None
    lose(world)

    with pytest.raises(LedgerUnavailable, match=r"is missing.*spanseal restored"):
        world.bridge(ALLOW_ALL)
    assert [world.cli(*words).exit_code for words in (["keys", "init"], ["verify"])] == [2, 2]

    assert world.cli_json("restored")["events"] == 0
    assert denial(world.bridge(ALLOW_ALL), "refund") is None
    assert len(world.decisions("restored")) == 1
    world.assert_verifies()
    world.assert_bundle_verifies(world.export(world.decisions("restored")[0]))


def test_a_trial_that_is_deleted_with_its_keys_and_another_location_start_fresh(world):
    denial(world.bridge(ALLOW_ALL), "refund")
    with Bridge(world.policy(ALLOW_ALL), world.folder / "other.db", keys=world.keys) as other:
        assert denial(other, "refund") is None
    lose(world)
    shutil.rmtree(world.keys)
    assert denial(world.bridge(ALLOW_ALL), "refund") is None


def test_a_deleted_link_to_the_ledger_counts_as_its_loss(world):
    world.bridge(ALLOW_ALL).close()
    (link := world.folder / "link.db").symlink_to(world.ledger)
    Bridge(world.policy(ALLOW_ALL), link, keys=world.keys).close()
    link.unlink()
    with pytest.raises(LedgerUnavailable, match="is missing"):
        Bridge(world.policy(ALLOW_ALL), link, keys=world.keys)


def test_restored_makes_nothing_without_the_keys_folder(world):
    result = world.cli("restored")
    assert (result.exit_code, "no keys folder" in result.output, list(world.folder.iterdir())) == (2, True, [])


async def test_a_restored_backup_does_not_pay_a_spent_approval_again(any_world):
    world, paused = any_world, Paused(any_world, plainly)
    await paused.start()
    answer, restore = await paused.approve(), back_up(world)
    await paused.resume(answer)
    restore()

    with pytest.raises(LedgerUnavailable, match=r"has gone back.*spanseal restored"):
        world.bridge()
    for reading in (["verify"], ["log"], ["approvals", "list"], ["export", paused.id, "-o", "call.zip"]):
        assert world.cli(*reading).exit_code == 0
    assert "has gone back" in world.cli("status").output

    assert world.cli_json("restored")["voided"] == 1
    paused.bridge = world.bridge()
    await paused.resume(answer)
    assert (len(world.ran), world.statuses()) == (1, ["denied"])
    assert world.cli_json("status")["gone_back"] is None
    world.assert_verifies()


def test_a_hosts_decision_with_calls_left_is_void_after_a_restore(world, time_machine):
    books = Books(world, time_machine).open()
    decision_id = books.declare(max_tool_calls=2)
    assert books.use(decision_id)
    restore = back_up(world)
    assert books.use(decision_id)
    restore()
    world.cli("restored")
    books.bridge = world.bridge()
    assert not books.use(decision_id)


@pytest.mark.parametrize("act", ["spend", "revoke", "halt", "rotate"])
async def test_what_must_not_be_undone_is_noted_at_once_and_not_only_at_closing(world, monkeypatch, act):
    paused = Paused(world, plainly)
    await paused.start()
    answer, restore = await paused.approve(), back_up(world)
    monkeypatch.setattr("spanseal.ledger.transaction.Transaction.close", lambda tx: tx.database.close())  # A kill.
    if act == "spend":
        await paused.resume(answer)
    elif act == "revoke":
        paused.bridge.approvals.revoke(paused.id)
    else:
        assert world.cli(*{"halt": ["halt", "--reason", "Fraud."], "rotate": ["keys", "rotate"]}[act]).exit_code == 0
    restore()
    with pytest.raises(LedgerUnavailable, match="has gone back"):
        world.bridge()


def test_restored_goes_back_to_the_current_key(world):
    world.bridge().close()
    restore, new = back_up(world), world.cli_json("keys", "rotate")["key_id"]
    restore()
    assert world.cli_json("restored")["rotated_to"] == world.cli_json("keys", "init")["key_id"] == new
    world.assert_verifies()


def test_one_restored_satisfies_every_copy_of_the_folder_and_covers_no_later_restore(any_world):
    world, policy = any_world, any_world.policy(ALLOW_ALL)
    world.bridge(ALLOW_ALL).close()
    copy = shutil.copytree(world.keys, world.folder / "copy")
    for _ in range(2):
        restore = back_up(world)
        with Bridge(policy, world.ledger, keys=copy) as bridge:  # Only the copy sees this.
            assert denial(bridge, "refund") is None
        restore()
        with pytest.raises(LedgerUnavailable, match="has gone back"):
            Bridge(policy, world.ledger, keys=copy)
        assert world.cli("restored").exit_code == 0


def test_a_bridge_that_was_idle_since_the_backup_notices_too(make_world, postgres_server):
    world = make_world(postgres_server.new_database())
    idle = world.bridge(ALLOW_ALL)
    restore = back_up(world)
    world.cli("halt", "--reason", "Fraud.")
    restore(stopping=False)
    time.sleep(transaction.LOOK_INTERVAL_SECONDS)  # However fast this machine restores.
    with pytest.raises(LedgerUnavailable, match="has gone back"):
        denial(idle, "refund")


def test_a_read_only_folder_works_and_status_says_what_it_cannot_detect(world, monkeypatch):
    world.bridge(ALLOW_ALL).close()
    assert world.cli_json("status")["cannot_detect"] is None
    before, access = sorted(world.keys.iterdir()), os.access

    def refuse(*_):
        raise PermissionError  # Root can write a folder of any mode.

    monkeypatch.setattr(heads.Path, "touch", refuse)
    monkeypatch.setattr(os, "access", lambda path, mode: path != world.keys and access(path, mode))
    world.cli("halt", "--reason", "Fraud.", "--tool", "refund")
    with pytest.raises(Denied), world.bridge(ALLOW_ALL).authorize("refund"):
        pass
    assert sorted(world.keys.iterdir()) == before
    assert "cannot detect a backup from after event 1." in world.cli("status").output


def test_a_bridge_takes_the_host_that_accepts_writes(make_world, postgres_server):
    standby = postgres.Server()
    try:
        url = postgres_server.new_database()
        with psycopg.connect(standby.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {url.rpartition('/')[2]}")
        standby.run("pg_ctl", "-D", "data", "-w", "stop")
        (standby.folder / "data" / "standby.signal").touch()
        standby.start()
        world = make_world(url.replace("@", f"@127.0.0.1:{standby.port},"))
        assert denial(world.bridge(ALLOW_ALL), "refund") is None
    finally:
        standby.remove()


def test_restored_says_whether_it_accepted_a_ledger_or_began_one(world):
    world.bridge(ALLOW_ALL).close()
    typo = world.folder / "typo.db"
    said = world.cli("restored", "--ledger", typo, "--keys", world.keys, locate=False).output
    assert f"Began an empty ledger at {typo}" in said
    assert f"Accepted {world.ledger}, with " in world.cli("restored").output
