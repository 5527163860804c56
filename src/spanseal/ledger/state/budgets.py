"""Running totals for limits. They change in the transaction whose events explain them."""

import decimal
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import timedelta
from decimal import Decimal
from itertools import groupby
from typing import Any, NamedTuple

from spanseal.evidence.clock import Clock
from spanseal.evidence.events import timestamp
from spanseal.ledger.database import Changes, Database, Query, Row
from spanseal.ledger.keyring import Secret
from spanseal.ledger.records import Records
from spanseal.ledger.transaction import Transaction

EXACT = decimal.Context(prec=1000)
# A total holds the amounts that end after its `counted_at`. One that has ended stays until the clock is sure of that,
# so that it counts again if the reading was wrong.
_TOTAL = "SELECT total, counted_at, expires_at FROM budgets WHERE budget = ?"
_NEXT_TO_END = """SELECT expires_at, amount FROM spending WHERE budget = ?
    AND expires_at > (SELECT counted_at FROM budgets WHERE budget = ?) ORDER BY expires_at LIMIT ?"""
_ENDING_BETWEEN = "SELECT amount FROM spending WHERE budget = ? AND expires_at > ? AND expires_at <= ?"
_FEW = 8  # Seldom do more amounts leave a window between two calls.
_DIGEST = "#"  # It marks an owner that is stored as its digest.


class Key(NamedTuple):
    """What a total is kept under. If any part changes, it starts from zero."""

    workspace_id: str
    policy_id: str
    limit_id: str
    measure: str
    window_seconds: float | None
    per: str
    owner: str  # The run, the subject or the agent.
    by: str | None = None

    def stored(self, secret: Secret) -> str:
        """A subject is a person's name, and `by` comes from the arguments. So only their keyed digests are stored."""
        owner = subject_digest(secret, self.owner) if self.per == "subject" else self.owner
        digest = [] if self.by is None else [secret.derive(f"limit/{json.dumps(self)}").hex()[:32]]
        return json.dumps([*self[:-2], owner, *digest])


def subject_digest(secret: Secret, subject: str) -> str:
    return _DIGEST + secret.derive(f"limit's subject/{subject}").hex()[:32]


def totals(records: Records, secret: Secret | None, now: str) -> Iterator[tuple[Key, Decimal | None]]:
    """All of them as they stand, without writing. Each key is as it is stored. An amount takes the secret."""
    in_window = defaultdict[str, Decimal](Decimal)
    for budget, amount in records.database.stream("SELECT budget, amount FROM spending WHERE expires_at > ?", now):
        in_window[budget] = EXACT.add(in_window[budget], _reveal(secret, budget, amount) if secret else 0)
    query = "SELECT budget, total FROM budgets WHERE expires_at IS NULL OR expires_at > ?"
    for budget, hidden in records.database.stream(query, now):
        key = Key(*json.loads(budget))
        yield key, None if not secret else in_window[budget] if key.window_seconds else _reveal(secret, budget, hidden)


def ahead(budget: str) -> list[Query]:
    """What `total` asks."""
    return [(_TOTAL, (budget,)), (_NEXT_TO_END, (budget, budget, _FEW))]


def total(tx: Transaction, budget: str, window: timedelta | None = None) -> Decimal:
    """Of the amounts that have not ended by the transaction's clock."""
    if not (row := tx.database.one(_TOTAL, budget)):
        return Decimal(0)
    hidden, counted_at, last_end = row
    if tx.now == counted_at:
        returned, ended = list[Row](), list[Row]()
    elif tx.now < counted_at:
        returned, ended = tx.database.run(_ENDING_BETWEEN, budget, tx.now, counted_at), []
    else:
        soonest = tx.database.run(_NEXT_TO_END, budget, budget, _FEW)
        returned, ended = [], [(amount,) for expires_at, amount in soonest if expires_at <= tx.now]
        if len(ended) == _FEW:
            ended = tx.database.run(_ENDING_BETWEEN, budget, counted_at, tx.now)
    if window and last_end > timestamp(tx.clock.now + window):
        ended += _end_those_dated_ahead(tx, budget, window)
    with decimal.localcontext(EXACT):
        moved = [sum(_reveal(tx.secret, budget, amount) for (amount,) in rows) for rows in (returned, ended)]
        left = _reveal(tx.secret, budget, hidden) + moved[0] - moved[1]
    if returned or ended:
        update, hidden = "UPDATE budgets SET total = ?, counted_at = ? WHERE budget = ?", _hide(tx.secret, budget, left)
        changes = _changes(budget, lambda rows: [(hidden, tx.now, rows[0][2])])
        tx.database.run_later(update, [(hidden, tx.now, budget)], changes)
    return left


def add(
    tx: Transaction, budget: str, before: Decimal, amount: Decimal, at: Clock, lasts: timedelta | None, *, sliding: bool
) -> None:
    """`before` is the `total`. When its time is up it is forgotten, or if it is `sliding`, only this amount is."""
    until = timestamp(at.latest + lasts) if lasts else None
    after = before if sliding and str(until) <= tx.now else EXACT.add(before, amount)
    hidden = _hide(tx.secret, budget, after)
    tx.database.run_later(
        "INSERT INTO budgets VALUES (?, ?, ?, ?) ON CONFLICT (budget) DO UPDATE SET total = excluded.total, "
        "counted_at = excluded.counted_at, expires_at = CASE WHEN budgets.expires_at > excluded.expires_at "
        "THEN budgets.expires_at ELSE excluded.expires_at END",
        [(budget, hidden, until, tx.now)],
        _changes(budget, lambda rows: [(hidden, tx.now, until and max([until, *(row[2] for row in rows if row[2])]))]),
    )
    if sliding and lasts:
        row = (budget, until, _hide(tx.secret, budget, amount), timestamp(at.now + lasts))
        tx.database.run_later("INSERT INTO spending VALUES (?, ?, ?, ?)", [row], _changes(budget, list))


def amounts_leaving(tx: Transaction, budget: str, most: int) -> list[tuple[str, Decimal]]:
    """When the next amounts leave the window, soonest first. Ask for the `total` before."""
    with decimal.localcontext(EXACT):
        moments = groupby(tx.database.run(_NEXT_TO_END, budget, budget, most), key=lambda row: row[0])
        return [(at, sum((_reveal(tx.secret, budget, row[1]) for row in rows), Decimal(0))) for at, rows in moments]


def sweep(tx: Transaction, passed: str, most: int) -> int:
    """Forgets the amounts whose windows have ended."""
    due = tx.database.run("SELECT budget FROM spending WHERE expires_at <= ? LIMIT ?", passed, most)
    for (budget,) in set(due):
        total(tx, budget)
        tx.database.run_later("DELETE FROM spending WHERE budget = ? AND expires_at <= ?", [(budget, passed)])
    if len(due) == most:  # A total must outlast its parts, or they would be taken out of its successor.
        return most
    ended = "SELECT budget FROM budgets WHERE expires_at <= ? LIMIT ?"
    return len(tx.database.run(f"DELETE FROM budgets WHERE budget IN ({ended}) RETURNING 1", passed, most))  # noqa: S608


def hide_subjects(database: Database[Any], secret: Secret) -> None:
    """For the upgrade from version 2, which stored them in the clear."""
    for old, hidden in database.run("SELECT budget, total FROM budgets"):
        *about, per, owner = (parts := json.loads(old))[:7]
        if per == "subject":
            new = json.dumps([*about, per, subject_digest(secret, owner), *parts[7:]])
            moved = _hide(secret, new, _reveal(secret, old, hidden))
            database.run("UPDATE budgets SET budget = ?, total = ? WHERE budget = ?", new, moved, old)
            spent = database.run("DELETE FROM spending WHERE budget = ? RETURNING expires_at, amount", old)
            rows = [(new, expires_at, _hide(secret, new, _reveal(secret, old, amount))) for expires_at, amount in spent]
            database.run_many("INSERT INTO spending VALUES (?, ?, ?, NULL)", rows)


def _end_those_dated_ahead(tx: Transaction, budget: str, window: timedelta) -> list[Row]:
    """Amounts from before the clock went back have left the window once it has run on for as long, whoever was right.

    One that was spent since then leaves by `own_end`, which goes by the reading that it was spent under.
    """
    by_then, ahead = timestamp(tx.clock.went_back_to + window), timestamp(tx.clock.now + window)
    if by_then > tx.now:
        return []
    ended = tx.database.run(
        """UPDATE spending SET expires_at = CASE WHEN own_end <= ? THEN own_end ELSE ? END
        WHERE budget = ? AND expires_at > ? AND (own_end IS NULL OR own_end <= ? OR own_end > ?) RETURNING amount""",
        *(tx.now, by_then, budget, ahead, tx.now, ahead),
    )
    last_end = "coalesce((SELECT max(expires_at) FROM spending WHERE budget = ?), ?)"
    tx.database.run_later(f"UPDATE budgets SET expires_at = {last_end} WHERE budget = ?", [(budget, by_then, budget)])  # noqa: S608
    return ended


def _changes(budget: str, to_total: Callable[[list[Row]], list[Row]]) -> Changes:
    """The next job of a batch may draw on the same budget, and then need not ask the server."""
    total_query, next_to_end = ahead(budget)
    return {total_query: to_total, next_to_end: None}


def _hide(secret: Secret, budget: str, amount: Decimal) -> bytes:
    """Amounts come from arguments. The padding keeps their size from showing."""
    return secret.encrypt(budget, str(amount).ljust(40).encode())


def _reveal(secret: Secret, budget: str, hidden: bytes) -> Decimal:
    return Decimal(secret.decrypt(budget, hidden).decode())
