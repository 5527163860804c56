"""Verifies a ledger's head, and any one decision against it in logarithmic time."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import ClassVar, NamedTuple

import msgspec

from spanseal.audit.verifying.surroundings import Surroundings
from spanseal.audit.verifying.timeline import doubt, story
from spanseal.audit.verifying.trust import Trust, Verified
from spanseal.errors import Invalid
from spanseal.evidence.archives import Removal
from spanseal.evidence.chains import check_chain
from spanseal.evidence.checkpoints import Head
from spanseal.evidence.events import Event
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.merkle import Frontier, earlier_root, includes, inclusion_proof
from spanseal.evidence.signing import PublicKey
from spanseal.evidence.states import State
from spanseal.ledger.records import Entry, Records
from spanseal.ledger.state import archives

MAX_PROBLEMS = 20
MAX_REMEMBERED_NODES = 4096


class Checked(NamedTuple):
    decision: Decision
    events: Sequence[Event]


class Audit(ABC):
    """A log that can be followed: a ledger's, or an extract's."""

    head: Head
    seqs: range  # The events that it holds without a gap. They end at the head.
    has_index: ClassVar[bool]

    def __init__(self, records: Records, trust: Trust, keys: Mapping[str, PublicKey]) -> None:
        self.records = records
        self._trust = trust
        self.keys = keys  # Not yet trusted. See `key`.
        self._used: dict[str, PublicKey] = {}

    @property
    def signers(self) -> tuple[str, ...]:
        """The keys that what was checked so far rests on."""
        return tuple(self._used)

    def key(self, key_id: str) -> PublicKey:
        if key_id not in self._used:
            if key_id not in self.keys:
                raise Invalid(f"The evidence does not hold the public key {key_id}.")
            self._used[key_id] = self._trust.require(self.keys[key_id])
        return self._used[key_id]

    def removal(self) -> Removal | None:
        """The signed word that the events before `seqs` were moved to an archive."""
        return None

    @abstractmethod
    def root_at(self, size: int) -> bytes:
        """The root that the log had at `size`, proved against the head."""

    @abstractmethod
    def require_sealed_by(self, key_id: str) -> None:
        """Raises unless the head is signed by this key, which the events show to be the current one."""


class LedgerAudit(Audit):
    """Starts from the signed head. Everything else is believed only as far as it leads to that."""

    has_index = True

    def __init__(self, records: Records, trust: Trust) -> None:
        super().__init__(records, trust, keys := records.public_keys())
        self.subtree = lru_cache(MAX_REMEMBERED_NODES)(records.subtree)
        self.seal = records.seal()
        self.head = self.seal.open(records.origin(), self.key(self.seal.key_id))
        self.seal.require_newest(keys)
        self._archive = records.newest_archive()
        self._removal: Removal | None = None
        self._surroundings = Surroundings(records, lambda entry: self._by_any_key.decision(entry).decision)
        self.seqs = range(self._archive.last + 1 if self._archive else 1, self.head.size + 1)

    def removal(self) -> Removal | None:
        if self._archive and not self._removal:
            entry = self.records.find(self._archive.decision_id)
            if entry and entry.kind == "archive" and entry.seq in self.seqs:
                with suppress(msgspec.ValidationError):
                    signed = msgspec.convert(self.decision(entry).decision.action, Removal)
                    self._removal = signed if signed.last == self._archive.last else None
            if not self._removal:
                raise Invalid(f"The events up to {self._archive.last:,} are said to be archived. No one signed that.")
        return self._removal

    def archive_of(self, decision_id: str) -> str | None:
        """The file to which a decision was moved. It reads the id of every archived decision, once."""
        if file := self.records.archive_of(decision_id):
            self.require_archived_ids()
        return file

    def require_archived_ids(self) -> None:
        if not self._archived_ids_hold:
            raise Invalid("The table `archived`, which says where each removed decision went, was emptied or altered.")

    @cached_property
    def _archived_ids_hold(self) -> bool:
        if (removal := self.removal()) and removal.ids_sha256:
            return removal.ids_sha256 == archives.ids_digest(self.records, removal.last)
        return archives.ids_fit_leaves(self.records)

    def may_lack(self, relative: str, events: Sequence[Event]) -> bool:
        """Whether a decision's run or child is rightly gone. Only one that an archive kept can have lost any."""
        return events[0].seq < self.seqs.start and bool(self.removal() and self.records.archive_of(relative))

    def decision(self, entry: Entry) -> Checked:
        """Checks a decision's signatures, lifecycle, index row and children, and that the log holds its events."""
        events, head = self.records.events(entry), self.head
        decision = self._check(entry, events)
        for event in events:
            index = event.seq - 1
            proof = inclusion_proof(index, head.size, self.subtree) if 0 <= index < head.size else []
            if not includes(head.root, head.size, index, event.chain_hash, proof):
                raise Invalid(f"Event {event.seq} is not in the log that the ledger signed.")
        for child_id in decision.closing.children if decision.closing else ():
            child = self.records.find(child_id)
            if child.parent_decision_id != entry.decision_id if child else not self.may_lack(child_id, events):
                raise Invalid(f"The run {entry.decision_id} had the child {child_id}, which is missing.")
        return Checked(decision, events)

    def by_id(self, decision_id: str) -> Checked:
        """As `decision`, by its own id or by LoopGrid Core's. See `alias_note`."""
        checked = self.decision(self.records.entry(decision_id))
        if checked.decision.decision_id != decision_id and not checked.decision.header.core:
            raise Invalid(f"The index was altered: it gives {decision_id} to a decision that was never sent to Core.")
        return checked

    def state(self, decision: Decision) -> State:
        """Any halt that it rests on is verified too."""
        return self._surroundings.state(decision, self.records.is_erased(decision.decision_id))

    @cached_property
    def _by_any_key(self) -> "LedgerAudit":
        """For halts. The trusted head vouches for them, and whoever checks one call may hold only that call's key."""
        return LedgerAudit(self.records, Trust())

    def root_at(self, size: int) -> bytes:
        if size == 0:
            return Frontier().root
        if not 0 < size <= self.head.size:
            raise Invalid(f"The log once had {size:,} events, and now has {self.head.size:,}: it was cut short.")
        root = earlier_root(size, self.head.size, self.head.root, self.subtree)
        if root is None:
            raise Invalid(f"The log's first {size:,} events do not lead to its signed head.")
        return root

    def require_sealed_by(self, key_id: str) -> None:
        self.seal.require_newest([key_id])

    def _check(self, entry: Entry, events: Sequence[Event]) -> Decision:
        key = self.key(events[0].key_id)
        try:
            decision = check_chain(events, key)
        except Invalid as error:
            raise Invalid(f"{entry.decision_id}: {error}") from None
        if Entry.of(events[0].seq, decision) != entry:
            raise Invalid(f"{entry.decision_id}: its row in the index disagrees with its signed events.")
        return decision


def verify_decision(audit: LedgerAudit, decision_id: str) -> Verified:
    decision, events = audit.by_id(decision_id)
    state = audit.state(decision)
    notes = (alias_note(decision_id, decision), story(decision, events, state))
    about = {"decision_id": decision.decision_id, "tool": decision.tool, "verdict": decision.verdict}
    return Verified(
        f"{decision.decision_id} ({decision.tool or decision.header.kind}, {state.word}) is intact: "
        f"{len(events)} events, all in the log.",
        audit.signers,
        about | state.fields() | {"events": len(events)},
        (f"The call {what}.",) if (what := doubt(decision)) else (),
        tuple(filter(None, notes)),
    )


def alias_note(asked_for: str, decision: Decision) -> str | None:
    if asked_for == decision.decision_id:
        return None
    return f"This is {decision.decision_id}. That Core calls it {asked_for} is the ledger's note, which is not signed."
