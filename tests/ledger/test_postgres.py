"""What is particular to PostgreSQL. The tests that take `any_world` are the contract of both stores."""

import asyncio
import itertools
import os
import re
import secrets
import shutil
import signal
import threading
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
from agent_framework import tool
from programs.one_call import one_call

from spanseal import Bridge, SpansealError
from spanseal.client.proposal import Tool
from spanseal.evidence.canonical import Value
from spanseal.gate.admit import Caller
from spanseal.ledger.location import Location
from spanseal.ledger.opening import open_writer
from spanseal.ledger.state import history
from spanseal.protocol.messages import Authorize, Finish
from spanseal.testing import call

from support.faults import assert_nothing_ran_unrecorded
from support.postgres import PASSWORD, free_port
from support.proxy import Proxy
from support.world import ALLOW_ALL, ROOT

REMOTE = Caller(is_remote=True)


@pytest.fixture
def world(make_world, postgres_server):
    return make_world(postgres_server.new_database())


@pytest.fixture
def proxy(postgres_server):
    with Proxy(postgres_server.port) as proxy:
        yield proxy


def through(proxy, world):
    return world.ledger.replace(f":{proxy.target[1]}/", f":{proxy.port}/")


def bridge_through(proxy, world, policy=ALLOW_ALL):
    return Bridge(world.policy(policy), through(proxy, world), keys=world.keys)


def test_workers_that_race_to_create_the_schema_end_with_one_ledger_and_one_key(world):
    policy = world.policy(ALLOW_ALL)

    def work(_):
        with Bridge(policy, world.ledger, keys=world.keys) as bridge:
            return asyncio.run(one_call(bridge))["error"]

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(work, range(8))) == [None] * 8
    assert (len(list(world.keys.glob("*.key"))), world.statuses()) == (1, ["executed"] * 8)
    world.assert_verifies()


async def test_a_restart_while_idle_costs_no_call(world, postgres_server):
    bridge = world.bridge(ALLOW_ALL)
    await one_call(bridge)
    world.flush()
    postgres_server.crash()
    postgres_server.start()

    assert (await one_call(bridge))["error"] is None
    assert (world.statuses(), world.statuses("run")) == (["executed"] * 2, ["completed"] * 2)


async def test_a_server_that_stops_mid_run_refuses_calls_and_gets_the_runs_events_later(
    world, postgres_server, monkeypatch
):
    monkeypatch.setattr("spanseal.ledger.writer.RECONNECT_SECONDS", 0.3)
    bridge = world.bridge(ALLOW_ALL)
    try:
        outcomes = [await one_call(bridge, postgres_server.crash), await one_call(bridge)]
    finally:
        postgres_server.start()
    outcomes.append(await one_call(bridge))

    assert [outcome["error"] for outcome in outcomes] == ["NotRecorded", "LedgerUnavailable", None]
    assert (world.statuses(), world.statuses("run")) == (["executed"] * 2, ["failed", "failed", "completed"])
    assert_nothing_ran_unrecorded(world, outcomes)


@pytest.mark.parametrize("when", ["before", "after"])
async def test_the_line_is_cut_at_each_request_of_a_call_in_turn(world, proxy, when):
    outcomes, policy = [], ALLOW_ALL + "limits: [{id: cap, per: workspace, window: 1h, max: 1000}]"
    for turn in itertools.count(1):
        with bridge_through(proxy, world, policy) as bridge:
            requests = itertools.count(1)
            proxy.cut = lambda _, turn=turn, requests=requests: when if next(requests) == turn else None
            outcomes.append(await one_call(bridge))
            bridge.span_processor.force_flush()
            proxy.cut = lambda _: None
        if next(requests) <= turn:
            break

    assert {(outcome["error"], len(outcome["ran"])) for outcome in outcomes} == {(None, 1)}
    assert (world.statuses(), world.statuses("run")) == (["executed"] * turn, ["completed"] * turn)
    assert {world.types(run).count("model_completed") for run in world.decisions("run")} == {2}
    # Each call was charged once, so exactly one more fits.
    bridge = world.bridge(policy.replace("1000", str(turn + 1)))
    assert [len((await one_call(bridge))["ran"]) for _ in range(2)] == [1, 0]
    world.assert_verifies()


def go_down_at_the_commit_of(proxy, text, when):
    sent = bytearray()

    def cut(request):
        sent.extend(request)
        if text in sent and b"COMMIT" in request:
            proxy.cut = lambda _: "before"
            return when
        return None

    proxy.cut = cut


@pytest.mark.parametrize(
    ("event", "when", "error", "statuses"),
    [
        (b"tool_requested", "before", "LedgerUnavailable", []),
        (b"tool_requested", "after", "LedgerUnavailable", ["skipped"]),
        (b"tool_executed", "before", "NotRecorded", ["executed"]),
        (b"tool_executed", "after", "NotRecorded", ["executed"]),
    ],
)
async def test_a_commit_that_a_long_outage_leaves_in_doubt_is_put_right_afterwards(
    world, proxy, monkeypatch, caplog, event, when, error, statuses
):
    monkeypatch.setattr("spanseal.ledger.writer.RECONNECT_SECONDS", 0.3)
    with bridge_through(proxy, world) as bridge:
        go_down_at_the_commit_of(proxy, event, when)
        outcome = await one_call(bridge)
        proxy.cut = lambda _: None

    assert (outcome["error"], len(outcome["ran"]), world.statuses()) == (error, statuses.count("executed"), statuses)
    assert "A record was not written" not in caplog.text
    world.assert_verifies()


@pytest.mark.parametrize("when", ["before", "after"])
async def test_an_outage_of_a_moment_raises_nothing(world, proxy, when):
    with bridge_through(proxy, world) as bridge:
        go_down_at_the_commit_of(proxy, b"tool_executed", when)
        outcome = await one_call(bridge, threading.Timer(0.5, setattr, [proxy, "cut", lambda _: None]).start)

    assert (outcome["error"], world.statuses(), world.statuses("run")) == (None, ["executed"], ["completed"])


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_change_without_an_event_is_made_once_when_its_commit_gets_no_reply(world, proxy, when):
    with closing(open_writer(Location.of(through(proxy, world), world.keys))) as writer:
        world.sql("CREATE TABLE counted (n INTEGER)")
        cuts = [when]
        proxy.cut = lambda request: cuts.pop() if cuts and b"COMMIT\0" in request else None
        writer.commit_blocking(lambda tx: tx.database.run("INSERT INTO counted VALUES (1)"))

    assert (cuts, world.sql("SELECT n FROM counted")) == ([], [(1,)])


def round_trips(requests):
    """The server answers a simple query, and a Sync message."""
    return sum(request.startswith(b"Q") + request.count(b"S\0\0\0\4") for request in requests)


async def test_a_batch_of_remote_calls_on_one_budget_takes_two_round_trips(world, proxy):
    policy = ALLOW_ALL + "limits: [{id: cap, per: workspace, window: 1h, max: 5}]"
    with bridge_through(proxy, world, policy) as bridge:
        gate, writer = bridge._embedded.gate_for(REMOTE), bridge._embedded.writer

        async def together(asked):
            """They queue while the writer is held up, after which only their batch is left."""
            requests, is_held, may_go = [], threading.Event(), threading.Event()
            writer.submit_from_thread(lambda _: (is_held.set(), may_go.wait(10)))
            is_held.wait(10)
            answers = asyncio.gather(*map(gate.ask, asked))
            while writer.queued < len(asked):
                await asyncio.sleep(0)
            proxy.cut = requests.append
            may_go.set()
            return await answers, round_trips(requests) - 1  # The commit of the job that held it up.

        calls = [Authorize(id=f"req_{n}", tool=Tool("refund").definition, arguments=Value({})) for n in range(8)]
        await gate.ask(calls[0])
        verdicts, for_calls = await together(calls[1:5])
        _, for_results = await together([Finish(call=each.id, status="executed") for each in calls[:5]])

        assert ([verdict.effect for verdict in verdicts], for_calls, for_results) == (["allow"] * 4, 2, 2)
        assert (await gate.ask(calls[5])).refusal.rule_id == "cap"


def test_more_is_sent_and_received_in_one_round_trip_than_a_socket_holds(world):
    texts = [f"{n} {'x' * 500_000}" for n in range(40)]
    asked = [("SELECT ?::text", (text,)) for text in texts]
    with closing(world.location.database(writable=False)) as database, database.transaction("read", asked):
        assert [database.run(sql, *values) for sql, values in asked] == [[(text,)] for text in texts]


async def test_a_direct_connection_prepares_its_inserts_once(world):
    bridge, query = world.bridge(ALLOW_ALL), "SELECT statement FROM pg_prepared_statements"
    for _ in range(3):
        await one_call(bridge)
    kept = await bridge._embedded.writer.read(lambda tx: tx.database.run(query))
    assert sum(statement.startswith("INSERT") and "events" in statement for (statement,) in kept) == 1


async def test_a_run_takes_no_turn_only_to_sync(world):
    bridge = world.bridge(ALLOW_ALL)
    await one_call(bridge)
    bridge.close()
    assert world.sql("SELECT syncs FROM head") == [(0,)]


def test_a_commit_takes_two_round_trips_also_after_another_worker_wrote(world, proxy):
    other = world.bridge(ALLOW_ALL)
    with closing(open_writer(Location.of(through(proxy, world), world.keys))) as writer:
        writer.flush()
        asyncio.run(one_call(other))
        world.flush()
        requests = []
        proxy.cut = requests.append
        writer.flush()
        assert round_trips(requests) == 2


async def test_workers_share_a_pooler_in_transaction_mode_and_leave_nothing_on_its_sessions(world, postgres_server):
    settings = "SELECT name, setting FROM pg_settings UNION ALL SELECT name, statement FROM pg_prepared_statements"
    with postgres_server.pooler(world.ledger) as world.ledger:
        with psycopg.connect(world.ledger, autocommit=True) as neighbour:
            before = neighbour.execute(settings).fetchall()
            bridges = [world.bridge(ALLOW_ALL + "limits: [{id: cap, per: workspace, max: 20}]") for _ in range(2)]
            outcomes = [outcome for _ in range(12) for outcome in await asyncio.gather(*map(one_call, bridges))]

            assert {outcome["error"] for outcome in outcomes} == {None}
            assert Counter(world.statuses()) == {"executed": 20, "denied": 4}
            world.assert_verifies()
            assert neighbour.execute(settings).fetchall() == before
        world.close()


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://admin:{secret}@127.0.0.1:{port}/postgres",
        "postgresql://admin:{secret}@127.0.0.1:{closed}/postgres",
        "postgresql://admin@127.0.0.1:{port}/postgres?password={secret}",
        "postgresql://admin:{secret}%zz@127.0.0.1:{port}/postgres",
        "postgresql://admin:{secret}@127.0.0.1:{port}/postgres?unknown=1",
        "postgresql://admin:x@{secret}@127.0.0.1:{port}/postgres",
        "postgresql://admin:{secret}/x@127.0.0.1:{port}/postgres",
        "postgresql+psycopg://admin:{secret}@127.0.0.1:{port}/postgres",
        "admin:{secret}@127.0.0.1:{port}/postgres",
        "host=127.0.0.1 port={port} password={secret}",
    ],
)
def test_the_password_is_in_no_message(world, postgres_server, url, caplog):
    secret = PASSWORD[::-1]
    world.ledger = url.format(secret=secret, port=postgres_server.port, closed=free_port())
    with pytest.raises(SpansealError) as caught:
        world.bridge()
    result = world.cli("log")

    assert result.exit_code == 2
    assert secret not in "".join([*traceback.format_exception(caught.value), result.output, caplog.text])


async def test_a_name_that_the_server_cannot_index_stops_only_its_own_call(world):
    bridge = world.bridge(ALLOW_ALL + "pins: all")
    name = f"t{secrets.token_hex(2000)}"
    await world.agent(bridge, "Hello.", tools=[tool(world.get_order, name=name)]).run("Go")
    with pytest.raises(SpansealError, match="cannot hold"):
        await world.agent(bridge, call(name, order=1), tools=[tool(world.get_order, name=name)]).run("Go")

    assert (await one_call(bridge))["error"] is None
    assert world.statuses("run") == ["completed", "failed", "completed"]


@pytest.mark.parametrize("place", [0, 1, 2])
async def test_a_write_that_waits_for_the_commit_stops_only_its_own_call(world, place):
    bridge = world.bridge(ALLOW_ALL + "limits: [{id: each, subjects: ['user:cy'], per: subject, window: 1h, max: 5}]")
    world.sql("CREATE FUNCTION refuse() RETURNS trigger AS 'BEGIN RAISE program_limit_exceeded; END' LANGUAGE plpgsql")
    world.sql("CREATE TRIGGER refusing BEFORE INSERT ON spending EXECUTE FUNCTION refuse()")
    subjects = ["user:ann", "user:bo"]
    subjects.insert(place, "user:cy")

    async def call_for(subject):
        with bridge.acting_for(subject):
            async with bridge.authorize("refund", {}):
                pass

    with closing(world.location.database(writable=True)) as database, database.transaction("write"):
        calls = asyncio.gather(*map(call_for, subjects), return_exceptions=True)
        await asyncio.sleep(0.3)  # They queue behind the lock, and so share a commit.
    errors = await calls

    assert "cannot hold" in str(errors.pop(place))
    assert (errors, world.statuses()) == ([None, None], ["executed"] * 2)
    world.assert_verifies()


def test_a_posted_write_that_the_server_refuses_is_not_kept_to_stop_later_commits(world, caplog):
    with closing(open_writer(world.location)) as writer:
        writer.post(lambda tx: history.started(tx, ["conversation"], secrets.token_hex(2000)))
        writer.post(lambda tx: history.started(tx, ["conversation"], "refund"))
        writer.flush()

    assert world.sql("SELECT tool FROM history") == [("refund",)]
    assert "A record was not written" in caplog.text


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
def test_a_database_that_cannot_hold_every_name_is_refused(world, postgres_server, encoding):
    with psycopg.connect(world.ledger, autocommit=True) as owner:
        owner.execute(f"CREATE DATABASE {encoding} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    world.ledger = postgres_server.url(encoding.lower())
    with pytest.raises(SpansealError, match=f"{encoding}. A ledger needs UTF8"):
        world.bridge()


@pytest.mark.parametrize(("default", "used"), [("off", "on"), ("local", "on"), ("remote_apply", "remote_apply")])
def test_commits_are_synced_whatever_the_databases_default(world, default, used):
    with psycopg.connect(world.ledger, autocommit=True) as owner:
        owner.execute(f"ALTER DATABASE {owner.info.dbname} SET synchronous_commit = {default}")
    assert world.sql("SHOW synchronous_commit") == [(used,)]


async def test_a_backend_that_freezes_is_given_up(world, monkeypatch):
    bridge = world.bridge(ALLOW_ALL)
    [(backend,)] = bridge._embedded.writer.commit_blocking(lambda tx: tx.database.run("SELECT pg_backend_pid()")).value
    monkeypatch.setattr("spanseal.ledger.postgres.REPLY_TIMEOUT_SECONDS", 2)
    os.kill(backend, signal.SIGSTOP)
    try:
        assert (await asyncio.wait_for(one_call(bridge), 60))["error"] is None
    finally:
        os.kill(backend, signal.SIGCONT)
    assert world.statuses() == ["executed"]


async def test_the_documented_privileges_are_enough_and_protect_the_events(world, postgres_server):
    assert world.cli("keys", "init").exit_code == 0
    database = world.ledger.rpartition("/")[2]
    (grants,) = re.findall(r"```sql\n(.*?)```", (ROOT / "docs" / "storage.md").read_text(), re.DOTALL)[:1]
    with psycopg.connect(world.ledger) as owner:
        owner.execute(grants.replace("'...'", f"'{PASSWORD}'").replace("spanseal_", f"{database}_"))

    world.ledger = postgres_server.url(database, f"{database}_worker")
    with psycopg.connect(world.ledger) as worker:
        tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'spanseal'"
        closed = worker.execute(f"{tables} AND NOT has_table_privilege(schemaname || '.' || tablename, 'INSERT')")
        assert sorted(closed) == [("head",), ("ledger",)]
    bridge = world.bridge(ALLOW_ALL + "limits: [{id: cap, per: workspace, window: 1h, max: 1}]\npins: all")
    await one_call(bridge)
    assert world.cli("pins", "accept", "(local)", "--reviewer", "user:dana", "--yes").exit_code == 0
    assert [len((await one_call(bridge))["ran"]) for _ in range(2)] == [1, 0]
    assert world.cli("keys", "rotate").exit_code == 0
    with psycopg.connect(world.ledger, autocommit=True) as worker:
        for edit in ("DELETE FROM spanseal.events", "UPDATE spanseal.events SET body = ''"):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                worker.execute(edit)

    world.ledger = postgres_server.url(database, f"{database}_reader")
    world.assert_verifies()


async def test_a_restored_backup_works_and_a_checkpoint_shows_what_it_lacks(world, make_world, postgres_server):
    bridge, checkpoint = world.bridge(ALLOW_ALL), world.folder / "head.txt"
    await one_call(bridge)
    world.flush()
    postgres_server.run("pg_dump", "--schema=spanseal", "--format=custom", "--file=ledger.dump", world.ledger)
    await one_call(bridge)
    checkpoint.write_text(world.cli("checkpoint").stdout)

    restored = make_world(postgres_server.new_database())
    shutil.copytree(world.keys, restored.keys)
    postgres_server.run(
        "pg_restore", "--clean", "--if-exists", "--single-transaction", f"--dbname={restored.ledger}", "ledger.dump"
    )

    assert restored.cli("verify", "--checkpoint", checkpoint).exit_code == 1
    await one_call(restored.bridge(ALLOW_ALL))
    assert restored.statuses() == ["executed"] * 2
    restored.assert_verifies()
