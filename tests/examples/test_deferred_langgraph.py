"""The real LangGraph pauses for a deferred call, is killed, and resumes in another process."""

import signal

from support.backends import program, run_with
from support.world import ROOT

EXAMPLE = ROOT / "examples" / "deferred_langgraph.py"
THEN_KILLED = f"import os, runpy; runpy.run_path({str(EXAMPLE)!r}); os.kill(os.getpid(), 9)"


def test_a_graph_that_is_killed_while_it_waits_pays_once_after_the_approval(world):
    python = program("other-frameworks/bin/python")
    killed, too_soon = run_with(python, world, "-c", THEN_KILLED), run_with(python, world, EXAMPLE)
    (asked,) = world.decisions()
    assert (killed.returncode, {killed.stdout, too_soon.stdout}) == (
        -signal.SIGKILL,
        {f"Waiting for {asked.decision_id}\n"},
    )

    assert world.cli("approvals", "approve", asked.decision_id, "--reviewer", "user:dana").exit_code == 0
    assert [run_with(python, world, EXAMPLE).stdout for _ in range(2)] == ["Paid 250 on order 7.\npaid\n", "paid\n"]
    assert world.statuses() == ["executed"]
    world.assert_verifies()
