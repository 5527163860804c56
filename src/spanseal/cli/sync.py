"""`spanseal sync`."""

from collections.abc import Sequence

import click

from spanseal.cli.core import core_option
from spanseal.cli.options import json_option, location_options, signer_option, workspace_option, writing
from spanseal.cli.output import say, say_json, say_table
from spanseal.evidence.canonical import Json
from spanseal.evidence.signing import Signer
from spanseal.evidence.times import to_seconds
from spanseal.ledger.location import Location
from spanseal.ledger.state import outbox
from spanseal.loopgrid.fetching import client_at
from spanseal.loopgrid.syncing import cores_verdict, deliver, what_is_left


@click.command()
@core_option("Deliver to this LoopGrid Core. Without it, the backlog is only shown.")
@workspace_option
@click.option("--retry", is_flag=True, help="Make the events that Core refused due again.")
@click.option("--dismiss", is_flag=True, help="Stop reporting the events that Core has refused so far.")
@click.option("--switch", is_flag=True, help="Make this Core the workspace's, in place of the one that it had.")
@location_options
@signer_option
@json_option
def sync(
    core_url: str | None,
    workspace: str,
    retry: bool,
    dismiss: bool,
    switch: bool,
    location: Location,
    signers: Sequence[Signer],
    as_json: bool,
) -> None:
    """Show what is still due to LoopGrid Core, and deliver it.

    Exits 0 when Core has everything, 1 when it has refused an event or reports its own chain as broken, and 2
    when events are still due.
    """
    if retry and dismiss:
        raise click.UsageError("--retry cannot be combined with --dismiss.")
    if switch and core_url is None:
        raise click.UsageError("--switch needs --core.")
    with location.read() as records:
        records.require_workspace(workspace)
    client = None if core_url is None else client_at(core_url, workspace)
    report: Json = {"workspace_id": workspace, "delivered": 0, "problems": [], "warnings": [], "core_chain_valid": None}
    if client or retry or dismiss:
        with writing(location, signers) as writer:
            if retry or dismiss:
                change = outbox.retry_refused if retry else outbox.dismiss_refused
                writer.commit_blocking(lambda tx: change(tx, workspace))
            if client:
                report |= deliver(client, location, writer, switch)
    if core_url and not report["problems"]:
        report |= cores_verdict(core_url, workspace)
    with location.read() as records:
        report |= what_is_left(records, workspace)
    if as_json:
        say_json(report)
    else:
        _say(report, tried=client is not None)
    raise SystemExit(2 if report["due"] else 1 if report["refused"] or report["core_chain_valid"] is False else 0)


def _say(report: Json, tried: bool) -> None:
    if tried:
        say(f"Delivered: {report['delivered']:,} events.")
    for problem in report["problems"]:
        say(problem, colour="red")
    for warning in report["warnings"]:
        say(f"Warning: {warning}", colour="yellow")
    if report["due"]:
        since = to_seconds(report["due_since"])
        say(f"Due: {report['due']:,} events of {report['due_decisions']:,} decisions, the oldest from {since} UTC.")
        if not tried:
            say("Pass --core URL to deliver them.")
    else:
        say(f"Nothing is due to Core in the workspace {report['workspace_id']}.")
    if report["refused"]:
        say(f"Refused: {len(report['refused']):,} events. They stay in the ledger.", colour="red")
        say_table(("DECISION", "EVENT", "REASON"), (list(each.values()) for each in report["refused"]))
    for name, events in report["due_in_other_workspaces"].items():
        say(f"The workspace {name} has {events:,} events due. Name it with --workspace.", colour="yellow")
