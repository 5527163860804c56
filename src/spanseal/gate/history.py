"""Which tools have started in a conversation. It is kept in the ledger, where a session cannot edit it."""

from collections.abc import Iterable

from spanseal.ledger.keyring import Secret
from spanseal.ledger.transaction import Transaction


def conversation_key(secret: Secret, workspace_id: str, session_id: str) -> str:
    """A session's id can be a credential, so only its keyed digest is stored."""
    return secret.derive(f"conversation/{workspace_id}/{session_id}").hex()[:32]


def remember(tx: Transaction, conversations: Iterable[str], tool: str) -> None:
    for conversation in conversations:
        tx.database.run("INSERT INTO history VALUES (?, ?) ON CONFLICT DO NOTHING", conversation, tool)


def recall(tx: Transaction, conversations: Iterable[str]) -> set[str]:
    query = "SELECT tool FROM history WHERE conversation = ?"
    return {tool for conversation in conversations for (tool,) in tx.database.run(query, conversation)}
