"""One measurement of a coding agent's hook, in an empty home and on a real gate: hooks.py NAME FOLDER."""

import json
import os
import re
import resource
import statistics
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import tree_sitter_bash
from tree_sitter import Language, Parser

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))

from support.coding_agents import READY_POLICY, Desk  # noqa: E402
from support.service import Process  # noqa: E402
from support.world import World  # noqa: E402


@contextmanager
def installed(folder):
    with closing(World(folder)) as world:
        desk = Desk(world, folder)
        os.environ.update(desk.variables)
        desk.credential = world.cli_json("clients", "add", "laptop", "--subjects", "user:dana")["credential"]
        with Process(world, READY_POLICY.read_text()) as desk.gate:
            sys.executable = desk.python
            yield desk.install("claude-code")


def start(folder):
    """Elapsed and processor seconds: before a tool, after it, and for a bare HTTP client that only starts."""

    def clocks():
        return time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    def seconds(command, event):
        began = clocks()
        ran = subprocess.run(command, shell=True, input=json.dumps(event), capture_output=True, text=True, check=True)
        assert not ran.stdout, ran.stdout
        return [now - then for now, then in zip(clocks(), began, strict=True)]

    with installed(folder) as desk:
        hook = json.loads(desk.settings(desk.client).read_text())["hooks"]["PreToolUse"][0]["hooks"][0]["command"]
        bare = f'"{desk.python}" -I -c "import http.client, json" || exit 2'
        rounds = []
        for _ in range(40):
            before = desk.shell("git status --short && pytest -q | tail -5")
            after = before | {"hook_event_name": "PostToolUse", "tool_response": {"stdout": "ok\n" * 100}}
            rounds.append([*seconds(hook, before), *seconds(hook, after), *seconds(bare, {})])
        assert set(desk.statuses()) == {"executed"}
    return list(map(statistics.median, zip(*rounds, strict=True)))


def false_blocks(folder):
    """For this project's Makefile and CI script: how many commands each has, and those that are stopped."""
    targets = re.search(r"(?m)^\.PHONY:(.*)", (ROOT / "Makefile").read_text())[1].split()
    recipes = subprocess.check_output(
        ["make", "--dry-run", "--always-make", "--no-print-directory", *targets], cwd=ROOT
    )
    results = {}
    with installed(folder) as desk:
        for name, script in {"Makefile": recipes, ".ci/run": (ROOT / ".ci" / "run").read_bytes()}.items():
            nodes = Parser(Language(tree_sitter_bash.language())).parse(script).root_node.named_children
            lines = {node.text.decode() for node in nodes if node.type != "comment"}
            results[name] = len(lines), {line: why for line in sorted(lines) if (why := desk.denial(desk.shell(line)))}
    return results


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]).absolute())))
