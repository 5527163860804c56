"""The seeded simulation. `make simulate` sets the SIMULATE_ variables, to run it for longer or to replay a seed."""

import itertools
import os
import random
import re
import shutil
import time
from collections import Counter
from datetime import timedelta

import psycopg
import pytest

from spanseal.approvals import reviews
from spanseal.embedded import Embedded
from spanseal.errors import BadInput
from spanseal.evidence.clock import Clock
from spanseal.gate import admit, memory, sweeping
from spanseal.ledger import writer
from spanseal.ledger.heads import Heads
from spanseal.ledger.state import facts, history, requests

from support import service
from support.flows import Flows
from support.mishaps import Mishaps
from support.simulation import Simulation
from support.world import World

SECONDS, SEED = (os.environ.get(f"SIMULATE_{name}") for name in ("SECONDS", "SEED"))
QUICK_SEED, QUICK_STEPS = 14, 200
STEPS = int(os.environ.get("SIMULATE_STEPS") or (400 if SECONDS else QUICK_STEPS))


def seeds():
    if SEED or not SECONDS:
        return [int(SEED or QUICK_SEED)]
    deadline = time.monotonic() + float(SECONDS) / 4  # For each store, with mishaps and without.
    return itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count(random.randrange(10**9)))


@pytest.mark.parametrize("kind", [Simulation, Mishaps])
@pytest.mark.parametrize("store", ["sqlite", "postgres"])
async def test_workers_keep_the_promises(store, kind, request, tmp_path):
    server, seen = request.getfixturevalue("postgres_server") if store == "postgres" else None, Counter()
    for seed in seeds():
        (folder := tmp_path / str(seed)).mkdir()
        simulation = kind(World(folder, server and server.new_database()), seed)
        await simulation.run(STEPS)
        seen += simulation.seen + Counter(seeds=1)
        shutil.rmtree(folder)
        if server:
            with psycopg.connect(server.url("postgres"), autocommit=True) as connection:
                connection.execute(f"DROP DATABASE {simulation.world.ledger.rpartition('/')[2]} WITH (FORCE)")

    print(f"\n{store}, {STEPS} steps a seed:", *sorted(f"{kind}: {n}" for kind, n in seen.items()), sep="\n  ")
    if not (SEED or SECONDS or os.environ.get("SIMULATE_STEPS")):  # The one seed of CI must reach all of these.
        refused = {("refused", cause) for cause in ("halt", "facts", "history", "limit", "used", "dead")}
        usual = {("runs", "approved"), "revoke", "reload", "restart", "erase", *refused}
        assert ({"slow", "fast", "lost", "restored"} if kind is Mishaps else usual) <= seen.keys()


async def test_workers_keep_the_promises_behind_the_gate_service(tmp_path, monkeypatch):
    monkeypatch.setattr(Embedded, "gate_for", service.gate_over_http)
    monkeypatch.setattr(requests, "LEASE", timedelta(days=3650))  # The model has none.
    for seed in seeds():
        (folder := tmp_path / str(seed)).mkdir()
        await Simulation(World(folder), seed).run(STEPS)
        shutil.rmtree(folder)


async def test_workers_keep_the_promises_of_marks_and_vouched_values(tmp_path):
    seen = Counter()
    for seed in seeds():
        (folder := tmp_path / str(seed)).mkdir()
        await (simulation := Flows(World(folder), seed)).run(STEPS)
        seen += simulation.seen
        shutil.rmtree(folder)
    if not (SEED or SECONDS or os.environ.get("SIMULATE_STEPS")):
        assert {("runs", "vouched"), *(("refused", why) for why in ("marked", "assumed", "not vouched"))} <= seen.keys()


def reviews_cross_workspaces(monkeypatch):
    monkeypatch.setattr(reviews, "in_workspace", lambda tx, decision_id, _: tx.decision(decision_id))


def history_leaves_out_calls_that_are_under_way(monkeypatch):
    recall = history.recall
    monkeypatch.setattr(history, "recall", lambda *arguments: (recall(*arguments)[0], set(), set()))


def halts_are_ignored(monkeypatch):
    monkeypatch.setattr(admit, "halted", lambda *_: None)


def a_commit_whose_reply_was_lost_is_made_again(monkeypatch):
    monkeypatch.setattr(writer._Worker, "_has_landed", lambda *_: False)


def a_ruling_stands_although_history_has_changed(monkeypatch):
    monkeypatch.setattr(memory.Recalled, "is_outdated_by", lambda *_: False)


def facts_cross_subjects(monkeypatch):
    scope_key = facts.scope_key
    monkeypatch.setattr(facts, "scope_key", lambda secret, workspace, _, *rest: scope_key(secret, workspace, "", *rest))


FAULTS = [
    (reviews_cross_workspaces, "It differs: Approval"),
    (history_leaves_out_calls_that_are_under_way, "should be: refused (history)"),
    (a_ruling_stands_although_history_has_changed, "should be: refused (history)"),
    (facts_cross_subjects, "should be: refused (facts)"),
    (halts_are_ignored, "should be: refused (halt)"),
    (a_commit_whose_reply_was_lost_is_made_again, "lands=True, brief=True"),
]


@pytest.mark.parametrize(("put_back", "symptom"), FAULTS)
async def test_a_fault_that_is_put_back_fails_it(tmp_path, monkeypatch, put_back, symptom):
    """With the very seed that CI runs. If the steps have changed and one is missed, choose another `QUICK_SEED`."""
    put_back(monkeypatch)
    with pytest.raises((AssertionError, BadInput), match=re.escape(symptom) + r"(?s:.*)make simulate SEED=\d+ STEPS="):
        await Simulation(World(tmp_path), QUICK_SEED).run(QUICK_STEPS)


def one_reading_of_the_clock_is_believed(monkeypatch):
    monkeypatch.setattr(Clock, "read", lambda _, now: Clock.at(now))
    monkeypatch.setattr(sweeping.Sweeper, "sweep_when_due", lambda self: self._writer.post(self._sweep))


def the_keys_folder_notes_nothing(monkeypatch):
    monkeypatch.setattr(Heads, "note", lambda *_: None)


@pytest.mark.parametrize(
    ("put_back", "symptom"),
    [(one_reading_of_the_clock_is_believed, "It should be|It differs"), (the_keys_folder_notes_nothing, "NOT RAISE")],
)
async def test_a_fault_of_state_or_time_fails_it(tmp_path, monkeypatch, put_back, symptom):
    put_back(monkeypatch)
    with pytest.raises((AssertionError, pytest.fail.Exception), match=symptom):
        await Mishaps(World(tmp_path), QUICK_SEED).run(QUICK_STEPS)


async def test_a_seed_tells_the_same_story_each_time(tmp_path):
    stories = []
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        await (simulation := Simulation(World(tmp_path / name), 2)).run(40)
        stories.append(re.sub(r"dec_\w+", "", str(simulation.story)))
    assert stories[0] == stories[1]
