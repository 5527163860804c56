"""`spanseal log`."""

import re
from collections.abc import Iterable
from typing import Any, get_args

import click

from spanseal.audit.reports.listing import ANYONE, VERDICTS, Listed, archive_note, listed, verdict_word, why_none
from spanseal.cli.options import json_option, location_options
from spanseal.cli.output import say, say_json, say_table
from spanseal.cli.selection import since_option, until_option
from spanseal.evidence.canonical import label
from spanseal.evidence.payloads import Kind
from spanseal.evidence.states import WORDS
from spanseal.evidence.times import to_seconds
from spanseal.ledger.location import Location
from spanseal.ledger.records import Filter, Records

_ROWS_FOR_A_PERSON = 50


def _trace_id(text: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{1,32}", text):
        raise click.BadParameter("a trace id is up to 32 hex digits.")
    return text.lower().zfill(32)


def _verdict(text: str) -> str:
    """By the policy's word for it, or by its name in JSON."""
    if (verdict := VERDICTS.get(text, text)) not in VERDICTS.values():
        raise click.BadParameter(f"use one of {', '.join(VERDICTS)}.")
    return verdict


@click.command()
@location_options
@click.option("--tool", type=label, metavar="NAME", help="Only calls of this tool.")
@click.option("--agent", type=label, metavar="NAME", help="Only runs and calls of this agent.")
@click.option("--subject", type=label, metavar="NAME", help="Only decisions for this subject.")
@click.option("--status", type=click.Choice(WORDS), metavar="STATUS", help=f"One of {', '.join(WORDS)}.")
@click.option("--verdict", type=_verdict, metavar="allow|ask|deny", help="Only calls with this verdict.")
@click.option("--would-have", type=_verdict, metavar="allow|ask|deny", help="The same, for observed calls.")
@click.option("--rule", "rule_id", type=label, metavar="ID", help="Only where this rule fired, or this limit denied.")
@click.option("--reviewer", type=label, metavar="NAME", help=f"Only calls that they answered. '{ANYONE}' is anyone.")
@click.option("--kind", type=click.Choice(get_args(Kind)), help="Only this kind of decision.")
@click.option("--workspace", "workspace_id", type=label, metavar="ID", help="Only this workspace.")
@click.option("--trace", "trace_id", type=_trace_id, metavar="ID", help="Only decisions with an event in this trace.")
@since_option
@until_option
@click.option(
    "--limit", "-n", type=click.IntRange(1, 10**9), metavar="N", help="Only the newest N. Default: 50; all with --json."
)
@json_option
def log(location: Location, limit: int | None, as_json: bool, **filters: Any) -> None:
    """List decisions, oldest first. It reads the index; `verify` checks that."""
    limit, wanted = limit or (None if as_json else _ROWS_FOR_A_PERSON), Filter(**filters)
    with location.read() as records:
        newest = list(listed(records, wanted, newest_first=True, limit=(limit or 0) + 1))
        rows = reversed(newest[:limit]) if limit else listed(records, wanted)
        if not newest:
            _say_why_none(records, wanted, as_json)
        elif as_json:
            for row in rows:
                say_json(row.fields())
        else:
            say_entries(rows)
        if (note := archive_note(records)) and (not limit or len(newest) <= limit):
            say(note, error=as_json)
    if limit and len(newest) > limit and not as_json:
        say(f"These are the newest {limit}. --limit shows more.")


def _say_why_none(records: Records, wanted: Filter, as_json: bool) -> None:
    if not as_json:
        say("No decisions match.")
    for cause in why_none(records, wanted):
        similar = " or ".join(f'"{name}"' for name in cause.similar)
        say(f"{cause.sentence} Did you mean {similar}?" if similar else cause.sentence, error=as_json)


def say_entries(rows: Iterable[Listed]) -> None:
    """A column that is empty in every row is left out."""
    lines = [
        {
            "TIME (UTC)": to_seconds(entry.created_at),
            "DECISION": entry.decision_id,
            "KIND": "halt lift" if row.lifts else entry.kind,
            "STATUS": row.state.word,
            "TOOL OR AGENT": entry.tool or entry.agent,
            "SUBJECT": entry.subject,
            "VERDICT": verdict_word(entry.verdict),
            "WOULD HAVE": verdict_word(entry.would_have),
            "RULE": entry.rule_id,
            "ALSO MATCHED": ", ".join(entry.other_rules) or None,
            "REVIEWER": row.reviewer,
            "HALT": row.state.halt_id,
            "VALUES": "erased" if row.state.erased else None,
        }
        for row in rows
        for entry in [row.entry]
    ]
    headings = [name for name in lines[0] if any(line[name] is not None for line in lines)]
    say_table(headings, ([line[name] for name in headings] for line in lines), status_column=headings.index("STATUS"))
