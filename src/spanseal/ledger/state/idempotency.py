"""The decision that each of the host's idempotency keys made."""

from spanseal.ledger.keyring import Secret
from spanseal.ledger.transaction import Transaction


def key_digest(secret: Secret, workspace_id: str, key: str) -> str:
    return secret.derive(f"idempotency/{workspace_id!r}/{key}").hex()


def made_by(tx: Transaction, digest: str) -> str | None:
    row = tx.database.one("SELECT decision_id FROM idempotency WHERE key_digest = ?", digest)
    return row[0] if row else None


def bind(tx: Transaction, digest: str, decision_id: str) -> None:
    tx.database.run("INSERT INTO idempotency VALUES (?, ?)", digest, decision_id)
