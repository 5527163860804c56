"""What commands say to do next."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from programs.one_call import one_call

from spanseal.cli.main import main
from spanseal.extras import install_command

from support.backends import running
from support.conversations import LINE
from support.core import declare
from support.pages import words
from support.traces import support_chat
from support.world import ALLOW_ALL, run_program


def test_the_demos_steps_run_as_printed_with_nothing_on_the_path(world, monkeypatch):
    monkeypatch.setenv("PATH", "")
    ledger = world.folder / "my evidence.db"
    flags = ["--ledger", ledger, "--keys", "kept apart", "--spans", "my spans.json"]
    said = run_program("-m", "spanseal", "demo", *flags, cwd=None).stdout
    *commands, serve = said.partition("Next, try:\n")[2].splitlines()
    subprocess.run(" && ".join(commands), shell=True, env=world.environment(), check=True)

    assert len(commands) == 4
    environment = world.environment() | {"SPANSEAL_VIEWER_TOKEN": "", "BROWSER": "/bin/echo Opened %s"}
    with running([*shlex.split(serve), "--port=0"], env=environment, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith("Serving")
        *notices, opened = (process.stdout.readline() for _ in range(4))
        assert "SPANSEAL_VIEWER_TOKEN is empty, so anyone" in notices[-1]
        assert "refund 6 days left For Bob" in words(httpx.get(opened.removeprefix("Opened").strip()))


def test_a_missing_extra_comes_with_the_command_that_adds_it(world, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    line = install_command("viewer")
    *_, requirement = shlex.split(line)
    assert (sys.executable in line, requirement.startswith("uvicorn>=")) == (True, True)
    assert f"\n  {line}\n" in world.cli("demo").stdout
    assert world.cli("serve", "--port", 0).stderr.endswith(f"Add it with: {line}\n")
    monkeypatch.setitem(sys.modules, "spanseal.ledger.postgres", None)
    said = world.cli("log", "--ledger", "postgresql://127.0.0.1:1/none", locate=False).stderr
    assert said.endswith(f"Add it with: {install_command('postgres')}\n")
    assert re.fullmatch(r'uvloop>=[\d.]+; sys_platform != "win32"', shlex.split(install_command("mcp"))[-1])


@pytest.mark.parametrize("line", ["gate --policy p.yaml --port 0", "mcp --name n --policy p.yaml --listen 0 cat"])
def test_the_viewers_extra_is_not_taken_for_a_servers(world, monkeypatch, line):
    monkeypatch.setitem(sys.modules, "httptools", None)
    result = world.cli(*line.split(), locate=False)
    assert (result.exit_code, result.stderr.endswith(f"{install_command(line.split()[0])}\n")) == (2, True)


@pytest.mark.parametrize(("flags", "status"), [((), 2), (("--any-signer",), 0), (("--key-id", "ed25519:0"), 1)])
async def test_show_answers_a_script_as_verify_does_when_there_is_no_keys_folder(world, flags, status):
    refund, _ = await support_chat(world)
    world.close()
    for path in world.keys.iterdir():
        path.unlink()
    shown, verified = (world.cli_json(command, refund.decision_id, *flags) for command in ("show", "verify"))
    assert [shown["verification"][key] for key in ("valid", "result")] == [verified["valid"], verified["result"]]
    assert world.cli("show", refund.decision_id, "--json", *flags).exit_code == status
    assert ("signer was not checked" in world.cli("show", refund.decision_id, *flags).output) == (not flags)


@pytest.mark.parametrize("flags", ["--host 127.0.0.1", "--tls-cert c.pem --tls-key k.pem"])
def test_the_gateway_refuses_options_for_http_on_stdio(world, flags):
    result = world.cli(*f"mcp --name n --policy p.yaml {flags} cat".split(), locate=False)
    assert (result.exit_code, "Give --listen too" in result.stderr) == (2, True)


@pytest.mark.parametrize("output", ["a closed pipe", "a full disk"])
async def test_output_that_cannot_be_written_is_not_blamed_on_the_ledger(world, output):
    await one_call(world.bridge(ALLOW_ALL))
    world.flush()
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "spanseal", "log", "--json", "--ledger", world.ledger]
        ended = subprocess.run(command, stdout=pipe if "pipe" in output else full, stderr=subprocess.PIPE, text=True)
    assert (ended.returncode != 0, "ledger" in ended.stderr, "Traceback" in ended.stderr) == (True, False, False)
    assert ("No space left" in ended.stderr) == ("disk" in output)


def test_the_help_groups_the_commands_and_cuts_no_summary_short(world):
    said = world.cli("--help", locate=False).output.partition("Show this message and exit.")[2]
    groups = [re.findall(r"(?m)^  (\w+) ", group) for group in said.strip().split("\n\n")]
    assert [name for group in groups for name in group] == main.list_commands(None)
    assert (max(map(len, groups)) <= 7, "..." in said) == (True, False)


@pytest.mark.parametrize(
    ("line", "step"),
    [
        ("verfy", "Did you mean 'verify'?"),
        ("Report", "Did you mean 'report'?"),
        ("help", "--help' for help"),
        ("--ledger my.db log", "spanseal log --ledger ..."),
        ("--colour", "--help' for help"),
    ],
)
def test_a_mistyped_line_says_what_to_type(world, line, step):
    result = world.cli(*line.split(), locate=False)
    assert (result.exit_code, step in result.output) == (2, True), result.output


async def test_not_even_force_writes_over_the_ledger_or_its_keys(world):
    await one_call(world.bridge(ALLOW_ALL))
    world.flush()
    decision_id = world.decisions()[0].decision_id
    (link := Path("link.zip")).symlink_to(world.ledger)
    for command in (["export", decision_id], ["export", "--since", "1h"], ["report", "--csv"]):
        for path in (world.ledger, f"{world.ledger}-wal", link, *world.keys.iterdir()):
            result = world.cli(*command, "-o", path, "--force")
            assert (result.exit_code, "Name another file" in result.output) == (2, True), path
    assert world.cli("verify").exit_code == 0


def test_the_demo_names_the_halt_that_would_stop_its_calls(world):
    world.bridge()
    halt_id = world.cli_json("halt", "--tool", "refund", "--reason", "Trying it out")["decision_id"]
    result = world.cli("demo")
    assert (result.exit_code, halt_id in result.stderr, world.decisions()) == (2, True, [])


@pytest.mark.parametrize("command", ["halt", "status", "replay"])
def test_a_printed_step_stays_on_the_ledger_that_was_named(world, command):
    world.bridge()
    if command == "replay":
        Path("past.jsonl").write_text(LINE)
        said = world.cli("replay", "past.jsonl", "--policy", world.policy(ALLOW_ALL)).stdout
    else:
        said = world.cli("halt", "--reason", "Fraud").stdout
        said = said if command == "halt" else world.cli("status").stdout
    result = world.cli(*shlex.split(re.search(r"To [a-z ]+: .*?spanseal'? ((halt|log) .*)", said)[1]), locate=False)
    assert (result.exit_code, "dec_" in result.stdout) == (0, True), result.output


def test_a_hosts_waiting_decision_is_not_said_to_have_been_erased(world):
    result = world.cli("approvals", "show", declare(world.bridge(None), "human_approval_required")["decision_id"])
    assert (result.exit_code, "from start_decision" in result.stderr) == (2, True)
