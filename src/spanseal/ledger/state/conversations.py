"""The conversation that a subject has where a protocol has none.

A reset gives it another name, so that whatever is kept by conversation starts anew, and nothing has to be deleted.
"""

from spanseal.evidence.commitments import new_seed
from spanseal.evidence.events import Actor, new_id
from spanseal.evidence.payloads import notice
from spanseal.ledger.transaction import Transaction


def current(tx: Transaction, workspace_id: str, subject: str | None) -> str:
    owner = _owner(tx, workspace_id, subject)
    row = tx.database.one("SELECT decision_id FROM resets WHERE owner = ?", owner)
    return f"{owner}/{row[0] if row else ''}"


def reset(tx: Transaction, workspace_id: str, subject: str | None, reason: str, actor: Actor) -> str:
    """Returns the id of the decision that records it."""
    decision_id = new_id("dec")
    tx.create(decision_id, workspace_id, notice("reset", actor, {"subject": subject, "reason": reason}), new_seed())
    tx.database.run(
        "INSERT INTO resets VALUES (?, ?) ON CONFLICT (owner) DO UPDATE SET decision_id = excluded.decision_id",
        *(_owner(tx, workspace_id, subject), decision_id),
    )
    return decision_id


def _owner(tx: Transaction, workspace_id: str, subject: str | None) -> str:
    return tx.secret.derive(f"subject/{(workspace_id, subject)!r}").hex()[:32]
