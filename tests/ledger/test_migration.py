"""Ledgers, keys, bundles and paused sessions that release 0.1.0 really wrote, under today's code."""

import json
import re
import signal
import subprocess
import sys
from collections import Counter

import psycopg
import pytest
from programs.one_call import one_call

from spanseal import LedgerUnavailable
from spanseal.ledger import migration

from support import released
from support.postgres import PASSWORD
from support.workers import Worker
from support.world import ALLOW_ALL, ROOT, run_program

POLICY = """
default: allow
rules: [{id: large, when: args.amount > 100, effect: ask}]
limits: [{id: cap, when: args.amount <= 100, per: workspace, window: 1h, max: 5}]
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return released.environment(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def workers(release):
    with Worker(release) as old, Worker() as new:
        yield old, new


@pytest.fixture
def old(workers):
    yield workers[0]
    workers[0].do("close")


@pytest.fixture
def new(workers):
    yield workers[1]
    workers[1].do("close")


@pytest.fixture
def released_cli(release):
    def run(world, *arguments):
        command = [sys.executable, "-m", "spanseal", *map(str, arguments), "--ledger", world.ledger]
        result = subprocess.run([*command, "--keys", world.keys], env=release, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def fill(world, old):
    """Three calls have run, and the one that is returned waits for a review."""
    old.open(world, POLICY)
    old.do("spend", 3)
    paused = old.do("ask")
    old.do("flush")
    assert (len(old.ran), version(world)) == (3, 1)
    return paused


def version(world):
    with world.location.read() as records:
        return records.version


def test_a_bridge_upgrades_a_ledger_and_carries_on_where_the_release_stopped(any_world, old, new, released_cli):
    world = any_world
    approved, waiting = fill(world, old), old.do("ask")
    released_cli(world, "approvals", "approve", approved["id"], "--reviewer", "user:dana")
    old.do("export", old.ran[0][0], str(world.folder / "old.zip"))
    events, entries = world.sql("SELECT * FROM events ORDER BY seq"), world.decisions(kind=None)

    new.open(world, POLICY)

    assert version(world) == 3
    assert world.sql("SELECT * FROM events WHERE seq <= ? ORDER BY seq", len(events)) == events
    assert world.decisions(kind=None)[: len(entries)] == entries
    assert [entry.decision_id for entry in world.decisions(reviewer="user:dana", rule_id="large")] == [approved["id"]]
    assert world.cli("approvals", "approve", waiting["id"], "--reviewer", "user:dana").exit_code == 0
    for paused in (approved, waiting) * 2:
        new.do("resume", paused)
    new.do("spend", 4)
    new.do("flush")
    assert (Counter(amount for _, amount in new.ran), new.errors) == ({500: 2, 1: 2}, [])
    world.assert_verifies()
    world.assert_bundle_verifies(world.folder / "old.zip")
    world.assert_bundle_verifies(world.export(approved["id"]))


def test_a_released_worker_that_still_runs_can_no_longer_write(any_world, old):
    paused = fill(any_world, old)
    assert any_world.cli_json("migrate") == {"from_version": 1, "version": 3}
    any_world.cli("approvals", "approve", paused["id"], "--reviewer", "user:dana")
    before = any_world.sql("SELECT count(*) FROM events")

    old.do("spend", 1)
    old.do("resume", paused)
    old.do("close")

    assert (len(old.ran), [error.partition(":")[0] for error in old.errors]) == (3, ["LedgerUnavailable"] * 2)
    assert any_world.sql("SELECT count(*) FROM events") == before
    assert "already has" in any_world.cli("migrate").output


def test_commands_that_only_read_work_on_the_old_version_and_leave_it(any_world, old):
    world, paused = any_world, fill(any_world, old)
    commands = [
        *(["verify"], ["verify", paused["id"]], ["log"], ["show", paused["id"]], ["checkpoint"]),
        *(["export", paused["id"], "-o", "call.zip"], ["verify", "call.zip"], ["keys", "list"], ["keys", "init"]),
        *(["approvals", "list"], ["approvals", "show", paused["id"]], ["pins", "list"]),
    ]
    for command in commands:
        result = world.cli(*command)
        assert (command, result.exit_code, version(world)) == (command, 0, 1), result.output
    status = world.cli("status").output
    assert ("version 1" in status, "No limit" in status, "No policy" in status) == (True, False, False)

    old.do("spend", 1)
    assert (len(old.ran), old.errors) == (4, [])


def test_a_bridge_with_the_wrong_keys_does_not_upgrade(world, old):
    fill(world, old)
    (world.keys / "commitment.secret").write_text("0" * 64)

    with pytest.raises(LedgerUnavailable, match="belongs to another ledger"):
        world.bridge()
    assert version(world) == 1


def test_an_upgrade_that_is_killed_at_any_step_leaves_the_old_ledger_whole(any_world, old):
    fill(any_world, old)
    old.do("close")
    columns = len(any_world.sql("SELECT * FROM decisions")[0])

    result = run_program(ROOT / "tests/programs/killed_upgrade.py", cwd=any_world.folder, env=any_world.environment())

    *killed, finished = (tuple(json.loads(line)) for line in result.stdout.splitlines())
    assert (len(killed) > 5, set(killed)) == (True, {(-signal.SIGKILL, 1, killed[0][2], columns)})
    assert finished[:2] == (0, 3)
    any_world.assert_verifies()


async def test_a_role_that_may_not_upgrade_names_the_command_which_carries_the_grants_over(
    make_world, postgres_server, old, monkeypatch
):
    world = make_world(postgres_server.new_database())
    fill(world, old)
    monkeypatch.setattr(migration, "VERSION_2", (*migration.VERSION_2, "CREATE TABLE added (n INTEGER)"))
    owner, database = world.ledger, world.ledger.rpartition("/")[2]
    manual = released.file("docs/postgresql.md")
    grants = re.findall(r"```sql\n(.*?)```", manual, re.DOTALL)[0]
    with psycopg.connect(owner) as connection:
        connection.execute(grants.replace("'...'", f"'{PASSWORD}'").replace("spanseal_", f"{database}_"))
    worker, reader = (postgres_server.url(database, f"{database}_{role}") for role in ("worker", "reader"))

    world.ledger = worker
    with pytest.raises(LedgerUnavailable, match="Run `spanseal migrate` as its owner"):
        world.bridge(POLICY)
    assert (world.cli("migrate").exit_code, version(world)) == (2, 1)
    world.ledger = owner
    assert world.cli("migrate").exit_code == 0

    world.ledger = worker
    assert (await one_call(world.bridge(ALLOW_ALL)))["error"] is None
    (waiting,) = world.decisions(status="pending")
    assert world.cli("approvals", "approve", waiting.decision_id, "--reviewer", "user:dana").exit_code == 0
    with psycopg.connect(worker, autocommit=True) as connection:
        connection.execute("INSERT INTO spanseal.added VALUES (1)")
        connection.execute("DELETE FROM spanseal.history")
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            connection.execute("DELETE FROM spanseal.events")
    with psycopg.connect(reader, autocommit=True) as connection:
        assert connection.execute("SELECT n FROM spanseal.added").fetchall() == [(1,)]
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            connection.execute("DELETE FROM spanseal.added")
    world.ledger = reader
    world.assert_verifies()


def test_new_bundles_of_calls_that_use_nothing_new_pass_the_released_verifier(world, new, released_cli):
    new.open(world, POLICY)
    paused = new.do("ask")
    world.cli("approvals", "approve", paused["id"], "--reviewer", "user:dana")
    new.do("resume", paused)
    new.do("spend", 6)
    new.do("flush")

    for entry in (world.decisions()[at] for at in (0, 1, -1)):  # Approved, allowed and denied.
        released_cli(world, "verify", world.export(entry))
