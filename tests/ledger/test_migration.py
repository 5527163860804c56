"""Ledgers, keys, bundles and paused sessions that earlier releases really wrote, under today's code."""

import json
import signal
import zipfile
from datetime import timedelta

import psycopg
import pytest
from golden.shop import Shop

from spanseal import LedgerUnavailable
from spanseal.ledger import migration

from support import released
from support.postgres import PASSWORD
from support.world import ROOT, run_program

# How each release moves the log's head, which it does in every transaction that adds an event.
MOVING_THE_HEAD = {
    1: "UPDATE head SET size = ?, peaks = ?, key_id = ?, seal = ?",
    2: "UPDATE head SET size = ?, frontier = ?, key_id = ?, seal = ?",
}

each_version = pytest.mark.parametrize("release", released.VERSIONS)


@pytest.fixture(params=released.VERSIONS)
def old(request, any_world, time_machine):
    return released.restore(any_world, request.param, time_machine)


def version(world):
    with world.location.read() as records:
        return records.version


def reopen(world):
    return Shop(world.bridge(world.folder / "policy.yaml", traced=False))


def move_the_head_as(release, world):
    world.sql(MOVING_THE_HEAD[release], *world.sql("SELECT * FROM head")[0][:4])


def assert_carries_on(world, old):
    """Each approval is good for one call, and limits, history, facts, pins and halts are as they were left."""
    shop = reopen(world)
    shop.resume(old.used)
    assert shop.ran == []
    assert world.cli("approvals", "approve", old.waiting["id"], "--reviewer", "user:dana").exit_code == 0
    for paused in (old.approved, old.waiting) * 2:
        shop.resume(paused)
    assert shop.ran == [old.approved["id"], old.waiting["id"]]

    for limit in old.limits:
        left = {"user:alice": 30} if limit in ("all", "order") else {"user:alice": 40, "user:bob": 90}
        for subject, room in left.items():
            ran = [shop.runs("credit", subject, limit=limit, order=7, amount=amount) for amount in (room + 1, room, 1)]
            assert (limit, subject, ran) == (limit, subject, [False, True, False])

    assert [shop.runs("send_email", session=session) for session in (old.session, None)] == [False, True]
    if old.version > 1:
        assert [shop.runs("refund", session=each, order=7, amount=5) for each in (old.session, None)] == [True, False]
        assert shop.runs("credit", limit="own-order", order=8, amount=100)
        assert not shop.runs("send_email", "user:mallory")
    shop.tools[0].__doc__ = "Look up an order, and say nothing of it."
    assert not shop.runs("get_order", order=7)


def test_a_bridge_upgrades_a_ledger_and_carries_on_where_the_release_stopped(any_world, old):
    world = any_world
    events, entries = world.sql("SELECT * FROM events ORDER BY seq"), world.decisions(kind=None)
    assert version(world) == old.version

    reopen(world)

    assert version(world) == 3
    assert world.sql("SELECT * FROM events ORDER BY seq")[: len(events)] == events
    assert world.decisions(kind=None)[: len(entries)] == entries
    reviewed = world.decisions(reviewer="user:dana", rule_id="large")
    assert [entry.decision_id for entry in reviewed] == [old.used["id"], old.approved["id"]]
    assert [
        row for row in world.sql("SELECT budget FROM budgets UNION SELECT budget FROM spending") if "user:" in row[0]
    ] == []
    assert_carries_on(world, old)
    world.assert_verifies()
    assert world.cli("verify", "--checkpoint", world.folder / "checkpoint.txt").exit_code == 0
    for bundle in (
        *(world.folder / f"{name}.zip" for name in ("allowed", "used", "denied")),
        world.export(reviewed[1]),
    ):
        world.assert_bundle_verifies(bundle)


def test_what_was_spent_before_the_upgrade_leaves_its_window_on_time(any_world, old, time_machine):
    shop = reopen(any_world)
    time_machine.shift(timedelta(minutes=25))  # It is 10:10, and what Alice spent at 09:00 has left.
    any_world.keep_time()

    for limit in old.limits:
        room = {"all": 60, "hourly": 70, "ever": 40, "order": 30, "own-order": 70}[limit]
        ran = [shop.runs("credit", limit=limit, order=7, amount=amount) for amount in (room + 1, room)]
        assert (limit, ran) == (limit, [False, True])


def test_archives_extracts_and_retained_values_outlast_the_upgrade(any_world, time_machine):
    world, old = any_world, released.restore(any_world, 2, time_machine)
    assert world.cli("migrate").exit_code == 0

    result = world.cli(
        "export", "--since", "2026-03-02T09:20:00Z", "--disclose", "-o", again := world.folder / "new.zip"
    )

    assert result.exit_code == 0, result.output
    for extract in (world.folder / "extract.zip", again):
        result = world.cli("verify", world.folder / "archive.zip", extract)
        assert result.exit_code == 0, result.output
        with zipfile.ZipFile(extract) as files:
            assert b"".join(map(files.read, files.namelist())).count(b"amount") >= 3
    result = world.cli("show", old.first)
    assert (result.exit_code, "archive.zip" in result.output) == (2, True)


def test_a_released_worker_that_still_runs_can_no_longer_write(any_world, old):
    move_the_head_as(old.version, any_world)

    assert any_world.cli_json("migrate") == {"from_version": old.version, "version": 3}

    with pytest.raises(LedgerUnavailable, match=r"peaks|frontier"):
        move_the_head_as(old.version, any_world)
    assert "already has" in any_world.cli("migrate").output


def test_commands_that_only_read_work_on_the_old_version_and_leave_it(any_world, old):
    world, waiting = any_world, old.waiting["id"]
    commands = [
        *(["verify"], ["verify", waiting], ["log"], ["show", waiting], ["checkpoint"]),
        *(["export", waiting, "-o", "call.zip"], ["verify", "call.zip"], ["keys", "list"], ["keys", "init"]),
        *(["approvals", "list"], ["approvals", "show", waiting], ["pins", "list"]),
    ]
    for command in commands:
        result = world.cli(*command)
        assert (command, result.exit_code, version(world)) == (command, 0, old.version), result.output
    listed = world.cli("approvals", "list", "--json").output
    assert (waiting in listed, old.approved["id"] in listed) == (True, False)
    status = world.cli("status").output
    assert ("No limit" in status, "No policy" in status) == (False, False)
    assert ("version 1" if old.version == 1 else "hourly") in status

    move_the_head_as(old.version, world)


@each_version
def test_a_bridge_with_the_wrong_keys_does_not_upgrade(world, release, time_machine):
    released.restore(world, release, time_machine)
    (world.keys / "commitment.secret").write_text("0" * 64)

    with pytest.raises(LedgerUnavailable, match="belongs to another ledger"):
        world.bridge()
    assert version(world) == release


def test_an_upgrade_that_is_killed_at_any_step_leaves_the_old_ledger_whole(any_world, time_machine):
    old = released.restore(any_world, 1, time_machine)  # Its upgrade takes every step that a later version's does.

    result = run_program(ROOT / "tests/programs/killed_upgrade.py", cwd=any_world.folder, env=any_world.environment())

    (_, *before), *killed, finished = (json.loads(line) for line in result.stdout.splitlines())
    assert len(killed) > 5
    assert killed == [[-signal.SIGKILL, *before]] * len(killed)
    assert (before[0], finished[:2]) == (1, [0, 3])
    any_world.assert_verifies()
    assert_carries_on(any_world, old)


@each_version
def test_a_role_that_may_not_upgrade_names_the_command_which_carries_the_grants_over(
    make_world, postgres_server, release, time_machine, monkeypatch
):
    world = make_world(postgres_server.new_database())
    old = released.restore(world, release, time_machine)
    monkeypatch.setattr(migration, "VERSION_3", (*migration.VERSION_3, "CREATE TABLE added (n INTEGER)"))
    owner, database = world.ledger, world.ledger.rpartition("/")[2]
    grants = (released.folder(release) / "grants.sql").read_text()
    with psycopg.connect(owner) as connection:
        connection.execute(grants.replace("'...'", f"'{PASSWORD}'").replace("spanseal_", f"{database}_"))
    worker, reader = (postgres_server.url(database, f"{database}_{role}") for role in ("worker", "reader"))

    world.ledger = worker
    with pytest.raises(LedgerUnavailable, match="Run `spanseal migrate` as its owner"):
        reopen(world)
    assert (world.cli("migrate").exit_code, version(world)) == (2, release)
    world.ledger = owner
    assert world.cli("migrate").exit_code == 0

    world.ledger = worker
    assert_carries_on(world, old)
    with psycopg.connect(worker, autocommit=True) as connection:
        connection.execute("INSERT INTO spanseal.added VALUES (1)")
        connection.execute("DELETE FROM spanseal.history")
        for table in ("events", "archives", "archived", "archived_leaves"):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                connection.execute(f"DELETE FROM spanseal.{table}")
    with psycopg.connect(reader, autocommit=True) as connection:
        assert connection.execute("SELECT n FROM spanseal.added").fetchall() == [(1,)]
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            connection.execute("DELETE FROM spanseal.added")
    world.ledger = reader
    world.assert_verifies()


@each_version
def test_new_bundles_of_calls_that_use_nothing_new_have_all_that_the_release_put_in_its_own(
    world, release, time_machine
):
    old = released.restore(world, release, time_machine)
    shop = reopen(world)
    paused = shop.ask()
    world.cli("approvals", "approve", paused["id"], "--reviewer", "user:dana")
    shop.resume(paused)
    shop.runs("credit", limit=old.limits[-1], order=7, amount=1)
    shop.runs("send_email", session=old.session)

    for name, entry in zip(("used", "allowed", "denied"), world.decisions()[-3:], strict=True):
        world.assert_bundle_verifies(bundle := world.export(entry))
        then, now = released.shape(world.folder / f"{name}.zip"), released.shape(bundle)
        assert (then - now, {field for field in now - then if field[0].endswith(released.MARKERS)}) == (set(), set())
