"""A remote client's recent calls, so that any gate can answer one again, or take its result."""

from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from msgspec import msgpack

from spanseal.errors import Invalid
from spanseal.evidence.events import timestamp
from spanseal.ledger.database import Query
from spanseal.ledger.transaction import Transaction

LEASE = timedelta(hours=1)  # A request can be repeated for this long, and an allowed call must be reported by then.
LATE_RESULTS = timedelta(days=7)  # After its lease, a call is `unknown` until its result comes.
_FIND = "SELECT decision_id, held FROM requests WHERE request = ?"


class Found(NamedTuple):
    decision_id: str | None  # None for a record, or if the client gave up before its request came.
    held: bytes | None  # None once the call has ended.


def ahead(request: str) -> list[Query]:
    return [(_FIND, (request,))]


def find(tx: Transaction, request: str) -> Found | None:
    row = tx.database.one(_FIND, request)
    return Found(row[0], row[1] and tx.secret.decrypt(request, row[1])) if row else None


def add(tx: Transaction, request: str, decision_id: str | None, held: bytes | None, *, is_open: bool = False) -> None:
    row = (
        request,
        decision_id,
        held and tx.secret.encrypt(request, held),
        int(is_open),
        timestamp(tx.clock.latest + LEASE),
    )
    tx.database.run_later("INSERT INTO requests VALUES (?, ?, ?, ?, ?)", [row], dict.fromkeys(ahead(request)))


def close(tx: Transaction, request: str) -> None:
    update = "UPDATE requests SET held = NULL, is_open = 0 WHERE request = ?"
    tx.database.run_later(update, [(request,)], dict.fromkeys(ahead(request)))


def erase(tx: Transaction, decision_ids: Sequence[str]) -> None:
    """Takes the claims and the arguments' digest out of the gate's `Held`. The rest can record the call's end."""
    listed = ", ".join("?" * len(decision_ids))
    query = f"SELECT request, held FROM requests WHERE held IS NOT NULL AND decision_id IN ({listed})"  # noqa: S608
    for request, sealed in tx.database.run(query, *decision_ids):
        try:
            held = msgpack.decode(tx.secret.decrypt(request, sealed))
        except Invalid:  # An altered row must not hold up an erasure.
            close(tx, request)
            continue
        if held["call"]:
            rest = msgpack.encode(held | {"call": b"", "claims": None if held["claims"] else {}})
            tx.database.run("UPDATE requests SET held = ? WHERE request = ?", tx.secret.encrypt(request, rest), request)


def overdue(tx: Transaction, passed: str, most: int) -> tuple[list[str], int]:
    """Forgets requests whose time is up. Returns the decisions that were never reported, and how many it saw."""
    rows = tx.database.run(
        "SELECT request, decision_id, is_open FROM requests WHERE ends_at <= ? LIMIT ?", passed, most
    )
    until = timestamp(tx.clock.latest + LATE_RESULTS)
    late = [(until, request) for request, _, is_open in rows if is_open]
    tx.database.run_later("UPDATE requests SET is_open = 0, ends_at = ? WHERE request = ?", late)
    tx.database.run_later("DELETE FROM requests WHERE request = ?", [(row[0],) for row in rows if not row[2]])
    return [decision_id for _, decision_id, is_open in rows if is_open], len(rows)
