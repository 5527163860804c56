"""`spanseal archive`."""

import re
import zipfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path

import click

from spanseal.audit.periods import archiving
from spanseal.audit.periods.checking import end_dates
from spanseal.audit.periods.reading import Extract, open_extract
from spanseal.audit.periods.writing import write_extract
from spanseal.audit.text import counted
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.left_by_archive import require_kept
from spanseal.audit.verifying.trust import Trust
from spanseal.audit.verifying.unpacking import is_extract
from spanseal.cli.options import FILE, json_option, location_options, signer_option, writing
from spanseal.cli.output import progress, say, say_json
from spanseal.cli.selection import moment
from spanseal.errors import BadInput, LedgerUnavailable
from spanseal.evidence.archives import Removal
from spanseal.evidence.events import timestamp
from spanseal.evidence.extracts import Period
from spanseal.evidence.signing import Signer
from spanseal.evidence.times import in_utc
from spanseal.files import sync, whole_file
from spanseal.ledger.export import sync_head
from spanseal.ledger.keyring import public_keys_in
from spanseal.ledger.location import Location
from spanseal.ledger.state import archives
from spanseal.ledger.writer import Writer


def _cutoff(text: str) -> datetime:
    if re.fullmatch(r"[0-9]+m", text):  # What is archived by mistake loses its seeds for good.
        raise click.BadParameter("m would mean minutes, not months. Give the age in days, such as 180d.")
    return moment(text)


@click.command()
@click.option("--before", type=_cutoff, metavar="TIME", required=True, help="An ISO time, or an age such as 400d.")
@click.option("-o", "--output", type=FILE, required=True, help="The ZIP file to write. It is never replaced.")
@location_options
@signer_option
@json_option
def archive(before: datetime, output: Path, location: Location, signers: Sequence[Signer], as_json: bool) -> None:
    """Move old events out of the ledger, into an extract. Workers carry on meanwhile.

    Decisions that are unfinished, in force or retained stay. The others go with their seeds, so their values can
    no longer be disclosed. If it is interrupted, keep the file and run the same command again.
    """
    if timestamp(before) > timestamp():
        raise click.UsageError("--before is in the future. Give the time from which the ledger is to keep its events.")
    with writing(location, signers) as writer:
        try:
            writer.commit_blocking(archives.require_rights, sync=False)
        except LedgerUnavailable as error:
            if location.path:
                raise
            raise LedgerUnavailable(f"{error} Archiving takes the ledger's owner, or a role that may delete.") from None
        in_folder = partial(public_keys_in, writer.keyring.folder)
        trust = Trust([*in_folder(), *(signer.public_key for signer in signers)], reread=in_folder)
        job = _Archiving(location, writer, trust, timestamp(before), output)
        removal = job.run()
    with location.read() as records:
        audit = LedgerAudit(records, trust)
        oldest = end_dates(audit, audit.seqs)[0] if audit.seqs else None
    if as_json:
        about = {"file": str(output), "first": removal.first, "last": removal.last} if removal else {"file": None}
        say_json(about | {"removed": job.removed, "kept": removal.kept if removal else None})
    elif removal:
        say(f"{output} holds events {removal.first:,} to {removal.last:,}, and was verified.", bold=True)
        kept = f"Kept {removal.kept:,} that are unfinished, in force or retained."
        say(f"Removed {counted(job.removed, 'decision')}. {kept}")
        say("The file is now the only copy of what was removed. Back it up.")
    else:
        say(f"No file was written: the log does not begin before {in_utc(job.before)}.", bold=True)
    if oldest and not as_json:
        say(f"The ledger goes on from event {audit.seqs.start:,}, which is dated {in_utc(oldest)}.")


class _Archiving:
    def __init__(self, location: Location, writer: Writer, trust: Trust, before: str, output: Path) -> None:
        self._location, self._writer, self._trust, self._output = location, writer, trust, output
        self.before = before
        self.removed = 0

    def run(self) -> Removal | None:
        """None if no event is old enough."""
        if resumed := self._resume():
            return resumed
        if not _is_written(self._output) and not self._write():
            return None
        with self._open(self._output) as extract, self._location.read() as records:
            removal, stored = archiving.plan(LedgerAudit(records, self._trust), extract, self.before, progress)
            due = archives.count_due(records, stored)
        self._writer.commit_blocking(partial(archiving.sign, removal=removal, stored=stored))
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
        again = (due or removal.before == self.before) and self._holds(self._output, removal)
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
        return open_extract(path, self._trust, progress)

    def _write(self) -> bool:
        with self._location.read() as records:
            seqs = archiving.old_events(LedgerAudit(records, self._trust), self.before, progress)
        if seqs and not _is_written(self._output):  # Another `archive` may have taken the name meanwhile.
            with suppress(OSError):
                self._output.unlink()
            with whole_file(self._output) as file, self._location.read() as records:
                archiving.require_next(records, seqs[0])
                audit = LedgerAudit(records, self._trust)
                write_extract(
                    file, audit, self._writer.keyring.signer(audit.seal.key_id), seqs, Period(), meter=progress
                )
                sync_head(self._location, records)
        return bool(seqs)

    def _remove(self, stored: archives.Stored, due: int) -> None:
        with progress("Removing", due) as advance:
            for removed in archiving.remove(self._writer, stored):
                self.removed += removed
                advance(removed)
        self._writer.flush()


def _is_written(path: Path) -> bool:
    """A kill can leave the name claimed, by an empty file."""
    return path.exists() and not (path.is_file() and path.stat().st_size == 0)
