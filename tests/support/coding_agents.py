"""A developer's new, empty home and project folder, with a gate service and the hook."""

import json
import site
import sys
import sysconfig
from itertools import count
from pathlib import Path

from spanseal.adapters.hooks import running
from spanseal.adapters.hooks.agents import AGENTS

from support.service import Served
from support.world import ROOT

READY_POLICY = ROOT / "examples" / "coding_hooks.yaml"
SHELL = {"codex": "Bash", "gemini": "run_shell_command", "claude-code": "Bash"}
_ids = count()


def python_for_this_source(folder):
    """A hook ignores PYTHONPATH, so this is an environment in which this checkout is what is installed."""
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    packages.mkdir(parents=True)
    (packages / "spanseal.pth").write_text("\n".join([str(ROOT / "src"), *site.getsitepackages()]))
    home = Path(sys.executable).resolve().parent
    (folder / "pyvenv.cfg").write_text(f"home = {home}\ninclude-system-site-packages = false\n")
    (folder / "bin").mkdir()
    (folder / "bin" / "python").symlink_to(Path(sys.executable).resolve())
    return str(folder / "bin" / "python")


class Desk:
    def __init__(self, world, folder):
        self.world, self.home, self.project = world, folder / "dana's home", folder / "project"
        self.home.mkdir()
        self.project.mkdir()
        self.python = python_for_this_source(folder / "python")
        places = {"HOME": "", "GEMINI_CLI_HOME": "", "XDG_CONFIG_HOME": ".config"}
        places |= {"CODEX_HOME": ".codex", "CLAUDE_CONFIG_DIR": ".claude"}
        places |= {f"GEMINI_CLI_SYSTEM_{kind}_PATH": "none.json" for kind in ("SETTINGS", "DEFAULTS")}
        self.variables = {name: str(self.home / place) for name, place in places.items()}

    def serve(self, policy=READY_POLICY):
        self.gate = Served(self.world, policy)
        self.credential = self.gate.credential("laptop", "--subjects", "user:dana")
        return self

    def hook(self, *arguments, credential=None):
        return self.world.cli("hook", *arguments, locate=False, input=credential or getattr(self, "credential", ""))

    def install(self, client, *options):
        result = self.hook("install", client, "--gate", self.gate.url, *options)
        assert result.exit_code == 0, result.output
        self.client = client
        return self

    def settings(self, client):
        return self.home / AGENTS[client].folder / AGENTS[client].files[0]

    def config(self, client):
        return self.home / ".config" / "spanseal" / "hooks" / f"{client}.json"

    def event(self, tool, arguments, **fields):
        """With the fields that the client documents."""
        event = {"session_id": "s1", "transcript_path": None, "cwd": str(self.project), "tool_name": tool}
        event |= {"hook_event_name": AGENTS[self.client].before, "tool_input": arguments}
        return event | ({} if self.client == "gemini" else {"tool_use_id": f"toolu_{next(_ids)}"}) | fields

    def shell(self, line, **fields):
        return self.event(SHELL[self.client], {"command": line}, **fields)

    def send(self, event, **options):
        return running.answer(self.client, None, lambda: json.dumps(event).encode(), **options)

    def after(self, event, **fields):
        return self.send(event | {"hook_event_name": AGENTS[self.client].after[0]} | fields)

    def denial(self, event):
        """The reason that the model gets, or None if the hook says nothing."""
        status, output, error = self.send(event)
        assert (status, error) == (0, "")
        if not output:
            return None
        if self.client == "gemini":
            assert json.loads(output)["decision"] == "deny"
            return json.loads(output)["reason"]
        answer = json.loads(output)["hookSpecificOutput"]
        assert (answer["hookEventName"], answer["permissionDecision"]) == ("PreToolUse", "deny")
        return answer["permissionDecisionReason"]

    def calls(self):
        """Without those that `install` and `check` make up."""
        return [entry for entry in self.world.decisions() if entry.tool != "spanseal_hook_check"]

    def statuses(self):
        return [entry.status for entry in self.calls()]

    def approve(self, decision_id):
        result = self.world.cli("approvals", "approve", decision_id, "--reviewer", "user:lee")
        assert result.exit_code == 0, result.output
