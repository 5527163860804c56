"""The conversation that a subject has where a protocol has none.

A reset gives it another name, so that whatever is kept by conversation starts anew, and nothing has to be deleted.
"""

from spanseal.evidence.commitments import new_seed
from spanseal.evidence.events import Actor, new_id
from spanseal.evidence.payloads import notice
from spanseal.ledger.database import Query
from spanseal.ledger.keyring import Secret
from spanseal.ledger.transaction import Transaction

_LAST_RESET = "SELECT decision_id FROM resets WHERE owner = ?"


def owner_of(secret: Secret, workspace_id: str, subject: str | None) -> str:
    return secret.derive(f"subject/{(workspace_id, subject)!r}").hex()[:32]


def name(owner: str, reset_by: str | None) -> str:
    return f"{owner}/{reset_by or ''}"


def last_reset(tx: Transaction, owner: str) -> str | None:
    row = tx.database.one(_LAST_RESET, owner)
    return row[0] if row else None


def ahead(owner: str) -> list[Query]:
    return [(_LAST_RESET, (owner,))]


def reset(tx: Transaction, workspace_id: str, subject: str | None, reason: str, actor: Actor) -> str:
    """Returns the id of the decision that records it."""
    decision_id = new_id("dec")
    tx.create(decision_id, workspace_id, notice("reset", actor, {"subject": subject, "reason": reason}), new_seed())
    tx.database.run(
        "INSERT INTO resets VALUES (?, ?) ON CONFLICT (owner) DO UPDATE SET decision_id = excluded.decision_id",
        *(owner_of(tx.secret, workspace_id, subject), decision_id),
    )
    return decision_id
