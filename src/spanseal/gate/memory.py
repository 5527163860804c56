"""What a policy can read of earlier calls: which tools have started, and what their results taught."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec import Struct

from spanseal.evidence.events import Event
from spanseal.ledger.keyring import Secret
from spanseal.ledger.state import facts, history
from spanseal.ledger.transaction import Transaction
from spanseal.policy.combined import Reads
from spanseal.policy.facts import Lesson


@dataclass(slots=True)
class Tree:
    """What a run shares with all its sub-agents."""

    id: str | None  # None if no run can be told, so that a limit per run refuses.
    has_conversation: bool = False  # Whether its first run has one. If not, the tree itself owns the facts.
    started: set[str] = field(default_factory=set)
    under_way: dict[object, str] = field(default_factory=dict)  # The tool of each call that may be about to start.
    charged_until: float = field(default_factory=time.monotonic)


class Recalled(Struct, frozen=True):
    started: frozenset[str] = frozenset()
    under_way: frozenset[str] = frozenset()
    rows: tuple[facts.Stored, ...] = ()

    def is_outdated_by(self, later: "Recalled") -> bool:
        """A call that has since started, or been taken back, was already allowed for."""
        return self.rows != later.rows or not later.started | later.under_way <= self.started | self.under_way


class Memory:
    """One call's way to it. The methods that take a transaction can run more than once."""

    def __init__(
        self, secret: Secret, workspace_id: str, subject: str | None, tree: Tree, conversations: tuple[str, ...]
    ) -> None:
        self._secret = secret
        self._owner = (workspace_id, subject)
        self._tree = tree
        self._conversations = conversations

    @property
    def is_kept(self) -> bool:
        """Outside any run, nothing is."""
        return bool(self._tree.id or self._conversations)

    def recall(self, tx: Transaction, reads: Reads, asked_at: str | None) -> Recalled:
        started, under_way = history.recall(tx, self._conversations if reads.history else ())
        if reads.history:  # In this order, since a call that starts meanwhile moves from the first to the second.
            under_way |= {tool for call, tool in self._tree.under_way.copy().items() if call is not self}
            started |= self._tree.started
        scopes = self.scopes(reads.facts)
        rows = facts.recall(tx, {scope: reads.keys.get(fact) for scope, fact in scopes.items()}, asked_at)
        return Recalled(frozenset(started), frozenset(under_way), tuple(rows))

    def scopes(self, ids: Iterable[str]) -> dict[str, str]:
        """The fact that each scope holds."""
        tree = self._tree
        owners = self._conversations if tree.has_conversation or not tree.id else (*self._conversations, tree.id)
        return {facts.scope_key(self._secret, *self._owner, owner, fact): fact for fact in ids for owner in owners}

    def expect(self, tx: Transaction, tool: str) -> None:
        self._tree.under_way[self] = tool
        history.expect(tx, self._conversations, tool)

    def start(self, tool: str) -> None:
        """The ledger learns of it through `has_started`, together with the call's end."""
        self._tree.started.add(tool)
        self.forget()

    def forget(self) -> None:
        self._tree.under_way.pop(self, None)

    def has_started(self, tx: Transaction, tool: str) -> None:
        history.started(tx, self._conversations, tool)

    def never_started(self, tx: Transaction, tool: str) -> None:
        self.forget()
        history.never_started(tx, self._conversations, tool)

    def learn(self, tx: Transaction, lessons: Iterable[Lesson], result: Event) -> None:
        for fact, key, value, expires in lessons:
            for scope in self.scopes([fact]):
                facts.settle_doubt(tx, scope, result.body.decision_id)
                facts.learn(tx, scope, key, value, result, expires)

    def doubt(self, tx: Transaction, lessons: Iterable[Lesson], decision_id: str) -> None:
        for fact, _, _, expires in lessons:
            for scope in self.scopes([fact]):
                facts.doubt(tx, scope, decision_id, expires)
