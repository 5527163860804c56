"""Running totals for limits. They change in the transaction whose events explain them."""

import decimal
import json
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import groupby
from typing import NamedTuple

from spanseal.evidence.events import timestamp
from spanseal.ledger.database import Query
from spanseal.ledger.keyring import Secret
from spanseal.ledger.records import Records
from spanseal.ledger.transaction import Transaction

EXACT = decimal.Context(prec=1000)
_TOTAL = "SELECT total FROM budgets WHERE budget = ?"
_SOONEST = "SELECT expires_at, amount FROM spending WHERE budget = ? ORDER BY expires_at LIMIT ?"
_FEW = 8  # Seldom do more amounts leave a window between two calls.
_CLOCK_SKEW = timedelta(minutes=5)


class Key(NamedTuple):
    """What a total is kept under. If any part changes, it starts from zero."""

    workspace_id: str
    policy_id: str
    limit_id: str
    measure: str
    window_seconds: float | None
    per: str
    owner: str  # The run or the subject.
    by: str | None = None

    def stored(self, secret: Secret) -> str:
        """`by` comes from the arguments, so only its keyed digest is stored."""
        digest = [] if self.by is None else [secret.derive(f"limit/{json.dumps(self)}").hex()[:32]]
        return json.dumps([*self[:-1], *digest])


def totals(records: Records, secret: Secret | None, now: str) -> Iterator[tuple[Key, Decimal | None]]:
    """All of them as they stand, without writing. Each `by` is its digest. An amount takes the secret."""
    gone = defaultdict[str, Decimal](Decimal)
    for budget, amount in records.database.stream("SELECT budget, amount FROM spending WHERE expires_at <= ?", now):
        gone[budget] = EXACT.add(gone[budget], _reveal(secret, budget, amount) if secret else 0)
    query = "SELECT budget, total FROM budgets WHERE expires_at IS NULL OR expires_at > ?"
    for budget, hidden in records.database.stream(query, now):
        amount = EXACT.subtract(_reveal(secret, budget, hidden), gone.get(budget, 0)) if secret else None
        yield Key(*json.loads(budget)), amount


def ahead(budget: str) -> list[Query]:
    """What `total` asks."""
    return [(_TOTAL, (budget,)), (_SOONEST, (budget, _FEW))]


def total(tx: Transaction, budget: str, now: str) -> Decimal:
    """After taking out what has left the window."""
    row, delete = tx.database.one(_TOTAL, budget), "DELETE FROM spending WHERE budget = ? AND expires_at <= ?"
    expired = [(amount,) for expires_at, amount in tx.database.run(_SOONEST, budget, _FEW) if expires_at <= now]
    if len(expired) == _FEW:
        expired = tx.database.run(f"{delete} RETURNING amount", budget, now)
    elif expired:
        tx.database.run_later(delete, [(budget, now)])
    if row is None:
        return Decimal(0)
    left = _reveal(tx.secret, budget, row[0])
    for (amount,) in expired:
        left = EXACT.subtract(left, _reveal(tx.secret, budget, amount))
    if expired:
        tx.database.run_later("UPDATE budgets SET total = ? WHERE budget = ?", [(_hide(tx, budget, left), budget)])
    return left


def add(tx: Transaction, budget: str, before: Decimal, amount: Decimal, until: str | None, *, sliding: bool) -> None:
    """`before` is the total. It is forgotten at `until`; if the window is `sliding`, only this amount is."""
    tx.database.run_later(
        "INSERT INTO budgets VALUES (?, ?, ?) ON CONFLICT (budget) DO UPDATE SET total = excluded.total, "
        "expires_at = CASE WHEN budgets.expires_at > excluded.expires_at "
        "THEN budgets.expires_at ELSE excluded.expires_at END",
        [(budget, _hide(tx, budget, EXACT.add(before, amount)), until)],
    )
    if sliding:
        tx.database.run_later("INSERT INTO spending VALUES (?, ?, ?)", [(budget, until, _hide(tx, budget, amount))])


def amounts_leaving(tx: Transaction, budget: str, most: int) -> list[tuple[str, Decimal]]:
    """When the next amounts leave the window, soonest first."""
    with decimal.localcontext(EXACT):
        moments = groupby(tx.database.run(_SOONEST, budget, most), key=lambda row: row[0])
        return [(at, sum((_reveal(tx.secret, budget, row[1]) for row in rows), Decimal(0))) for at, rows in moments]


def mend_dates(tx: Transaction, budget: str, window: timedelta, now: datetime) -> bool:
    """Amounts that are dated in the future were spent under a wrong clock. Returns whether there were any.

    They move to the last moment that the ledger shows before the clock jumped, or else to now.
    """
    latest = timestamp(now + window + _CLOCK_SKEW)
    if not tx.database.one("SELECT 1 FROM spending WHERE budget = ? AND expires_at > ? LIMIT 1", budget, latest):
        return False
    before = tx.database.one(
        """SELECT created_at FROM decisions WHERE created_at <= ? AND seq < (
            SELECT seq FROM decisions WHERE created_at > ? ORDER BY seq DESC LIMIT 1
        ) ORDER BY seq DESC LIMIT 1""",
        *(timestamp(now), timestamp(now + _CLOCK_SKEW)),
    )
    until = timestamp((datetime.fromisoformat(before[0]) if before else now) + window)
    tx.database.run("UPDATE spending SET expires_at = ? WHERE budget = ? AND expires_at > ?", until, budget, latest)
    tx.database.run("UPDATE budgets SET expires_at = ? WHERE budget = ?", latest, budget)
    return True


def sweep(tx: Transaction, now: str, most: int) -> int:
    """Forgets the amounts whose windows have ended."""
    due = tx.database.run("SELECT budget FROM spending WHERE expires_at <= ? LIMIT ?", now, most)
    for (budget,) in set(due):
        total(tx, budget, now)
    if len(due) == most:  # A total must outlast its parts, or they would be taken out of its successor.
        return most
    ended = "SELECT budget FROM budgets WHERE expires_at <= ? LIMIT ?"
    return len(tx.database.run(f"DELETE FROM budgets WHERE budget IN ({ended}) RETURNING 1", now, most))  # noqa: S608


def _hide(tx: Transaction, budget: str, amount: Decimal) -> bytes:
    """Amounts come from arguments. The padding keeps their size from showing."""
    return tx.secret.encrypt(budget, str(amount).ljust(40).encode())


def _reveal(secret: Secret, budget: str, hidden: bytes) -> Decimal:
    return Decimal(secret.decrypt(budget, hidden).decode())
