"""Verifies an extract or a ledger, and fills a report with its calls on the way."""

from spanseal.audit.periods.checking import DATES, end_dates, ends, intact
from spanseal.audit.periods.reading import Extract, follow
from spanseal.audit.periods.retained_values import retained_values
from spanseal.audit.progress import Meter, tracked
from spanseal.audit.reports.calls import Report
from spanseal.audit.verifying.follower import Follower
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.left_by_archive import archived_note
from spanseal.audit.verifying.trust import Verified
from spanseal.audit.witnesses.checking import Outsiders, Witnessing
from spanseal.errors import BadInput
from spanseal.evidence.events import timestamp
from spanseal.evidence.extracts import Period
from spanseal.evidence.times import in_utc
from spanseal.ledger.keyring import Keyring


def fill(
    calls: Report, source: Extract | LedgerAudit, outsiders: Outsiders, keyring: Keyring | None, meter: Meter
) -> Verified:
    """With a `keyring`, it adds the arguments that a ledger retains."""
    seqs, wanted = source.seqs, calls.wanted
    if not seqs:
        raise BadInput("The log has no events yet, so there is nothing to report.")
    if isinstance(source, Extract):
        seen, size = Witnessing.of_files(source.files, source.checkpoint, outsiders), source.checkpoint.size
        batches = source.follow(meter)
    else:
        seen, size = Witnessing.of_ledger(source, outsiders, seqs), source.head.size
        batches = follow(source, Follower(), meter)
    for batch in batches:
        calls.add(batch)
        for each in batch.events:
            seen.add(each.event)
    if seen.witnessed_size < seqs[0] if outsiders.witnesses else any(outsiders) and not seen.existed_by(seqs[0]):
        seen.conclude(Verified("", ()), seqs[-1])  # It fails as `verify` does, with the same advice.
    notes, warnings = ends(source, seqs, size, wanted.period)
    if isinstance(source, Extract):
        calls.disclose(tracked(meter, "Checking arguments", source.disclosed()))
        notes = [f"The extract is {source.path.name}, and the SHA-256 of its manifest is {source.digest}.", *notes]
        notes += [DATES] if wanted.period != Period() else []
    elif removal := source.removal():
        notes.append(archived_note(removal))
    if keyring and isinstance(source, LedgerAudit):
        values = retained_values(source, keyring.secret(), seqs, wanted)
        calls.disclose((value.decision_seq, value.disclosure) for value in tracked(meter, "Checking arguments", values))
    witnessed = min(seen.witnessed_size, seqs[-1]) if outsiders.witnesses else None
    calls.finish(end_dates(source, seqs)[1] if isinstance(source, Extract) else timestamp(), witnessed)
    if witnessed is None:
        notes.append("No witnesses were checked. That takes --witnesses.")
    elif witnessed < seqs[-1]:
        warnings.append(f"The witnesses vouch for only {witnessed:,} of the log's first {seqs[-1]:,} events.")
    if when := seen.existed_by(seqs[-1]):
        notes.append(f"Outsiders vouch that all these events existed by {in_utc(when)}.")
    elif outsiders.authorities:
        warnings.append("No time stamp that --tsa-cert trusts covers the last event.")
    details = {"origin": source.head.origin, "witnessed_events": witnessed}
    return Verified(intact(seqs, size), source.signers, details, (*warnings, *seen.warnings), (*notes, *calls.notes()))
