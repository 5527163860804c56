"""Which tools have started in a conversation. It is kept in the ledger, where a session cannot edit it.

It never expires, or a saved session would lose its taint.
"""

from collections.abc import Sequence

from spanseal.ledger.keyring import Secret
from spanseal.ledger.transaction import Transaction


def conversation_key(secret: Secret, workspace_id: str, session_id: str) -> str:
    """A session's id can be a credential, so only its keyed digest is stored."""
    return secret.derive(f"conversation/{workspace_id}/{session_id}").hex()[:32]


def expect(tx: Transaction, conversations: Sequence[str], tool: str) -> None:
    """A call was admitted. If its process dies, it stays under way for good, which can only refuse more."""
    query = "INSERT INTO history VALUES (?, ?, 1) ON CONFLICT (conversation, tool) DO UPDATE SET awaited = "
    _for_each(tx, f"{query} history.awaited + 1", conversations, tool)


def started(tx: Transaction, conversations: Sequence[str], tool: str) -> None:
    query = "INSERT INTO history VALUES (?, ?, NULL) ON CONFLICT (conversation, tool) DO UPDATE SET awaited = NULL"
    _for_each(tx, query, conversations, tool)


def never_started(tx: Transaction, conversations: Sequence[str], tool: str) -> None:
    _for_each(tx, "UPDATE history SET awaited = awaited - 1 WHERE conversation = ? AND tool = ?", conversations, tool)
    _for_each(tx, "DELETE FROM history WHERE conversation = ? AND tool = ? AND awaited = 0", conversations, tool)


def recall(tx: Transaction, conversations: Sequence[str]) -> tuple[set[str], set[str]]:
    """The tools that have started, and those of calls that are only under way."""
    query = f"SELECT tool, awaited FROM history WHERE conversation IN ({', '.join('?' * len(conversations))})"  # noqa: S608
    rows = tx.database.run(query, *conversations) if conversations else []
    return {tool for tool, awaited in rows if awaited is None}, {tool for tool, awaited in rows if awaited}


def _for_each(tx: Transaction, query: str, conversations: Sequence[str], tool: str) -> None:
    if conversations:
        tx.database.run_later(query, [(conversation, tool) for conversation in conversations])
