"""Which tools have started in a conversation. It is kept in the ledger, where a session cannot edit it.

A conversation's never expires, or a saved session would lose its taint. A run's own goes a while after its last call,
except for its marks, of which no client keeps a copy.
"""

from collections.abc import Sequence
from datetime import timedelta

from spanseal.evidence.events import timestamp
from spanseal.ledger.database import Query
from spanseal.ledger.keyring import Secret
from spanseal.ledger.transaction import Transaction

# Nothing tells the ledger that a crashed run has ended, so what a run has goes this long after its last use.
RUN_LIFETIME = timedelta(days=7)
_CLAIMED = "\x1f"
_OF_A_RUN = "run/"
_MARKS = "/marks"
ANY_MARK = "*"
_RECALL = "SELECT tool, awaited FROM history WHERE conversation = ?"
_PUT = """INSERT INTO history VALUES (?, ?, {0}, ?)
    ON CONFLICT (conversation, tool) DO UPDATE SET expires_at = excluded.expires_at, awaited = {1}"""


def conversation_key(secret: Secret, workspace_id: str, session_id: str) -> str:
    """A session's id can be a credential, so only its keyed digest is stored."""
    return secret.derive(f"conversation/{workspace_id}/{session_id}").hex()[:32]


def run_key(secret: Secret, workspace_id: str, run_id: str) -> str:
    return _OF_A_RUN + conversation_key(secret, workspace_id, run_id)


def marks_of(conversations: Sequence[str]) -> list[str]:
    """Marks are kept as if they were tools, under keys of their own."""
    return [key + _MARKS for key in conversations]


def doubt_marks(tx: Transaction) -> None:
    """A restored ledger may have lost any mark of any conversation that it knows."""
    tx.database.run(
        """INSERT INTO history SELECT conversation || ?, ?, NULL, max(expires_at) FROM history
        WHERE conversation NOT LIKE ? GROUP BY conversation ON CONFLICT (conversation, tool) DO NOTHING""",
        _MARKS,
        _CLAIMED + ANY_MARK,
        f"%{_MARKS}",
    )


def expect(tx: Transaction, conversations: Sequence[str], tool: str) -> None:
    """A call was admitted. If its process dies, it stays under way for good, which can only refuse more."""
    _put(tx, _PUT.format("1", "history.awaited + 1"), conversations, tool)


def started(tx: Transaction, conversations: Sequence[str], tool: str) -> None:
    _put(tx, _PUT.format("NULL", "NULL"), conversations, tool)


def claimed(tx: Transaction, conversations: Sequence[str], tool: str) -> None:
    """A client of the gate service says that the tool ran ungoverned. That can only make a ruling stricter."""
    started(tx, conversations, _CLAIMED + tool)


def never_started(tx: Transaction, conversations: Sequence[str], tool: str) -> None:
    _for_each(tx, "UPDATE history SET awaited = awaited - 1 WHERE conversation = ? AND tool = ?", conversations, tool)
    _for_each(tx, "DELETE FROM history WHERE conversation = ? AND tool = ? AND awaited = 0", conversations, tool)


def ahead(conversations: Sequence[str]) -> list[Query]:
    """What `recall` asks."""
    return [(_RECALL, (conversation,)) for conversation in conversations]


def recall(tx: Transaction, conversations: Sequence[str]) -> tuple[set[str], set[str], set[str]]:
    """The tools that have started, those of calls that are only under way, and those that were `claimed`."""
    rows = [row for conversation in conversations for row in tx.database.run(_RECALL, conversation)]
    said = {tool.removeprefix(_CLAIMED) for tool, _ in rows if tool.startswith(_CLAIMED)}
    rows = [row for row in rows if not row[0].startswith(_CLAIMED)]
    return {tool for tool, awaited in rows if awaited is None}, {tool for tool, awaited in rows if awaited}, said


def sweep(tx: Transaction, passed: str, most: int) -> int:
    ended = "SELECT conversation, tool FROM history WHERE expires_at <= ? LIMIT ?"
    query = f"DELETE FROM history WHERE (conversation, tool) IN ({ended}) RETURNING 1"  # noqa: S608
    return len(tx.database.run(query, passed, most))


def _put(tx: Transaction, query: str, conversations: Sequence[str], tool: str) -> None:
    if conversations:
        until = timestamp(tx.clock.latest + RUN_LIFETIME)
        rows = [
            (key, tool, until if key.startswith(_OF_A_RUN) and not key.endswith(_MARKS) else None)
            for key in conversations
        ]
        tx.database.run_later(query, rows, dict.fromkeys(ahead(conversations)))


def _for_each(tx: Transaction, query: str, conversations: Sequence[str], tool: str) -> None:
    if conversations:
        tx.database.run_later(
            query, [(conversation, tool) for conversation in conversations], dict.fromkeys(ahead(conversations))
        )
