"""`spanseal log`."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Any, get_args

import click
import msgspec

from spanseal.cli.options import json_option, location_options
from spanseal.cli.output import say, say_json, say_table
from spanseal.evidence.canonical import label
from spanseal.evidence.lifecycle import STATUSES
from spanseal.evidence.payloads import Kind
from spanseal.ledger.location import Location
from spanseal.ledger.records import Entry, Filter

_ROWS_FOR_A_PERSON = 50
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def _moment(text: str) -> datetime:
    try:
        if ago := re.fullmatch(r"([0-9]+)([smhd])", text):
            return datetime.now(UTC) - timedelta(**{_UNITS[ago[2]]: int(ago[1])})
        moment = datetime.fromisoformat(text)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise click.BadParameter("use a time such as 2026-03-01 or 2026-03-01T14:30, or an age such as 2h.") from None


def _trace_id(text: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{1,32}", text):
        raise click.BadParameter("a trace id is up to 32 hex digits.")
    return text.lower().zfill(32)


@click.command()
@location_options
@click.option("--tool", type=label, metavar="NAME", help="Only calls of this tool.")
@click.option("--subject", type=label, metavar="NAME", help="Only decisions for this subject.")
@click.option("--status", type=click.Choice(STATUSES), metavar="STATUS", help=f"One of {', '.join(STATUSES)}.")
@click.option("--kind", type=click.Choice(get_args(Kind)), help="Only this kind of decision.")
@click.option("--workspace", "workspace_id", type=label, metavar="ID", help="Only this workspace.")
@click.option("--trace", "trace_id", type=_trace_id, metavar="ID", help="Only decisions with an event in this trace.")
@click.option("--since", type=_moment, metavar="TIME", help="An ISO time (UTC if it names no zone), or an age: 2h.")
@click.option("--until", type=_moment, metavar="TIME", help="The same, and not included.")
@click.option(
    "--limit", "-n", type=click.IntRange(1, 10**9), metavar="N", help="Only the newest N. Default: 50; all with --json."
)
@json_option
def log(location: Location, limit: int | None, as_json: bool, **wanted: Any) -> None:
    """List decisions, oldest first. It reads the index; `verify` checks that."""
    limit = limit or (None if as_json else _ROWS_FOR_A_PERSON)
    with location.read() as records:
        entries: Iterable[Entry] = records.entries(Filter(**wanted))
        newest = list(records.entries(Filter(**wanted), newest_first=True, limit=limit + 1)) if limit else []
        if limit:
            entries = reversed(newest[:limit])
        if as_json:
            for entry in entries:
                say_json(msgspec.structs.asdict(entry))
        elif newest:
            say_entries(entries)
        else:
            say("No decisions match.")
    if limit and len(newest) > limit and not as_json:
        say(f"These are the newest {limit}. --limit shows more.")


def say_entries(entries: Iterable[Entry]) -> None:
    rows = (
        (str(e.created_at)[:19].replace("T", " "), e.decision_id, e.kind, e.status, e.tool or e.agent, e.subject)
        for e in entries
    )
    say_table(("TIME (UTC)", "DECISION", "KIND", "STATUS", "TOOL OR AGENT", "SUBJECT"), rows, status_column=3)
