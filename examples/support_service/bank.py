"""Stands in for your payments service. It pays only what a warrant covers, and each warrant once."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from spanseal import check_warrant


def pay(warrant: str | None, order: int, amount: float) -> None:
    """Raises `Denied` for a request that went round the gate."""

    def seen(warrant_id: str) -> bool:
        """The warrant is used up by the very row that pays."""
        payment = (warrant_id, order, round(amount * 100))
        return not database.execute("INSERT OR IGNORE INTO payments VALUES (?, ?, ?)", payment).rowcount

    jwks, arguments = Path("jwks.json").read_bytes(), {"order": order, "amount": amount}
    with _books() as database:
        check_warrant(warrant, jwks, audience="bank", tool="refund", arguments=arguments, seen=seen)


def has_paid(warrant_id: str) -> bool:
    with _books() as database:
        return bool(database.execute("SELECT 1 FROM payments WHERE key = ?", [warrant_id]).fetchall())


@contextmanager
def _books() -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect("bank.db")) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS payments (key TEXT PRIMARY KEY, order_id INTEGER, cents INTEGER)")
        yield database
