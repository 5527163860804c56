"""Which of the ledger's events are still due to Core, and which it will never take."""

from typing import NamedTuple

from spanseal.ledger.records import Entry, Records
from spanseal.ledger.transaction import Transaction

_PAGE_ROWS = 500
_DISMISSED = ""  # In place of a refusal's reason, once a person has seen it.


class Undelivered(NamedTuple):
    seq: int
    decision_id: str
    refusal: str | None  # None while the event is due.


class Backlog(NamedTuple):
    workspace_id: str
    events: int
    decisions: int
    first_seq: int


class Core(NamedTuple):
    origin: str
    key_id: str | None = None  # Its signer, which stays the same at a new address.


def core_of(records: Records, workspace_id: str) -> Core | None:
    row = records.database.one("SELECT origin, key_id FROM cores WHERE workspace_id = ?", workspace_id)
    return Core(*row) if row else None


def remember_core(tx: Transaction, workspace_id: str, core: Core, *, switch: bool = False) -> None:
    """Only a `switch` replaces a Core that has taken an event."""
    query = """INSERT INTO cores VALUES (?, ?, ?) ON CONFLICT (workspace_id)
        DO UPDATE SET origin = excluded.origin, key_id = excluded.key_id"""
    unless = "" if switch else " WHERE cores.key_id IS NULL OR cores.key_id = excluded.key_id"
    tx.database.run(query + unless, workspace_id, *core)


def of_decision(records: Records, decision_id: str) -> list[Undelivered]:
    query = "SELECT seq, decision_id, refusal FROM outbox WHERE decision_id = ? ORDER BY seq"
    return [Undelivered(*row) for row in records.database.run(query, decision_id)]


def due(records: Records, workspace_id: str, after_seq: int) -> list[Undelivered]:
    """The next page, oldest first."""
    query = "SELECT seq, decision_id, refusal FROM outbox WHERE workspace_id = ? AND refusal IS NULL AND seq > ?"
    rows = records.database.run(f"{query} ORDER BY seq LIMIT {_PAGE_ROWS}", workspace_id, after_seq)
    return [Undelivered(*row) for row in rows]


def backlog(records: Records) -> list[Backlog]:
    query = """SELECT workspace_id, count(*), count(DISTINCT decision_id), min(seq) FROM outbox
        WHERE refusal IS NULL GROUP BY workspace_id ORDER BY workspace_id"""
    return [Backlog(*row) for row in records.database.run(query)]


def refused(records: Records, workspace_id: str) -> list[Undelivered]:
    query = "SELECT seq, decision_id, refusal FROM outbox WHERE workspace_id = ? AND refusal <> ? ORDER BY seq"
    return [Undelivered(*row) for row in records.database.run(query, workspace_id, _DISMISSED)]


def core_id(records: Records, entry: Entry) -> str | None:
    """Core's id for a decision that is written through, or None until Core has its first event."""
    if records.database.one("SELECT 1 FROM outbox WHERE seq = ?", entry.seq):
        return None
    row = records.database.one("SELECT core_id FROM core_ids WHERE decision_id = ?", entry.decision_id)
    return row[0] if row else entry.decision_id


def mark_delivered(tx: Transaction, event: Undelivered, core_id: str) -> None:
    tx.database.run("DELETE FROM outbox WHERE seq = ?", event.seq)
    if core_id != event.decision_id:
        tx.database.run("INSERT INTO core_ids VALUES (?, ?) ON CONFLICT DO NOTHING", event.decision_id, core_id)


def mark_refused(tx: Transaction, event: Undelivered, reason: str) -> None:
    tx.database.run("UPDATE outbox SET refusal = ? WHERE seq = ?", reason, event.seq)


def retry_refused(tx: Transaction, workspace_id: str) -> None:
    tx.database.run("UPDATE outbox SET refusal = NULL WHERE workspace_id = ?", workspace_id)


def dismiss_refused(tx: Transaction, workspace_id: str) -> None:
    query = "UPDATE outbox SET refusal = ? WHERE workspace_id = ? AND refusal IS NOT NULL"
    tx.database.run(query, _DISMISSED, workspace_id)


def note_core_review(tx: Transaction, decision_id: str, seq: int | None) -> None:
    """`seq` is the ledger's copy of Core's review, or None if it was not accepted."""
    tx.database.run("INSERT INTO core_reviews VALUES (?, ?) ON CONFLICT DO NOTHING", decision_id, seq)


def has_core_review(records: Records, decision_id: str) -> bool:
    return records.database.one("SELECT 1 FROM core_reviews WHERE decision_id = ?", decision_id) is not None


def came_from_core(records: Records, event: Undelivered) -> bool:
    query = "SELECT 1 FROM core_reviews WHERE decision_id = ? AND seq = ?"
    return records.database.one(query, event.decision_id, event.seq) is not None
