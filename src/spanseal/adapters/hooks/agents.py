"""What differs between the coding agents: their settings, their events and how they are told no."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

Json = dict[str, Any]

DEADLINE_SECONDS = 20  # The hook's own. It must answer before the agent gives up on it, which may let the tool run.
_TIMEOUT_SECONDS = 3 * DEADLINE_SECONDS


class Agent(NamedTuple):
    name: str
    folder: str  # Of its settings, in the home folder and in a project.
    variable: str  # The environment variable that moves the first of those.
    files: tuple[str, ...]  # Those that can change or switch off a hook. The first gets ours.
    before: str
    after: tuple[str, ...]
    options: Json
    status_of: Callable[[Json], str]  # No more than the event shows.

    def settings_folder(self) -> Path:
        if moved := os.environ.get(self.variable):
            return Path(moved, self.folder if self.name == "gemini" else "").absolute()
        return Path.home() / self.folder

    def denial(self, reason: str) -> Json:
        """There is no answer for an allowed call: "allow" would skip the agent's own prompt, or count as a failure."""
        if self.name == "gemini":
            return {"decision": "deny", "reason": reason}
        answer = {"hookEventName": self.before, "permissionDecision": "deny", "permissionDecisionReason": reason}
        return {"hookSpecificOutput": answer}

    def server_of(self, event: Json) -> str | None:
        if self.name == "gemini":
            return event["mcp_context"]["server_name"] if event.get("mcp_context") else None
        return event["tool_name"].split("__")[1] if event["tool_name"].startswith("mcp__") else None


def _in_codex(event: Json) -> str:
    """Its own tools give only their output, whether or not they failed."""
    result = event.get("tool_response")
    if not (event["tool_name"].startswith("mcp__") and isinstance(result, dict)):
        return "unknown"
    return "failed" if result.get("isError") else "executed"


def _in_gemini(event: Json) -> str:
    """A shell command that fails is no error to it."""
    if event["tool_response"].get("error"):
        return "failed"
    return "unknown" if event["tool_name"] == "run_shell_command" else "executed"


def _in_claude_code(event: Json) -> str:
    if event["hook_event_name"] == "PostToolUseFailure":
        return "unknown" if event.get("is_interrupt") else "failed"
    parts = (part for part in (event["tool_input"], event.get("tool_response")) if isinstance(part, dict))
    unfinished = any(
        part.get(key) for part in parts for key in ("run_in_background", "backgroundTaskId", "interrupted")
    )
    return "unknown" if unfinished else "executed"


AGENTS = {
    agent.name: agent
    for agent in (
        Agent(
            name="codex",
            folder=".codex",
            variable="CODEX_HOME",
            files=("hooks.json", "config.toml"),
            before="PreToolUse",
            after=("PostToolUse",),
            options={"timeout": _TIMEOUT_SECONDS, "onFailure": "block"},
            status_of=_in_codex,
        ),
        Agent(
            name="gemini",
            folder=".gemini",
            variable="GEMINI_CLI_HOME",
            files=("settings.json", "trustedFolders.json"),
            before="BeforeTool",
            after=("AfterTool",),
            options={"timeout": _TIMEOUT_SECONDS * 1000, "name": "spanseal"},
            status_of=_in_gemini,
        ),
        Agent(
            name="claude-code",
            folder=".claude",
            variable="CLAUDE_CONFIG_DIR",
            files=("settings.json", "settings.local.json"),
            before="PreToolUse",
            after=("PostToolUse", "PostToolUseFailure"),
            options={"timeout": _TIMEOUT_SECONDS, "onFailure": "block"},
            status_of=_in_claude_code,
        ),
    )
}
