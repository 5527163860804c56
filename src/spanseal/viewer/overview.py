"""The overview: a request's period, its figures, and for each figure the filters that list its calls."""

from calendar import monthrange
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import urlencode

from starlette.exceptions import HTTPException

from spanseal.audit.reports.figures import figures, spelled_cost, spelled_wait
from spanseal.audit.reports.listing import VERDICTS
from spanseal.audit.reports.tally import COUNTS, Tally
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.evidence.canonical import label
from spanseal.evidence.events import timestamp
from spanseal.evidence.extracts import Period
from spanseal.replay import is_replay
from spanseal.viewer.index import day

_FILTERS = {
    "calls": {"kind": "tool"},
    "ungoverned": {"status": "ungoverned"},
    **{word: {"verdict": word} for word in VERDICTS},
    **{f"would_{word}": {"would_have": word} for word in VERDICTS},
}


def overview(tally: Tally, audit: LedgerAudit, query: Mapping[str, str]) -> dict[str, Any]:
    """The values for the page's template."""
    since, until, today = day(query.get("from")), day(query.get("to"), later=1), datetime.now(UTC).date()
    if since and until and since >= until:
        raise HTTPException(400, "The period ends before it begins. Swap its two dates.")
    days = {name: each.date().isoformat() for name in ("from", "to") if (each := day(query.get(name)))}
    place = {"workspace_id": label(query["workspace_id"])} if query.get("workspace_id") else {}
    period = Period(timestamp(since) if since else None, timestamp(until) if until else None)
    found = figures(tally, audit, period, place.get("workspace_id"), is_replay)
    workspaces = {where for where, *_ in tally.tables} | {change.workspace_id for change in tally.changes}
    if not workspaces.issuperset(place.values()):
        found["notes"].append(f'The ledger has no call in the workspace "{place["workspace_id"]}".')
    scope = days | (place or ({"replays": "no"} if any(map(is_replay, workspaces)) else {}))

    def calls(count: str | None = None, start: str | None = None, **filters: str) -> str:
        """`start` names a step of the chart, of which the period may hold only a part."""
        if start:
            year, month = start[:4], start[5:7] or "12"
            last = f"{year}-{month}-{start[8:10] or monthrange(int(year), int(month))[1]}"
            filters |= {"from": max(f"{start}-01-01"[:10], days.get("from", "")), "to": min(last, days.get("to", last))}
            filters |= {"hour": start[11:]} if start[11:] else {}
        return urlencode(scope | (_FILTERS[count] if count else {}) | filters)

    starts = {"Today": 0, "7 days": 6, "30 days": 29}
    periods: dict[str, dict[str, str]] = {name: {"from": str(today - timedelta(back))} for name, back in starts.items()}
    return {
        "found": found,
        "chosen": days | place,
        "workspaces": sorted({*workspaces, *place.values()}),
        "periods": [(name, urlencode(each | place), each == days) for name, each in (*periods.items(), ("All", {}))],
        "verdicts": [count for count in COUNTS[1:] if found[count] or count in VERDICTS],
        "calls": calls,
        "spelled_cost": spelled_cost,
        "spelled_wait": spelled_wait,
    }
