"""The examples that run offline. The one with an approval is run in test_approvals.py."""

from support.world import ROOT, run_program


def example(world, name):
    result = run_program(ROOT / "examples" / name, cwd=world.folder, env=world.environment())
    assert result.returncode == 0, result.stderr
    world.assert_verifies()
    return result.stdout.splitlines()


def test_the_coding_agent(world):
    wrote, counted, outside, deleting, unknown = example(world, "coding_agent.py")

    assert (wrote, counted.strip()) == ("Wrote notes.txt.", "1")
    assert ("by default" in outside, "recursive-delete" in deleting, "by default" in unknown) == (True, True, True)
    assert [path.name for path in world.folder.rglob("*.txt")] == ["notes.txt"]


def test_the_shared_budget(world):
    *searches, report = example(world, "shared_budget.py")
    assert (searches, report) == (
        [f"Searching for {q}" for q in ("overview", "detail 1", "detail 2")],
        "The report is ready.",
    )
    assert world.statuses().count("denied") == 2
