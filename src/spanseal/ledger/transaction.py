"""The one way in which events enter the ledger: checked, signed, chained and added to the log."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import astuple, force_setattr, replace

from spanseal.errors import Invalid, LedgerUnavailable
from spanseal.evidence.chains import check_chain
from spanseal.evidence.checkpoints import Head
from spanseal.evidence.clock import Clock
from spanseal.evidence.commitments import Salts, new_seed
from spanseal.evidence.events import GENESIS, REQUESTED, Body, Draft, Event, timestamp, unsigned_event
from spanseal.evidence.lifecycle import Decision, advance, begin
from spanseal.evidence.merkle import Frontier, earlier_root
from spanseal.evidence.payloads import APPROVAL_REQUIRED, trace_id_of
from spanseal.evidence.signing import PublicKey, sign_all
from spanseal.ledger.database import Mode, Query, Row
from spanseal.ledger.heads import Heads
from spanseal.ledger.keyring import Keyring, MissingKey, Secret
from spanseal.ledger.records import ENTRY_COLUMNS, SELECT_HEAD, Entry, Records, Seal, changing_columns

MAX_REMEMBERED_DECISIONS = 4096
MAX_REMEMBERED_HALTS_AND_WAITING = 20_000
NOTE_INTERVAL_SECONDS = 10  # How often the keys folder gets the head, when nothing weighty has happened.
# How often a busy writer reads the others' notes. A loss that only they show needs a backup from after its own last
# commit, and none is made and restored this fast.
LOOK_INTERVAL_SECONDS = 0.1
SELECT_CHILDREN = "SELECT decision_id FROM decisions WHERE parent_decision_id = ?"
SELECT_MADE = "SELECT 1 FROM decisions WHERE decision_id = ? UNION ALL SELECT 1 FROM archived WHERE decision_id = ?"
_SELECT_NEWS = "SELECT chain_hash, decision FROM events WHERE seq BETWEEN ? AND ? ORDER BY seq"
_ONGOING = ("open", "pending", "started")


class _Chain(Struct):
    """A decision that is being extended."""

    decision: Decision
    seq: int
    key_id: str
    seed: bytes | None  # As last seen. Once it is stored, another process may erase it.
    events: list[Event] = field(default_factory=list)
    indexed: Entry | None = None  # Its stored row.
    traces: set[str] = field(default_factory=set)


class Written(Struct, frozen=True):
    """An event, and its decision with and without it."""

    body: Body
    decision: Decision
    before: Decision | None


class Transaction:
    """What a job sees: the ledger under its write lock or, for a job that only reads, as it is at one moment.

    One object serves all of a writer's transactions. Between them it remembers the head and the ongoing
    decisions, and it reads them again, checking their signatures, when someone else has written.
    """

    def __init__(self, records: Records, keyring: Keyring, secret: Secret, head: Head, seen: Seal) -> None:
        self.database = records.database
        self.records = records
        self.keyring = keyring
        self.secret = secret
        self._origin = head.origin
        # These outlast a failure: the newest head that is known to be committed, and the keys that came before its.
        self._seen = seen
        self._retired: set[str] = set()
        self.key_faults: dict[str, str] = {}  # Retired keys that did not sign, until the writer tries them again.
        self.heads: Heads | None = None  # Without them, as for a command that only reads, any ledger will do.
        self._unnoted: tuple[Head, int] | None = None  # The last synced head, and its generation.
        self._note_due_at = self._look_due_at = 0.0
        self._generation: int | None = None
        self.forget()
        self.head = head
        self.clock = Clock.at(self.database.now())  # Read once in each transaction, as it begins.
        self.now = timestamp(self.clock.now)
        self._skew = self.database.skew

    @contextmanager
    def open(self, mode: Mode, ahead: Iterable[Query] = ()) -> Iterator[None]:
        if (sync := mode == "synced") and time.monotonic() >= self._look_due_at:
            self._look()
        ahead = itertools.chain([(SELECT_HEAD, ()), (_SELECT_NEWS, self._news_range())], ahead)
        try:
            with self.database.transaction(mode, ahead):
                self._catch_up()
                yield
                if note_is_due := sync and time.monotonic() >= self._note_due_at:
                    self._generation = None
                generation = self.generation if sync and self.heads else 0
                self._store(sync)
            self._see(self._seal or self._seen)
        except BaseException:
            self.forget()
            raise
        if sync:
            self._unnoted = self.head, generation
        if note_is_due:
            self._note()

    def close(self) -> None:
        self._note()
        self.database.close()

    @property
    def generation(self) -> int:
        """It rises with each `spanseal restored`."""
        if self._generation is None:
            restore = self.records.last_restore()
            self._generation = self.decision(restore.decision_id).action["generation"] if restore else 0
        return self._generation

    def predates_restore(self, decision_id: str) -> bool:
        """If so, the ledger may have lost the events that used it up."""
        restore = self.records.last_restore()
        return restore is not None and self._chain(decision_id).seq < restore.seq

    def _look(self) -> None:
        """Raises unless the log has all that the keys folder has seen. From then on, it must extend this head."""
        began = time.monotonic()
        if self.heads and (notes := self.heads.unseen()):
            with self.open("read"):  # Without the lock, as the proofs take many round trips.
                self._generation = None
                self.heads.require(notes, self.records, self.head, self.generation)
        self._look_due_at = began + LOOK_INTERVAL_SECONDS

    def _note(self) -> None:
        if self.heads and self._unnoted:
            self.heads.note(*self._unnoted)
            self._unnoted, self._note_due_at = None, time.monotonic() + NOTE_INTERVAL_SECONDS

    def forget(self) -> None:
        self.head = Head(self._origin, 0, b"")
        self.key_id = ""  # The key under which new decisions begin.
        self.last_event: Event | None = None
        self.written: list[Written] = []  # The writer takes these away after each job.
        self._seal: Seal | None = None
        self._generation = None
        self._frontier = Frontier()
        self._chains: dict[str, _Chain] = {}
        self._room = MAX_REMEMBERED_DECISIONS
        self._touched: dict[str, _Chain] = {}
        self._events: list[tuple[Event, int, str, bytes]] = []  # With its decision's first seq, text and subtrees.
        self._traces: list[Row] = []
        self._outbox: list[Row] = []
        self._alerts = False  # Whether one of the events can end a wait.
        # For state that changes only together with an event. It is emptied when someone else has written one.
        self.remembered: dict[str, Any] = {}

    def decision(self, decision_id: str) -> Decision:
        """As its signed events have it. Raises `BadInput` for an unknown id."""
        return self._chain(decision_id).decision

    def exists(self, decision_id: str) -> bool:
        return decision_id in self._chains or self.records.find(decision_id) is not None

    def was_made(self, decision_id: str) -> bool:
        """Whether the id is taken, also by a decision that has been archived."""
        return decision_id in self._chains or bool(self.database.run(SELECT_MADE, decision_id, decision_id))

    def events(self, decision_id: str) -> Sequence[Event]:
        return self._chain(decision_id).events

    def can_extend(self, decision_id: str) -> bool:
        """Whether the key that the decision began under is at hand, and signs."""
        first = self.records.events(self.records.entry(decision_id))[0]
        try:
            if first.key_id != self.key_id:
                self._try_retired_key(first.key_id)
        except MissingKey:
            return False
        return True

    def holds(self, decision_id: str, event_id: str) -> bool:
        events = self._chain(decision_id).events if self.exists(decision_id) else ()
        return any(event.body.event_id == event_id for event in events)

    def salts(self, decision_id: str) -> Salts:
        """Once a decision's seed is deleted, its commitments match nothing, and later ones can never be opened."""
        chain = self._chain(decision_id)
        if chain.indexed:
            chain.seed = self.records.seed(chain.indexed)
        return self.secret.salts(chain.seed or new_seed())

    def salts_to_commit(self, decision_id: str) -> Salts:
        """As `salts`, without asking whether the seed was erased meanwhile: then the commitment just never opens."""
        seed = self._chain(decision_id).seed
        return self.secret.salts(seed) if seed else self.salts(decision_id)

    def children(self, decision_id: str) -> list[str]:
        stored = self.database.run(SELECT_CHILDREN, decision_id)
        found = [child_id for (child_id,) in stored]
        for child_id, chain in self._touched.items():
            if chain.indexed is None and chain.decision.header.parent_decision_id == decision_id:
                found.append(child_id)
        return sorted(found)

    def create(self, decision_id: str, workspace_id: str, draft: Draft, seed: bytes, *, in_core: bool = False) -> Event:
        """Begins a decision. `in_core` says that LoopGrid Core already has this event."""
        draft = self._dated(draft) if self._skew else draft
        event = unsigned_event(draft, decision_id, workspace_id, self._frontier.size + 1, GENESIS, self.key_id)
        chain = self._chains[decision_id] = _Chain(begin(event.body), event.seq, self.key_id, seed)
        return self._add(chain, event, None, in_core)

    def append(self, decision_id: str, draft: Draft, *, in_core: bool = False) -> Event:
        """Extends a decision, under the key that it began with. Raises `Impossible` if its state forbids it."""
        chain, draft = self._chain(decision_id), self._dated(draft) if self._skew else draft
        if chain.indexed and chain.indexed.status not in _ONGOING:
            self.records.refuse_archived(chain.indexed.decision_id)  # It may have gone since it was read.
        if chain.key_id != self.key_id:
            self._try_retired_key(chain.key_id)
        before, after = chain.decision, advance(chain.decision, draft)
        opening, seq, previous = chain.decision.opening, self._frontier.size + 1, chain.events[-1].chain_hash
        event = unsigned_event(draft, opening.decision_id, opening.workspace_id, seq, previous, chain.key_id)
        chain.decision = after  # Only now: after a job that fails before it writes, nothing is undone.
        return self._add(chain, event, before, in_core)

    def touch(self) -> None:
        """A write that changes nothing of meaning."""
        self.database.run_later("UPDATE head SET syncs = syncs + 1", [()])

    def switch_key(self, key: PublicKey) -> None:
        row = (key.key_id, key.pem.decode(), self._frontier.size + 1)
        self.database.run("INSERT INTO public_keys VALUES (?, ?, ?)", *row)
        self.key_id = key.key_id

    def _dated(self, draft: Draft) -> Draft:
        """One that was made outside the transaction has this machine's time, which need not be the ledger's."""
        if draft.occurred_at == self.now:
            return draft
        return replace(draft, occurred_at=timestamp(datetime.fromisoformat(draft.occurred_at) + self._skew))

    def _try_retired_key(self, key_id: str) -> None:
        """Raises `MissingKey`, which fails one job. At the commit's end it would fail them all, time and again."""
        if key_id not in self.key_faults and (fault := self.keyring.fault(key_id)):
            if outage := self.keyring.fault(self.key_id):  # Then the job is kept, like any other.
                raise LedgerUnavailable(outage)
            self.key_faults[key_id] = fault
        if key_id in self.key_faults:
            raise MissingKey(self.key_faults[key_id])

    def _add(self, chain: _Chain, event: Event, before: Decision | None, in_core: bool) -> Event:
        self.database.before_write()
        body, decision, header = event.body, chain.decision, chain.decision.header
        self._alerts |= before.verdict == APPROVAL_REQUIRED if before else header.kind == "halt"
        self.written.append(Written(body, decision, before))
        chain.events.append(event)
        self.last_event = event
        # Losing one of these would undo an operator's act, or give back an approval.
        if header.kind not in ("run", "tool") or ((decision.approvals or header.max_calls) and _spends(body, decision)):
            self._note_due_at = 0.0
        self._touched[body.decision_id] = chain
        # Half a surrogate pair fails this job here, and would fail the whole commit later.
        self._events.append((event, chain.seq, event.signed.decode(), self._frontier.append(event.chain_hash)))
        trace_id = trace_id_of(body)
        if trace_id and trace_id not in chain.traces:
            chain.traces.add(trace_id)
            self._traces.append((trace_id, chain.seq))
        if header.core and not in_core:
            self._outbox.append((event.seq, body.decision_id, body.workspace_id))
        return event

    def _chain(self, decision_id: str) -> _Chain:
        if chain := self._chains.get(decision_id):
            return chain
        entry = self.records.entry(decision_id)
        if entry.decision_id not in self._chains:
            events = self.records.events(entry)
            decision = check_chain(events, self.keyring.public_key(events[0].key_id))
            if decision.decision_id != entry.decision_id:
                raise Invalid(f"The index of {entry.decision_id} was altered.")
            self._chains[entry.decision_id] = _Chain(
                decision,
                entry.seq,
                events[0].key_id,
                None,
                events,
                entry,
                {trace_id for event in events if (trace_id := trace_id_of(event.body))},
            )
        return self._chains[entry.decision_id]

    def _catch_up(self) -> None:
        before, (stored, self.clock) = self.clock, self.records.head()
        self.now, self._skew = timestamp(self.clock.now), self.database.skew
        if self.clock.now < before.now:
            self.remembered.clear()
        if stored == self._seal:
            return
        # Extending an unsigned head would put our signature on someone else's edits.
        self.head = stored.open(self._origin, self.keyring.signer(stored.key_id).public_key)
        news = self.database.run(_SELECT_NEWS, *self._news_range())
        self._require_extension(stored, [chain_hash for chain_hash, _ in news])
        if stored.key_id != self.key_id:
            keys = self.records.public_keys()
            stored.require_newest(keys)
            self._retired |= keys.keys() - {stored.key_id}
        stale, complete = {decision for _, decision in news}, self._seen.size + len(news) == stored.size
        self._chains = {key: chain for key, chain in self._chains.items() if complete and chain.seq not in stale}
        self._see(stored)
        self.remembered.clear()
        self._seal, self.key_id, self._frontier = stored, stored.key_id, Frontier(stored.size, stored.peaks)

    def _news_range(self) -> tuple[int, int]:
        """What others have written since the last head that was seen, if that is not much."""
        return self._seen.size + 1, self._seen.size + MAX_REMEMBERED_DECISIONS

    def _require_extension(self, stored: Seal, news: list[bytes]) -> None:
        """An older copy of the ledger is rightly signed too, but it has forgotten what was spent since."""
        seen = self._seen
        if stored.key_id in self._retired:
            raise Invalid(f"The log's head is signed by {stored.key_id}, which is not the current key: it was retired.")
        known = Frontier(seen.size, seen.peaks)
        if stored.size > seen.size + len(news):
            extends = not seen.size or known.root == earlier_root(
                seen.size, stored.size, self.head.root, self.records.subtree
            )
        else:
            for chain_hash in news:
                known.append(chain_hash)
            extends = (known.size, known.peaks) == (stored.size, stored.peaks)
        if not extends:
            raise LedgerUnavailable(
                f"The ledger {self.database.name} has gone back: its log of {stored.size:,} events does not extend "
                f"the {seen.size:,} that this bridge saw. Put the newer ledger back. If an older backup was restored "
                "on purpose, run `spanseal restored`, then restart every worker."
            )

    def _see(self, seal: Seal) -> None:
        if seal.key_id != self._seen.key_id:
            self._retired.add(self._seen.key_id)
        self._seen = seal

    def _store(self, sync: bool) -> None:
        if not self._events:
            if sync and not self.database.syncs_every_commit:  # A commit that changes nothing is not synced.
                self.touch()
            return
        if self._alerts:
            self._alerts = False
            self.database.alert()
        seal, events = self._sign()
        self._seal = seal
        added, changed = [], []
        for decision_id, chain in self._touched.items():
            if (entry := chain.indexed) is None:
                chain.indexed = Entry.of(chain.seq, chain.decision)
                added.append((*astuple(chain.indexed), chain.seed))
            elif (now := changing_columns(chain.decision)) != (
                entry.verdict,
                entry.status,
                entry.rule_id,
                entry.reviewer,
            ):
                chain.indexed = replace(entry, verdict=now[0], status=now[1], rule_id=now[2], reviewer=now[3])
                changed.append((*now, chain.seq))
            if chain.decision.status not in _ONGOING:
                del self._chains[decision_id]
        for sql, rows in (
            ("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?)", events),
            (_ADD_DECISION, added),
            ("UPDATE decisions SET verdict = ?, status = ?, rule_id = ?, reviewer = ? WHERE seq = ?", changed),
            ("INSERT INTO traces VALUES (?, ?)", self._traces),
            ("INSERT INTO outbox VALUES (?, ?, ?, NULL)", self._outbox),
        ):
            if rows:
                self.database.run_later(sql, rows)
        self._touched, self._events, self._traces, self._outbox = {}, [], [], []
        if len(self._chains) > self._room:
            self._make_room()
        row = (*astuple(seal), msgspec.msgpack.encode(self.clock))
        self.database.run_later("UPDATE head SET size = ?, tree = ?, key_id = ?, seal = ?, clock = ?", [row])

    def _make_room(self) -> None:
        """Halts and waiting calls are read time and again, all of them, so they have a bound of their own."""
        lasting, others = list[str](), list[str]()
        for decision_id, chain in self._chains.items():
            is_lasting = chain.decision.status == "pending" or chain.decision.header.kind in ("halt", "client")
            (lasting if is_lasting else others).append(decision_id)
        for decision_id in (*lasting[:-MAX_REMEMBERED_HALTS_AND_WAITING], *others[: -MAX_REMEMBERED_DECISIONS // 2]):
            del self._chains[decision_id]
        self._room = len(self._chains) + MAX_REMEMBERED_DECISIONS // 2

    def _sign(self) -> tuple[Seal, list[Row]]:
        """No hash depends on a signature, so all of a commit's signatures are made together, at its end."""
        self.head = Head(self._origin, self._frontier.size, self._frontier.root)
        wanted = [(self.keyring.signer(e.key_id), e.chain_hash) for e, _, _, _ in self._events]
        *signatures, seal = sign_all([*wanted, (self.keyring.signer(self.key_id), self.head.seal_digest)])
        rows: list[Row] = []
        for (e, decision, text, subtrees), signature in zip(self._events, signatures, strict=True):
            force_setattr(e, "signature", signature)  # No job's caller has seen the event yet.
            rows.append((e.seq, decision, text, e.previous, e.chain_hash, signature, e.key_id, subtrees))
        return Seal(self.head.size, self._frontier.peaks, self.key_id, seal), rows


def _spends(body: Body, decision: Decision) -> bool:
    return body.event_type == REQUESTED or bool(decision.approvals and decision.ended_by)


_ADD_DECISION = (
    f"INSERT INTO decisions ({ENTRY_COLUMNS}, seed) VALUES ({', '.join('?' * len(Entry.__struct_fields__))}, ?)"  # noqa: S608
)
