"""`spanseal hook`."""

import os
import sys

import click

from spanseal.adapters.hooks import installing, running
from spanseal.adapters.hooks.agents import AGENTS
from spanseal.cli.options import json_option
from spanseal.cli.output import say, say_json
from spanseal.errors import Invalid

_client = click.argument("client", type=click.Choice(list(AGENTS)))


@click.group()
def hook() -> None:
    """Put the gate service in front of a coding agent's tools."""


@hook.command()
@_client
@click.option("--config", metavar="FILE", help="The file in which `install` kept the gate and the credential.")
def run(client: str, config: str | None) -> None:
    """Answer one hook event from standard input."""
    sys.exit(running.run(client, config))


@hook.command()
@_client
@click.option("--gate", metavar="URL", envvar="SPANSEAL_GATE", help="The gate service. Default: SPANSEAL_GATE.")
@click.option("--viewer-url", metavar="URL", help="Where the inbox is, for the link to a call that waits.")
@click.option("--undo", is_flag=True, help="Take the hook out again, and delete its credential.")
@json_option
def install(client: str, gate: str | None, viewer_url: str | None, undo: bool, as_json: bool) -> None:
    """Add the hook to this user's settings. The credential comes from SPANSEAL_CREDENTIAL, or standard input."""
    agent = AGENTS[client]
    if undo:
        path = installing.undo(agent)
    elif gate:
        path = installing.install(agent, gate, _credential().strip(), viewer_url)
    else:
        raise click.UsageError("A hook needs a gate service: pass --gate URL, or set SPANSEAL_GATE.")
    if as_json:
        say_json({"settings": str(path), "installed": not undo})
    else:
        say(
            f"The hook is not in {path} any more."
            if undo
            else f"Added the hook to {path}. {installing.next_step(agent)}"
        )


@hook.command()
@_client
@json_option
def check(client: str, as_json: bool) -> None:
    """Check the settings, try the hook on the gate, and show when the client last ran it."""
    try:
        decision_id, fired_at = installing.check(AGENTS[client])
    except Invalid as invalid:
        if as_json:
            say_json({"ok": False, "problems": invalid.problems})
        raise
    if as_json:
        say_json({"ok": True, "decision_id": decision_id, "fired_at": fired_at.isoformat()})
    else:
        say(f"The hook works: the gate refused a made-up call in {decision_id}.")
        say(f"{client} last ran it at {fired_at:%Y-%m-%d %H:%M:%S} UTC. Any tool call since then was not gated.")


def _credential() -> str:
    if given := os.environ.get("SPANSEAL_CREDENTIAL"):
        return given
    return str(click.prompt("Credential", hide_input=True, err=True)) if sys.stdin.isatty() else sys.stdin.readline()
