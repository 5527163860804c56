"""Moves old events out of the ledger. A kill between or inside any of these steps loses nothing.

1. They are written to an extract, which is synced.
2. That file is read back and verified, and the decisions that must stay are chosen.
3. The removal is signed into the log. From then on, a verifier begins after the file's last event.
4. The other decisions are deleted, a few at a time, so that workers get their turns.
"""

import time
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

import msgspec

from spanseal.audit.periods.reading import Extract, open_extract
from spanseal.audit.periods.writing import dates, write_extract
from spanseal.audit.progress import Meter
from spanseal.audit.verifying.follower import place_after
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.left_by_archive import check_kept, kept_digest, require_kept
from spanseal.audit.verifying.trust import Trust
from spanseal.audit.verifying.unpacking import is_extract
from spanseal.errors import BadInput, LedgerUnavailable
from spanseal.evidence.archives import Removal
from spanseal.evidence.canonical import label, plain
from spanseal.evidence.commitments import new_seed
from spanseal.evidence.events import new_id, timestamp
from spanseal.evidence.extracts import Period
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import BLOCKED, SPANSEAL, notice
from spanseal.files import sync, whole_file
from spanseal.ledger.export import sync_head
from spanseal.ledger.location import Location
from spanseal.ledger.records import Records
from spanseal.ledger.state import archives
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Writer

DECISIONS_PER_COMMIT = 200


class Archiving:
    """The steps, in their order, from wherever an earlier run stopped."""

    def __init__(
        self, location: Location, writer: Writer, trust: Trust, before: str, output: Path, meter: Meter
    ) -> None:
        self._location, self._writer, self._trust, self._output = location, writer, trust, output
        self._before, self._meter = before, meter
        self.removed = 0

    def run(self) -> Removal | None:
        """None if no event is old enough."""
        try:
            self._writer.commit_blocking(archives.require_rights, sync=False)
        except LedgerUnavailable as error:
            if self._location.path:
                raise
            raise LedgerUnavailable(f"{error} Archiving takes the ledger's owner, or a role that may delete.") from None
        if resumed := self._resume():
            return resumed
        if not _is_written(self._output) and not self._write():
            return None
        with self._open(self._output) as extract, self._location.read() as records:
            removal, stored = plan(LedgerAudit(records, self._trust), extract, self._before, self._meter)
            due = archives.count_due(records, stored)
        self._writer.commit_blocking(partial(sign, removal=removal, stored=stored))
        self._remove(stored, due)
        return removal

    def _resume(self) -> Removal | None:
        """Finishes the last archive, if it was interrupted. Returns it if this is the same command again."""
        with self._location.read() as records:
            audit = LedgerAudit(records, self._trust)
            removal, stored = audit.removal(), archives.latest(records)
            if not (removal and stored):
                return None
            if due := archives.count_due(records, stored):
                require_kept(records, removal, stored)
        again = (due or removal.before == self._before) and self._holds(self._output, removal)
        if due and not again and not self._holds(Path(stored.path), removal):
            raise BadInput(
                f"The last archive was interrupted, and its file is no longer at {stored.path}. Put it back, or "
                "name it with --output. Nothing was removed."
            )
        if due:
            self._remove(stored, due)
        return removal if again else None

    def _holds(self, path: Path, removal: Removal) -> bool:
        """Whether this is the very file that was verified before the removal was signed."""
        if not _is_written(path):
            return False
        with self._open(path) as extract:
            return extract.digest == removal.sha256

    def _open(self, path: Path) -> AbstractContextManager[Extract]:
        if not zipfile.is_zipfile(path) or not is_extract(path):
            raise BadInput(f"{path} already exists, and is not an archive. Name a new file.")
        try:
            sync(path, path.resolve().parent)  # An interrupted run may not have.
        except OSError as error:
            raise BadInput(f"{path}: {error.strerror}. Nothing was removed.") from None
        return open_extract(path, self._trust, self._meter)

    def _write(self) -> bool:
        with self._location.read() as records:
            seqs = old_events(LedgerAudit(records, self._trust), self._before, self._meter)
        if seqs and not _is_written(self._output):  # Another `archive` may have taken the name meanwhile.
            with suppress(OSError):
                self._output.unlink()
            with whole_file(self._output) as file, self._location.read() as records:
                require_next(records, seqs[0])
                audit = LedgerAudit(records, self._trust)
                write_extract(
                    file, audit, self._writer.keyring.signer(audit.seal.key_id), seqs, Period(), meter=self._meter
                )
                sync_head(self._location, records)
        return bool(seqs)

    def _remove(self, stored: archives.Stored, due: int) -> None:
        with self._meter("Removing", due) as advance:
            for removed in remove(self._writer, stored):
                self.removed += removed
                advance(removed)
        self._writer.flush()


def _is_written(path: Path) -> bool:
    """A kill can leave the name claimed, by an empty file."""
    return path.exists() and not (path.is_file() and path.stat().st_size == 0)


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
