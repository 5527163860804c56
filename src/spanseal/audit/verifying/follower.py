"""Verifies a log event by event, from any place that it verified before, in constant memory.

1. The signed head extends that place.
2. Each event is the next leaf of the tree, is signed, and continues its decision's chain and lifecycle.
3. It keeps the rules that hold across decisions, which are in `standing`.
4. Each decision's row in the index agrees with its events, and at the head so does the table of halts.
5. The events lead to the signed head. Only then does anyone get them.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from msgspec import Struct, convert
from msgspec.structs import astuple

from spanseal.audit.verifying.across_decisions import Standing, check_halt_rows, standing_after
from spanseal.audit.verifying.ledger import MAX_PROBLEMS, Audit, LedgerAudit
from spanseal.audit.verifying.left_by_archive import check_kept
from spanseal.audit.verifying.signatures import good_signatures
from spanseal.audit.verifying.trust import Trust
from spanseal.errors import Invalid
from spanseal.evidence.chains import check_chain, extend_chain
from spanseal.evidence.checkpoints import Head
from spanseal.evidence.events import Event, Signed, timestamp
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.merkle import HASH_BYTES, Frontier
from spanseal.evidence.payloads import rules_in, trace_id_of
from spanseal.evidence.signing import PublicKey
from spanseal.ledger import log
from spanseal.ledger.export import sync_head
from spanseal.ledger.location import Location
from spanseal.ledger.log import Stored
from spanseal.ledger.records import Entry

BATCH_EVENTS = 1000
MAX_REMEMBERED_DECISIONS = 2048  # An older one that goes on is read again.


class Place(Struct, frozen=True):
    """How far a log has been verified, with all that is needed to go on. The default is the start of any log."""

    origin: str = ""
    size: int = 0
    peaks: bytes = b""
    standing: Standing = Standing()

    @property
    def head(self) -> Head:
        return Head(self.origin, self.size, Frontier(self.size, self.peaks).root)


class Followed(Struct, frozen=True, gc=False):
    """A verified event, and what its decision adds up to with it."""

    event: Event
    key: PublicKey
    decision: Decision
    first_seq: int  # That of the decision's first event.
    status_before: str | None  # None for that first event.
    previous_seq: int | None  # That of the decision's event before this one.
    new_trace_id: str | None  # The event's trace, if the decision had no event in it before.
    new_rules: tuple[str, ...]  # Those that fired by this event, and by no earlier one of the decision.


class Batch(NamedTuple):
    """The verified events that end at `place`."""

    events: Sequence[Followed]
    place: Place
    log_size: int  # That of the signed head, which extends `place`.

    @property
    def at_head(self) -> bool:
        return self.place.size == self.log_size


class _Chain(Struct, frozen=True, gc=False):
    decision: Decision
    key: PublicKey
    last: Event
    trace_ids: tuple[str | None, ...]
    rules: tuple[str, ...]


class Follower:
    """For one thread. After an error it is still at `place`, and can try again."""

    def __init__(self, place: Place | None = None, *, knows_halts: bool = True) -> None:
        """Without `knows_halts`, the place does not say what was in force there."""
        self._knows_halts = knows_halts
        self.place = place or Place()
        self._rewind()

    def read(self, audit: Audit) -> Batch:
        """The next events, which are none at the head. Raises `Invalid` sooner than return a doubtful one.

        Events that were archived are passed over, once what stayed of them has been held to their signed removal.
        """
        require_extends(audit, self.place)
        if self.place.size < audit.seqs.start - 1:
            if isinstance(audit, LedgerAudit):
                deque(check_kept(audit), maxlen=0)
            self.place = place_after(audit)
            self._rewind()
        try:
            events, problems = self._check_next(audit)
            if problems:
                raise Invalid(*_first(problems))
            if audit.has_index and self._knows_halts and self._seq == audit.head.size:
                check_halt_rows(self._standing, log.halt_rows(audit.records), timestamp())
        except BaseException:
            self._rewind()
            raise
        self.place = Place(audit.head.origin, self._frontier.size, self._frontier.peaks, self._standing)
        return Batch(events, self.place, audit.head.size)

    def poll(self, location: Location, trust: Callable[[], Trust]) -> Batch:
        """As `read`, of the ledger as it is now. The head is synced first, so that no power cut can take it back."""
        before = self.place
        try:
            with location.read() as records:
                batch = self.read(LedgerAudit(records, trust()))  # A new key is trusted before it is used.
                if batch.events:
                    sync_head(location, records)
        except BaseException:
            self.place = before
            self._rewind()
            raise
        return batch

    def survey(self, audit: Audit, advance: Callable[[int], object]) -> list[str]:
        """After `read` has failed: reads on past the damage, to say how far it goes."""
        found: dict[str, None] = {}
        while len(found) <= MAX_PROBLEMS:
            before = self._seq
            found |= dict.fromkeys(self._check_next(audit)[1])
            advance(self._seq - before)
            if self._seq == before:
                break
        self._rewind()
        return _first(list(found))

    def _rewind(self) -> None:
        self._seq = self.place.size  # Of the last row that was read. The frontier stops at a break in the tree.
        self._frontier = Frontier(self.place.size, self.place.peaks)
        self._tree_holds = True
        self._standing = self.place.standing
        self._chains: OrderedDict[int, _Chain | None] = OrderedDict()  # None for one that failed.

    def _check_next(self, audit: Audit) -> tuple[list[Followed], list[str]]:
        rows = log.events_after(audit.records, self._seq, BATCH_EVENTS)
        good = good_signatures(rows, audit.keys)
        events: list[Followed] = []
        problems: list[str] = []
        for row in rows:
            problems += self._check_leaf(row)
            try:
                if followed := self._check_event(audit, row, good):
                    events.append(followed)
            except Invalid as error:
                problems += error.problems
                self._chains[row.decision], self._standing = None, Standing()
        if audit.has_index:
            problems += self._check_index(audit, {row.decision for row in rows})
        try:
            self._check_head(audit, ended=len(rows) < BATCH_EVENTS)
        except Invalid as error:
            problems += error.problems
            self._tree_holds = False
        while len(self._chains) > MAX_REMEMBERED_DECISIONS:
            self._chains.popitem(last=False)
        return events, problems

    def _check_leaf(self, row: Stored) -> list[str]:
        expected, self._seq = self._seq + 1, row.seq
        if row.seq > expected:
            self._tree_holds = False
            return [_missing(expected, row.seq - 1)]
        if self._tree_holds:
            leaf = row.chain_hash
            if row.seq < expected or not isinstance(leaf, bytes) or self._frontier.append(leaf) != row.subtrees:
                self._tree_holds = False
                return [f"The log's tree was altered at or before event {row.seq}."]
        return []

    def _check_event(self, audit: Audit, row: Stored, good: Container[Signed]) -> Followed | None:
        """None if its decision has already failed."""
        event, first_seq = row.parse(), row.decision
        if (chain := self._chains.get(first_seq)) is None and first_seq in self._chains:
            return None
        key = chain.key if chain else audit.key(event.key_id)
        try:
            if first_seq != row.seq:
                chain = chain or _recall(audit, row, key)
            if chain:
                event.check(key, good)
            decision = extend_chain(chain.decision, chain.last, event) if chain else check_chain([event], key, good)
        except Invalid as error:
            raise Invalid(f"{event.body.decision_id}: {error}") from None
        status, trace_ids, rules = (chain.decision.status, chain.trace_ids, chain.rules) if chain else (None, (), ())
        self._standing = standing_after(self._standing, event, decision)
        trace_id = trace_id_of(event.body)
        new_trace_id = None if trace_id in trace_ids else trace_id
        trace_ids += (new_trace_id,) if new_trace_id else ()
        new_rules = tuple({*fired}.difference(rules)) if (fired := rules_in(event.body)) else ()
        self._chains[first_seq] = _Chain(decision, key, event, trace_ids, rules + new_rules)
        self._chains.move_to_end(first_seq)
        previous_seq = chain.last.seq if chain else None
        return Followed(event, key, decision, first_seq, status, previous_seq, new_trace_id, new_rules)

    def _check_index(self, audit: Audit, touched: set[int]) -> list[str]:
        """A row stands for all of its decision's events, so it is compared when the last of them has been read."""
        chains = {seq: chain for seq in sorted(filter(self._chains.get, touched)) if (chain := self._chains[seq])}
        rows, problems = log.index_rows(audit.records, chains), []
        for seq, chain in chains.items():
            row, last_seq = rows.get(seq, ((), None))
            if not row or last_seq is None or last_seq < chain.last.seq:
                problems.append(f"The decision that begins at event {seq} is missing from the index.")
            elif last_seq == chain.last.seq and row != astuple(Entry.of(seq, chain.decision))[: len(row)]:
                problems.append(f"{chain.decision.decision_id}: its row in the index disagrees with its signed events.")
        return problems

    def _check_head(self, audit: Audit, ended: bool) -> None:
        size = audit.head.size
        if ended and self._seq < size:
            raise Invalid(_missing(self._seq + 1, size))
        if self._tree_holds and (self._seq > size or self._frontier.root != audit.root_at(self._seq)):
            raise Invalid("The events are not the ones that the log's head was signed over.")
        if self._seq == size and self._standing.key_id:
            audit.require_sealed_by(self._standing.key_id)  # The ledger's list of keys is not signed. Rotations are.


def place_after(audit: Audit) -> Place:
    """Where the last archive ends, or else the start."""
    if not (removal := audit.removal()):
        return Place()
    try:
        place = Place(
            audit.head.origin, removal.last, bytes.fromhex(removal.frontier), convert(removal.standing, Standing)
        )
        if len(place.peaks) != place.size.bit_count() * HASH_BYTES:
            raise ValueError
    except ValueError:
        raise Invalid(f"The signed removal of the events up to {removal.last:,} is malformed.") from None
    require_extends(audit, place)
    return place


def require_extends(audit: Audit, place: Place) -> None:
    if place.origin not in ("", audit.head.origin):
        raise Invalid(f"This is the ledger {audit.head.origin}, and the one that was followed is {place.origin}.")
    if audit.root_at(place.size) != place.head.root:
        raise Invalid(f"The log's first {place.size:,} events are not the ones that were verified: it was rewritten.")


def _recall(audit: Audit, row: Stored, key: PublicKey) -> _Chain:
    """The decision before this event, whose hash vouches for what is read here."""
    earlier = log.earlier_events(audit.records, row)
    if not earlier or earlier[0].seq != row.decision:
        raise Invalid(f"Event {row.seq} was moved out of its decision, or that decision's first event is gone.")
    events = [each.parse() for each in earlier]
    decision = check_chain(events, key)
    trace_ids = tuple({trace_id_of(each.body) for each in events})
    return _Chain(decision, key, events[-1], trace_ids, tuple(rule for each in events for rule in rules_in(each.body)))


def _first(problems: list[str]) -> list[str]:
    distinct = list(dict.fromkeys(problems))
    more = [f"Checking stopped after {MAX_PROBLEMS} problems."] if len(distinct) > MAX_PROBLEMS else []
    return distinct[:MAX_PROBLEMS] + more


def _missing(first: int, last: int) -> str:
    return f"{f'Event {first} is' if first >= last else f'Events {first} to {last} are'} missing from the log."
