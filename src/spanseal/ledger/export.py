"""What leaves the ledger under a fresh signature: bundles and checkpoints."""

import base64
import errno
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from spanseal.errors import Invalid, LedgerUnavailable
from spanseal.evidence.bundles import CONSISTENCY, COSIGNED, STAMP, WITNESSED, bundle_files, zipped
from spanseal.evidence.chains import check_chain
from spanseal.evidence.checkpoints import Head, sign_checkpoint
from spanseal.evidence.events import Event
from spanseal.evidence.merkle import Subtrees, consistency_proof, includes, inclusion_proof
from spanseal.evidence.signing import Signer
from spanseal.ledger.keyring import Keyring
from spanseal.ledger.location import Location
from spanseal.ledger.records import Records
from spanseal.ledger.state import witnessed
from spanseal.ledger.writer import Writer

MAX_EXPORTED_HEADS = 128


def export_bundle(location: Location, writer: Writer, decision_id: str) -> bytes:
    """A decision's bundle as ZIP bytes. Raises `Invalid` sooner than attest to altered events."""
    head = writer.flush()
    with location.read() as records:
        proved = _proved(records, head, decision_id, writer.keyring)
    return zipped(bundle_files(*proved))


def export_bundle_read_only(location: Location, records: Records, keyring: Keyring, decision_id: str) -> bytes:
    """The same without a writer. Hand it out only after the transaction of `records` has ended."""
    seal = records.seal()
    head = seal.open(records.origin(), keyring.public_key(seal.key_id))
    proved = _proved(records, head, decision_id, keyring)
    sync_head(location, records)
    return zipped(bundle_files(*proved))


def export_checkpoint(writer: Writer) -> str:
    key_id, head = writer.commit_blocking(lambda tx: tx.key_id)
    return sign_checkpoint(head, writer.keyring.signer(key_id))


def witness_files(records: Records, head: Head, seqs: Sequence[int]) -> dict[str, bytes]:
    """The cosigned and stamped heads that bear on these events, each with the proof that ties it to `head`.

    That runs from the smaller of the two to the larger, so `head` may be any that holds the events.
    """
    files, subtrees = {}, cache(records.subtree)
    for size, note, stamp in witnessed.around(records, seqs, MAX_EXPORTED_HEADS):
        name = f"{WITNESSED}{size}"
        files[name + COSIGNED] = note.encode()
        files[name + CONSISTENCY] = proof_lines(min(size, head.size), max(size, head.size), subtrees).encode()
        if stamp:
            files[name + STAMP] = stamp
    return files


def proof_lines(earlier_size: int, size: int, subtrees: Subtrees) -> str:
    return "".join(f"{base64.b64encode(node).decode()}\n" for node in consistency_proof(earlier_size, size, subtrees))


def _proved(
    records: Records, head: Head, decision_id: str, keyring: Keyring
) -> tuple[list[Event], Head, list[list[bytes]], Signer, dict[str, bytes]]:
    entry = records.entry(decision_id)
    events = [event for event in records.events(entry) if event.seq <= head.size]
    if not events:
        raise Invalid(f"{decision_id} is not in the log.")
    subtrees = cache(records.subtree)
    proofs = [inclusion_proof(event.seq - 1, head.size, subtrees) for event in events]
    signer = keyring.signer(events[0].key_id)
    if check_chain(events, signer.public_key).decision_id != entry.decision_id:
        raise Invalid(f"The index of {decision_id} was altered.")
    for event, proof in zip(events, proofs, strict=True):
        if not includes(head.root, head.size, event.seq - 1, event.chain_hash, proof):
            raise Invalid(f"Event {event.seq} is not in the log that the ledger signed.")
    return events, head, proofs, signer, witness_files(records, head, [event.seq for event in events])


def sync_head(location: Location, records: Records) -> None:
    """Only a head on disk may be signed as a checkpoint. What was read is there once this transaction ends."""
    if location.path is None:
        # An empty message touches no table, but its commit flushes the write-ahead log. A standby needs none.
        records.database.run("SET LOCAL synchronous_commit = on")
        records.database.run("SELECT pg_logical_emit_message(true, 'spanseal', '') WHERE NOT pg_is_in_recovery()")
        return
    try:
        # SQLite keeps no lock on this file, so closing it releases none.
        with Path(f"{location.path.resolve()}-wal").open("rb") as log:
            os.fsync(log.fileno())
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EROFS, errno.EINVAL):  # No log, or media that nobody writes.
            raise LedgerUnavailable(f"The ledger {location.path} could not be synced: {error.strerror}.") from None
