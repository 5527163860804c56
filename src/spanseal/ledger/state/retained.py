"""The arguments that a policy's `retain` keeps for an audit, encrypted."""

from collections.abc import Iterator

from spanseal.ledger.keyring import Secret
from spanseal.ledger.records import Entry, Records
from spanseal.ledger.transaction import Transaction


def keep(tx: Transaction, decision_id: str, event_id: str, arguments: bytes, until: str) -> None:
    """`arguments` is the canonical encoding that the event committed to."""
    hidden = tx.secret.encrypt(tx.salts(decision_id).owner(f"retained/{event_id}"), arguments)
    tx.database.run("INSERT INTO retained VALUES (?, ?, ?, ?)", decision_id, event_id, until, hidden)


def decisions(records: Records, now: str, up_to: int) -> Iterator[Entry]:
    """Those that have a value, of the decisions that began by the event `up_to`."""
    having = "SELECT decision_id FROM retained WHERE expires_at > ?"
    query = f"{records.select_entries} WHERE decision_id IN ({having}) AND seq <= ? ORDER BY seq"
    return (Entry(*row) for row in (records.database.stream(query, now, up_to) if records.version > 1 else ()))


def of_decision(records: Records, secret: Secret, entry: Entry, now: str) -> dict[str, bytes]:
    """By event id. Nothing is left once the decision's seed is deleted."""
    query = "SELECT event_id, arguments FROM retained WHERE decision_id = ? AND expires_at > ?"
    rows = records.database.run(query, entry.decision_id, now) if records.version > 1 else []
    if not rows or (seed := records.seed(entry)) is None:
        return {}
    return {event: secret.decrypt(secret.salts(seed).owner(f"retained/{event}"), hidden) for event, hidden in rows}


def sweep(tx: Transaction, now: str, most: int) -> int:
    ended = "SELECT decision_id, event_id FROM retained WHERE expires_at <= ? LIMIT ?"
    query = f"DELETE FROM retained WHERE (decision_id, event_id) IN ({ended}) RETURNING 1"  # noqa: S608
    return len(tx.database.run(query, now, most))
