"""`make gate`, and the page that takes an operator from the embedded gate to the service."""

import re
import signal
import subprocess
import sys

from support.manual import commands, text_of
from support.paused import Paused
from support.plain import denial
from support.postgres import free_port
from support.service import Served
from support.waiting import until
from support.world import ROOT, World


def test_one_command_starts_a_gate_an_inbox_and_an_agent(tmp_path):
    command = [sys.executable, ROOT / "examples" / "behind_a_gate.py", "--port", str(free_port())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as example:
        try:
            ledger = re.search(r"Its ledger, (.*), is deleted", example.stdout.readline())[1]
            world = World(type(tmp_path)(ledger).parent, ledger)
            until(lambda: world.statuses() == ["executed", "pending"])
            assert (
                world.cli("approvals", "approve", world.decisions()[1].decision_id, "--reviewer", "user:dana").exit_code
                == 0
            )
            awaited = {"Paid 25.0 on order 42.", "Paid 250.0 on order 43.", "The agent has finished.", "http://"}
            while awaited and (line := example.stdout.readline()):
                awaited = {text for text in awaited if text not in line}
            assert not awaited
            world.assert_verifies()
        finally:
            example.send_signal(signal.SIGINT)
    assert (example.returncode, world.folder.exists()) == (0, False)


async def test_the_same_ledger_keeps_its_limits_and_paused_sessions_behind_the_service(any_world):
    world, policy = any_world, (ROOT / "examples" / "support.yaml").read_text()
    paused = Paused(world, lambda agent, message="Go", **options: agent.run(message, **options))
    await paused.start(policy=policy)
    answer = await paused.approve()
    with paused.bridge.acting_for("user:alice"), paused.bridge.run():
        assert [denial(paused.bridge, "refund", amount=100) for _ in range(2)] == [None, None]
    world.close()

    printed = next(words for words in commands(text_of("gate-service")) if words[:2] == ["clients", "add"])
    served = Served(world, policy)
    paused.bridge = bridge = served.bridge(credential=world.cli_json(*printed)["credential"])
    await paused.resume(answer)
    with bridge.acting_for("user:alice"), bridge.run():
        assert "daily-refunds" in denial(bridge, "refund", amount=100)
    assert len(world.ran) == 1
    world.assert_verifies()
