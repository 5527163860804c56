"""The writer's end of life, its wait for the lock, and its memory of the log."""

import asyncio
import gc
import itertools
import shutil
import sqlite3
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from programs.one_call import one_call

from spanseal import Bridge, LedgerUnavailable, Ruling
from spanseal.evidence.commitments import new_seed
from spanseal.evidence.events import new_id
from spanseal.evidence.payloads import SPANSEAL, notice
from spanseal.ledger import transaction
from spanseal.ledger.opening import open_writer

from support.world import ALLOW_ALL


def note(tx):
    tx.database.run("INSERT INTO notes VALUES (1)")


@pytest.fixture
def notes(any_world):
    """Waits until this many notes are in the ledger."""
    any_world.cli("keys", "init")
    any_world.sql("CREATE TABLE notes (n INTEGER)")
    return lambda count: eventually(lambda: any_world.sql("SELECT count(*) FROM notes") == [(count,)])


def eventually(holds):
    deadline = time.monotonic() + 20
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.02)
    return holds()


def test_a_writer_that_is_dropped_writes_what_it_holds_and_leaves_nothing_behind(any_world, notes):
    def in_use():
        gc.collect()
        return set(threading.enumerate()), len(list(Path("/dev/fd").iterdir()))

    threads, descriptors = in_use()
    dropped = []
    for _ in range(5):
        writer = open_writer(any_world.location)
        writer.post(note)
        dropped.append(weakref.ref(writer))
    del writer

    assert (notes(5), [ref() for ref in dropped]) == (True, [None] * 5)
    assert eventually(lambda: (now := in_use())[0] <= threads and now[1] <= descriptors)


@pytest.mark.parametrize("inside", ["its own job", "another writer's job", "a transaction"])
def test_closing_from_a_thread_that_holds_the_ledger_loses_nothing(any_world, notes, inside):
    """The garbage collector can close a bridge on any thread, at any moment."""
    writer = open_writer(any_world.location, lock_timeout=5)

    def close(_=None):
        writer.post(note)
        writer.close()

    if inside == "a transaction":
        with closing(any_world.location.database(writable=True)) as database, database.transaction("write"):
            close()
    else:
        with closing(writer if inside == "its own job" else open_writer(any_world.location)) as holder:
            posted = threading.Event()
            holder.post(lambda tx: (close(), posted.set()))
            assert posted.wait(4)

    assert notes(1)


def test_many_threads_can_close_one_writer_and_each_returns_after_the_write(any_world, notes):
    writer = open_writer(any_world.location)
    writer.post(note)

    def close(_):
        writer.close()
        return any_world.sql("SELECT count(*) FROM notes")

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(close, range(4))) == [[(1,)]] * 4


def test_a_write_gives_up_on_a_locked_ledger_after_its_lock_timeout(any_world):
    with closing(open_writer(any_world.location, lock_timeout=0.1)) as writer:
        with closing(any_world.location.database(writable=True)) as database, database.transaction("write"):
            began = time.monotonic()
            with pytest.raises(LedgerUnavailable, match="lock"):
                writer.flush()
            assert 0.1 <= time.monotonic() - began < 20  # The default is 30 seconds.
        assert writer.flush().size == 0


def count_notes(tx):
    return tx.database.run("SELECT count(*) FROM notes")


async def test_a_read_sees_what_was_queued_before_it_and_waits_for_no_other_writer(any_world, notes):
    with closing(open_writer(any_world.location, lock_timeout=0.5)) as writer:
        writer.post(note)
        assert await writer.read(count_notes) == [(1,)]
        writer.flush()
        with closing(any_world.location.database(writable=True)) as database, database.transaction("write"):
            database.run("INSERT INTO notes VALUES (2)")
            assert await writer.read(count_notes) == [(1,)]
        assert await writer.read(count_notes) == [(2,)]


async def test_a_read_that_writes_fails_alone_even_among_writes(any_world, notes):
    def later(tx):
        tx.database.run_later("INSERT INTO notes VALUES (?)", [(1,)])

    def event(tx):
        tx.create(new_id("dec"), "default", notice("halt", SPANSEAL, {"lifts": "dec_1", "reason": ""}), new_seed())

    with closing(open_writer(any_world.location)) as writer:
        for job, has_company in itertools.product([note, later, event], [False, True]):
            if has_company:
                writer.post(note)
            with pytest.raises(LedgerUnavailable, match="WriteInsideRead"):
                await writer.read(job)
        assert (await writer.read(count_notes), writer.flush().size) == ([(3,)], 0)


@pytest.mark.parametrize("description_locks", [True, False])
def test_no_write_begins_while_another_writer_commits_and_checkpoints(world, monkeypatch, description_locks):
    """SQLite checkpoints inside a commit, after it has let go of its own write lock. Old releases race there."""
    if not description_locks:
        monkeypatch.setattr("spanseal.ledger.sqlite_files.has_description_locks", lambda: False)
    with (
        closing(open_writer(world.location, lock_timeout=0.05)) as writer,
        closing(world.location.database(writable=True)) as other,
        other.transaction("write"),
    ):
        other.run("COMMIT")
        with pytest.raises(LedgerUnavailable, match="locked"):
            writer.flush()


@pytest.mark.parametrize("remembered", [4096, 4], ids=["near", "far"])
async def test_an_older_copy_that_has_outgrown_the_log_is_still_refused(world, monkeypatch, remembered):
    monkeypatch.setattr(transaction, "MAX_REMEMBERED_DECISIONS", remembered)

    def copy(source, target):
        with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
            old.backup(new)

    async def another_worker(calls):
        keys = shutil.copytree(world.keys, f"keys-{calls}", ignore=shutil.ignore_patterns("seen-*"))  # Its own copy.
        with Bridge(world.policy(ALLOW_ALL), world.ledger, keys=keys) as other:
            for _ in range(calls):
                assert (await one_call(other))["error"] is None

    bridge = world.bridge(ALLOW_ALL)
    await one_call(bridge)
    await another_worker(2)
    copy(world.ledger, "older.db")
    assert (await one_call(bridge))["error"] is None
    bridge.span_processor.force_flush()
    copy(world.ledger, "newer.db")

    copy("older.db", world.ledger)
    await another_worker(3)
    refused = await one_call(bridge)
    copy("newer.db", world.ledger)

    assert (refused["ran"], "has gone back" in refused["message"]) == ([], True)
    assert (await one_call(bridge))["error"] is None


async def test_an_event_that_is_not_valid_text_stops_only_its_own_call(world):
    class Odd:
        remembers = False

        def decide(self, call):
            return Ruling("allow", policy_sha256="\ud800" if call.tool == "odd" else None)

    bridge = world.bridge(Odd())

    async def call_of(tool):
        async with bridge.authorize(tool, {}):
            pass

    with closing(world.location.database(writable=True)) as database, database.transaction("write"):
        calls = asyncio.gather(*map(call_of, ["first", "odd", "last"]), return_exceptions=True)
        await asyncio.sleep(0.3)  # They queue behind the lock, and so share a commit.

    assert [type(error) for error in await calls] == [type(None), LedgerUnavailable, type(None)]
    assert world.statuses() == ["executed"] * 2
    world.assert_verifies()
