"""What policies have learned from results, encrypted. Nothing is evicted: what does not fit marks its fact as full."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import msgspec

from spanseal.evidence.events import Event, timestamp
from spanseal.ledger.keyring import Secret
from spanseal.ledger.transaction import Transaction

MAX_KEYS_PER_FACT = 1000
MAX_ENTRY_BYTES = 16_384
_OVERFLOW = ""  # In place of an entry's digest.
_PADDING_BYTES = 64


class Stored(NamedTuple):
    seq: int  # The event that taught it, so that a later value replaces an earlier one.
    scope: str
    entry: str
    decision_id: str
    value: bytes


def scope_key(secret: Secret, workspace_id: str, subject: str | None, owner: str, fact: str) -> str:
    """`owner` is a conversation, or a run that has none."""
    return secret.derive(f"facts/{(workspace_id, subject, owner, fact)!r}").hex()[:32]


def learn(tx: Transaction, scope: str, key: str | int, value: bytes | None, result: Event, lifetime: timedelta) -> None:
    """`value` is in MessagePack. None removes the older value, in whichever of a call's scopes that is."""
    seq, decision_id = result.seq, result.body.decision_id
    now, until = timestamp(), timestamp(datetime.fromisoformat(result.body.occurred_at) + lifetime)
    entry, packed = tx.secret.derive(f"fact/{scope}/{key!r}").hex()[:32], msgspec.msgpack.encode((key, value))
    if tx.records.is_erased(decision_id):  # While it ran. What it would have replaced is out of date all the same.
        tx.database.run("DELETE FROM facts WHERE scope = ? AND entry = ?", scope, entry)
        return
    query = "SELECT count(*) FROM facts WHERE scope = ? AND entry NOT IN (?, ?) AND expires_at > ?"
    [(others,)] = tx.database.run(query, scope, entry, _OVERFLOW, now)
    if others >= MAX_KEYS_PER_FACT or len(packed) > MAX_ENTRY_BYTES:
        tx.database.run("DELETE FROM facts WHERE scope = ? AND entry = ?", scope, entry)
        entry, packed = _OVERFLOW, msgspec.msgpack.encode(None)
    padded = msgspec.msgpack.encode((packed, bytes(-len(packed) % _PADDING_BYTES)))
    tx.database.run(
        "INSERT INTO facts VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (scope, entry) DO UPDATE SET seq = excluded.seq, "
        "decision_id = excluded.decision_id, value = excluded.value, expires_at = excluded.expires_at, kept_until = "
        "CASE WHEN facts.kept_until > excluded.kept_until THEN facts.kept_until ELSE excluded.kept_until END",
        *(scope, entry, seq, decision_id, tx.secret.encrypt(f"{scope}/{entry}/{decision_id}", padded), until, until),
    )


def recall(tx: Transaction, scopes: Iterable[str], now: str, asked_at: str | None) -> list[Stored]:
    """Oldest first. A call that has waited since `asked_at` also gets what was kept for it."""
    if not (scopes := list(scopes)):
        return []
    query = f"""SELECT seq, scope, entry, decision_id, value FROM facts
        WHERE scope IN ({", ".join("?" * len(scopes))}) AND kept_until > ? AND expires_at > ?"""  # noqa: S608
    return sorted(Stored(*row) for row in tx.database.run(query, *scopes, now, min(now, asked_at or now)))


def opened(
    secret: Secret, rows: Iterable[Stored], fact_of: Mapping[str, str]
) -> tuple[dict[str, dict[str | int, Any] | None], list[str]]:
    """The facts by id, with None for one that overflowed, and the decisions that taught them."""
    latest: dict[tuple[str, str | int], tuple[bytes | None, str]] = {}
    overflowed: dict[str, None] = {}
    for row in rows:
        if row.entry == _OVERFLOW:
            overflowed[fact_of[row.scope]] = None
            continue
        packed, _ = msgspec.msgpack.decode(secret.decrypt(f"{row.scope}/{row.entry}/{row.decision_id}", row.value))
        key, value = msgspec.msgpack.decode(packed)
        latest[fact_of[row.scope], key] = value, row.decision_id
    facts: dict[str, dict[str | int, Any]] = {fact: {} for fact in fact_of.values()}
    for (fact, key), (value, _) in latest.items():
        if value is not None:
            facts[fact][key] = msgspec.msgpack.decode(value)
    return {**facts, **overflowed}, sorted({teacher for value, teacher in latest.values() if value is not None})


def keep(tx: Transaction, scopes: Iterable[str], now: str, until: str) -> None:
    """What a waiting call was judged on lasts for as long as it can be resumed."""
    for scope in scopes:
        query = "UPDATE facts SET kept_until = ? WHERE scope = ? AND expires_at > ? AND kept_until < ?"
        tx.database.run(query, until, scope, now, until)


def sweep(tx: Transaction, now: str, most: int) -> int:
    ended = "SELECT scope, entry FROM facts WHERE kept_until <= ? LIMIT ?"
    return len(tx.database.run(f"DELETE FROM facts WHERE (scope, entry) IN ({ended}) RETURNING 1", now, most))  # noqa: S608
