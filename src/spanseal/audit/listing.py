"""Lists decisions for people, from the index. Nothing here is verified."""

import heapq
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from msgspec.structs import asdict, replace

from spanseal.audit.timeline import has_expired
from spanseal.errors import Invalid
from spanseal.evidence.payloads import ALLOWED, APPROVAL_REQUIRED, BLOCKED, is_partial_approval
from spanseal.ledger.records import Entry, Filter, Records

ANYONE = "*"  # As a filter's reviewer.
VERDICTS = {"allow": ALLOWED, "ask": APPROVAL_REQUIRED, "deny": BLOCKED}  # By the policy's words for them.
MAX_SUGGESTIONS = 5
_WORDS = {verdict: word for word, verdict in VERDICTS.items()}
_NAMES = {"tool": "tool", "subject": "subject", "reviewer": "reviewer", "rule_id": "rule", "workspace_id": "workspace"}


class Listed(NamedTuple):
    """An approval that has expired is `denied` in `entry`, whether or not a bridge has yet recorded that."""

    entry: Entry
    expired: bool = False

    @property
    def status(self) -> str:
        return "expired" if self.expired else self.entry.status


class Cause(NamedTuple):
    """Why a filter matches nothing. `similar` are values of `field` that would."""

    sentence: str
    field: str = ""
    similar: tuple[str, ...] = ()


def verdict_word(verdict: str | None) -> str | None:
    return _WORDS.get(verdict, verdict) if verdict else None


def listed(
    records: Records, wanted: Filter, *, newest_first: bool = False, limit: int | None = None
) -> Iterator[Listed]:
    """As `Records.entries`, but as things stand now. The filter's status may be "expired"."""
    status, reviewer = wanted.status, wanted.reviewer
    if reviewer is not None:
        wanted = replace(wanted, reviewer=None, verdict=wanted.verdict or APPROVAL_REQUIRED)
    stored = ("pending", "denied") if status in ("denied", "expired") else (status,)
    bound = None if reviewer is not None or "pending" in stored else limit  # Some of those rows are dropped below.
    entries = heapq.merge(
        *(records.entries(replace(wanted, status=each), newest_first=newest_first, limit=bound) for each in stored),
        key=lambda entry: entry.seq,
        reverse=newest_first,
    )
    rows = (_as_of_now(records, entry) for entry in entries if reviewer is None or _answered(records, entry, reviewer))
    return islice((row for row in rows if status in (None, row.status, row.entry.status)), limit)


def why_none(records: Records, wanted: Filter) -> list[Cause]:
    """For a filter that matches nothing: each part of it that could not match by itself."""
    if wanted.since and wanted.until and wanted.since >= wanted.until:
        return [Cause("The period ends before it begins. Swap its two dates.")]
    causes = []
    for field, value in asdict(wanted).items():
        if field not in _NAMES or value is None:
            continue
        if field == "reviewer" and (value == ANYONE or any(listed(records, Filter(reviewer=value), limit=1))):
            continue
        near, similar = _folded(value), list[str]()
        for known in records.values_of(field):
            if known == value:
                break
            if len(similar) < MAX_SUGGESTIONS and near in _folded(known):
                similar.append(known)
        else:
            exactly = " A name must match in full, with its case and spaces." if similar else ""
            causes.append(Cause(f'No decision has the {_NAMES[field]} "{value}".{exactly}', field, tuple(similar)))
    return causes


def _answered(records: Records, entry: Entry, reviewer: str) -> bool:
    """The index has only the answer that settled the call. Any before it are in the events."""
    if entry.reviewer and reviewer in (ANYONE, entry.reviewer):
        return True
    with suppress(Invalid):
        earlier = (event.body for event in records.events(entry) if is_partial_approval(event.body))
        return any(reviewer in (ANYONE, body.payload.get("reviewer")) for body in earlier)
    return False


def _as_of_now(records: Records, entry: Entry) -> Listed:
    if entry.verdict == APPROVAL_REQUIRED and entry.status in ("pending", "denied"):
        with suppress(Invalid):  # It stays in the list, and verifying it says what is wrong.
            if has_expired(entry.status, records.events(entry)):
                return Listed(replace(entry, status="denied"), expired=True)
    return Listed(entry)


def _folded(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())
