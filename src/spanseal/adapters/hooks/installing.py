"""Puts the hook into an agent's settings for this user, takes it out again, and checks it."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from spanseal.adapters.hooks.agents import DEADLINE_SECONDS, Agent, Json
from spanseal.adapters.hooks.events import PROBE
from spanseal.adapters.hooks.link import Link, default_path
from spanseal.client.line import Line
from spanseal.errors import BadInput, Denied, Invalid
from spanseal.evidence.canonical import without_repeats
from spanseal.files import whole_file

MAX_SETTINGS_BYTES = 1_000_000
_OURS = " -m spanseal hook run "


def install(agent: Agent, gate: str, credential: str, viewer_url: str | None) -> Path:
    """Returns the settings file. Nothing is written unless the gate takes the credential."""
    if os.name != "posix":
        raise BadInput("Hooks are installed only on Linux and macOS.")
    Line(gate, credential, DEADLINE_SECONDS)  # It refuses a URL to which no credential may be sent.
    path, config = agent.settings_folder() / agent.files[0], default_path(agent.name).absolute()
    settings = _without_ours(_read(path))
    certificates = os.environ.get("SSL_CERT_FILE")
    link = Link(
        gate.strip(), credential, str(path.parent), viewer_url, certificates and str(Path(certificates).absolute())
    )
    _require_one_subject(agent, link)
    # `-I` keeps the project's modules out of the hook. `exit 2` makes a denial of a Python that crashes or is gone.
    command = f"{shlex.quote(sys.executable)} -I{_OURS}{agent.name} --config {shlex.quote(str(config))} || exit 2"
    for event in (agent.before, *agent.after):
        hook = {"type": "command", "command": command} | agent.options
        settings.setdefault("hooks", {}).setdefault(event, []).append({"hooks": [hook]})
    config.parent.mkdir(0o700, parents=True, exist_ok=True)
    _write(config, link._asdict(), private=True)
    config.with_suffix(".fired").unlink(missing_ok=True)
    _write(path, settings)
    return path


def undo(agent: Agent) -> Path:
    """A hook that stayed behind would deny every call, so it also looks where `install` put it."""
    folders, config = [agent.settings_folder()], default_path(agent.name)
    with suppress(BadInput):
        folders.append(Path(Link.read(config).settings_folder))
    for path in (folder / agent.files[0] for folder in folders):
        if (settings := _without_ours(_read(path))) != _read(path):
            if settings or path.is_symlink():
                _write(path, settings)
            else:
                path.unlink()
    config.unlink(missing_ok=True)
    config.with_suffix(".fired").unlink(missing_ok=True)
    shutil.rmtree(config.with_suffix(".calls"), ignore_errors=True)
    return path


def check(agent: Agent) -> tuple[str, datetime]:
    """The decision that a made-up call got, and when the agent itself last ran the hook. Raises `Invalid`."""
    path, config = agent.settings_folder() / agent.files[0], default_path(agent.name).absolute()
    settings, commands = _read(path), []
    for event in (agent.before, *agent.after):
        groups = [
            group for group in settings.get("hooks", {}).get(event, []) if group.get("matcher") in (None, "", "*")
        ]
        ours = [hook for group in groups for hook in group["hooks"] if _is_ours(hook)]
        if len(ours) != 1 or not agent.options.items() <= ours[0].items() or ours[0].get("async"):
            raise Invalid(f"{path} lacks the hook for {event}, or it was changed. Run `spanseal hook install`.")
        commands.append(ours[0]["command"])
    if switches := list(_switched_off(agent)):
        raise Invalid(*switches)
    decision_id = _try(agent, commands[0], config)
    try:
        return decision_id, datetime.fromtimestamp(config.with_suffix(".fired").stat().st_mtime, UTC)
    except FileNotFoundError:
        raise Invalid(
            f"The hook works, but {agent.name} has not run it since it was installed. {next_step(agent)}"
        ) from None


def next_step(agent: Agent) -> str:
    trust = {"codex": ", trust the hook in /hooks", "gemini": " in a folder that it trusts"}.get(agent.name, "")
    return f"Start {agent.name} anew{trust}, have it use any tool, and run `spanseal hook check {agent.name}`."


def _try(agent: Agent, command: str, config: Path) -> str:
    """Runs the command as the agent would, on a call that `own-files` refuses under any policy."""
    event = {"hook_event_name": agent.before, "session_id": PROBE, "cwd": str(Path.cwd()), "tool_name": PROBE}
    text = json.dumps(event | {"tool_input": {"path": str(config)}})
    try:
        ran = subprocess.run(  # noqa: S602 - the user's own settings
            command, shell=True, input=text, capture_output=True, text=True, timeout=2 * DEADLINE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise Invalid("The hook gave no answer.") from None
    if not (denied := re.search(r"denied by own-files \((\w+)\)", ran.stdout)):
        raise Invalid(
            f"The hook does not work. {(ran.stderr or ran.stdout).strip() or 'It let a forbidden call pass.'}"
        )
    return denied[1]


def _switched_off(agent: Agent) -> Iterator[str]:
    """By the user's settings, or by those of the project in the working folder."""
    for folder in (agent.settings_folder(), Path.cwd() / agent.folder):
        for path in (folder / name for name in agent.files):
            match _read(path):
                case (
                    {"disableAllHooks": True}
                    | {"hooksConfig": {"enabled": False}}
                    | {"features": {"hooks": False} | {"codex_hooks": False}}
                ):
                    yield f"{path} switches hooks off."
                case {"hooksConfig": {"disabled": list(names)}} if "spanseal" in names:
                    yield f"{path} switches this hook off."


def _require_one_subject(agent: Agent, link: Link) -> None:
    """The agent works as the user who can read the credential, so that must be worth no more than the hook needs."""
    advice = "Make one with `spanseal clients add NAME --subjects user:NAME`."
    with suppress(Denied):
        link.ask("list-approvals", {})
        raise BadInput(f"That credential is a host's, and could answer approvals. {advice}")
    probe = {"id": os.urandom(16).hex(), "tool": {"name": PROBE}, "agent": agent.name, "arguments": {}}
    verdict = link.ask("authorize", probe | {"names_own_file": True})
    created = link.ask("get-decision", {"decision_id": verdict["decision_id"]})["events"][0]
    if verdict["refusal"]["rule_id"] != "own-files" or not created["payload"]["authority"].get("acting_for"):
        raise BadInput(
            f"A hook needs a credential with exactly one subject, that allows the agent {agent.name}. {advice}"
        )


def _is_ours(hook: Any) -> bool:
    return isinstance(hook, dict) and _OURS in str(hook.get("command"))


def _without_ours(settings: Json) -> Json:
    """It also drops each group, event and section that held nothing else."""
    events = settings.get("hooks", {})
    for event, groups in list(events.items()):
        for group in list(groups) if isinstance(groups, list) else ():
            if isinstance(group, dict) and any(map(_is_ours, group.get("hooks", ()))):
                group["hooks"] = [hook for hook in group["hooks"] if not _is_ours(hook)]
                if not group["hooks"]:
                    groups.remove(group)
                if not groups:
                    del events[event]
                if not events:
                    del settings["hooks"]
    return settings


def _read(path: Path) -> Json:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_SETTINGS_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    try:
        if len(text) > MAX_SETTINGS_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_SETTINGS_BYTES:,} bytes")
        if path.suffix == ".toml":
            return tomllib.loads(text.decode("utf-8-sig"))
        settings = json.loads(text if text.strip() else "{}", object_pairs_hook=without_repeats)
        _require_shape(settings)
    except (ValueError, RecursionError) as error:
        is_comment = isinstance(error, json.JSONDecodeError) and error.doc[error.pos :].startswith(("//", "/*"))
        cause = "it has comments, which rewriting it would lose. Take them out" if is_comment else error
        raise BadInput(f"{path} cannot be used, and is unchanged: {cause}.") from None
    return dict(settings)


def _require_shape(settings: Any) -> None:
    if not isinstance(settings, dict) or not isinstance(events := settings.get("hooks", {}), dict):
        raise ValueError("it, or its `hooks`, is not an object")
    for event, groups in events.items():
        if "Tool" in event and not (
            isinstance(groups, list)
            and all(isinstance(each, dict) and isinstance(each.get("hooks"), list) for each in groups)
        ):
            raise ValueError(f"its {event} is not a list of groups of hooks")


def _write(path: Path, document: Json, *, private: bool = False) -> None:
    """It keeps the file's indent and line ends, since people have their settings under version control."""
    old = b"" if private or not path.exists() else path.read_bytes()
    indent = found[1].decode() if (found := re.search(rb'\n([ \t]+)"', old)) else "  "
    text = json.dumps(document, indent=indent, ensure_ascii=False) + "\n"
    text = text.replace("\n", "\r\n") if b"\r\n" in old else text
    path.parent.mkdir(parents=True, exist_ok=True)
    with whole_file(path, force=True, private=private) as file:
        file.write(text.encode("utf-8", "backslashreplace"))
