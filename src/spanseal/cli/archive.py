"""`spanseal archive`."""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from pathlib import Path

import click

from spanseal.audit.periods.archiving import Archiving
from spanseal.audit.periods.checking import end_dates
from spanseal.audit.text import counted
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.trust import Trust
from spanseal.cli.options import FILE, json_option, location_options, signer_option, writing
from spanseal.cli.output import progress, say, say_json
from spanseal.cli.selection import moment
from spanseal.evidence.events import timestamp
from spanseal.evidence.signing import Signer
from spanseal.evidence.times import in_utc
from spanseal.ledger.keyring import public_keys_in
from spanseal.ledger.location import Location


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
        in_folder = partial(public_keys_in, writer.keyring.folder)
        trust = Trust([*in_folder(), *(signer.public_key for signer in signers)], reread=in_folder)
        job = Archiving(location, writer, trust, timestamp(before), output, progress)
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
        say(f"No file was written: the log does not begin before {in_utc(before)}.", bold=True)
    if oldest and not as_json:
        say(f"The ledger goes on from event {audit.seqs.start:,}, which is dated {in_utc(oldest)}.")
