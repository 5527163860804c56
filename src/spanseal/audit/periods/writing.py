"""Writes an extract. Each event is verified on its way in, so that no signature is put on an altered log."""

import base64
import hashlib
import zipfile
from collections.abc import Iterable, Iterator
from typing import IO

import msgspec
from msgspec import Struct

from spanseal.audit.periods.reading import Extract
from spanseal.audit.progress import Meter, unmetered
from spanseal.audit.verifying.follower import BATCH_EVENTS, Follower, Place
from spanseal.audit.verifying.ledger import Audit, LedgerAudit
from spanseal.errors import BadInput, Invalid
from spanseal.evidence import extracts
from spanseal.evidence.bundles import CHECKPOINT
from spanseal.evidence.checkpoints import sign_checkpoint
from spanseal.evidence.extracts import Attested, Manifest, Period, Tree, event_line
from spanseal.evidence.merkle import earlier_root, includes, inclusion_proof, subtree_ends
from spanseal.evidence.signing import Signer
from spanseal.ledger import log
from spanseal.ledger.export import witness_files


class _Dated(Struct):
    occurred_at: str


_DATED = msgspec.json.Decoder(_Dated)


def dates(source: Audit, seqs: range, meter: Meter) -> Iterator[tuple[int, str]]:
    """Not verified: they only choose a range."""
    with meter("Reading dates", len(seqs)) as advance:
        for seq, body in log.bodies(source.records, seqs):
            try:
                yield seq, _DATED.decode(body).occurred_at
            except (ValueError, TypeError, RecursionError):
                raise Invalid(f"Event {seq} was altered: it is not a LoopGrid event.") from None
            if seq % BATCH_EVENTS == 0:
                advance(BATCH_EVENTS)


def covering(source: Audit, period: Period, meter: Meter = unmetered) -> range:
    """Every event that is dated in the period, and one more at each end, which shows that the period is passed.

    Dates are not quite in the log's order, so all of them are read.
    """
    seqs = source.seqs
    if not seqs:
        raise BadInput("The log has no events yet, so there is nothing to extract.")
    if period == Period():
        return seqs
    first, last = None, seqs[0]
    for seq, date in dates(source, seqs, meter):
        if first is None and date >= (period.since or ""):
            first = max(seq - 1, seqs[0])
        if period.until is None or date < period.until:
            last = min(seq + 1, seqs[-1])
    return range(first or seqs[-1], last + 1)


def write_extract(
    file: IO[bytes],
    audit: LedgerAudit,
    signer: Signer,
    seqs: range,
    period: Period,
    *,
    source: Extract | None = None,
    disclosures: Iterable[bytes] = (),
    meter: Meter = unmetered,
) -> Manifest:
    """The events come from the ledger, or from a `source` that was made of it. The head must be on disk before
    the file is handed out."""
    if source and (source.head.origin != audit.head.origin or audit.root_at(source.last) != source.head.root):
        raise Invalid(f"{source.path} is not of this ledger, or the ledger was rewritten since.")
    holder, files = source or audit, dict[str, Attested]()
    # The hashes and signatures, which are most of what is left, do not get smaller at a higher level.
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:

        def add(name: str, chunks: Iterable[bytes]) -> None:
            digest, size = hashlib.sha256(), 0
            with archive.open(name, "w", force_zip64=name.endswith(".jsonl")) as member:
                for chunk in chunks:
                    digest.update(chunk)
                    size += member.write(chunk)
            files[name] = Attested(size, digest.hexdigest())

        add("README.txt", [extracts.README])
        add(extracts.EVENTS, _events(audit, holder, seqs, meter))
        add(extracts.EARLIER, _earlier_events(audit, holder, seqs))
        add(extracts.DISCLOSURES, disclosures)
        add(extracts.TREE, [_pretty(_tree(audit, seqs))])
        add(CHECKPOINT, [sign_checkpoint(audit.head, signer).encode()])
        for name, data in witness_files(audit.records, audit.head, seqs).items():
            add(name, [data])
        for key_id in dict.fromkeys((*audit.signers, *holder.signers)):
            add(f"{extracts.KEYS}{key_id.replace(':', '-')}.pem", [audit.key(key_id).pem])
        manifest = Manifest(extracts.FORMAT, seqs[0], seqs[-1], period, signer.public_key.key_id, dict(files))
        add(extracts.MANIFEST, [signed := _pretty(manifest)])
        add(extracts.SIGNATURE, [base64.b64encode(signer.sign(extracts.manifest_digest(signed))) + b"\n"])
    return manifest


def _events(audit: LedgerAudit, holder: Audit, seqs: range, meter: Meter) -> Iterator[bytes]:
    before = seqs[0] - 1
    peaks = b"".join(audit.records.subtree(*node) for node in subtree_ends(before))
    follower = Follower(Place(audit.head.origin, before, peaks), knows_halts=False)
    with meter("Extracting", len(seqs)) as advance:
        while follower.place.size < seqs[-1]:
            events = [each for each in follower.read(holder).events if each.event.seq in seqs]
            yield b"".join(event_line(each.event, each.first_seq) for each in events)
            advance(len(events))


def _earlier_events(audit: LedgerAudit, holder: Audit, seqs: range) -> Iterator[bytes]:
    """The follower has checked their chains, but not their places."""
    head = audit.head
    for row in log.leading_into(holder.records, seqs):
        event = row.parse()
        path = inclusion_proof(event.seq - 1, head.size, audit.subtree)
        if not includes(head.root, head.size, event.seq - 1, event.chain_hash, path):
            raise Invalid(f"Event {event.seq} is not in the log that the ledger signed.")
        yield event_line(event, row.decision, tuple(node.hex() for node in path))


def _tree(audit: LedgerAudit, seqs: range) -> Tree:
    beside: dict[str, str] = {}

    def noting(level: int, end: int) -> bytes:
        beside[f"{level}/{end}"] = (node := audit.subtree(level, end)).hex()
        return node

    if earlier_root(seqs[-1], audit.head.size, audit.head.root, noting) is None:
        raise Invalid(f"The log's first {seqs[-1]:,} events do not lead to its signed head.")
    return Tree([audit.subtree(*node).hex() for node in subtree_ends(seqs[0] - 1)], beside)


def _pretty(document: Struct) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"
