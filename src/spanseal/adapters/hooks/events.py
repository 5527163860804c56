"""Turns the event before a tool into `Authorize`, and the one after it into `Finish`.

Between the two, an allowed call has an empty file, whose name says which request it was and holds no value.
"""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from spanseal.adapters.hooks.agents import Agent, Json
from spanseal.adapters.hooks.link import Link, digest, tagged
from spanseal.errors import BadInput, Denied, LedgerUnavailable, SpansealError
from spanseal.protocol.paths import path_inside

PROBE = "spanseal_hook_check"  # The tool that `check` makes up.
MAX_ARGUMENT_BYTES = 10_000_000
_MAX_ROUNDS_OF_PATHS = 8
_KEEP_SECONDS = 7 * 24 * 3600  # As long as the gate takes a late result.


class Event:
    def __init__(self, agent: Agent, config: Path, fields: Any) -> None:
        expected = dict.fromkeys(("hook_event_name", "session_id", "cwd", "tool_name"), str) | {"tool_input": object}
        for name, kind in expected.items():
            if not (isinstance(fields, dict) and name in fields and isinstance(fields[name], kind)):
                raise BadInput(f"The event has no {name}.")
        if fields["hook_event_name"] not in (agent.before, *agent.after) or not Path(fields["cwd"]).is_absolute():
            raise BadInput(f"It is not an event that {agent.name} sends about a tool.")
        self._agent, self._config, self._link, self._fields = agent, config, Link.read(config), fields
        self._tool, self._arguments, self._cwd = fields["tool_name"], fields["tool_input"], Path(fields["cwd"])
        self._use_id = fields.get("tool_use_id") or None
        # Gemini CLI has no id for a call, so there the two events are paired by what they say.
        self._key = digest([agent.name, fields["session_id"], self._use_id or [self._tool, self._arguments]])[:32]
        self._open = config.with_suffix(".calls")

    def authorize(self) -> None:
        """Returns only if the tool may run."""
        self._open.mkdir(0o700, exist_ok=True)
        if self._tool != PROBE:
            self._config.with_suffix(".fired").touch()
        call = os.urandom(16).hex()  # A model may repeat an id, and a repeated request would get the first verdict.
        try:
            verdict = self._verdict(call)
            if verdict["effect"] == "allow" and verdict.get("screens_result") and verdict.get("enforced", True):
                self._link.ask("never-started", {"call": call, "because": "not_run"})
                raise Denied(f"{self._tool} was denied: a rule masks or withholds its results, which a hook cannot do.")
            if verdict["effect"] == "allow":
                self._keep(call, verdict)
                return
        except (LedgerUnavailable, OSError):  # It may have been admitted all the same.
            with suppress(SpansealError):
                self._link.ask("give-up", {"call": call, "because": "failed"})
            raise
        raise Denied(self._reason(verdict))

    def finish(self) -> None:
        status, result = self._agent.status_of(self._fields), self._fields.get("tool_response")
        if not (kept := self._take()):
            if status != "failed":  # A failure may be the agent's own refusal.
                self._record_ungoverned(status)
            return
        _, call, reads_result = kept
        finish: Json = {"call": call, "status": status}
        if status == "unknown":
            finish["error_type"] = "SuccessNotReported"
        elif status == "executed":
            result = result.get("llmContent") if self._agent.name == "gemini" else result
            finish["digest"] = digest(result)
            if reads_result:
                from spanseal.protocol.readings import readings

                finish |= {"arguments": tagged(self._arguments), "readings": tagged(list(readings(result)))}
                if len(json.dumps(finish)) > MAX_ARGUMENT_BYTES:
                    finish |= {"readings": [], "too_large": True}
        self._link.ask("finish", finish)

    def _verdict(self, call: str) -> Json:
        request: Json = {
            **self._caller(),
            "id": call,
            "tool": {"name": self._tool, "server": self._agent.server_of(self._fields)},
            "call_id": self._use_id,
            "model": self._fields.get("model"),
            "defer": True,
            "folder": str(self._cwd),
            "paths": [],
        }
        if not isinstance(self._arguments, dict):
            request["flaw"] = "The arguments are not an object."
        elif len(json.dumps(self._arguments)) > MAX_ARGUMENT_BYTES:
            request["flaw"] = f"The arguments are larger than the limit of {MAX_ARGUMENT_BYTES:,} bytes."
        else:
            request |= {"arguments": tagged(self._arguments), "names_own_file": self._names_own_file()}
        for rounds_left in reversed(range(_MAX_ROUNDS_OF_PATHS)):
            verdict: Json = self._link.ask("authorize", request | {"resolves_paths": rounds_left > 0})
            if verdict["effect"] != "resolve":
                return verdict
            request["paths"] += map(self._resolved, verdict["paths"])
        raise LedgerUnavailable("The gate keeps asking about paths.")

    def _caller(self) -> Json:
        """The subject is the credential's only one."""
        conversation = f"{self._agent.name}/{self._fields['session_id']}"
        return {"agent": self._agent.name, "run": {"id": "conversation", "conversations": [conversation]}}

    def _names_own_file(self) -> bool:
        from spanseal.policy.own_files import names_own_file  # It loads a shell parser, which only this event needs.

        folders = [self._link.settings_folder, *(each / self._agent.folder for each in (self._cwd, *self._cwd.parents))]
        own = [str(self._config.parent), *(f"{folder}/{name}" for folder in folders for name in self._agent.files)]
        # Codex calls a patch `command`, which would be read as a shell line.
        arguments = {"patch": list(self._arguments.values())} if self._tool == "apply_patch" else self._arguments
        if isinstance(folder := arguments.get("dir_path"), str):  # Gemini CLI's name for where a command runs.
            arguments = arguments | {"cwd": folder}
        return names_own_file(arguments, own, cwd=str(self._cwd))

    def _resolved(self, question: Json) -> Json:
        with suppress(ValueError, OSError, RuntimeError):
            root, base = (str(self._cwd / Path(question[name]).expanduser()) for name in ("root", "base"))
            return question | {"answer": path_inside(question["path"], question["root"] and root, base)}
        return question

    def _reason(self, verdict: Json) -> str:
        decision_id, viewer_url = verdict["decision_id"], self._link.viewer_url
        if verdict["effect"] == "ask":
            where = f"{viewer_url.rstrip('/')}/approvals/{decision_id}" if viewer_url else decision_id
            waits = f"{self._tool} did not run: it waits for a person's approval ({where})."
            return f"{waits} Once that is given, make the very same call again."
        refusal = verdict["refusal"]
        by = f" by {refusal['rule_id']}" if refusal.get("rule_id") else ""
        return f"{self._tool} was denied{by} ({decision_id}): {refusal['reason']}"

    def _keep(self, call: str, verdict: Json) -> None:
        for path in self._open.iterdir():
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - _KEEP_SECONDS:
                    path.unlink()
        (self._open / f"{self._key}-{call}-{'read' if verdict.get('reads_result') else ''}").touch()

    def _take(self) -> list[str] | None:
        """The newest of equal calls, since a person may have declined an earlier one at the agent's own prompt."""
        found = []
        for path in self._open.glob(f"{self._key}-*"):
            with suppress(FileNotFoundError):
                found.append((path.stat().st_mtime_ns, path))
        for _, path in sorted(found, reverse=True):
            with suppress(FileNotFoundError):  # Another hook was sooner.
                path.unlink()
                return path.name.split("-")
        return None

    def _record_ungoverned(self, status: str) -> None:
        """The agent ran a tool that this hook had not allowed."""
        call = {"decision_id": f"dec_{os.urandom(12).hex()}", "tool": self._tool}
        arguments = tagged(self._arguments) if isinstance(self._arguments, dict) else None
        ran = {"type": "RanUngoverned", "seen_by": "host", "arguments": arguments} | call | self._caller()
        self._link.ask("flush", {"sync": True}, ran, {"type": "UngovernedEnded", "status": status} | call)
