"""The shares of limits that paused calls hold. A share is known by a keyed digest of its call and its limit."""

from spanseal.ledger.database import Query
from spanseal.ledger.transaction import Transaction

_OLDEST = "SELECT charged_at, expires_at FROM paused WHERE share = ? ORDER BY charged_at"


def ahead(share: str) -> Query:
    """What `held_since` asks."""
    return _OLDEST, (share,)


def hold(tx: Transaction, share: str, charged_at: str, expires_at: str) -> None:
    tx.database.run_later(
        "INSERT INTO paused VALUES (?, ?, ?)", [(share, charged_at, expires_at)], {ahead(share): None}
    )


def held_since(tx: Transaction, share: str, now: str) -> str | None:
    return next((charged_at for charged_at, expires_at in tx.database.run(_OLDEST, share) if expires_at > now), None)


def release(tx: Transaction, share: str, charged_at: str) -> None:
    tx.database.run_later(
        "DELETE FROM paused WHERE share = ? AND charged_at = ?", [(share, charged_at)], {ahead(share): None}
    )


def sweep(tx: Transaction, now: str, most: int) -> int:
    """Forgetting a row frees nothing: the amount stays in its total, and a resumed call takes its own."""
    due = "SELECT share, charged_at FROM paused WHERE expires_at <= ? LIMIT ?"
    return len(tx.database.run(f"DELETE FROM paused WHERE (share, charged_at) IN ({due}) RETURNING 1", now, most))  # noqa: S608
