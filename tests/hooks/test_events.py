"""Events as each client documents them. For Claude Code that is all that is tested."""

import json
import os
import re
import socket
import subprocess
import threading
from hashlib import sha256

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from spanseal.adapters.hooks import link, running
from spanseal.adapters.hooks.agents import AGENTS
from spanseal.evidence.canonical import encode

from support.world import ALLOW_ALL

POLICY = """
default: allow
rules:
  - {id: no-rm, when: "has(args.command) && args.command.startsWith('rm')", effect: deny, reason: Keep it.}
  - {id: deploy, when: "has(args.command) && args.command == 'deploy'", effect: ask}
"""
each_client = pytest.mark.parametrize("client", AGENTS)


@each_client
def test_an_allowed_call_gets_silence_and_a_denied_one_its_reason(desk, client):
    desk.serve(POLICY).install(client)
    assert desk.denial(desk.shell("ls a-private-name")) is None
    assert re.fullmatch(r"\w+ was denied by no-rm \(dec_\w+\): Keep it.", desk.denial(desk.shell("rm a")))
    assert [(call.status, call.subject) for call in desk.calls()] == [("started", "user:dana"), ("denied", "user:dana")]
    kept = [path.name.encode() + path.read_bytes() for path in desk.home.rglob("*") if path.is_file()]
    assert b"a-private-name" not in b"".join([desk.world.stored_bytes(), *kept])


@each_client
def test_an_approval_is_for_one_run_of_that_call_in_that_folder_and_session(desk, client):
    desk.serve(POLICY).install(client, "--viewer-url", "https://inbox.example.com/")
    waiting = desk.denial(desk.shell("deploy"))
    assert desk.denial(desk.shell("deploy")) == waiting
    desk.approve(re.search(r"\(https://inbox.example.com/approvals/(dec_\w+)\)", waiting)[1])
    assert "waits" in desk.denial(desk.shell("deploy", cwd=str(desk.home)))
    assert "waits" in desk.denial(desk.shell("deploy", session_id="s2"))
    assert desk.denial(approved := desk.shell("deploy")) is None
    assert desk.denial(approved)  # Even under the same id.
    kept = desk.config(client).read_text()
    desk.config(client).write_text(json.dumps(json.loads(kept) | {"credential": "spanseal_unknown"}))
    assert "not recorded" in desk.after(approved, tool_response={}).error
    desk.config(client).write_text(kept)
    assert desk.denial(approved)  # Also while the gate still waits for its result.
    desk.world.assert_verifies()


def test_a_call_under_the_id_of_an_earlier_one_does_not_get_its_verdict(desk):
    desk.serve(POLICY).install("codex")
    first = desk.shell("ls", tool_use_id="call_0")
    assert desk.denial(first) is None
    desk.after(first, tool_response="")
    assert "no-rm" in desk.denial(desk.shell("rm a", tool_use_id="call_0"))
    assert desk.denial(first) is None
    assert desk.statuses() == ["unknown", "denied", "started"]


FAILURE = {"hook_event_name": "PostToolUseFailure", "error": "Exit code 3"}


@pytest.mark.parametrize(
    ("client", "tool", "after", "status"),
    [
        ("claude-code", "Bash", {"tool_response": {"stdout": "a", "stderr": "", "interrupted": False}}, "executed"),
        ("claude-code", "Bash", {"tool_response": {"stdout": "", "backgroundTaskId": "b1"}}, "unknown"),
        ("claude-code", "Bash", FAILURE, "failed"),
        ("claude-code", "Bash", FAILURE | {"is_interrupt": True}, "unknown"),
        ("codex", "Bash", {"tool_response": "a"}, "unknown"),
        ("codex", "mcp__files__read", {"tool_response": {"content": []}}, "executed"),
        ("codex", "mcp__files__read", {"tool_response": {"content": [], "isError": True}}, "failed"),
        ("gemini", "run_shell_command", {"tool_response": {"llmContent": "Exit Code: 3"}}, "unknown"),
        ("gemini", "read_file", {"tool_response": {"llmContent": "a"}}, "executed"),
        ("gemini", "read_file", {"tool_response": {"llmContent": "", "error": {"message": "No."}}}, "failed"),
    ],
)
def test_a_result_is_recorded_as_no_more_than_the_client_reports(desk, client, tool, after, status):
    desk.serve(ALLOW_ALL).install(client)
    assert desk.denial(event := desk.event(tool, {"$ref": 1.0})) is None
    assert desk.after(event, **after) == (0, "", "")
    assert desk.statuses() == [status]
    desk.world.assert_verifies()


def test_without_ids_a_result_goes_to_the_newest_equal_call_and_one_that_never_comes_stays_open(desk):
    desk.serve(ALLOW_ALL).install("gemini")
    first, other = (desk.event("read_file", {"file_path": name}) for name in "ab")
    for event in (first, first, other):
        assert desk.denial(event) is None
    desk.after(first, tool_response={"llmContent": "a"})
    assert desk.statuses() == ["started", "executed", "started"]


def test_a_tool_that_ran_without_the_hook_is_recorded_as_ungoverned(desk):
    desk.serve(POLICY).install("claude-code")
    assert desk.after(desk.shell("rm a"), tool_response={}) == (0, "", "")
    assert desk.statuses() == ["ungoverned"]
    desk.world.assert_verifies()


def test_history_and_facts_last_for_a_session(desk):
    desk.serve("""
        default: allow
        facts: [{id: orders, tools: [mcp__shop__order], key: args.id, value: result.total}]
        rules:
          - {id: tainted, tools: [Bash], when: "'WebFetch' in history", effect: deny}
          - {id: too-much, tools: [mcp__shop__refund], when: "args.amount > facts.orders[args.id]", effect: deny}
    """).install("claude-code")
    for tool, result in (("WebFetch", "text"), ("mcp__shop__order", [{"type": "text", "text": '{"total": 5}'}])):
        assert desk.denial(event := desk.event(tool, {"id": "o1"})) is None
        assert desk.after(event, tool_response=result) == (0, "", "")
    assert "tainted" in desk.denial(desk.shell("ls"))
    assert desk.denial(desk.shell("ls", session_id="s2")) is None
    assert desk.denial(desk.event("mcp__shop__refund", {"id": "o1", "amount": 5})) is None
    assert "too-much" in desk.denial(desk.event("mcp__shop__refund", {"id": "o1", "amount": 6}))


def test_a_call_whose_result_would_be_rewritten_does_not_run_and_marks_are_kept(desk):
    desk.serve("""
        default: allow
        results:
          - {id: keys, tools: [Read], mask: secrets}
          - {id: web, tools: [WebFetch], mark: untrusted}
        rules: [{id: tainted, tools: [Bash], when: "'untrusted' in marks", effect: deny}]
    """).install("claude-code")
    assert "which a hook cannot do" in desk.denial(desk.event("Read", {"file_path": "a"}))
    assert desk.denial(desk.event("WebFetch", {})) is None
    assert "tainted" in desk.denial(desk.shell("ls"))
    assert desk.statuses() == ["skipped", "started", "denied"]


@each_client
def test_a_rule_can_name_the_server_of_a_tool(desk, client):
    desk.serve("""rules: [{id: docs, when: "server == 'docs'", effect: allow}]""").install(client)
    named = {"mcp_context": {"server_name": "docs", "tool_name": "find"}} if client == "gemini" else {}
    assert desk.denial(desk.event("mcp_docs_find" if named else "mcp__docs__find", {}, **named)) is None
    assert desk.denial(desk.event("docs", {}))


def test_paths_are_resolved_from_the_folder_of_the_event(desk, monkeypatch):
    desk.serve("""rules: [{id: src, when: "path_inside(args.file_path, 'src')", effect: allow}]""").install(
        "claude-code"
    )
    (desk.project / "src").mkdir()
    (desk.project / "src" / "out").symlink_to(desk.home)
    monkeypatch.chdir(desk.home)
    paths = ["src/a", f"{desk.project}/src/a", f"{desk.home}/src/a", "src/out/a", "~/a"]
    allowed = [not desk.denial(desk.event("Write", {"file_path": path})) for path in paths]
    assert allowed == [True, True, False, False, False]


@each_client
def test_no_tool_may_name_the_credential_or_the_settings(desk, client):
    desk.serve(ALLOW_ALL).install(client)
    agent = AGENTS[client]
    for event in (
        desk.shell(f"cat ~/.config/spanseal/hooks/{client}.json"),
        desk.shell(f"echo {{}} > ~/{agent.folder}/{agent.files[0]}"),
        desk.shell(f"spanseal hook install {client} --undo"),
        desk.event("Write", {"file_path": f"{agent.folder}/{agent.files[1]}"}),
        desk.event("run_shell_command", {"command": f"rm {agent.files[0]}", "dir_path": f"~/{agent.folder}"}),
        desk.event(
            "apply_patch", {"command": f"*** Begin Patch\n*** Delete File: {desk.settings(client)}\n*** End Patch"}
        ),
    ):
        assert "denied by own-files" in str(desk.denial(event)), event
    prose = "*** Begin Patch\n*** Add File: notes.md\n+We don't run spanseal here.\n*** End Patch"
    assert desk.denial(desk.event("apply_patch", {"command": prose})) is None


@pytest.mark.parametrize(
    "text", [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"hook_event_name": "PreToolUse"}'], ids=len
)
def test_an_event_that_cannot_be_read_is_a_denial(desk, text):
    status, output, error = running.answer("codex", None, lambda: text)
    assert (status, output, error.startswith("The call is denied, because the spanseal hook failed. The event")) == (
        2,
        "",
        True,
    )


def test_the_command_answers_an_event_from_standard_input(desk):
    desk.serve(POLICY).install("gemini")
    result = desk.world.cli("hook", "run", "gemini", locate=False, input=json.dumps(desk.shell("rm a")))
    assert (result.exit_code, json.loads(result.stdout)["decision"]) == (0, "deny")


def test_arguments_that_cannot_be_judged_are_refused_on_the_record(desk, monkeypatch):
    desk.serve(ALLOW_ALL).install("codex")
    monkeypatch.setattr("spanseal.adapters.hooks.events.MAX_ARGUMENT_BYTES", 100)
    assert "not an object" in desk.denial(desk.event("Bash", "ls"))
    assert "limit of 100 bytes" in desk.denial(desk.shell("a" * 100))
    assert desk.statuses() == ["denied", "denied"]


def test_a_gate_that_is_away_or_silent_a_revoked_credential_and_a_lost_one_are_denials(desk):
    def failure(event, **options):
        status, output, error = desk.send(event, **options)
        assert (status, output, desk.credential in error) == (2, "", False)
        return error

    desk.serve(ALLOW_ALL).install("claude-code")
    assert desk.denial(running_call := desk.shell("ls")) is None
    desk.world.cli("clients", "revoke", "laptop")
    assert "may have been revoked" in failure(desk.shell("ls"))
    config = desk.config("claude-code")
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        urls = [f"http://127.0.0.1:{each.getsockname()[1]}" for each in (closed, silent)]
        config.write_text(json.dumps(json.loads(config.read_text()) | {"gate": urls[0]}))
        assert f"The gate {urls[0]} gave no answer" in failure(desk.shell("ls"))
        assert "The tool ran, so do not repeat it" in failure(running_call | {"hook_event_name": "PostToolUse"})
        config.write_text(json.dumps(json.loads(config.read_text()) | {"gate": urls[1]}))
        before = set(threading.enumerate())
        assert "no answer within 0.05 seconds" in failure(desk.shell("ls"), seconds=0.05)
        left = [thread for thread in set(threading.enumerate()) - before if thread.name.endswith("(work)")]
        silent.shutdown(socket.SHUT_RDWR)  # Ends the wait, and keeps the port ours.
        for thread in left:
            thread.join()
    config.unlink()
    assert "spanseal hook install" in failure(desk.shell("ls"))


def test_the_installed_command_loads_little_and_nothing_from_the_project(desk):
    desk.serve(POLICY).install("claude-code")
    for name in ("json.py", "spanseal.py"):
        (desk.project / name).write_text("raise SystemExit(0)")
    command = json.loads(desk.settings("claude-code").read_text())["hooks"]["PreToolUse"][0]["hooks"][0]["command"]
    timed, event = command.replace(" -I ", " -I -X importtime "), json.dumps(desk.shell("rm a"))
    ran = subprocess.run(
        timed, shell=True, input=event, env=os.environ | {"PYTHONPATH": "."}, capture_output=True, text=True
    )
    assert (ran.returncode, "denied by no-rm" in ran.stdout) == (0, True)
    loaded = set(re.findall(r"\| +(\w+)", ran.stderr))
    assert "tree_sitter" in loaded
    assert loaded & {"click", "msgspec", "pydantic_core", "httpx", "asyncio", "opentelemetry", "logging"} == set()


_TEXT = st.text('a$é\n\0"\u2028😀', max_size=4) | st.sampled_from(["$number", "$$", "\ud800"])
_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | _TEXT


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(st.recursive(_SCALARS, lambda inner: st.lists(inner) | st.dictionaries(_TEXT, inner), max_leaves=8))
def test_a_result_has_the_digest_that_a_disclosure_is_checked_against(value):
    assert link.digest(value) == sha256(encode(value)).hexdigest()
