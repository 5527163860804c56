"""Verifies the decisions that an archive left in the ledger. No follower passes their archived events again."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping

from spanseal.audit.text import counted
from spanseal.audit.verifying.ledger import Checked, LedgerAudit
from spanseal.errors import Invalid
from spanseal.evidence.archives import Removal
from spanseal.ledger.records import Records
from spanseal.ledger.state import archives


def archived_note(removal: Removal) -> str:
    files = removal.file if removal.first == 1 else f"{removal.file} and the archives before it"
    return f"Events 1 to {removal.last:,} were moved to {files}, and were not read here."


def moved_note(archived: Mapping[str, str]) -> str:
    """`archived` has the file of each decision that a span names."""
    files, calls = list(dict.fromkeys(archived.values())), counted(len(archived), "decision")
    where = f"the archive{'s' * (len(files) > 1)} {' and '.join(files)}"
    return f"The spans name {calls} that {'were' if len(archived) > 1 else 'was'} moved to {where}."


def kept_digest(records: Records, kept: Iterable[int], last: int) -> str:
    digest = hashlib.sha256()
    for seq in sorted(kept):
        digest.update(archives.last_hash(records, seq, last))
    return digest.hexdigest()


def require_kept(records: Records, removal: Removal, stored: archives.Stored) -> None:
    if (len(stored.kept), kept_digest(records, stored.kept, removal.last)) != (removal.kept, removal.kept_sha256):
        raise Invalid(f"Events that were kept in the ledger when {removal.file} was made are missing or were altered.")


def check_kept(audit: LedgerAudit) -> Iterator[Checked]:
    """Each decision that began before the last archive's end. Beside those that it kept, some may await removal."""
    if not (removal := audit.removal()) or not (stored := archives.latest(audit.records)):
        return
    require_kept(audit.records, removal, stored)
    events = 0
    for entry in archives.begun_by(audit.records, removal.last):
        yield (checked := audit.decision(entry))
        events += sum(event.seq <= removal.last for event in checked.events)
    if events != archives.count_events(audit.records, removal.last):
        raise Invalid(f"A decision that began by event {removal.last:,} is missing from the index.")
    if events + archives.count_leaves(audit.records) != removal.last:
        raise Invalid(f"Some of the first {removal.last:,} events are neither in the ledger nor noted as archived.")
    audit.require_archived_ids()
