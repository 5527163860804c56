"""Reads a ledger, inside one transaction. Nothing read here is trusted until `audit` has checked it."""

import json
import re
from collections.abc import Iterable, Iterator, Reversible
from datetime import datetime
from difflib import get_close_matches
from itertools import groupby, islice
from pathlib import PurePath
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from spanseal.errors import BadInput, Invalid
from spanseal.evidence.canonical import Json, label
from spanseal.evidence.checkpoints import Head
from spanseal.evidence.clock import Clock
from spanseal.evidence.events import Event, parse_body, timestamp
from spanseal.evidence.lifecycle import Decision, advance, begin
from spanseal.evidence.merkle import HASH_BYTES, Frontier, leaf_hash
from spanseal.evidence.payloads import ALSO_MATCHED, KINDS_OF_FORMAT_1, also_matched, rules_in
from spanseal.evidence.signing import PublicKey
from spanseal.ledger.database import Database, Row
from spanseal.ledger.schema import LEDGER_VERSION


class Entry(Struct, frozen=True):
    """A decision's row in the index. `seq` is that of its first event."""

    seq: int
    decision_id: str
    workspace_id: str
    created_at: str
    kind: str
    agent: str
    tool: str | None
    subject: str | None
    verdict: str | None
    status: str
    trace_id: str | None
    parent_decision_id: str | None
    rule_id: str | None = None  # The rule or limit behind `verdict` or `would_have`.
    reviewer: str | None = None  # Who approved or rejected the call.
    would_have: str | None = None  # Observe mode: the verdict that enforcing would have given.
    also_matched: str | None = None  # The other rules that matched, as a JSON list with each id on a new line.

    @classmethod
    def of(cls, seq: int, decision: Decision) -> "Entry":
        opening, header, would_have = decision.opening, decision.header, decision.header.would_have
        verdict, status, rule_id, reviewer = changing_columns(decision)
        ruling = decision.ruling or would_have
        others = also_matched(ruling) if ruling and ALSO_MATCHED in ruling and not decision.by_host else None
        return cls(
            *(seq, opening.decision_id, opening.workspace_id, opening.occurred_at, header.kind, decision.agent),
            *(decision.tool, header.subject, verdict, status, decision.trace_id, header.parent_decision_id),
            *(rule_id, reviewer, _text(would_have.get("decision")) if would_have else None),
            f"[{','.join(map(_line_of, others))}]" if others else None,
        )

    @property
    def other_rules(self) -> list[str]:
        try:
            return msgspec.json.decode(self.also_matched, type=list[str]) if self.also_matched else []
        except (TypeError, ValueError):  # Verifying the decision says that its row was altered.
            return []

    def fields(self) -> Json:
        return msgspec.structs.asdict(self) | {"also_matched": self.other_rules}


def _line_of(rule_id: str) -> str:
    return f"\n{json.dumps(rule_id)}"


def changing_columns(decision: Decision) -> tuple[str | None, str, str | None, str | None]:
    """Those of an `Entry` that later events can change: `verdict`, `status`, `rule_id` and `reviewer`."""
    ruling, review = decision.ruling or decision.header.would_have, decision.review
    rule_id, reviewer = _text(ruling.get("rule_id")) if ruling else None, _text(review.reviewer) if review else None
    return decision.verdict, decision.status, rule_id, reviewer


ANY_KIND = "*"


class Filter(Struct, frozen=True, kw_only=True):
    """Which decisions to list. Fields that are None match everything, but halts and the like need a `kind`."""

    kind: str | None = None
    tool: str | None = None
    agent: str | None = None
    subject: str | None = None
    status: str | None = None
    verdict: str | None = None
    rule_id: str | None = None  # One that fired: it matched, refused later on, or acted on the result.
    reviewer: str | None = None
    would_have: str | None = None
    workspace_id: str | None = None
    parent_decision_id: str | None = None
    trace_id: str | None = None
    event_text: str | None = None  # A LIKE pattern that one of its events must match.
    since: datetime | None = None
    until: datetime | None = None
    before_seq: int | None = None
    from_seq: int | None = None


class Seal(Struct, frozen=True, array_like=True):
    """The head as the last commit signed it."""

    size: int
    peaks: bytes
    key_id: str
    signature: bytes

    def open(self, origin: str, key: PublicKey) -> Head:
        head = Head(origin, self.size, Frontier(self.size, self.peaks).root)
        # The peaks are bound one by one: with the size, there is only one way to fold them into the root.
        shaped = len(self.peaks) == self.size.bit_count() * HASH_BYTES
        if not shaped or not key.signed(head.seal_digest, self.signature):
            raise Invalid("The head of the log was altered: its signature does not match.")
        return head

    def require_newest(self, key_ids: Reversible[str]) -> None:
        """A retired key, which may have been stolen, must not take the log back."""
        if self.key_id != next(reversed(key_ids), None):
            raise Invalid(f"The log's head is signed by {self.key_id}, which is not the current key.")


class ArchiveRow(NamedTuple):
    last: int
    decision_id: str  # That of the signed removal.


ENTRY_COLUMNS = ", ".join(Entry.__struct_fields__)
SELECT_HEAD = "SELECT * FROM head"  # The versions name its columns differently.
_SINCE_VERSION_2 = ("rule_id", "reviewer", "would_have")
_OLDER_COLUMNS = {1: ENTRY_COLUMNS.partition(", rule_id")[0], 2: ENTRY_COLUMNS.partition(", also_matched")[0]}
_CLOCK = msgspec.msgpack.Decoder(Clock)
_PAGE_ROWS = 200
_EVENTS = "SELECT seq, body, previous, chain_hash, signature, key_id, decision FROM events"
_USUAL_KINDS = f"kind || '' IN {KINDS_OF_FORMAT_1!r}"  # As an expression, so that no index is chosen for it.
_HAS_EVENT = "EXISTS (SELECT 1 FROM events WHERE decision = decisions.seq AND {})"
_LIKE = "body LIKE ? ESCAPE '!'"
_CONDITIONS = {
    "trace_id": "seq IN (SELECT decision FROM traces WHERE trace_id = ?)",
    # The index has only the rules of the verdict. This finds too much, which `_fired` then sorts out.
    "rule_id": _HAS_EVENT.format(f"{_LIKE} AND ({_LIKE} OR {_LIKE})"),
    "event_text": _HAS_EVENT.format(_LIKE),
    "since": "created_at >= ?",
    "until": "created_at < ?",
    "before_seq": "seq < ?",
    "from_seq": "seq >= ?",
}


class Records:
    def __init__(self, database: Database[Any], version: int = LEDGER_VERSION) -> None:
        self.database = database
        self.version = version  # A ledger that is only read is never upgraded, so it can lack newer tables.
        self.select_entries = f"SELECT {_OLDER_COLUMNS.get(version, ENTRY_COLUMNS)} FROM decisions"  # noqa: S608

    def origin(self) -> str:
        return str(self.database.run("SELECT origin FROM ledger")[0][0])

    def seal(self) -> Seal:
        return self.head()[0]

    def head(self) -> tuple[Seal, Clock]:
        """With a new reading of the ledger's clock."""
        rows, now = self.database.run(SELECT_HEAD), self.database.now()
        try:
            (row,) = rows
            seal = msgspec.convert(row[:4], Seal, builtin_types=(bytes,))
        except ValueError:
            raise Invalid("The head of the log is missing or was altered.") from None
        try:
            return seal, _CLOCK.decode(row[5]).read(now)
        except (IndexError, TypeError, msgspec.DecodeError):  # The ledger is new, or from an earlier release.
            return seal, Clock.unconfirmed(now)

    def public_keys(self) -> dict[str, PublicKey]:
        """Oldest first. Each id is computed from its key."""
        rows = self.database.run("SELECT pem FROM public_keys ORDER BY since")
        try:
            return {key.key_id: key for key in (PublicKey(str(pem).encode()) for (pem,) in rows)}
        except BadInput:
            raise Invalid("A public key in the ledger was altered.") from None

    def find(self, decision_id: str) -> Entry | None:
        """By its own id or by LoopGrid Core's."""
        if not (decision_id.isascii() and decision_id.isprintable()):
            return None
        row = self.database.one(f"{self.select_entries} WHERE decision_id = ?", decision_id) or self.database.one(
            f"{self.select_entries} WHERE decision_id = (SELECT decision_id FROM core_ids WHERE core_id = ?)",  # noqa: S608
            decision_id,
        )
        return next(self._whole(iter([row]))) if row else None

    def entry(self, decision_id: str) -> Entry:
        if entry := self.find(decision_id):
            return entry
        self.refuse_archived(decision_id)
        raise BadInput(f"The ledger {self.database.name} has no decision {decision_id}. `spanseal log` lists the ids.")

    def refuse_archived(self, decision_id: str) -> None:
        if file := self.archive_of(decision_id):
            raise BadInput(f"{decision_id} was moved to the archive {file}. Give that file to `verify` or `report`.")

    def archive_of(self, decision_id: str) -> str | None:
        """The name of the file that holds all its events, if it was removed. Core's id for it will do."""
        query = """SELECT path FROM archives, archived WHERE archives.last_seq >= archived.last_seq
            AND archived.decision_id = coalesce((SELECT decision_id FROM core_ids WHERE core_id = ?), ?)
            ORDER BY archives.last_seq LIMIT 1"""
        is_id = self.version > 1 and decision_id.isascii() and decision_id.isprintable()
        row = self.database.one(query, decision_id, decision_id) if is_id else None
        return PurePath(str(row[0])).name if row else None

    def last_restore(self) -> Entry | None:
        row = self.database.one(f"{self.select_entries} WHERE kind = 'restored' ORDER BY seq DESC LIMIT 1")
        return Entry(*row) if row else None

    def newest_archive(self) -> ArchiveRow | None:
        query = "SELECT last_seq, decision_id FROM archives ORDER BY last_seq DESC LIMIT 1"
        row = self.database.one(query) if self.version > 1 else None
        return ArchiveRow(row[0], str(row[1])) if row else None

    def entries(self, wanted: Filter, *, newest_first: bool = False, limit: int | None = None) -> Iterator[Entry]:
        given = {name: value for name, value in msgspec.structs.asdict(wanted).items() if value is not None}
        unindexed = {name: given.pop(name) for name in _SINCE_VERSION_2[1:] if name in given and self.version == 1}
        if (rule := wanted.rule_id) is not None:
            name = re.sub("[!%_]", r"!\g<0>", json.dumps(rule, ensure_ascii=False)[:200])
            given["rule_id"] = f"%{name}%", f'%"rule_id":{name}%', f'%"{ALSO_MATCHED}":[%{name}%]%'
        if wanted.kind == ANY_KIND:
            del given["kind"]
        conditions = [_CONDITIONS.get(name, f"{name} = ?") for name in given]
        parts = (part for value in given.values() for part in (value if isinstance(value, tuple) else [value]))
        values = [timestamp(part) if isinstance(part, datetime) else part for part in parts]
        where = " AND ".join(conditions if wanted.kind else [*conditions, _USUAL_KINDS]) or "1 = 1"
        sql = f"{self.select_entries} WHERE {where} ORDER BY seq {'DESC' if newest_first else ''}"
        rows = self.database.stream(sql if limit is None or unindexed or rule else f"{sql} LIMIT {limit:d}", *values)
        entries = self._whole(rows)
        if unindexed:
            entries = (e for e in entries if all(getattr(e, name) == value for name, value in unindexed.items()))
        yield from islice(entries if rule is None else (e for e in entries if self._fired(rule, e)), limit)

    def _fired(self, rule_id: str, entry: Entry) -> bool:
        if rule_id == entry.rule_id or rule_id in entry.other_rules:
            return True
        try:
            return any(rule_id in rules_in(event.body) for event in self.events(entry)[1:])
        except (Invalid, LookupError, TypeError, AttributeError):
            return True  # It stays in the list, and verifying it says what is wrong.

    def require_workspace(self, workspace: str | None) -> None:
        """A mistyped name would otherwise look like a workspace in which all is well."""
        if workspace not in (None, "default") and workspace not in (known := [*self.values_of("workspace_id")]):
            hint = "".join(f" Did you mean {name}?" for name in get_close_matches(str(workspace), known, 1))
            raise BadInput(f"The ledger has no decision in the workspace {workspace}.{hint or ' Check its spelling.'}")

    def values_of(self, field: str) -> Iterator[str]:
        """Each name that a field of `Entry` has in the index, at least once."""
        if self.version == 1 and field in _SINCE_VERSION_2:
            values = (getattr(entry, field) for entry in self.entries(Filter()))
        else:
            values = (row[0] for row in self.database.stream(f"SELECT DISTINCT {field} FROM decisions"))  # noqa: S608
        return (value for value in values if isinstance(value, str))

    def _whole(self, rows: Iterator[Row]) -> Iterator[Entry]:
        """What the index of version 1 lacks is worked out from the events."""
        entries = (Entry(*row) for row in rows)
        if self.version > 1:
            yield from entries
            return
        while page := list(islice(entries, _PAGE_ROWS)):
            calls = [entry.seq for entry in page if entry.kind == "tool"]
            query = f"{_EVENTS} WHERE decision IN ({', '.join('?' * len(calls))}) ORDER BY decision, seq"
            events = dict(_by_decision(self.database.run(query, *calls))) if calls else {}
            yield from (_completed(entry, events[entry.seq]) if entry.seq in events else entry for entry in page)

    def seed(self, entry: Entry) -> bytes | None:
        """None once it has been deleted."""
        row = self.database.one("SELECT seed FROM decisions WHERE seq = ?", entry.seq)
        return row[0] if row else None

    def is_erased(self, decision_id: str) -> bool:
        return bool(self.database.one("SELECT 1 FROM decisions WHERE decision_id = ? AND seed IS NULL", decision_id))

    def events(self, entry: Entry) -> list[Event]:
        rows = self.database.run(f"{_EVENTS} WHERE decision = ? ORDER BY seq", entry.seq)
        if not rows:
            raise Invalid(f"The events of {entry.decision_id} are missing.")
        return [_event(row) for row in rows]

    def event(self, seq: int) -> Event | None:
        row = self.database.one(f"{_EVENTS} WHERE seq = ?", seq)
        return _event(row) if row else None

    def trace_links(self) -> Iterator[Row]:
        """As (trace id, the seq of the decision's first event)."""
        return self.database.stream("SELECT trace_id, decision FROM traces")

    def subtree(self, level: int, end: int) -> bytes:
        row = self.database.one("SELECT chain_hash, subtrees FROM events WHERE seq = ?", end)
        if not row and self.version > 1:
            row = self.database.one("SELECT chain_hash, subtrees FROM archived_leaves WHERE seq = ?", end)
        if not row or not all(isinstance(column, bytes) for column in row):
            raise Invalid(f"Event {end} is missing from the log, or was altered.")
        node: bytes = row[1][(level - 1) * HASH_BYTES : level * HASH_BYTES] if level else leaf_hash(row[0])
        if len(node) != HASH_BYTES:
            raise Invalid(f"The log's tree was altered at event {end}.")
        return node


def parse_events(rows: list[Row]) -> list[Event]:
    return [_event(row) for row in rows]


def _by_decision(rows: Iterable[Row]) -> Iterator[tuple[int, list[Row]]]:
    return ((seq, list(group)) for seq, group in groupby(rows, key=lambda row: row[-1]))


def _completed(entry: Entry, rows: list[Row]) -> Entry:
    try:
        opening, *later = (event.body for event in parse_events(rows))
        decision = begin(opening)
        for body in later:
            decision = advance(decision, body)
    except (Invalid, BadInput):
        return entry  # It stays in the list, and verifying it says what is wrong.
    whole = Entry.of(entry.seq, decision)
    return msgspec.structs.replace(entry, **{name: getattr(whole, name) for name in _SINCE_VERSION_2})


def _text(value: object) -> str | None:
    """A host's own verdict can hold anything."""
    return label(value) if isinstance(value, str) and value else None


def _event(row: Row) -> Event:
    seq, body, previous, chain_hash, signature, key_id, _ = row
    # SQLite lets any column hold any type.
    if not type(body) is type(key_id) is str or not type(previous) is type(chain_hash) is type(signature) is bytes:
        raise Invalid(f"Event {seq} was altered: a column has the wrong type.")
    signed = body.encode()
    return Event(seq, parse_body(seq, signed), signed, previous, chain_hash, signature, key_id)
