"""`spanseal status`."""

from functools import partial

import click
import msgspec

from spanseal.audit.text import counted
from spanseal.audit.verifying.trust import Trust
from spanseal.cli.halt import in_words
from spanseal.cli.options import json_option, location_options, trust_options
from spanseal.cli.output import say, say_json, say_table
from spanseal.cli.steps import command
from spanseal.evidence.canonical import Json
from spanseal.evidence.halts import Halt
from spanseal.evidence.times import to_seconds
from spanseal.ledger.location import Location
from spanseal.ledger.state import policies
from spanseal.status import status_of


@click.command()
@click.option("--workspace", metavar="ID", help="Only this workspace. Default: all but those of replays.")
@location_options
@trust_options
@json_option
def status(workspace: str | None, location: Location, trust: Trust, any_signer: bool, as_json: bool) -> None:
    """Show the halts, policies, budgets and waiting calls, and how far the log is witnessed."""
    report = status_of(location, trust, workspace)
    if as_json:
        say_json(report)
        return
    if report["gone_back"]:
        say(f"{report['gone_back']} Until then no call runs.", colour="red", bold=True)
    for section in (partial(_say_halts, location), _say_policies, _say_budgets, _say_approvals, _say_witnessed):
        section(report)
        say()
    say(f"The log has {counted(report['events'], 'event')}. `spanseal verify` checks them all.")
    if report["cannot_detect"]:
        say(report["cannot_detect"], colour="yellow")
    if not trust.checked and not any_signer:
        say("The signer was not checked. Name the one that you trust with --key or --key-id.", colour="yellow")


def _say_halts(location: Location, report: Json) -> None:
    if not report["halts"]:
        say("No halt is in force.")
    for halt in report["halts"]:
        say(f"HALTED: {in_words(msgspec.convert(halt, Halt))}.", colour="red", bold=True)
        say(f'  {halt["by"]}, at {to_seconds(halt["since"])} UTC: "{halt["reason"]}"')
        say(f"  To end it: {command(location, 'halt', '--lift', halt['decision_id'])}")


def _say_policies(report: Json) -> None:
    if report["ledger_version"] == 1:
        say("This ledger has format version 1, which does not record the policies or limits in force.")
        say("They show once a bridge of this release has started on it, which may first need `spanseal migrate`.")
    elif report["policies"]:
        say_changes([policies.Change(**each) for each in report["policies"]])
    else:
        say("No policy file has been put in force.")


def say_changes(changes: list[policies.Change]) -> None:
    rows = ((c.workspace_id, c.name, c.version, to_seconds(c.since), c.sha256[:16], c.decision_id) for c in changes)
    say_table(("WORKSPACE", "POLICY", "VERSION", "SINCE (UTC)", "SHA-256", "DECISION"), rows)


def _say_budgets(report: Json) -> None:
    rows, hidden = [], False
    for limit in report["budgets"]:
        about = (limit["workspace_id"], limit["limit_id"])
        for total in limit["fullest"]:
            whose = ", ".join(
                filter(None, (total.get("agent"), total["subject"], total["by"] and f"by #{total['by'][:8]}"))
            )
            rows.append((*about, whose or None, total["used"], limit["max"]))
        if more := limit["totals"] - len(limit["fullest"]):
            rows.append((*about, f"{more:,} more" if limit["fullest"] else counted(more, "total"), None, limit["max"]))
            hidden |= not limit["fullest"]
        elif not limit["totals"]:
            rows.append((*about, None, 0, limit["max"]))
    if rows:
        say_table(("WORKSPACE", "LIMIT", "WHOSE", "USED", "MAX"), rows)
    elif report["ledger_version"] > 1:
        say("No limit per subject or workspace is in force.")
    if hidden:
        say("The amounts are encrypted. To see them, pass the ledger's keys folder as --keys.")


def _say_approvals(report: Json) -> None:
    waiting, expiry = report["approvals"]["waiting"], report["approvals"]["next_expiry"]
    if waiting:
        first = f"The first expires at {to_seconds(expiry)} UTC."
        say(f"Waiting for a review: {counted(waiting, 'call')}. {first} See `spanseal approvals list`.")
    else:
        say("No call waits for a review.")


def _say_witnessed(report: Json) -> None:
    if not report["witnessed"]:
        say("No outsider has cosigned or stamped the log. See `spanseal checkpoint --help`.")
        return
    rows = (
        (each["witness"] or "(time stamp)", f"{each['size']:,}", f"{each['behind']:,}", to_seconds(each["stored_at"]))
        for each in report["witnessed"]
    )
    say_table(("WITNESS", "UP TO EVENT", "NOT YET", "STORED (UTC)"), rows)
    say("That is the ledger's own note. `spanseal verify --witnesses FILE` checks the signatures.")
