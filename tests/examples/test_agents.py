"""The examples that run offline. The one with an approval is run in test_approvals.py."""

import pytest

from spanseal import Call
from spanseal.policy.loader import load_policy

from support.world import ROOT, run_program


def example(world, name):
    result = run_program(ROOT / "examples" / name, cwd=world.folder, env=world.environment())
    assert result.returncode == 0, result.stderr
    world.assert_verifies()
    return result.stdout.splitlines()


def test_the_coding_agent(world):
    wrote, counted, outside, deleting, unknown, expanding, reading, lines = example(world, "coding_agent.py")

    assert (wrote, counted.strip()) == ("Wrote notes.txt.", "1")
    assert ("by default" in outside, "recursive-delete" in deleting, "by default" in unknown) == (True, True, True)
    assert [path.name for path in world.folder.rglob("*.txt")] == ["notes.txt"]
    assert ("denied" in expanding, "denied" in reading, lines.split()) == (True, True, ["2", "notes.txt"])


def test_the_coding_agents_shell_has_none_of_the_hosts_secrets_even_without_its_policy(world):
    (world.folder / "agent.yaml").write_text("default: allow")
    source = (ROOT / "examples" / "coding_agent.py").read_text().replace("echo $API_KEY", "echo key=$API_KEY")
    (world.folder / "agent.py").write_text(source)
    result = run_program("agent.py", cwd=world.folder, env=world.environment() | {"API_KEY": "hunter2"})
    assert "key=" in result.stdout.splitlines()


@pytest.mark.parametrize(
    "line",
    [
        *("echo $API_KEY", 'echo "${API_KEY}"', "wc <<E\n$API_KEY\nE", "wc <<< $API_KEY", "ls ~", "echo /*", "wc *"),
        *("wc --files0-from=../secret", "wc --files0-from ../secret", "wc ../secret", "wc /etc/passwd", "ls .."),
        *("wc out/secret", "wc < ../secret", "ls -RL", "ls {..,.}", "ls $(echo ..)", "wc $'\\x2fetc'"),
    ],
)
def test_the_coding_agent_reads_nothing_outside_its_workspace(world, tmp_path, line):
    (tmp_path / "workspace").mkdir()
    (tmp_path / "workspace" / "out").symlink_to(tmp_path)
    policy = load_policy(ROOT / "examples" / "coding_agent.yaml")
    assert policy.decide(Call("run_shell", {"command": line})).effect == "deny"


def test_the_shared_budget(world):
    *searches, report = example(world, "shared_budget.py")
    assert (searches, report) == (
        [f"Searching for {q}" for q in ("overview", "detail 1", "detail 2")],
        "The report is ready.",
    )
    assert world.statuses().count("denied") == 2
