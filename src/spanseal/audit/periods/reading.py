"""Opens an extract as a log that the follower can verify, with public keys alone.

1. A trusted key signed the manifest, which lists exactly the other files, and the checkpoint.
2. The events are numbered without a gap, and with the hashes on either side they lead to that checkpoint.
3. Each earlier event is in the same log, and belongs to a decision that reaches into the range.
4. `follow` then checks each event as it would in the ledger, and each disclosed value against its commitment.
"""

import base64
import hashlib
import io
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from spanseal.audit.progress import Advance, Meter, unmetered
from spanseal.audit.verifying.across_decisions import Standing
from spanseal.audit.verifying.disclosure import MAX_DISCLOSURE_BYTES, Disclosure, check_disclosure, parse_disclosure
from spanseal.audit.verifying.follower import BATCH_EVENTS, Batch, Follower, Place
from spanseal.audit.verifying.ledger import Audit
from spanseal.audit.verifying.trust import Trust
from spanseal.audit.verifying.unpacking import MAX_UNPACKED_BYTES, Packed, packed_files
from spanseal.errors import BadInput, Invalid
from spanseal.evidence import extracts
from spanseal.evidence.bundles import CHECKPOINT
from spanseal.evidence.checkpoints import Head, open_checkpoint
from spanseal.evidence.events import CREATED, REQUESTED
from spanseal.evidence.extracts import DISCLOSURES, EARLIER, EVENTS, MANIFEST, SIGNATURE, TREE, Manifest, Proof, Tree
from spanseal.evidence.merkle import Frontier, earlier_root, includes, subtree_ends
from spanseal.evidence.signing import PublicKey
from spanseal.ledger import log
from spanseal.ledger.database import Row
from spanseal.ledger.records import Records
from spanseal.ledger.scratch import scratch

MAX_LINE_BYTES = MAX_DISCLOSURE_BYTES
MAX_MANIFEST_BYTES = 1_000_000
_STREAMED = (EVENTS, EARLIER, DISCLOSURES)
_SCHEMA = (
    """CREATE TABLE events (
        seq INTEGER PRIMARY KEY, body, previous, chain_hash, signature, key_id, decision INTEGER, subtrees
    )""",
    "CREATE INDEX events_by_decision ON events (decision, seq)",
    "CREATE TABLE disclosures (line)",
)
_ADD_EVENT = "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?)"

T = TypeVar("T")


def follow(audit: Audit, follower: Follower, meter: Meter) -> Iterator[Batch]:
    with meter("Verifying", len(audit.seqs)) as advance:
        while (batch := follower.read(audit)).events:
            yield batch
            advance(len(batch.events))


class Extract(Audit):
    """Its `head` is the log as it was after the last event here. `checkpoint` is the signed head, which extends it."""

    has_index = False

    def __init__(self, path: Path, packed: Mapping[str, Packed], records: Records, trust: Trust, meter: Meter) -> None:
        self.path, self._packed = path, packed
        signed = self._unattested(MANIFEST)
        self.digest = hashlib.sha256(signed).hexdigest()  # It stands for all the files, however they are packed.
        self.manifest = _manifest(signed)
        self.first, self.last, self.period = self.manifest.first, self.manifest.last, self.manifest.period
        self.seqs = range(self.first, self.last + 1)
        super().__init__(records, trust, self._public_keys())
        self._check_manifest(signed)
        self.files = {name: b"".join(self._lines(name)) for name in self.manifest.files if name not in _STREAMED}
        self.checkpoint = self._checkpoint()
        self._before, beside = self._parsed(TREE, lambda data: _tree(data, self.first), self.files.get(TREE))
        with meter("Unpacking", len(self.seqs)) as advance:
            self.head = Head(self.checkpoint.origin, self.last, self._load_events(advance))
        self._check_root(beside)
        self._load_earlier_events()
        for line in self._lines(DISCLOSURES):
            records.database.run("INSERT INTO disclosures VALUES (?)", line)

    def follow(self, meter: Meter = unmetered, standing: Standing | None = None) -> Iterator[Batch]:
        """Every event of the range. What was in force before it is not known, unless it is given as `standing`."""
        before = self.first - 1
        follower = Follower(Place(self.head.origin, before, self._peaks(before), standing or Standing()))
        for batch in follow(self, follower, meter):
            for each in batch.events:
                if each.decision.header.kind == "key" and each.event.key_id == self.manifest.key_id:
                    raise Invalid(f"The extract is signed by {each.event.key_id}, which it shows to be retired.")
            yield batch

    def disclosed(self) -> Iterator[tuple[int, Disclosure]]:
        """After `follow`: each call's arguments that hold, with the seq of its decision's first event."""
        for number, (line,) in enumerate(self.records.database.stream("SELECT line FROM disclosures"), 1):
            seq, disclosure = self._parsed(f"Line {number:,} of {DISCLOSURES}", parse_disclosure, line)
            if not (rows := log.events_after(self.records, seq - 1, 1)) or rows[0].seq != seq:
                raise Invalid(f"The value disclosed for {disclosure.decision_id} is of an event that is not here.")
            check_disclosure(disclosure, [event := rows[0].parse()])
            if disclosure.field != "arguments" or event.body.event_type not in (CREATED, REQUESTED):
                raise Invalid(f"The value disclosed for event {seq:,} is not the arguments of its call.")
            yield rows[0].decision, disclosure

    def root_at(self, size: int) -> bytes:
        if size == self.checkpoint.size:
            return self.checkpoint.root
        if not self.first - 1 <= size <= self.last:
            raise BadInput(f"{self.path} holds events {self.first:,} to {self.last:,}, and not event {size:,}.")
        return Frontier(size, self._peaks(size)).root

    def require_sealed_by(self, key_id: str) -> None:
        if self.last == self.checkpoint.size and key_id != self.manifest.key_id:
            raise Invalid(f"The extract is signed by {self.manifest.key_id}, which is not the current key.")

    def _peaks(self, size: int) -> bytes:
        return b"".join(self._before.get(node) or self.records.subtree(*node) for node in subtree_ends(size))

    def _public_keys(self) -> dict[str, PublicKey]:
        names = [name for name in self._packed if name.startswith(extracts.KEYS) and name in self.manifest.files]
        return {key.key_id: key for key in (self._parsed(name, PublicKey, self._unattested(name)) for name in names)}

    def _check_manifest(self, signed: bytes) -> None:
        key, files = self.key(self.manifest.key_id), self.manifest.files
        signature = self._parsed(
            SIGNATURE, partial(base64.b64decode, validate=True), self._unattested(SIGNATURE).strip()
        )
        if not key.signed(extracts.manifest_digest(signed), signature):
            raise Invalid(f"{MANIFEST} was altered, or was not signed by {key.key_id}.")
        for name in sorted(self._packed.keys() - files.keys() - {MANIFEST, SIGNATURE}):
            raise Invalid(f"{name} was added to the extract after it was signed.")
        for name in sorted({*files, *_STREAMED} - self._packed.keys()):
            raise Invalid(f"The extract has no {name}.")
        if sum(file.size for name, file in self._packed.items() if name not in _STREAMED) > MAX_UNPACKED_BYTES:
            raise BadInput(f"{self.path}: its proofs are larger than the limit of {MAX_UNPACKED_BYTES:,} bytes.")

    def _checkpoint(self) -> Head:
        key = self.key(self.manifest.key_id)
        head = self._parsed(CHECKPOINT, lambda data: open_checkpoint(data.decode(), [key]), self.files.get(CHECKPOINT))
        if not self.first <= self.last <= head.size:
            raise Invalid(f"Events {self.first:,} to {self.last:,} are not a range of a log of {head.size:,}.")
        return head

    def _load_events(self, advance: Advance) -> bytes:
        """Returns the root after the last of them."""
        frontier = Frontier(self.first - 1, self._peaks(self.first - 1))
        events = self._events(EVENTS)
        while page := list(islice(events, BATCH_EVENTS)):
            rows = []
            for row, proof in page:
                if row[0] != frontier.size + 1 or row[0] > self.last or proof.inclusion:
                    raise Invalid(f"Event {row[0]:,} is out of place: an event was left out, added or moved.")
                rows.append((*row, frontier.append(row[3])))
            self.records.database.run_many(_ADD_EVENT, rows)
            advance(len(rows))
        if frontier.size != self.last:
            raise Invalid(f"The events after {frontier.size:,} are missing from the extract.")
        return frontier.root

    def _check_root(self, beside: Mapping[tuple[int, int], bytes]) -> None:
        signed = self.checkpoint
        if self.head.root != earlier_root(self.last, signed.size, signed.root, lambda *node: beside.get(node, b"")):
            raise Invalid("The events are not the ones that the checkpoint was signed over.")

    def _load_earlier_events(self) -> None:
        database, signed, before = self.records.database, self.checkpoint, 0
        for row, proof in self._events(EARLIER):
            seq, path = row[0], [self._parsed(EARLIER, bytes.fromhex, node) for node in proof.inclusion]
            reaches = database.one("SELECT 1 FROM events WHERE decision = ? AND seq >= ?", row[6], self.first)
            # Only a decision that began before the range is read back, so only its earlier events get checked.
            if not before < seq < self.first or row[6] > seq or not reaches:
                raise Invalid(f"Event {seq:,} is out of place in {EARLIER}: it was added or moved.")
            if not includes(signed.root, signed.size, seq - 1, row[3], path):
                raise Invalid(f"Event {seq:,} has no valid proof that it is in the log.")
            database.run(_ADD_EVENT, *row, b"")
            before = seq

    def _events(self, name: str) -> Iterator[tuple[Row, Proof]]:
        for number, line in enumerate(self._lines(name), 1):
            try:
                body, placed = extracts.split_line(line)
                proof = placed.proof
                hashes = bytes.fromhex(proof.previous_chain_hash), bytes.fromhex(proof.chain_hash)
            except ValueError:
                raise Invalid(f"Line {number:,} of {name} is not an event.") from None
            yield (placed.seq, body, *hashes, proof.signature, proof.key_id, placed.decision_seq), proof

    def _lines(self, name: str) -> Iterator[bytes]:
        """Nothing that was read counts until the last line has been."""
        attested, digest = self.manifest.files[name], hashlib.sha256()
        if self._packed[name].size == attested.size:
            with io.BufferedReader(self._packed[name].open(), 1 << 16) as file:  # type: ignore[type-var]
                while line := file.readline(MAX_LINE_BYTES):
                    digest.update(line)
                    yield line
            if digest.hexdigest() == attested.sha256:
                return
        raise Invalid(f"{name} was altered after the extract was signed.")

    def _unattested(self, name: str) -> bytes:
        if name not in self._packed:
            raise Invalid(f"The extract has no {name}.")
        with self._packed[name].open() as file:
            return file.read(MAX_MANIFEST_BYTES)

    @staticmethod
    def _parsed(what: str, parse: Callable[[Any], T], data: object) -> T:
        try:
            if data is not None:
                return parse(data)
        except (ValueError, ArithmeticError, RecursionError):
            pass
        raise Invalid(f"{what} is missing or malformed.")


@contextmanager
def open_extract(path: Path, trust: Trust, meter: Meter = unmetered) -> Iterator[Extract]:
    """It is unpacked into a temporary file, so that what is checked cannot change before it is used."""
    with scratch(*_SCHEMA) as database:
        with packed_files(path, "extract", (MANIFEST,)) as packed:
            extract = Extract(path, packed, Records(database, version=1), trust, meter)
        yield extract


def discloses(path: Path) -> bool:
    """Whether it holds values in the clear. Nothing is verified."""
    with packed_files(path, "extract", (MANIFEST,)) as packed:
        return DISCLOSURES in packed and packed[DISCLOSURES].size > 0


def _manifest(signed: bytes) -> Manifest:
    try:
        match msgspec.json.decode(signed):
            case {"format": str(later)} if later != extracts.FORMAT and re.fullmatch(r"spanseal/extract/\d+", later):
                raise BadInput(f"The extract has the format {later}. Upgrade spanseal to read it.")
            case {"format": extracts.FORMAT}:
                return msgspec.json.decode(signed, type=Manifest)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        pass
    raise Invalid(f"{MANIFEST} is malformed.")


def _tree(data: bytes, first: int) -> tuple[dict[tuple[int, int], bytes], dict[tuple[int, int], bytes]]:
    """The nodes before the range and those beside its last event, by level and end."""
    tree = msgspec.json.decode(data, type=Tree)
    before = dict(zip(subtree_ends(first - 1), map(bytes.fromhex, tree.before), strict=True))
    nodes = ((place.split("/"), bytes.fromhex(node)) for place, node in tree.last.items())
    return before, {(int(level), int(end)): node for (level, end), node in nodes}
