"""Lists decisions for people, from the index. Nothing here is verified."""

import heapq
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from msgspec.structs import asdict, replace

from spanseal.audit.verifying.surroundings import Surroundings
from spanseal.errors import Invalid
from spanseal.evidence.canonical import Json
from spanseal.evidence.payloads import ALLOWED, APPROVAL_REQUIRED, BLOCKED, is_partial_approval
from spanseal.evidence.refusals import REVOKED
from spanseal.evidence.states import FINER_WORDS, State
from spanseal.ledger import log
from spanseal.ledger.records import ANY_KIND, Entry, Filter, Records
from spanseal.ledger.state import archives

ANYONE = "*"  # As a filter's reviewer.
VERDICTS = {"allow": ALLOWED, "ask": APPROVAL_REQUIRED, "deny": BLOCKED}  # By the policy's words for them.
MAX_SUGGESTIONS = 5
_ROWS_AT_ONCE = 64
_WORDS = {verdict: word for word, verdict in VERDICTS.items()}
_NAMES = {
    field: field.removesuffix("_id") for field in ("tool", "agent", "subject", "reviewer", "rule_id", "workspace_id")
}


class Listed(NamedTuple):
    entry: Entry
    state: State

    @property
    def reviewer(self) -> str | None:
        """Whoever had the last word. The index names the last approver even after a revocation."""
        return self.state.answer.reviewer if self.state.answer else self.entry.reviewer

    @property
    def lifts(self) -> bool:
        return self.entry.kind == "halt" and self.state.halt_id is not None

    def fields(self) -> Json:
        return self.entry.fields() | {"reviewer": self.reviewer} | self.state.fields()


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
    """As `Records.entries`, but as things stand now. The filter's status may also be a state's word."""
    status, reviewer = wanted.status, wanted.reviewer
    if reviewer is not None:
        wanted = replace(wanted, reviewer=None, verdict=wanted.verdict or APPROVAL_REQUIRED)
    stored = ("pending", "denied") if status == "denied" else FINER_WORDS.get(status or "", (status,))
    keeps_all = reviewer is None and "pending" not in stored and status not in FINER_WORDS
    bound = limit if keeps_all else None
    entries = heapq.merge(
        *(records.entries(replace(wanted, status=each), newest_first=newest_first, limit=bound) for each in stored),
        key=lambda entry: entry.seq,
        reverse=newest_first,
    )
    rows = as_of_now(records, (each for each in entries if reviewer is None or _answered(records, each, reviewer)))
    return islice((row for row in rows if status in (None, row.state.word, row.state.status)), limit)


def archive_note(records: Records) -> str | None:
    """What a list may lack."""
    if not (files := archives.files(records)) or not (newest := records.newest_archive()):
        return None
    names = " and ".join(files) if len(files) < 3 else f"{files[-1]} and the {len(files) - 1:,} archives before it"
    return f"Decisions up to event {newest.last:,} may be in an archive: {names}. `spanseal report` reads such a file."


def why_none(records: Records, wanted: Filter) -> list[Cause]:
    """For a filter that matches nothing: each part of it that could not match by itself."""
    if wanted.since and wanted.until and wanted.since >= wanted.until:
        return [Cause("The period ends before it begins. Swap its two dates.")]
    causes, searches = [], [Filter(rule_id=wanted.rule_id, kind=kind) for kind in (None, ANY_KIND)]  # They are slow.
    for field, value in asdict(wanted).items():
        if field not in _NAMES or value is None:
            continue
        if field == "reviewer" and (value == ANYONE or any(listed(records, Filter(reviewer=value), limit=1))):
            continue
        if field == "rule_id" and wanted not in searches and any(records.entries(searches[0], limit=1)):
            continue
        near, similar = _folded(value), list[str]()
        for known in records.values_of(field):
            if known == value:
                break
            if len(similar) < MAX_SUGGESTIONS and near in _folded(known):
                similar.append(known)
        else:
            exactly = " A name must match in full, with its case and spaces." if similar else ""
            none = "No decision that is left in the ledger" if records.newest_archive() else "No decision"
            causes.append(Cause(f'{none} has the {_NAMES[field]} "{value}".{exactly}', field, tuple(similar)))
    return causes


def _answered(records: Records, entry: Entry, reviewer: str) -> bool:
    """The index has only the answer that settled the call. Any before it, and a revocation, are in the events."""
    if entry.reviewer and reviewer in (ANYONE, entry.reviewer):
        return True
    with suppress(Invalid):
        bodies = (event.body for event in records.events(entry))
        others = (body.payload for body in bodies if is_partial_approval(body) or body.payload.get("code") == REVOKED)
        return any(reviewer in (ANYONE, name) for payload in others if (name := payload.get("reviewer")))
    return False


def as_of_now(records: Records, entries: Iterator[Entry]) -> Iterator[Listed]:
    around = Surroundings.unverified(records)
    while page := list(islice(entries, _ROWS_AT_ONCE)):
        erased = log.erased_among(records, [entry.seq for entry in page])
        yield from (Listed(entry, around.state_of_row(entry, entry.seq in erased)) for entry in page)


def _folded(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())
