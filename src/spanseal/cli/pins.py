"""`spanseal pins`."""

import asyncio
import difflib
import json
from collections.abc import Sequence
from functools import partial

import click

from spanseal.cli.options import json_option, location_options, signer_option, workspace_option, writing
from spanseal.cli.output import say, say_json, say_table
from spanseal.errors import BadInput
from spanseal.evidence.names import checked_name
from spanseal.evidence.signing import Signer
from spanseal.gate import pins as pinning
from spanseal.ledger.location import Location
from spanseal.ledger.opening import open_writer
from spanseal.ledger.state.pins import Pin, all_pins, note


@click.group()
def pins() -> None:
    """Review and accept tool definitions."""


@pins.command("list")
@workspace_option
@location_options
@json_option
def list_pins(workspace: str, location: Location, as_json: bool) -> None:
    """List each tool that was seen, with the digest of its name, description and schema."""
    _say_pins(_pins(location, workspace), as_json)


@pins.command(context_settings={"ignore_unknown_options": True})
@click.argument("server")
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
@click.option("--url", help="The address of a server that speaks streamable HTTP, in place of COMMAND.")
@click.option("--prefix", help="The tool_name_prefix that the application gives this server.")
@workspace_option
@location_options
@signer_option
@json_option
def record(
    server: str,
    command: Sequence[str],
    url: str | None,
    prefix: str | None,
    workspace: str,
    location: Location,
    signers: Sequence[Signer],
    as_json: bool,
) -> None:
    """Connect to an MCP server and record its tools for review: record SERVER -- COMMAND...

    SERVER is the name that the application gives it. A bridge with pinning on also records what it sees.
    """
    from spanseal.adapters.agent_framework.mcp import list_tools

    if bool(command) == bool(url):
        raise click.UsageError("Give either a COMMAND that starts the server, or --url.")
    seen = [pinning.pin_of(tool.definition) for tool in asyncio.run(list_tools(server, command, url, prefix))]
    writer = open_writer(location, signers)
    try:
        writer.commit_blocking(partial(note, workspace_id=workspace, pins=seen))
    finally:
        writer.close()
    _say_pins(_pins(location, workspace, server), as_json)


@pins.command()
@click.argument("server", required=False)
@click.argument("tools", nargs=-1)
@workspace_option
@location_options
def diff(server: str | None, tools: Sequence[str], workspace: str, location: Location) -> None:
    """Show what is new or has changed. Exits 1 if anything is."""
    unaccepted = _unaccepted(location, workspace, server, tools)
    for pin in unaccepted:
        _say_diff(pin)
    raise SystemExit(1 if unaccepted else 0)


@pins.command()
@click.argument("server")
@click.argument("tools", nargs=-1)
@click.option("--reviewer", metavar="NAME", required=True, help="Who accepts. It is recorded as asserted.")
@click.option("--yes", is_flag=True, help="Do not ask about each tool.")
@workspace_option
@location_options
@signer_option
def accept(
    server: str,
    tools: Sequence[str],
    reviewer: str,
    yes: bool,
    workspace: str,
    location: Location,
    signers: Sequence[Signer],
) -> None:
    """Show the diff of each new or changed tool of SERVER, or of TOOLS, and sign its acceptance."""
    checked_name("--reviewer", reviewer)
    with writing(location, signers) as writer:
        for pin in _unaccepted(location, workspace, server, tools):
            _say_diff(pin)
            if yes or click.confirm("Accept this definition?"):
                job = partial(pinning.accept, workspace_id=workspace, shown=pin, reviewer=reviewer)
                say(f"Accepted {pin.tool} in {writer.commit_blocking(job).value}.")


def _pins(location: Location, workspace: str, server: str | None = None) -> list[Pin]:
    with location.read() as records:
        return [pin for pin in all_pins(records, workspace) if server in (None, pin.server)]


def _unaccepted(location: Location, workspace: str, server: str | None, tools: Sequence[str]) -> list[Pin]:
    known = _pins(location, workspace, server)
    if unknown := set(tools) - {pin.tool for pin in known} or (server and not known):
        what = f"The tool {min(unknown)} of {server}" if isinstance(unknown, set) else f"The server {server}"
        raise BadInput(f"{what} has not been seen in the workspace {workspace}. See `spanseal pins list`.")
    if not known:
        raise BadInput(f"No tool has been seen in the workspace {workspace}. Check --workspace, or use `pins record`.")
    unaccepted = [pin for pin in known if pin.state != "accepted" and (not tools or pin.tool in tools)]
    if not unaccepted:
        say("Nothing is new or has changed.")
    return unaccepted


def _say_pins(found: Sequence[Pin], as_json: bool) -> None:
    if as_json:
        for pin in found:
            about = {"server": pin.server, "tool": pin.tool, "state": pin.state, "digest": pin.digest}
            say_json(about | {"decision_id": pin.decision_id})
    elif found:
        rows = ((pin.server, pin.tool, pin.state, pin.digest[:16]) for pin in found)
        say_table(("SERVER", "TOOL", "STATE", "DIGEST"), rows, status_column=2)
    else:
        say("No tool has been seen yet. Run the agent with pinning on, or use `spanseal pins record`.")


def _say_diff(pin: Pin) -> None:
    before, after = (
        json.dumps(json.loads(text), indent=2, ensure_ascii=False).split("\n") if text else []
        for text in (pin.accepted, pin.seen)
    )
    say(f"{pin.server}: {pin.tool} ({pin.state}, {pin.digest[:16]})", bold=True)
    for line in list(difflib.unified_diff(before, after, lineterm=""))[2:]:
        say(line, colour={"+": "green", "-": "red"}.get(line[:1]))
