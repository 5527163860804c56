"""Crashes, failing disks, forks and overload."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from programs.one_call import one_call

from spanseal import LedgerUnavailable, NotRecorded
from spanseal.ledger import writer
from spanseal.testing import call

from support.faults import assert_nothing_ran_unrecorded
from support.world import ALLOW_ALL, ROOT, run_program, tool_results

pytestmark = pytest.mark.on_disk

PROGRAMS = ROOT / "tests" / "programs"
KILLS = int(os.environ.get("KILLS") or 60)
CONTESTED = """
default: allow
rules: [{id: large, when: args.amount > 100, effect: ask}]
limits: [{id: budget, when: args.amount <= 100, per: subject, sum: args.amount, max: 3}]
"""


def program(world, name, *arguments, policy=ALLOW_ALL, timeout=240, **environment):
    command = (PROGRAMS / name, world.policy(policy), *arguments)
    result = run_program(*command, cwd=world.folder, env=world.environment() | environment, timeout=timeout)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_workers_killed_at_random_moments_lose_nothing_and_spend_nothing_twice(any_world):
    world = any_world
    ran = program(world, "killed_workers.py", KILLS, policy=CONTESTED, timeout=240 + KILLS).split()

    decisions = {entry.decision_id: entry for entry in world.decisions()}
    assert len(ran) == len(set(ran))
    assert {decisions[decision_id].status for decision_id in ran} <= {"started", "executed"}
    cleared = [entry for entry in decisions.values() if entry.status in ("started", "executed")]
    assert max(Counter(entry.subject for entry in cleared if entry.subject != "user:alice").values()) == 3
    # The workers did run into spent budgets and spent approvals, and did die in the middle of runs.
    assert world.sql("SELECT count(*) FROM events WHERE body LIKE ?", '%"already_used"%')[0][0] > 0
    assert ("denied" in world.statuses(), "open" in world.statuses("run")) == (True, True)
    world.assert_verifies()


def test_each_write_and_sync_of_a_call_fails_in_turn(world):
    compiler = (sys.platform == "linux" and shutil.which("cc")) or pytest.skip("this needs Linux and a C compiler")
    shim = world.folder / "faulty_disk.so"
    subprocess.run([compiler, "-shared", "-fPIC", "-o", shim, ROOT / "tests/support/faulty_disk.c", "-ldl"], check=True)

    healthy, failures = json.loads(program(world, "failing_writes.py", LD_PRELOAD=str(shim))).values()

    assert (healthy["error"], healthy["unsynced_before_tool"], healthy["unsynced_a_second_later"]) == (None, 0, 0)
    assert {outcome["error"] for outcome in failures} == {None, "LedgerUnavailable", "NotRecorded"}
    assert_nothing_ran_unrecorded(world, failures)


def test_a_full_disk_stops_calls_until_there_is_room_again(world):
    disk = world.folder / "disk"
    disk.mkdir()
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=2m tmpfs "$0" && exec "$@"', disk]
    if not shutil.which("unshare") or subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("a small disk cannot be mounted here")
    command = [*small, sys.executable, PROGRAMS / "full_disk.py", world.policy(ALLOW_ALL), disk, world.folder]
    result = subprocess.run(command, env=world.environment(), capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr

    while_filling, afterwards = json.loads(result.stdout).values()
    assert (while_filling[0]["error"], "disk is full" in while_filling[-1]["message"]) == (None, True)
    assert afterwards["error"] is None
    assert_nothing_ran_unrecorded(world, [*while_filling, afterwards])


def test_forked_workers_that_leave_by_os_exit_share_one_valid_ledger(any_world):
    ran = program(any_world, "forked_workers.py").split()

    assert (len(ran), sorted(ran)) == (50, sorted(entry.decision_id for entry in any_world.decisions()))
    assert set(any_world.statuses()) == {"executed"}
    any_world.assert_verifies()


async def test_a_ledger_that_fails_after_the_tool_says_that_it_ran_and_gets_the_result_later(any_world, run):
    world, bridge = any_world, any_world.bridge(ALLOW_ALL)

    def refund() -> str:
        world.sql("ALTER TABLE head RENAME TO moved")
        return "refunded"

    agent = world.agent(bridge, call("refund"), "Done.", tools=[refund])
    with pytest.raises(NotRecorded, match="ran, but not recorded") as caught:
        await run(agent)

    assert (isinstance(caught.value, LedgerUnavailable), tool_results(agent.client)) == (False, [])
    world.sql("ALTER TABLE moved RENAME TO head")
    assert world.statuses() == ["executed"]
    bridge.record_outcome(caught.value.decision_id, {"status": "refunded"})
    world.assert_verifies()


def test_threads_with_their_own_event_loops_share_one_bridge(any_world):
    bridge = any_world.bridge(ALLOW_ALL + "limits: [{id: cap, per: workspace, max: 70}]")

    async def several():
        return await asyncio.gather(*(one_call(bridge) for _ in range(6)))

    with ThreadPoolExecutor(4) as threads:
        batches = list(threads.map(lambda _: asyncio.run(several()), range(16)))

    ran = [decision_id for batch in batches for outcome in batch for decision_id in outcome["ran"]]
    assert sorted(ran) == sorted(entry.decision_id for entry in any_world.decisions(status="executed"))
    assert Counter(any_world.statuses()) == {"executed": 70, "denied": 26}
    assert any_world.statuses("run") == ["completed"] * 96
    any_world.assert_verifies()


async def test_under_overload_callers_wait_and_nothing_is_dropped(any_world, monkeypatch):
    monkeypatch.setattr(writer, "MAX_QUEUED_JOBS", 8)
    bridge, held_up, carry_on = any_world.bridge(ALLOW_ALL), threading.Event(), threading.Event()
    bridge._embedded.writer.post(lambda _: (held_up.set(), carry_on.wait(60)))
    held_up.wait(60)

    runs = asyncio.gather(*(one_call(bridge) for _ in range(200)))
    await asyncio.sleep(0.5)
    queued, finished = len(bridge._embedded.writer._worker().jobs), runs.done()
    carry_on.set()

    # Each run that was let in may add the few events of the step that it is on.
    assert (8 <= queued <= 16, finished) == (True, False)
    assert [outcome["error"] for outcome in await runs] == [None] * 200
    assert (any_world.statuses(), any_world.statuses("run")) == (["executed"] * 200, ["completed"] * 200)
    any_world.assert_verifies()
