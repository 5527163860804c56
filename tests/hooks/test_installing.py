import json

import pytest

from spanseal.adapters.hooks.agents import AGENTS

from support.manual import blocks, commands
from support.world import ALLOW_ALL

THEIRS = {"matcher": "Bash", "hooks": [{"type": "command", "command": "./lint"}]}


def put(path, text, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding=encoding)
    return path


def test_the_settings_keep_their_indent_and_line_ends(desk):
    desk.serve(ALLOW_ALL)
    for text in ('{\n    "ui": {\n        "theme": "dark"\n    }\n}\n', '{\r\n\t"theme": "dark"\r\n}\r\n'):
        path = put(desk.settings("gemini"), text)
        desk.install("gemini")
        assert path.read_bytes() != text.encode()
        assert desk.hook("install", "gemini", "--undo").exit_code == 0
        assert path.read_bytes() == text.encode()


@pytest.mark.parametrize("client", AGENTS)
def test_it_keeps_the_other_settings_can_be_repeated_and_can_be_undone(desk, client):
    agent = AGENTS[client]
    before = {"theme": "süß", "hooks": {agent.before: [THEIRS], "SessionStart": []}}
    path = put(desk.settings(client), json.dumps(before))
    desk.serve(ALLOW_ALL).install(client).install(client)
    after = json.loads(path.read_text())
    theirs, ours = after["hooks"][agent.before]
    assert (after["theme"], theirs, [after["hooks"][event] for event in agent.after]) == (
        "süß",
        THEIRS,
        [[ours]] * len(agent.after),
    )
    assert ours["hooks"][0].get("onFailure") == (None if client == "gemini" else "block")
    assert desk.credential not in path.read_text()
    assert desk.config(client).stat().st_mode & 0o777 == 0o600
    assert desk.denial(desk.shell("ls")) is None

    assert desk.hook("install", client, "--undo").exit_code == 0
    assert json.loads(path.read_text()) == before
    assert [each for each in desk.home.rglob("*") if each.is_file()] == [path]
    assert list(desk.project.iterdir()) == []


@pytest.mark.parametrize(("text", "encoding"), [("", "utf-8"), ("{\r\n}\r\n", "utf-8-sig"), ("{}", "utf-16")])
def test_settings_as_editors_save_them_behind_a_link_are_written_through(desk, text, encoding):
    real = put(desk.home / "dotfiles" / "gemini.json", text, encoding)
    desk.settings("gemini").parent.mkdir()
    desk.settings("gemini").symlink_to(real)
    desk.serve(ALLOW_ALL).install("gemini")
    assert list(json.loads(real.read_text())["hooks"]) == ["BeforeTool", "AfterTool"]


def test_undo_finds_the_settings_without_the_variable_that_had_moved_them(desk, monkeypatch):
    monkeypatch.setenv("CODEX_HOME", str(desk.home / "work"))
    desk.serve(ALLOW_ALL).install("codex")
    monkeypatch.delenv("CODEX_HOME")
    assert desk.hook("install", "codex", "--undo").exit_code == 0
    assert [path for path in desk.home.rglob("*") if path.is_file()] == []


def test_settings_that_cannot_be_rewritten_whole_are_left_alone(desk):
    desk.serve(ALLOW_ALL)
    for text, cause in {
        '{\n// Mine.\n"a": 1}': "it has comments",
        '{"a": 1,}': "line 1 column",
        '{"a": 1, "a": 2}': "the same key twice",
        "[]": "not an object",
        '{"hooks": {"BeforeTool": {}}}': "its BeforeTool is not a list",
    }.items():
        path = put(desk.settings("gemini"), text)
        result = desk.hook("install", "gemini", "--gate", desk.gate.url)
        assert (result.exit_code, cause in result.output, path.read_text()) == (2, True, text), result.output
    assert not desk.config("gemini").exists()


def test_nothing_is_installed_with_a_credential_that_is_unfit(desk):
    desk.serve(ALLOW_ALL)
    for credential, cause in (
        ("spanseal_unknown", "does not accept"),
        (desk.gate.credential("anyone"), "exactly one subject"),
        (desk.gate.credential("users", "--subjects", "user:*"), "exactly one subject"),
        (desk.gate.credential("other", "--subjects", "user:a", "--agents", "gemini"), "allows the agent codex"),
        (desk.gate.credential("host", "--subjects", "user:a", "--role", "host"), "could answer approvals"),
    ):
        result = desk.hook("install", "codex", "--gate", desk.gate.url, credential=credential)
        assert (result.exit_code, cause in result.output) == (2, True), result.output
    in_the_clear = desk.gate.url.replace("http:", "ftp:")
    assert "must be an https:// URL" in desk.hook("install", "codex", "--gate", in_the_clear).output
    assert list(desk.home.iterdir()) == []


def test_check_passes_only_once_the_client_has_run_a_hook_that_works_and_is_switched_on(desk):
    def problem():
        result = desk.hook("check", "claude-code", "--json")
        assert result.exit_code == 1
        return json.loads(result.stdout)["problems"][0]

    assert "lacks the hook for PreToolUse" in problem()
    desk.serve(ALLOW_ALL).install("claude-code")
    assert "has not run it since it was installed" in problem()
    desk.denial(desk.shell("ls"))
    checked = json.loads(desk.hook("check", "claude-code", "--json").stdout)
    assert (checked["ok"], checked["decision_id"]) == (True, desk.world.decisions(status="denied")[-1].decision_id)

    switch = put(desk.project / ".claude" / "settings.local.json", '{"disableAllHooks": true}')
    assert problem() == f"{switch} switches hooks off."
    switch.unlink()
    desk.world.cli("clients", "revoke", "laptop")
    assert "revoked" in problem()
    path = desk.settings("claude-code")
    path.write_text(path.read_text().replace('"block"', '"continue"'))
    assert "it was changed" in problem()


def test_the_manual_installs_and_undoes_it(desk):
    desk.serve(ALLOW_ALL)
    add, _, install, check, undo = commands(
        "".join(blocks("coding-agents", "sh")), {"https://gate.example.com": desk.gate.url}
    )
    credential = desk.world.cli(*add).stdout
    assert desk.hook(*install[1:], credential=credential).exit_code == 0
    assert "trust the hook in /hooks" in desk.hook(*check[1:]).output
    assert desk.hook(*undo[1:]).exit_code == 0
    assert [path for path in desk.home.rglob("*") if path.is_file()] == []
