"""The service's own database, which its workers share. Unlike the ledger, it holds conversations in the clear."""

import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

LEASE_SECONDS = 300  # Longer than any run. After it, a ticket whose worker died is free again.
MAX_RETRY_SECONDS = 60
TABLES = """
CREATE TABLE IF NOT EXISTS tickets (id TEXT PRIMARY KEY, ticket TEXT NOT NULL, busy_until REAL NOT NULL DEFAULT 0);
CREATE TABLE IF NOT EXISTS waits (decision_id TEXT PRIMARY KEY, ticket_id TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS resumes (id INTEGER PRIMARY KEY AUTOINCREMENT, ticket_id TEXT, due REAL, pause REAL);
CREATE TABLE IF NOT EXISTS payments (decision_id TEXT PRIMARY KEY, order_id INTEGER, amount REAL);
"""


class Busy(Exception):
    """Another request is running this ticket's agent."""


@dataclass
class Ticket:
    id: str
    subject: str
    lines: list[tuple[str, str]] = field(default_factory=list)  # Who spoke, and what they said.
    session: dict[str, Any] | None = None
    requests: dict[str, dict[str, Any]] = field(default_factory=dict)  # The paused calls, by decision id.


@contextmanager
def transaction() -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect("support.db")) as database, database:
        yield database


def set_up() -> None:
    with transaction() as database:
        database.executescript(TABLES)


def save(ticket: Ticket) -> None:
    with transaction() as database:
        upsert = "INSERT INTO tickets (id, ticket) VALUES (?, ?) ON CONFLICT DO UPDATE SET ticket = excluded.ticket"
        database.execute(upsert, (ticket.id, json.dumps(asdict(ticket))))
        waits = [(decision_id, ticket.id) for decision_id in ticket.requests]
        database.executemany("INSERT OR IGNORE INTO waits VALUES (?, ?)", waits)


def load(ticket_id: str) -> Ticket | None:
    with transaction() as database:
        row = database.execute("SELECT ticket FROM tickets WHERE id = ?", [ticket_id]).fetchone()
    return Ticket(**json.loads(row[0])) if row else None


@contextmanager
def leased(ticket_id: str) -> Iterator[Ticket]:
    """Keeps two workers from writing one conversation. That a refund is paid once does not rest on it."""
    with transaction() as database:
        take = "UPDATE tickets SET busy_until = ? WHERE id = ? AND busy_until < ? RETURNING ticket"
        rows = database.execute(take, (time.time() + LEASE_SECONDS, ticket_id, time.time())).fetchall()
    if not rows:
        raise Busy
    try:
        yield Ticket(**json.loads(rows[0][0]))
    finally:
        with transaction() as database:
            database.execute("UPDATE tickets SET busy_until = 0 WHERE id = ?", [ticket_id])


def queue_resume(decision_id: str) -> None:
    """Does nothing for a call that no saved ticket waits for."""
    with transaction() as database:
        database.execute(
            "INSERT INTO resumes SELECT NULL, ticket_id, 0, 1 FROM waits WHERE decision_id = ?", [decision_id]
        )


def due_resumes() -> list[tuple[int, str]]:
    """The id and ticket of each. It comes due again, later each time, until a worker has finished it."""
    with transaction() as database:
        take = "UPDATE resumes SET due = ? + pause, pause = min(2 * pause, ?) WHERE due < ? RETURNING id, ticket_id"
        return database.execute(take, (time.time(), MAX_RETRY_SECONDS, time.time())).fetchall()


def finish_resume(resume_id: int) -> None:
    with transaction() as database:
        database.execute("DELETE FROM resumes WHERE id = ?", [resume_id])


def pay(idempotency_key: str | None, order: int, amount: float) -> None:
    with transaction() as database:
        database.execute("INSERT INTO payments VALUES (?, ?, ?)", (idempotency_key, order, amount))
