"""The service's own database, which its workers share. Unlike the ledger, it holds conversations in the clear.

A row whose `due` has passed is work for whichever worker takes it first. It comes due again until one has finished it.
"""

import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

LEASE_SECONDS = 300  # After it, a ticket whose worker died is free again.
LOOK_UP_SECONDS = 120  # Well past the end of a warrant.
MAX_RETRY_SECONDS = 60
TABLES = """
CREATE TABLE IF NOT EXISTS tickets (
    id TEXT PRIMARY KEY, subject TEXT NOT NULL, ticket TEXT NOT NULL,
    due REAL, pause REAL NOT NULL DEFAULT 1, busy_until REAL NOT NULL DEFAULT 0
);
CREATE INDEX IF NOT EXISTS tickets_by_due ON tickets (due) WHERE due IS NOT NULL;
CREATE TABLE IF NOT EXISTS refunds (
    decision_id TEXT PRIMARY KEY, ticket_id TEXT NOT NULL, order_id INTEGER NOT NULL, cents INTEGER NOT NULL,
    due REAL, is_paid INTEGER
);
CREATE UNIQUE INDEX IF NOT EXISTS refunds_once ON refunds (ticket_id, order_id, cents) WHERE is_paid IS NOT 0;
CREATE INDEX IF NOT EXISTS refunds_by_due ON refunds (due) WHERE due IS NOT NULL;
"""


class Busy(Exception):
    """The agent has not finished with this ticket's last message."""


@dataclass
class Turn:
    """The work on one message, until the agent has answered it."""

    claims: dict[str, Any]  # Those of whoever sent it, for the calls that follow a pause.
    began: bool = False  # Whether a run has been started and has not yet paused or ended.
    session: dict[str, Any] | None = None
    requests: dict[str, dict[str, Any]] = field(default_factory=dict)  # The paused calls, by decision id.


@dataclass
class Ticket:
    id: str
    subject: str
    lines: list[tuple[str, str]] = field(default_factory=list)  # Who spoke, and what they said.
    forms: list[list[str]] = field(default_factory=list)  # The id and text of each form that was taken.
    turn: Turn | None = None


class Refund(NamedTuple):
    decision_id: str
    order: int
    cents: int
    is_paid: bool | None  # None until the bank has said.

    def __str__(self) -> str:
        state = "Being paid" if self.is_paid is None else "Paid" if self.is_paid else "Not paid"
        return f"{state}: {self.cents // 100:,}.{self.cents % 100:02} on order {self.order}."


@contextmanager
def transaction() -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect("support.db", timeout=30)) as database, database:
        yield database


def query(sql: str, *values: object) -> list[Any]:
    with transaction() as database:
        return database.execute(sql, values).fetchall()


def set_up() -> None:
    with transaction() as database:
        database.executescript(TABLES)


def create(ticket: Ticket) -> None:
    query("INSERT INTO tickets (id, subject, ticket) VALUES (?, ?, ?)", ticket.id, ticket.subject, _encoded(ticket))


def load(ticket_id: str) -> Ticket | None:
    return next((_decoded(row[0]) for row in query("SELECT ticket FROM tickets WHERE id = ?", ticket_id)), None)


def tickets_of(subject: str) -> list[Ticket]:
    """The latest in which something was said."""
    used = "subject = ? AND json_array_length(ticket, '$.lines') > 0"
    rows = query(f"SELECT ticket FROM tickets WHERE {used} ORDER BY rowid DESC LIMIT 20", subject)  # noqa: S608
    return [_decoded(row[0]) for row in rows]


def add_message(ticket_id: str, form_id: str, text: str, claims: dict[str, Any]) -> None:
    """Makes the ticket due. A form that is sent again changes nothing."""
    with transaction() as database:
        database.execute("BEGIN IMMEDIATE")
        ticket = _decoded(database.execute("SELECT ticket FROM tickets WHERE id = ?", [ticket_id]).fetchone()[0])
        if [form_id, text] in ticket.forms:
            return
        if ticket.turn:
            raise Busy
        ticket.forms.append([form_id, text])
        ticket.lines.append(("You", text))
        ticket.turn = Turn(claims)
        database.execute(
            "UPDATE tickets SET ticket = ?, due = 0, pause = 1 WHERE id = ?", (_encoded(ticket), ticket_id)
        )


def take_due_tickets() -> list[Ticket]:
    """Each is leased to the caller, who must `release` it."""
    take = """UPDATE tickets SET busy_until = ?1 + ?2, due = ?1 + pause, pause = min(2 * pause, ?3)
        WHERE due <= ?1 AND busy_until <= ?1 RETURNING ticket"""
    return [_decoded(row[0]) for row in query(take, time.time(), LEASE_SECONDS, MAX_RETRY_SECONDS)]


def save(ticket: Ticket) -> None:
    """A ticket whose turn is over is due no more."""
    update = "UPDATE tickets SET ticket = ?, due = CASE WHEN ? THEN due END WHERE id = ?"
    query(update, _encoded(ticket), ticket.turn is not None, ticket.id)


def release(ticket: Ticket) -> None:
    query("UPDATE tickets SET busy_until = 0 WHERE id = ?", ticket.id)


def wake(decision_id: str) -> None:
    """Makes the ticket that waits for this call due at once."""
    query("UPDATE tickets SET due = 0, pause = 1 WHERE due IS NOT NULL AND instr(ticket, ?)", decision_id)


def add_refund(ticket_id: str, refund: Refund) -> bool:
    """False if the ticket has that refund already. Unless the caller settles it soon, any worker will."""
    values = (refund.decision_id, ticket_id, refund.order, refund.cents, time.time() + LOOK_UP_SECONDS)
    return bool(query("INSERT INTO refunds VALUES (?, ?, ?, ?, ?, NULL) ON CONFLICT DO NOTHING RETURNING 1", *values))


def take_due_refunds() -> list[Refund]:
    take = "UPDATE refunds SET due = ?1 + ?2 WHERE due <= ?1 RETURNING decision_id, order_id, cents, is_paid"
    return [Refund(*row) for row in query(take, time.time(), MAX_RETRY_SECONDS)]


def settle(refund: Refund, *, is_paid: bool) -> None:
    query("UPDATE refunds SET due = NULL, is_paid = ? WHERE decision_id = ?", is_paid, refund.decision_id)


def refunds_of(ticket_id: str) -> list[Refund]:
    select = "SELECT decision_id, order_id, cents, is_paid FROM refunds WHERE ticket_id = ? ORDER BY rowid"
    return [Refund(*row) for row in query(select, ticket_id)]


def _encoded(ticket: Ticket) -> str:
    return json.dumps(asdict(ticket))


def _decoded(text: str) -> Ticket:
    fields = json.loads(text)
    return Ticket(**fields | {"turn": fields["turn"] and Turn(**fields["turn"])})
