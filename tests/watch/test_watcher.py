"""A watch that keeps running, beside a bridge and sinks that misbehave."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest

from spanseal import LedgerUnavailable
from spanseal.audit.verifying import follower
from spanseal.cli.options import trust_of
from spanseal.evidence.events import Actor, Draft, unsigned_event
from spanseal.evidence.signing import sign_all
from spanseal.ledger import log, transaction
from spanseal.testing import call
from spanseal.watch.feed import Feed
from spanseal.watch.notices import Notifier
from spanseal.watch.state import StateFile
from spanseal.watch.watcher import Pace, Watcher

from support.traces import ALTER_A_VERDICT, support_chat
from support.waiting import until


class Kept:
    """Calls `before` ahead of each delivery."""

    def __init__(self, name="kept", before=lambda: None):
        self.name, self.before, self.seqs, self.heads, self.alarms = name, before, [], [], []

    def take(self, batch):
        self.before()
        self.seqs += [followed.event.seq for followed in batch.events]
        self.heads.append(batch.place.head)

    def alarm(self, alarm):
        self.before()
        self.alarms.append(alarm)


@contextmanager
def watching(world, *sinks, **pace):
    """Yields what the operator is told, and the future of the alarm."""
    told, trust = [], partial(trust_of, world.location, (), ())
    pace = Pace(**{"poll": 0.01, "first_retry": 0.01, "longest_retry": 0.02, "reread": None} | pace)
    watcher = Watcher(world.location, trust, sinks, StateFile(), pace=pace, once=False, tell=told.append)
    with ThreadPoolExecutor(1) as thread:
        try:
            yield told, thread.submit(watcher.run)
        finally:
            watcher.stop()


def every_seq(world):
    return [seq for (seq,) in world.sql("SELECT seq FROM events ORDER BY seq")]


async def test_sinks_that_hang_or_fail_delay_nothing_and_then_catch_up(any_world, monkeypatch):
    monkeypatch.setattr(follower, "BATCH_EVENTS", 3)
    bridge, back = any_world.bridge(), threading.Event()

    def fail():
        if not back.is_set():
            raise OSError("https://secret@example")

    sound, hung, failing = Kept("sound"), Kept("hung", back.wait), Kept("failing", fail)
    with watching(any_world, hung, failing, sound) as (told, _):
        for _ in range(3):
            await support_chat(any_world, bridge)
        seqs = every_seq(any_world)
        until(lambda: sound.seqs == seqs and told)
        assert hung.seqs == failing.seqs == []
        back.set()
        until(lambda: hung.seqs == failing.seqs == seqs)

    assert told == ["The sink failing stays at event 0. It failed with OSError.", "The sink failing is back."]
    assert hung.heads[-1].root.hex() == any_world.cli_json("verify")["root"]


async def test_an_old_event_that_changes_is_found_at_the_next_interval_whatever_a_sink_does(world):
    await support_chat(world)
    sound, hung = Kept(), Kept("hung", (back := threading.Event()).wait)
    with watching(world, sound, hung, reread=0.05, parting=0.1) as (told, ending):
        until(lambda: told and sound.seqs)
        world.sql(ALTER_A_VERDICT)
        alarm = ending.result(60)
    assert (until(lambda: sound.alarms), alarm.result, hung.alarms) == ([alarm], "failed", [])
    back.set()


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ("signature", "was not signed by"),
        ("chain", "The chain breaks"),
        ("lifecycle", "(action_blocked)"),
        ("terms", "(not_a_reviewer)"),
    ],
)
async def test_a_new_event_with_a_flaw_is_an_alarm_and_is_not_passed_on(world, monkeypatch, flaw, words):
    _, denied = await support_chat(world, bridge := world.bridge())
    await world.agent(bridge, call("refund", order=7, amount=250)).run("Go")
    waiting, sound = world.decisions()[-1], every_seq(world)
    answer = {"approved": True, "reviewer": "user:erin" if flaw == "terms" else "user:dana"}
    decision_id, draft = waiting.decision_id, Draft("human_approved", Actor("human", "someone"), answer)
    if flaw == "lifecycle":
        decision_id, draft = denied.decision_id, Draft("tool_requested", Actor("agent", "a"), {"tool": denied.tool})

    def unlinked(draft, decision_id, workspace_id, seq, _, key_id):
        return unsigned_event(draft, decision_id, workspace_id, seq, bytes(32), key_id)

    if flaw == "chain":
        monkeypatch.setattr(transaction, "unsigned_event", unlinked)
    if flaw == "signature":  # The head's own signature comes last, and stays good.
        monkeypatch.setattr(transaction, "sign_all", lambda wanted: [bytes(64), *sign_all(wanted)[1:]])
    monkeypatch.setattr(transaction, "advance", lambda decision, _: decision)
    with watching(world, sink := Kept()) as (_, ending):
        until(lambda: sink.seqs == sound)
        bridge._embedded.writer.commit_blocking(lambda tx: tx.append(decision_id, draft))
        alarm = ending.result(60)

    assert words in alarm.problems[0]
    assert (alarm.result, sink.alarms, sink.seqs) == ("failed", [alarm], sound)


async def test_an_expiry_reaches_a_sink_while_nothing_is_written(world, skip_ahead):
    await world.agent(world.bridge(), call("refund", order=7, amount=250)).run("Go")
    world.flush()
    channel = SimpleNamespace(name="kept", send=lambda notice: told.append(notice.type))
    told, trust = [], partial(trust_of, world.location, (), ())
    with watching(world, Notifier(channel, world.location, trust), tick=0.01):
        until(lambda: told)
        skip_ahead(days=2)
        until(lambda: len(told) > 1)
    assert told == ["approval.requested", "approval.expired"]


async def test_a_reread_that_cannot_end_is_an_alarm(world):
    await support_chat(world)
    world.close()
    world.bridges.clear()
    world.sql("DROP TABLE traces")
    with watching(world, sink := Kept(), reread=60, outage=0.1) as (_, ending):
        alarm = ending.result(15)
    assert (alarm.result, "traces" in alarm.problems[0], sink.alarms) == ("could not check", True, [alarm])


def test_a_reread_that_is_interrupted_at_its_end_counts_nothing_twice(books, monkeypatch):
    world = books.open().world
    books.months()
    assert world.cli("archive", "--before", "2030-03-01", "-o", books.file()).exit_code == 0
    count, failures = log.count_decisions, [LedgerUnavailable("The connection was lost.")]

    def flaky(records):
        if failures:
            raise failures.pop()
        return count(records)

    monkeypatch.setattr(log, "count_decisions", flaky)
    with watching(world, reread=60) as (told, _):
        until(lambda: len(told) > 1)
    assert told[1].startswith("Read the whole ledger")


async def test_once_waits_for_a_sink_that_was_level_just_before_the_last_events_were_verified(world, monkeypatch):
    await support_chat(world)
    seqs, looked, others = every_seq(world), threading.Event(), set(threading.enumerate())

    def trust():
        looked.wait(0.2)
        return trust_of(world.location, (), ())

    def slow_to_answer(feed):
        level = is_level(feed)
        if not looked.is_set():  # The check now runs to its end, and only the sink's thread stays.
            looked.set()
            until(lambda: sum(each.name == "spanseal-watch" for each in {*threading.enumerate()} - others) == 1)
        return level

    sink, is_level = Kept(before=lambda: watcher.ended.wait(0.2)), Feed.is_level.fget
    monkeypatch.setattr(Feed, "is_level", property(slow_to_answer))
    watcher = Watcher(world.location, trust, [sink], StateFile(), pace=Pace(reread=None), once=True, tell=print)

    assert (watcher.run(), watcher.finished, sink.seqs) == (None, True, seqs)


async def test_it_follows_a_rotation(world):
    await support_chat(world)
    with watching(world, sink := Kept()) as (_, ending):
        until(lambda: sink.seqs)
        world.cli("keys", "rotate")
        await support_chat(world)
        until(lambda: sink.seqs == every_seq(world))
    assert ending.result() is None


async def test_a_short_outage_is_sat_out_and_a_long_one_is_an_alarm(world):
    await support_chat(world)
    world.close()
    ledger, aside = world.folder / "evidence.db", world.folder / "aside"
    ledger.rename(aside)
    with watching(world, sink := Kept()) as (told, ending):
        until(lambda: told)
        aside.rename(ledger)
        until(lambda: sink.seqs)
    assert (ending.result(), "Trying again" in told[0]) == (None, True)

    ledger.rename(aside)
    with watching(world, sink := Kept(), outage=0.05) as (_, ending):
        assert ending.result(60).result == "could not check"
    assert "There is no ledger" in sink.alarms[0].problems[0]


async def test_no_head_is_taken_before_it_is_on_disk(world, monkeypatch):
    await support_chat(world)
    wal, fsync, working = (world.folder / "evidence.db-wal").stat().st_ino, os.fsync, threading.Event()

    def faulty(descriptor):
        if os.fstat(descriptor).st_ino == wal and not working.is_set():
            raise OSError(5, "Input/output error")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", faulty)
    with watching(world, sink := Kept()) as (told, _):
        assert ("could not be synced" in until(lambda: told)[0], sink.seqs) == (True, [])
        working.set()
        until(lambda: sink.seqs == every_seq(world))
