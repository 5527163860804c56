"""Stands in for your payment provider. Like a real one, it pays once for each idempotency key."""

import sqlite3
from contextlib import closing


def pay(idempotency_key: str, order: int, cents: int) -> None:
    with closing(sqlite3.connect("bank.db")) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS payments (key TEXT PRIMARY KEY, order_id INTEGER, cents INTEGER)")
        database.execute("INSERT OR IGNORE INTO payments VALUES (?, ?, ?)", (idempotency_key, order, cents))
