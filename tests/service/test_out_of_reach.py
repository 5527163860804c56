"""The real command: killed at random, and beside an agent that has a shell under another user."""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from spanseal import Bridge, Denied, LedgerUnavailable, NotRecorded

from support.service import Process
from support.waiting import until
from support.world import POLICY, World

KILLS = int(os.environ.get("KILLS") or 300) // 100
NOBODY = 65534


def test_gates_that_are_killed_at_random_neither_double_nor_lose_a_call(any_world):
    world, policy = any_world, "default: allow\nlimits: [{id: once, per: workspace, by: args.n, max: 1}]"
    credential, ran, stop = world.cli_json("clients", "add", "bot")["credential"], [], threading.Event()

    def work():
        while not stop.wait(0.01):
            number = len(ran) + random.randrange(3)  # Workers often want the same one.
            with (
                suppress(Denied, LedgerUnavailable, NotRecorded),
                bridge.run(),
                bridge.authorize("pay", {"n": number}) as permit,
            ):
                ran.append((number, permit.decision_id))

    gate = Process(world, policy)
    with Bridge(gate=gate.url, credential=credential) as bridge, ThreadPoolExecutor() as pool:
        workers = [pool.submit(work) for _ in range(4)]
        try:
            for kill in range(KILLS + 1):
                enough = len(ran) + 5
                until(lambda enough=enough: len(ran) > enough)
                if kill < KILLS:
                    time.sleep(random.random() / 20)
                    gate.stop(signal.SIGKILL)
                    gate = Process(world, policy, port=gate.port)
        finally:
            stop.set()
            with gate:
                [worker.result() for worker in workers]
                bridge.close()

    numbers, decision_ids = zip(*ran, strict=True)
    assert len(set(numbers)) == len(set(decision_ids)) == len(ran)
    statuses = {entry.decision_id: entry.status for entry in world.decisions()}
    assert {statuses.pop(decision_id) for decision_id in decision_ids} == {"executed"}
    assert set(statuses.values()) <= {"denied", "skipped"}
    world.assert_verifies()


def test_an_agent_with_a_shell_under_another_user_can_neither_approve_nor_change_the_policy_nor_read_a_key():
    if os.geteuid():
        pytest.skip("only root can run an agent as another user")
    with tempfile.TemporaryDirectory() as top:  # Unlike pytest's own folders, anyone can look into this one.
        Path(top).chmod(0o755)
        world, policy = World(Path(top)), POLICY + "  - {id: shell, tools: [shell], effect: allow}\n"
        credential = world.cli_json("clients", "add", "agent")["credential"]
        with Process(world, policy) as gate:
            agent = subprocess.run(
                [
                    sys.executable,
                    Path(__file__).parents[1] / "programs" / "intruding_agent.py",
                    gate.url,
                    top,
                    str(NOBODY),
                ],
                env=os.environ | {"SPANSEAL_CREDENTIAL": credential},
                capture_output=True,
                text=True,
            )
        assert agent.returncode == 0, agent.stderr
        seen = json.loads(agent.stdout)
        assert seen.pop("whoami") == [0, str(NOBODY)]
        assert seen.pop("refund") == ["Pending", "Pending"]
        assert "for the role `host`" in seen.pop("review")
        assert "is not readable" in seen.pop("command line")
        assert {(status != 0, "Permission denied" in output) for status, output in seen.values()} == {(True, True)}, (
            seen
        )
        assert (Path(top, "policy.yaml").read_text(), world.decisions(tool="refund")[0].status) == (policy, "pending")
        world.assert_verifies()
