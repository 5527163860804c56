"""The three examples of host-created decisions, on the embedded ledger and on LoopGrid Core."""

import pytest

from support.core import assert_core_agrees, assert_core_bundle_verifies, core, either, stand_in
from support.world import ROOT, run_program

__all__ = ["core", "either", "stand_in"]  # Fixtures.

MODEL, RAN = "model_completed", ["tool_requested", "tool_executed"]


@pytest.mark.parametrize(
    ("name", "said", "status", "events"),
    [
        ("refund", [], "executed", [MODEL, *RAN, MODEL]),
        ("blocked", ["refund was denied by refunds: It is over the limit."], "denied", [MODEL, "incident_flagged"]),
        (
            "approval",
            ["Paused for an approval, with 0 refunds made."],
            "executed",
            [MODEL, "human_approved", *RAN, MODEL],
        ),
    ],
)
def test_the_example_leaves_complete_evidence(world, either, name, said, status, events):
    named = {"LOOPGRID_URL": either.url, **either.environment} if either else {}
    environment = {key: value for key, value in world.environment().items() if key != "LOOPGRID_URL"} | named
    result = run_program(ROOT / "examples" / f"sandbox_{name}.py", cwd=world.folder, env=environment)

    assert (result.returncode, result.stderr) == (0, "")
    (entry,) = world.decisions(kind=None)
    assert result.stdout.splitlines() == [*said, f"{entry.decision_id}: evidence_complete, coverage 100%"]
    assert world.types(entry) == ["decision_created", "policy_evaluated", *events, "outcome_observed"]
    assert entry.status == status
    world.assert_bundles_verify()
    if either:
        assert_core_agrees(world, either)
        assert either.sdk.get_decision(entry.decision_id)["coverage"]["complete"]
        assert_core_bundle_verifies(world, either, entry.decision_id)
