"""`spanseal policy draft`."""

from collections import Counter
from pathlib import Path

import click

from spanseal.audit.text import counted
from spanseal.cli.options import FILE, json_option, keyring_of, location_options, single_option
from spanseal.cli.output import say, say_json
from spanseal.cli.steps import command
from spanseal.errors import BadInput
from spanseal.evidence.canonical import label
from spanseal.evidence.payloads import ALLOWED
from spanseal.files import whole_file
from spanseal.ledger.location import Location
from spanseal.ledger.state import parameters
from spanseal.policy.combined import Policies
from spanseal.policy.loader import load_policy
from spanseal.replay import retained, traffic
from spanseal.replay.drafting import writing


@click.command()
@click.argument("file", metavar="[CONVERSATIONS]", type=FILE, required=False)
@click.option("-o", "--output", type=FILE, required=True, help="The policy file to write.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@single_option("--workspace", type=label, metavar="ID", help="Only this one. Default: all but those of replays.")
@location_options
@json_option
def draft(
    file: Path | None, output: Path, force: bool, workspace: str | None, location: Location, as_json: bool
) -> None:
    """Write a policy that allows what an agent was seen to do, asks beyond that, and denies other tools.

    It reads CONVERSATIONS as `replay` does, or else the ledger's calls that were observed or allowed.
    """
    schemas, stopped = dict[str, set[str]](), 0
    if file and workspace:
        raise click.UsageError("--workspace chooses calls from the ledger. Leave out either that or the file.")
    if file:
        if not (calls := list(traffic.in_file(file))):
            raise BadInput(f"{file}: no tool call that a policy could judge was found.")
        if output.exists() and output.samefile(file):
            raise BadInput(f"{output} holds the conversations. Name another file.")
    else:
        with location.read() as records:
            every = list(traffic.in_ledger(records, lambda: keyring_of(location).secret(), workspace))
            known = parameters.seen(records, traffic.takes(workspace))
        schemas = {tool: {path[0] for path in paths} for tool, paths in known.items()}
        calls = [past for past in every if past.entry and past.entry.verdict in (None, ALLOWED)]
        if not calls:
            raise BadInput('The ledger has no observed or allowed call. Run the agent with Bridge(mode="observe").')
        stopped = len(every) - len(calls)
    text = writing.draft(calls, schemas).encode()
    policy = load_policy(output, text)
    effects = Counter(ruling and ruling.effect for ruling in retained.rulings(Policies([policy]), calls))
    with whole_file(output, force=force) as written:
        written.write(text)
    tools = len({past.call.tool for past in calls})
    if as_json:
        about = {"file": str(output), "tool_calls": len(calls), "tools": tools, "rules": len(policy.rules)}
        totals = {"allowed": effects["allow"], "asked": effects["ask"], "denied": effects["deny"]}
        say_json(about | totals | {"without_arguments": effects[None], "left_out": stopped})
        return
    sources = f"{counted(len(calls), 'call')} of {counted(tools, 'tool')}"
    say(
        f"Wrote {output}: {counted(len(policy.rules), 'rule')}, from {sources}. Read it before you enforce it.",
        bold=True,
    )
    if stopped:
        say(f"Left out, since a policy denied or asked about them: {counted(stopped, 'call')}.")
    if effects[None] and not file:
        lacking = f"The arguments of {counted(effects[None], 'call')} were not kept"
        say(f"{lacking}, so they gave only names and schemas. {traffic.HOW_TO_RETAIN}")
    if effects[None] < len(calls):
        say(f"It allows {effects['allow']} of those calls, asks about {effects['ask']} and denies {effects['deny']}.")
        source = [file] if file else ["--workspace", workspace] if workspace else []
        say(f"To try it after an edit: {command(location, 'replay', *source, '--policy', output)}")
