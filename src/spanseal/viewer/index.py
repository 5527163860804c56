"""The list of decisions: a request's filters, and one page of what they match."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, get_args
from urllib.parse import urlencode

from msgspec.structs import replace
from starlette.exceptions import HTTPException

from spanseal.audit.reports.listing import VERDICTS, Cause, archive_note, listed, verdict_word, why_none
from spanseal.evidence.canonical import label
from spanseal.evidence.payloads import Kind
from spanseal.evidence.states import WORDS
from spanseal.ledger.records import ANY_KIND, Filter, Records

PAGE_ROWS = 50
_NAMES = ("tool", "agent", "subject", "rule_id", "reviewer", "workspace_id", "parent_decision_id")
_CHOICES = {"status": WORDS, "verdict": VERDICTS, "would_have": VERDICTS, "kind": get_args(Kind)}


def listing(records: Records, query: Mapping[str, str]) -> dict[str, Any]:
    """The values for the page's template."""
    chosen = {name: label(query[name]) for name in (*_NAMES, *_CHOICES, "from", "to") if query.get(name)}
    fields: dict[str, Any] = {name: chosen.get(name) for name in (*_NAMES, *_CHOICES)}
    for name in {"verdict", "would_have"} & chosen.keys():
        fields[name], chosen[name] = VERDICTS.get(chosen[name], chosen[name]), str(verdict_word(chosen[name]))
    fields["kind"] = fields["kind"] or ANY_KIND
    wanted = Filter(**fields, since=_day(chosen.get("from")), until=_day(chosen.get("to"), later=1))
    before = _seq(query.get("before"))
    rows = list(listed(records, replace(wanted, before_seq=before), newest_first=True, limit=PAGE_ROWS + 1))
    newer = [] if before is None else list(listed(records, replace(wanted, from_seq=before), limit=PAGE_ROWS + 1))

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


def _unknown_choices(chosen: Mapping[str, str]) -> list[Cause]:
    return [
        Cause(f'"{chosen[name]}" is not a value of {name}.', name, tuple(options))
        for name, options in _CHOICES.items()
        if name in chosen and chosen[name] not in options
    ]


def _seq(text: str | None) -> int | None:
    if text and not re.fullmatch(r"[0-9]{1,18}", text):
        raise HTTPException(400, 'The parameter "before" must be the number of an event.')
    return int(text) if text else None


def _day(text: str | None, later: int = 0) -> datetime | None:
    try:
        return datetime.strptime(text, "%Y-%m-%d").replace(tzinfo=UTC) + timedelta(days=later) if text else None
    except (ValueError, OverflowError):
        raise HTTPException(400, "A date must be written as 2026-03-01.") from None
