"""Verifies a ledger: one decision in logarithmic time, or all of it in constant memory."""

from collections.abc import Callable, Container, Sequence
from functools import cache
from typing import NamedTuple

from spanseal.audit.signatures import with_good_signatures
from spanseal.audit.timeline import authority, doubt
from spanseal.audit.trust import Trust, Verified
from spanseal.errors import Invalid
from spanseal.evidence.chains import check_chain
from spanseal.evidence.events import Event, Signed
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.merkle import Frontier, earlier_root, includes, inclusion_proof
from spanseal.evidence.payloads import trace_of
from spanseal.evidence.signing import PublicKey
from spanseal.ledger.records import Entry, Filter, Records, parse_events

MAX_PROBLEMS = 20


class Checked(NamedTuple):
    decision: Decision
    events: Sequence[Event]


class LedgerAudit:
    """Starts from the signed head. Everything else is believed only as far as it leads to that."""

    def __init__(self, records: Records, trust: Trust) -> None:
        self.records = records
        self._trust = trust
        self._keys = records.public_keys()
        self._used: dict[str, PublicKey] = {}
        self._subtrees = cache(records.subtree)
        self._seal = records.seal()
        self.head = self._seal.open(records.origin(), self.key(self._seal.key_id))
        self._seal.require_newest(self._keys)

    @property
    def signers(self) -> tuple[str, ...]:
        """The keys that what was checked so far rests on."""
        return tuple(self._used)

    def key(self, key_id: str) -> PublicKey:
        if key_id not in self._used:
            if key_id not in self._keys:
                raise Invalid(f"The ledger does not hold the public key {key_id}.")
            self._used[key_id] = self._trust.require(self._keys[key_id])
        return self._used[key_id]

    def decision(self, entry: Entry) -> Checked:
        """Checks a decision's signatures, lifecycle, index row and children, and that the log holds its events."""
        events, head = self.records.events(entry), self.head
        decision = self._check(entry, events)
        for event in events:
            index = event.seq - 1
            proof = inclusion_proof(index, head.size, self._subtrees) if 0 <= index < head.size else []
            if not includes(head.root, head.size, index, event.chain_hash, proof):
                raise Invalid(f"Event {event.seq} is not in the log that the ledger signed.")
        for child_id in decision.closing.children if decision.closing else ():
            child = self.records.find(child_id)
            if child is None or child.parent_decision_id != entry.decision_id:
                raise Invalid(f"The run {entry.decision_id} had the child {child_id}, which is missing.")
        return Checked(decision, events)

    def by_id(self, decision_id: str) -> Checked:
        """As `decision`, by its own id or by LoopGrid Core's. See `alias_note`."""
        checked = self.decision(self.records.entry(decision_id))
        if checked.decision.decision_id != decision_id and not checked.decision.header.core:
            raise Invalid(f"The index was altered: it gives {decision_id} to a decision that was never sent to Core.")
        return checked

    def root_at(self, size: int) -> bytes:
        """The root that the log had at `size`, proved against today's head."""
        if size == 0:
            return Frontier().root
        if not 0 < size <= self.head.size:
            raise Invalid(f"The log once had {size:,} events, and now has {self.head.size:,}: it was cut short.")
        root = earlier_root(size, self.head.size, self.head.root, self._subtrees)
        if root is None:
            raise Invalid(f"The log's first {size:,} events do not lead to its signed head.")
        return root

    def everything(self, advance: Callable[[int], object] = lambda _: None) -> Verified:
        """Checks the log's tree, then every decision. `advance` is told how many more events are done."""
        problems: list[str] = []
        try:
            self._check_log()
        except Invalid as error:
            problems += error.problems
        decisions, unfinished, ungoverned = 0, 0, 0
        entries, current_key, trace_links = self.records.entries(Filter()), None, 0
        entry = next(entries, None)
        for seq, rows, good in with_good_signatures(self.records.rows_by_decision(), self._keys):
            while entry and isinstance(seq, int) and entry.seq < seq:
                problems.append(f"The events of {entry.decision_id} are missing.")
                entry = next(entries, None)
            try:
                if entry is None or entry.seq != seq:
                    raise Invalid(f"The decision that begins at event {rows[0][0]} is missing from the index.")
                indexed, entry = entry, next(entries, None)
                events = parse_events(rows)
                decision = self._check(indexed, events, good)
                current_key = _next_key(decision, events[0], current_key)
                traces = {trace_of(event.body).trace_id for event in events} - {None}
                trace_links += sum(hash((trace_id, seq)) for trace_id in traces)  # In any order, in constant memory.
                decisions += 1
                unfinished += decision.status in ("started", "unknown")
                ungoverned += decision.status == "ungoverned"
            except Invalid as error:
                problems += [problem for problem in error.problems if problem not in problems]
                current_key = None
            advance(len(rows))
            if len(problems) >= MAX_PROBLEMS:
                raise Invalid(*problems[:MAX_PROBLEMS], f"Checking stopped after {MAX_PROBLEMS} problems.")
        if entry:
            problems.append(f"The events of {entry.decision_id} are missing.")
        if problems:
            raise Invalid(*problems)
        if current_key is not None:  # As the signed rotations have it. The ledger's list of keys is unsigned.
            self._seal.require_newest([current_key])
        if sum(map(hash, self.records.trace_links())) != trace_links:
            raise Invalid("The index of traces was altered.")
        notes = {"began and have no known result": unfinished, "ran without passing the gate": ungoverned}
        return Verified(
            f"{decisions:,} decisions and {self.head.size:,} events are intact.",
            self.signers,
            {"decisions": decisions, "events": self.head.size, "root": self.head.root.hex()},
            tuple(f"{count:,} of the tool calls {what}." for what, count in notes.items() if count),
        )

    def _check(self, entry: Entry, events: Sequence[Event], good: Container[Signed] = ()) -> Decision:
        key = self.key(events[0].key_id)
        try:
            decision = check_chain(events, key, good)
        except Invalid as error:
            raise Invalid(f"{entry.decision_id}: {error}") from None
        if Entry.of(events[0].seq, decision) != entry:
            raise Invalid(f"{entry.decision_id}: its row in the index disagrees with its signed events.")
        return decision

    def _check_log(self) -> None:
        frontier = Frontier()
        for seq, chain_hash, subtrees in self.records.leaves():
            if seq != frontier.size + 1:
                raise Invalid(_missing(frontier.size + 1, seq - 1))
            if not isinstance(chain_hash, bytes) or frontier.append(chain_hash) != subtrees:
                raise Invalid(f"The log's tree was altered at or before event {seq}.")
        if frontier.size < self.head.size:
            raise Invalid(_missing(frontier.size + 1, self.head.size))
        if frontier.root != self.head.root:
            raise Invalid("The events are not the ones that the log's head was signed over.")


def verify_decision(audit: LedgerAudit, decision_id: str) -> Verified:
    decision, events = audit.by_id(decision_id)
    notes = (alias_note(decision_id, decision), authority(decision) if decision.header.kind == "tool" else None)
    return Verified(
        f"{decision.decision_id} ({decision.tool or decision.header.kind}, {decision.status}) is intact: "
        f"{len(events)} events, all in the log.",
        audit.signers,
        {"decision_id": decision.decision_id, "status": decision.status, "events": len(events)},
        (f"The call {what}.",) if (what := doubt(decision)) else (),
        tuple(filter(None, notes)),
    )


def alias_note(asked_for: str, decision: Decision) -> str | None:
    if asked_for == decision.decision_id:
        return None
    return f"This is {decision.decision_id}. That Core calls it {asked_for} is the ledger's note, which is not signed."


def _next_key(decision: Decision, opening: Event, current_key: str | None) -> str:
    """Holds each decision to the key that was current when it began. A rotation names the next one."""
    if current_key not in (None, opening.key_id):
        raise Invalid(f"{decision.decision_id} began under {opening.key_id} when the key was {current_key}.")
    return str(decision.action.get("key_id")) if decision.header.kind == "key" else opening.key_id


def _missing(first: int, last: int) -> str:
    return (
        f"Event {first} is missing from the log."
        if first >= last
        else f"Events {first} to {last} are missing from the log."
    )
