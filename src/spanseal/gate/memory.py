"""What a policy can read of earlier calls: the tools that started, and the marks, facts and values that they left."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Self

from msgspec import Struct

from spanseal.evidence.canonical import label
from spanseal.evidence.events import Event
from spanseal.evidence.names import UNKNOWN_AGENT
from spanseal.evidence.refusals import NO_RUN, Refusal
from spanseal.gate.limits import Account
from spanseal.gate.session import Session
from spanseal.ledger.keyring import Secret
from spanseal.ledger.state import facts, history
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Query, Writer
from spanseal.policy.combined import Policies, Reads
from spanseal.policy.conditions import FactKeys, noting_keys
from spanseal.policy.facts import VOUCHED, Lesson, Vouching
from spanseal.policy.protocol import Call, Ruling
from spanseal.policy.vouching import Vouched
from spanseal.protocol.messages import THE_CONVERSATION, Place

# One key's value can name the next key. Past either bound, it is cheaper to read the whole fact.
MAX_ROUNDS_BY_KEY = 3
MAX_KEYS_READ_SINGLY = 200
_NOTHING = Reads(False, frozenset())


class Recalled(Struct, frozen=True):
    started: frozenset[str] = frozenset()
    under_way: frozenset[str] = frozenset()  # The tools of calls that may have started, or may be about to.
    rows: tuple[facts.Stored, ...] = ()
    marks: frozenset[str] = frozenset()
    assumed: frozenset[str] = (
        frozenset()
    )  # The marks of calls that are under way, and those that only a client tells of.
    vouched: tuple[facts.Stored, ...] = ()

    def is_outdated_by(self, later: "Recalled") -> bool:
        """A call that has since started, or been taken back, was already allowed for."""
        return not (
            (self.rows, self.vouched) == (later.rows, later.vouched)
            and later.started | later.under_way <= self.started | self.under_way
            and later.marks | later.assumed <= self.marks | self.assumed
        )


class Ruled(Struct, frozen=True):
    ruling: Ruling | Refusal | None
    call: Call  # With the history and the facts that were read.
    reads: Reads
    recalled: Recalled
    facts_from: list[str]
    marks: Collection[str] = ()  # All that the ruling allowed for.


class Memory(Struct, frozen=True):
    """The keys under which the ledger keeps what one run of one subject has done."""

    account: Account
    conversations: tuple[str, ...]
    histories: tuple[str, ...]  # The conversations, and the run itself while a policy reads `history`.
    fact_owners: tuple[str, ...]
    # The client's word, which is sooner than the ledger's.
    started: tuple[str, ...]
    suspected: tuple[str, ...]

    @classmethod
    def of(cls, session: Session, subject: str | None, run: Place, agent: str | None = None) -> Self:
        secret, workspace_id = session.writer.secret, session.caller.workspace_id
        conversations = tuple(history.conversation_key(secret, workspace_id, each) for each in run.conversations)
        is_conversation = run.id == THE_CONVERSATION and conversations
        run_id = (
            conversations[-1]
            if is_conversation
            else run.id and label("/".join(filter(None, (session.caller.name, run.id))))
        )
        has_own = run_id and not is_conversation and session.policies.current.reads_history
        return cls(
            Account(workspace_id, subject, run_id, agent if agent and agent != UNKNOWN_AGENT else None),
            conversations,
            (*conversations, history.run_key(secret, workspace_id, str(run_id))) if has_own else conversations,
            (*conversations, run_id) if run_id and run.owns_facts else conversations,
            tuple(map(label, run.started)),
            tuple(map(label, run.suspected)),
        )

    @property
    def is_kept(self) -> bool:
        """Outside any run, nothing is."""
        return bool(self.account.run_id or self.conversations)

    async def rule(
        self,
        writer: Writer,
        policies: Policies,
        call: Call,
        asked_at: str | None,
        refusal: Refusal | None,
        labels: Collection[str] = (),
    ) -> Ruled:
        """Asks the policy, unless there is a `refusal`. It reads only the history and the facts that are looked at.

        `labels` are marks by the client's word.
        """
        if refusal or not policies.members:
            return Ruled(refusal, call, _NOTHING, Recalled(), [])
        if not any(reads := policies.reads(call.tool)):
            return Ruled(await policies.rule(call), call, reads, Recalled(), [])
        by_key, recalled, rounds = set(reads.keys), Recalled(), 0
        with noting_keys() as asked:
            for file in policies.files if by_key else ():
                file.look_up_facts(call)
        while True:
            reads = _widened(reads, asked, rounds := rounds + 1)
            if self.is_kept:
                recalled = await writer.read(
                    partial(self.recall, reads=reads, asked_at=asked_at), ahead=partial(self.ahead, reads)
                )
            known, teachers = facts.opened(writer.secret, recalled.rows, self.scopes(writer.secret, reads.facts))
            known = {fact: known.get(fact, {}) for fact in reads.facts}
            call = replace(
                call, history=tuple(sorted(recalled.started)), facts=known, marks=tuple(sorted(recalled.marks))
            )
            if recalled.vouched:
                call = replace(call, vouched=Vouched(facts.vouches(writer.secret, recalled.vouched)))
            assumed = {*recalled.assumed, *(labels if reads.marks else ())}
            if history.ANY_MARK in assumed:
                assumed = assumed - {history.ANY_MARK} | policies.marks
            with noting_keys() as asked:
                ruling = await policies.rule(call, recalled.under_way, assumed)
            if all(key in reads.keys[fact] for fact, key in asked if fact in reads.keys):
                break
        is_free = not self.is_kept and isinstance(ruling, Ruling) and ruling.effect == "allow"
        if is_free and policies.looks_for_facts(call.tool, {fact for fact, _ in asked}):
            ruling = NO_RUN  # The run that it lost may have learned what stops it.
        read = {entry: teacher for entry, teacher in teachers.items() if entry in asked or entry[0] not in by_key}
        if by_key:  # A waiting call may keep these, and `erase` finds that copy by `facts_from`.
            call = replace(call, facts={fact: _only(read, fact, values) for fact, values in known.items()})
        return Ruled(ruling, call, reads, recalled, sorted(set(read.values())), recalled.marks | assumed)

    def ahead(self, reads: Reads) -> list[Query]:
        return history.ahead(self.histories if reads.history else ())

    def recall(self, tx: Transaction, reads: Reads, asked_at: str | None) -> Recalled:
        started, under_way, claimed = history.recall(tx, self.histories if reads.history else ())
        if reads.history:  # A client's word alone can only make a ruling stricter.
            started |= under_way.intersection(self.started)
            under_way |= {*self.started, *self.suspected, *claimed}
        scopes = self.scopes(tx.secret, reads.facts)
        rows = facts.recall(tx, {scope: reads.keys.get(fact) for scope, fact in scopes.items()}, asked_at)
        marks, expected, told = history.recall(tx, history.marks_of(self.histories) if reads.marks else ())
        vouched = facts.recall(tx, dict.fromkeys(self.scopes(tx.secret, [VOUCHED] * reads.vouched)), asked_at)
        return Recalled(
            frozenset(started),
            frozenset(under_way),
            tuple(rows),
            frozenset(marks),
            frozenset(expected | told),
            tuple(vouched),
        )

    def scopes(self, secret: Secret, ids: Iterable[str]) -> dict[str, str]:
        """The fact that each scope holds."""
        whose = self.account.workspace_id, self.account.subject
        return {facts.scope_key(secret, *whose, owner, fact): fact for fact in ids for owner in self.fact_owners}

    def learn(self, tx: Transaction, lessons: Iterable[Lesson], result: Event) -> None:
        for fact, key, value, expires in lessons:
            for scope in self.scopes(tx.secret, [fact]):
                if key is None:
                    facts.doubt(tx, scope, result.body.decision_id, expires)
                else:
                    facts.settle_doubt(tx, scope, result.body.decision_id)
                    facts.learn(tx, scope, key, value, result, expires)

    def vouch(self, tx: Transaction, vouchings: Iterable[Vouching], decision_id: str) -> None:
        for forms, expires in vouchings:
            facts.vouch(tx, self.scopes(tx.secret, [VOUCHED]), facts.digests(tx.secret, forms), decision_id, expires)

    def expect_marks(self, tx: Transaction, marks: Iterable[str]) -> None:
        for mark in marks:
            history.expect(tx, history.marks_of(self.histories), mark)

    def settle_marks(self, tx: Transaction, expected: Iterable[str], earned: Collection[str]) -> None:
        for mark in expected:
            (history.started if mark in earned else history.never_started)(tx, history.marks_of(self.histories), mark)

    def doubt(self, tx: Transaction, lessons: Iterable[Lesson], decision_id: str) -> None:
        for fact, _, _, expires in lessons:
            for scope in self.scopes(tx.secret, [fact]):
                facts.doubt(tx, scope, decision_id, expires)


def _widened(reads: Reads, asked: FactKeys, rounds: int) -> Reads:
    wanted = {fact: keys | {key for of, key in asked if of == fact} for fact, keys in reads.keys.items()}
    few = {fact: keys for fact, keys in wanted.items() if len(keys) <= MAX_KEYS_READ_SINGLY}
    return reads._replace(keys=few if rounds <= MAX_ROUNDS_BY_KEY else {})


def _only(
    read: Collection[tuple[str, str | int]], fact: str, values: dict[str | int, Any] | None
) -> dict[str | int, Any] | None:
    return values and {key: value for key, value in values.items() if (fact, key) in read}
