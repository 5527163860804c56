"""What people and other programs do to a live ledger, with two workers and the command line.

After each, every tool that ran has a decision, no approval ran twice and no limit was passed. Or else the bridges
refused, and said why.
"""

import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from spanseal.ledger.sqlite_files import has_description_locks

from support.workers import Worker, together

pytestmark = pytest.mark.on_disk

LIMIT = 16
POLICY = f"""
default: allow
rules: [{{id: large, when: args.amount > 100, effect: ask}}]
limits: [{{id: cap, when: args.amount <= 100, per: workspace, max: {LIMIT}}}]
"""


@pytest.fixture(scope="module")
def workers():
    with Worker() as one, Worker() as other:
        yield one, other


class OnSqlite:
    def __init__(self, world, workers):
        self.world, self.workers = world, workers
        self.path, self.backup = Path(world.ledger), world.folder.parent / "backup.db"

    def back_up(self):
        self._copy(self.path, self.backup)

    def search_the_folder(self):
        together(self.workers, "search", str(self.world.folder))

    def keep_searching_the_folder(self):
        together(self.workers, "keep_searching", str(self.world.folder))

    def touch(self):
        for path in self._files():
            path.touch()

    def checkpoint(self):
        self._sql("PRAGMA wal_checkpoint(TRUNCATE)")

    def vacuum(self):
        self._sql("VACUUM")

    def search_then_open_in_a_shell(self):
        self.search_the_folder()
        self._sql("SELECT count(*) FROM events")

    def delete_the_log(self):
        self._files()[1].unlink()

    def delete_the_index(self):
        self._files()[2].unlink()

    def delete_both_side_files(self):
        self.delete_the_log()
        self.delete_the_index()

    def delete_both_side_files_and_write(self):
        self.checkpoint()
        together(self.workers, "ask")
        together(self.workers, "flush")
        self.delete_both_side_files()
        assert self.world.cli("checkpoint").exit_code == 0

    def move_away_and_back(self):
        self.move()
        together(self.workers, "spend", 1)
        assert [worker.errors.pop().count("moved") for worker in self.workers] == [1, 1]
        self.path.with_name("moved.db").rename(self.path)

    def delete(self):
        for path in self._files():
            path.unlink()

    def delete_the_folder(self):
        shutil.rmtree(self.world.folder)

    def move(self):
        self.path.rename(self.path.with_name("moved.db"))

    def move_a_backup_over_it(self):
        self.backup.replace(self.path)

    def copy_a_backup_over_it(self):
        shutil.copyfile(self.backup, self.path)

    def restore(self):
        self._copy(self.backup, self.path)

    def _files(self):
        return [Path(f"{self.path}{end}") for end in ("", "-wal", "-shm")]

    def _sql(self, statement):
        with closing(sqlite3.connect(self.path)) as connection:
            connection.execute(statement).fetchall()

    def _copy(self, source, target):
        with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
            old.backup(new)


class OnPostgres:
    def __init__(self, world, server):
        self.world, self.server = world, server

    def back_up(self):
        self.server.run("pg_dump", "--schema=spanseal", "--format=custom", "--file=live.dump", self.world.ledger)

    def end_every_session(self):
        others = "datname = current_database() AND pid != pg_backend_pid()"
        self._sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")

    def vacuum(self):
        self._sql("VACUUM FULL spanseal.events, spanseal.head, spanseal.budgets")

    def delete(self):
        self._sql("DROP SCHEMA spanseal CASCADE")

    def move(self):
        self._sql("ALTER SCHEMA spanseal RENAME TO moved")

    def empty_the_tables(self):
        self._sql("TRUNCATE spanseal.events, spanseal.decisions, spanseal.budgets, spanseal.head")

    def make_a_new_ledger_in_its_place(self):
        self.delete()
        assert "is missing" in self.world.cli("keys", "init").output
        assert self.world.cli("restored").exit_code == 0

    def make_it_read_only(self):
        self._sql(f"ALTER DATABASE {self.world.ledger.rpartition('/')[2]} SET default_transaction_read_only = on")
        self.end_every_session()

    def restore(self):
        self.server.run("pg_restore", "--clean", "--single-transaction", f"--dbname={self.world.ledger}", "live.dump")

    def _sql(self, statement):
        with psycopg.connect(self.world.ledger, autocommit=True) as connection:
            connection.execute(statement)


# Each with the reason that both workers must give, or None where nothing may change.
ACTS = [
    ("sqlite", "search_the_folder", None),
    ("sqlite", "keep_searching_the_folder", None),
    ("sqlite", "search_then_open_in_a_shell", None),
    ("sqlite", "back_up", None),
    ("sqlite", "touch", None),
    ("sqlite", "checkpoint", None),
    ("sqlite", "vacuum", None),
    ("sqlite", "delete_the_log", None),
    ("sqlite", "delete_the_index", None),
    ("sqlite", "delete_both_side_files", None),
    ("sqlite", "move_away_and_back", None),
    ("sqlite", "delete_both_side_files_and_write", "has gone back"),
    ("sqlite", "delete", "deleted, moved or replaced"),
    ("sqlite", "delete_the_folder", "deleted, moved or replaced"),
    ("sqlite", "move", "deleted, moved or replaced"),
    ("sqlite", "move_a_backup_over_it", "deleted, moved or replaced"),
    ("sqlite", "copy_a_backup_over_it", "wrote over the ledger"),
    ("sqlite", "restore", "has gone back"),
    ("sqlite with plain locks", "search_the_folder", None),
    ("sqlite with plain locks", "move", "deleted, moved or replaced"),
    ("postgres", "back_up", None),
    ("postgres", "end_every_session", None),
    ("postgres", "vacuum", None),
    ("postgres", "delete", "does not exist"),
    ("postgres", "move", "does not exist"),
    ("postgres", "empty_the_tables", "head of the log is missing"),
    ("postgres", "make_a_new_ledger_in_its_place", "signature does not match"),
    ("postgres", "make_it_read_only", "read-only"),
    ("postgres", "restore", "has gone back"),
]


def approve(world, paused):
    return world.cli("approvals", "approve", paused["id"], "--reviewer", "user:dana").exit_code


@pytest.mark.parametrize(("store", "act", "reason"), ACTS, ids=[f"{store}-{act}" for store, act, _ in ACTS])
def test_the_promises_hold_or_the_bridges_refuse(request, make_world, workers, monkeypatch, store, act, reason):
    if store == "postgres":
        server = request.getfixturevalue("postgres_server")
        world = make_world(server.new_database())
        people = OnPostgres(world, server)
    else:
        world = make_world()
        people = OnSqlite(world, workers)
    description_locks = store != "sqlite with plain locks"
    if not description_locks:
        monkeypatch.setattr("spanseal.ledger.sqlite_files.has_description_locks", lambda: False)
    for worker in workers:
        worker.open(world, POLICY, description_locks)
    spent, waiting = workers[0].do("ask"), workers[1].do("ask")
    assert approve(world, spent) == 0
    together(workers, "flush")
    people.back_up()
    workers[0].do("resume", spent)
    together(workers, "spend", 3)
    together(workers, "flush")

    getattr(people, act)()
    together(workers, "spend", 1)
    commands = [approve(world, waiting), world.cli("checkpoint").exit_code]
    for paused in (spent, waiting):
        together(workers, "resume", paused)
    together(workers, "spend", LIMIT // 2)
    together(workers, "close")

    ran = [call for worker in workers for call in worker.ran]
    assert len(ran) == len({decision_id for decision_id, _ in ran})
    if reason:
        assert Counter(amount for _, amount in ran) == {1: 6, 500: 1}
        for worker in workers:
            assert [error.startswith("LedgerUnavailable") and reason in error for error in worker.errors] == [True] * 4
    else:
        assert ([worker.errors for worker in workers], commands) == ([[], []], [0, 0])
        assert Counter(amount for _, amount in ran) == {1: LIMIT, 500: 2}
        assert {entry.decision_id for entry in world.decisions(status="executed")} == {call[0] for call in ran}
        world.assert_verifies()


@pytest.mark.parametrize("command", ["approve", "export", "checkpoint"])
def test_a_command_after_a_search_of_the_folder_loses_nothing_of_a_worker_that_is_killed(world, command):
    with Worker() as worker:
        worker.open(world, POLICY)
        paused = worker.do("ask")
        worker.do("search", str(world.folder))
        log = Path(f"{world.ledger}-wal").stat().st_ino
        arguments = {"export": ["export", paused["id"], "-o", "call.zip"], "checkpoint": ["checkpoint"]}
        assert (world.cli(*arguments[command]).exit_code if command in arguments else approve(world, paused)) == 0
        assert Path(f"{world.ledger}-wal").stat().st_ino == log
        worker.do("spend", 5)

    assert (len(worker.ran), world.statuses().count("executed")) == (5, 5)
    world.assert_verifies()


@pytest.mark.skipif(not has_description_locks(), reason="Only on Linux is an overwrite noticed.")
@pytest.mark.parametrize("page_bytes", [None, 1024, 65_536])
def test_an_overwrite_that_differs_only_in_the_head_is_noticed_with_any_size_of_page(world, page_bytes):
    def fold_the_log_in():
        with closing(sqlite3.connect(world.ledger)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    if page_bytes:
        world.bridge(POLICY).close()
        with closing(sqlite3.connect(world.ledger)) as connection:
            connection.executescript(f"PRAGMA journal_mode = DELETE; PRAGMA page_size = {page_bytes}; VACUUM")
    bridge = world.bridge(POLICY)
    assert bridge.health().ok
    fold_the_log_in()
    older = Path(world.ledger).read_bytes()
    assert bridge.health().ok  # It counts a sync in the head's row.
    fold_the_log_in()
    assert bridge.health().ok
    Path(world.ledger).write_bytes(older)
    assert "wrote over the ledger" in bridge.health().problems[0]
