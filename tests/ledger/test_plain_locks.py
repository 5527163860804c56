"""A worker without open-file-description locks, as on macOS, after a tool has read the ledger's folder."""

import os
import select
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from support.workers import Worker

pytestmark = pytest.mark.on_disk


@pytest.fixture
def world(make_world, monkeypatch):
    monkeypatch.setattr("spanseal.ledger.sqlite_files.has_description_locks", lambda: False)
    return make_world()


@pytest.fixture(scope="module")
def process():
    with Worker() as worker:
        yield worker


@pytest.fixture
def worker(world, process):
    process.open(world, "default: allow", False)
    spend_one(process)
    process.do("search", str(world.folder))
    return process


def spend_one(worker):
    worker.do("spend", 1)
    worker.do("flush")


def assert_all_recorded(world, worker, calls):
    worker.do("close")
    assert (worker.errors, world.statuses()) == ([], ["executed"] * calls)
    world.assert_verifies()


def test_it_outlives_readers_that_connect_while_it_writes(world, worker):
    worker.tell("spend", 100)
    while not select.select([worker.process.stdout], [], [], 0.003)[0]:
        world.decisions()
    worker.hear()
    assert_all_recorded(world, worker, 101)


def test_it_outlives_an_index_that_was_emptied_and_is_not_yet_rebuilt(world, worker):
    os.truncate(f"{world.ledger}-shm", 3)  # What SQLite does first in a process that believes it is alone.
    spend_one(worker)
    assert_all_recorded(world, worker, 2)


def test_its_next_call_keeps_other_programs_from_deleting_the_log(world, worker):
    spend_one(worker)
    with closing(sqlite3.connect(world.ledger)) as shell:
        shell.execute("SELECT count(*) FROM events").fetchall()
    assert Path(f"{world.ledger}-wal").exists()
    assert_all_recorded(world, worker, 2)
