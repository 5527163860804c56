"""Moves old events out of the ledger. A kill between or inside any of these steps loses nothing.

1. They are written to an extract, which is synced.
2. That file is read back and verified, and the decisions that must stay are chosen.
3. The removal is signed into the log. From then on, a verifier begins after the file's last event.
4. The other decisions are deleted, a few at a time, so that workers get their turns.
"""

import time
from collections.abc import Iterator
from functools import partial

import msgspec

from spanseal.audit.periods.reading import Extract, Meter
from spanseal.audit.periods.writing import dates
from spanseal.audit.verifying.follower import place_after
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.left_by_archive import check_kept, kept_digest
from spanseal.errors import BadInput
from spanseal.evidence.archives import Removal
from spanseal.evidence.canonical import label, plain
from spanseal.evidence.commitments import new_seed
from spanseal.evidence.events import new_id, timestamp
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import BLOCKED, SPANSEAL, notice
from spanseal.ledger.records import Records
from spanseal.ledger.state import archives
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Writer

DECISIONS_PER_COMMIT = 200


def old_events(audit: LedgerAudit, before: str, meter: Meter) -> range:
    """Those that follow the last archive, up to the first that is not dated `before`."""
    recent = (seq for seq, date in dates(audit, audit.seqs, meter) if date >= before)
    return range(audit.seqs.start, next(recent, audit.seqs.stop))


def plan(audit: LedgerAudit, extract: Extract, before: str, meter: Meter) -> tuple[Removal, archives.Stored]:
    """Verifies the file, and that it holds just the events that come next in this ledger."""
    other = BadInput(f"{extract.path} already exists, and is not this ledger's next archive. Name a new file.")
    if extract.head.origin != audit.head.origin or extract.first != audit.seqs.start:
        raise other
    if audit.root_at(extract.last) != extract.head.root:
        raise other
    if (earlier := archives.latest(audit.records)) and archives.count_due(audit.records, earlier):
        raise BadInput("Another `archive` is still removing decisions. Run this command again once it has ended.")
    kept = {events[0].seq for decision, events in check_kept(audit) if _is_unfinished(decision)}
    place = place_after(audit)
    for batch in extract.follow(meter, place.standing):
        place = batch.place
        for each in batch.events:
            if each.event.body.occurred_at >= before:
                raise other
            (kept.add if _is_unfinished(each.decision) else kept.discard)(each.first_seq)
    kept |= archives.in_force(audit.records, extract.last, timestamp(audit.records.head()[1].passed))
    kept = archives.with_their_runs(audit.records, kept, extract.last)
    removal = Removal(
        *(label(extract.path.name), extract.digest, extract.first, extract.last, before),
        frontier=place.peaks.hex(),
        standing=plain(msgspec.to_builtins(place.standing)),
        kept=len(kept),
        kept_sha256=kept_digest(audit.records, kept, extract.last),
        ids_sha256=archives.ids_digest(audit.records, extract.last),
    )
    return removal, archives.Stored(extract.last, label(str(extract.path.absolute())), frozenset(kept))


def require_next(records: Records, first: int) -> None:
    """The other command may have used the same file, so nobody is told to delete it."""
    newest = records.newest_archive()
    if (newest.last if newest else 0) != first - 1:
        raise BadInput(
            "Another `archive` came first, so this one moved nothing. `spanseal log --kind archive` lists those that "
            "count. Keep their files."
        )


def sign(tx: Transaction, removal: Removal, stored: archives.Stored) -> str:
    require_next(tx.records, removal.first)
    decision_id = new_id("dec")
    tx.create(decision_id, "default", notice("archive", SPANSEAL, msgspec.to_builtins(removal)), new_seed())
    archives.add(tx, decision_id, stored)
    return decision_id


def remove(writer: Writer, stored: archives.Stored) -> Iterator[int]:
    """Only for a signed removal, whose file has just been verified. Yields how many each commit removed."""
    after = 0
    while after < stored.last:
        began = time.monotonic()
        job = partial(archives.remove, archive=stored, after=after, most=DECISIONS_PER_COMMIT)
        after, removed = writer.commit_blocking(job, sync=False).value
        yield removed
        time.sleep(time.monotonic() - began)  # SQLite's lock has no queue, so a worker must find it free.


def _is_unfinished(decision: Decision) -> bool:
    """It is under way, nobody knows what it did, or it gives authority for another call."""
    if decision.status in ("open", "pending", "started") or (decision.status == "unknown" and not decision.has_outcome):
        return True
    refused = decision.verdict == BLOCKED or decision.status == "rejected" or decision.is_revoked
    return decision.requests < (decision.header.max_calls or 0) and not refused
