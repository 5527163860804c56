"""What leaves the ledger under a fresh signature: bundles and checkpoints."""

from functools import cache

from spanseal.errors import Invalid
from spanseal.evidence.bundles import bundle_files, zipped
from spanseal.evidence.chains import check_chain
from spanseal.evidence.checkpoints import sign_checkpoint
from spanseal.evidence.merkle import includes, inclusion_proof
from spanseal.ledger.location import Location
from spanseal.ledger.writer import Writer


def export_bundle(location: Location, writer: Writer, decision_id: str) -> bytes:
    """A decision's bundle as ZIP bytes. Raises `Invalid` sooner than attest to altered events."""
    head = writer.flush()
    with location.read() as records:
        entry = records.entry(decision_id)
        events = [event for event in records.events(entry) if event.seq <= head.size]
        subtrees = cache(records.subtree)
        proofs = [inclusion_proof(event.seq - 1, head.size, subtrees) for event in events]
    if not events:
        raise Invalid(f"{decision_id} is not in the log.")
    signer = writer.keyring.signer(events[0].key_id)
    if check_chain(events, signer.public_key).decision_id != entry.decision_id:
        raise Invalid(f"The index of {decision_id} was altered.")
    for event, proof in zip(events, proofs, strict=True):
        if not includes(head.root, head.size, event.seq - 1, event.chain_hash, proof):
            raise Invalid(f"Event {event.seq} is not in the log that the ledger signed.")
    return zipped(bundle_files(events, head, proofs, signer))


def export_checkpoint(writer: Writer) -> str:
    key_id, head = writer.commit_blocking(lambda tx: tx.key_id)
    return sign_checkpoint(head, writer.keyring.signer(key_id))
