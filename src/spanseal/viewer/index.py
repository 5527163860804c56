"""The list of decisions: a request's filters, and one page of what they match."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any, get_args
from urllib.parse import urlencode

from msgspec.structs import replace
from starlette.exceptions import HTTPException

from spanseal.audit.reports.figures import WAITS, wait_range
from spanseal.audit.reports.listing import VERDICTS, Cause, Listed, archive_note, listed, verdict_word, why_none
from spanseal.audit.reports.tally import ANSWERS, waited
from spanseal.errors import Invalid
from spanseal.evidence import events as ev
from spanseal.evidence.canonical import label
from spanseal.evidence.payloads import Kind
from spanseal.evidence.states import WORDS
from spanseal.ledger.records import ANY_KIND, Entry, Filter, Records
from spanseal.replay import is_replay

PAGE_ROWS = 50
_NAMES = ("tool", "agent", "subject", "rule_id", "reviewer", "workspace_id", "parent_decision_id")
_CHOICES = {"status": WORDS, "verdict": VERDICTS, "would_have": VERDICTS, "kind": get_args(Kind)}
# The overview's links need these too. No column of the index settles them.
_NARROWER = {
    "replays": ("no",),
    "only": ("no verdict", "model calls", "unanswered", *ANSWERS.values(), *(f"waited {name}" for name in WAITS)),
}


def listing(records: Records, query: Mapping[str, str]) -> dict[str, Any]:
    """The values for the page's template."""
    names = (*_NAMES, *_CHOICES, *_NARROWER, "decided_by", "from", "to", "hour")
    chosen = {name: label(query[name]) for name in names if query.get(name)}
    fields: dict[str, Any] = {name: chosen.get(name) for name in (*_NAMES, *_CHOICES)}
    for name in {"verdict", "would_have"} & chosen.keys():
        fields[name], chosen[name] = VERDICTS.get(chosen[name], chosen[name]), str(verdict_word(chosen[name]))
    fields["kind"] = fields["kind"] or ANY_KIND
    fields["rule_id"] = fields["rule_id"] or chosen.get("decided_by")
    fields["event_text"] = f'%"{ev.MODEL_COMPLETED}"%' if chosen.get("only") == "model calls" else None
    wanted = Filter(**fields, since=day(chosen.get("from")), until=day(chosen.get("to"), later=1))
    if hour := chosen.get("hour"):
        if not (wanted.since and re.fullmatch("[01]?[0-9]|2[0-3]", hour)):
            raise HTTPException(400, 'The parameter "hour" is one from 0 to 23, of the day that "from" names.')
        since = wanted.since.replace(hour=int(hour))
        wanted = replace(wanted, since=since, until=since + timedelta(hours=1) if since.year < 9999 else None)

    def first_rows(wanted: Filter, newest_first: bool = False) -> list[Listed]:
        limit = None if chosen.keys() & {*_NARROWER, "decided_by"} else PAGE_ROWS + 1
        rows = listed(records, wanted, newest_first=newest_first, limit=limit)
        return list(islice((row for row in rows if _passes(records, row.entry, chosen)), PAGE_ROWS + 1))

    before = _seq(query.get("before"))
    rows = first_rows(replace(wanted, before_seq=before), newest_first=True)
    newer = [] if before is None else first_rows(replace(wanted, from_seq=before))

    def link(**changes: object) -> str:
        return urlencode(chosen | changes)

    return {
        "rows": rows[:PAGE_ROWS],
        "chosen": chosen,
        "choices": _CHOICES,
        "link": link,
        "archive_note": archive_note(records),
        "causes": [] if rows or newer else _unknown_choices(chosen) + why_none(records, wanted),
        "older": link(before=rows[PAGE_ROWS - 1].entry.seq) if len(rows) > PAGE_ROWS else None,
        "newer": link(before=newer[PAGE_ROWS].entry.seq) if len(newer) > PAGE_ROWS else link() if newer else None,
    }


def _passes(records: Records, entry: Entry, chosen: Mapping[str, str]) -> bool:
    if chosen.get("decided_by", entry.rule_id) != entry.rule_id:
        return False
    if chosen.get("replays") == "no" and is_replay(str(entry.workspace_id)):
        return False
    if chosen.get("only") == "no verdict":
        return not (entry.verdict or entry.would_have or entry.status == "ungoverned")
    with suppress(Invalid, KeyError, TypeError, ValueError):  # It stays in the list, and opening it says what is wrong.
        return "only" not in chosen or chosen["only"] in _traits(records, entry)
    return True


def _traits(records: Records, entry: Entry) -> list[str]:
    bodies = {event.body.event_type: event.body for event in records.events(entry)}
    traits = ["model calls"] if ev.MODEL_COMPLETED in bodies else []
    for event_type in ANSWERS.keys() & bodies.keys():
        seconds = waited(bodies[ev.POLICY_EVALUATED].occurred_at, bodies[event_type])
        return [*traits, ANSWERS[event_type], f"waited {wait_range(seconds)}"]
    return [*traits, "unanswered"]


def _unknown_choices(chosen: Mapping[str, str]) -> list[Cause]:
    return [
        Cause(f'"{chosen[name]}" is not a value of {name}.', name, tuple(options))
        for name, options in (_CHOICES | _NARROWER).items()
        if name in chosen and chosen[name] not in options
    ]


def _seq(text: str | None) -> int | None:
    if text and not re.fullmatch(r"[0-9]{1,18}", text):
        raise HTTPException(400, 'The parameter "before" must be the number of an event.')
    return int(text) if text else None


def day(text: str | None, later: int = 0) -> datetime | None:
    try:
        return datetime.strptime(text, "%Y-%m-%d").replace(tzinfo=UTC) + timedelta(days=later) if text else None
    except (ValueError, OverflowError):
        raise HTTPException(400, "A date must be written as 2026-03-01.") from None
