"""`spanseal report`."""

import io
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import click
from msgspec import structs

from spanseal.audit.periods.checking import DATES, end_dates, ends, intact, spelled
from spanseal.audit.periods.reading import Extract, discloses, follow, open_extract
from spanseal.audit.periods.retained_values import Selection, retained_values
from spanseal.audit.reports.calls import Report, new_report
from spanseal.audit.reports.page import write_html
from spanseal.audit.reports.sheets import MAX_SHEET_ROWS, write_csv, write_json
from spanseal.audit.text import counted
from spanseal.audit.verifying.follower import Follower
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.left_by_archive import archived_note
from spanseal.audit.verifying.trust import Trust, Verified
from spanseal.audit.witnesses.checking import Outsiders, Witnessing
from spanseal.cli.options import FILE, keyring_of, location_options, trust_options
from spanseal.cli.output import progress, say, tracked
from spanseal.cli.peers import outsider_options
from spanseal.cli.selection import selection_options
from spanseal.errors import BadInput
from spanseal.evidence.events import timestamp
from spanseal.evidence.extracts import Period
from spanseal.evidence.times import in_utc
from spanseal.files import whole_file
from spanseal.ledger.location import Location
from spanseal.replay import is_replay

_FORMATS = {".csv": "csv", ".json": "json", ".jsonl": "json", ".html": "html", ".htm": "html"}
_MADE_ELSEWHERE = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "End the name in .csv, which a spreadsheet opens."),
    ".pdf": "End the name in .html, open that in a browser, and print it to PDF.",
}


@click.command()
@click.argument("extract", type=FILE, required=False)
@click.option("--csv", is_flag=True, help="For a spreadsheet.")
@click.option("--json", is_flag=True, help="One object a line, for scripts.")
@click.option("--html", is_flag=True, help="One page to print, with totals, a chart and the exceptions first.")
@click.option("-o", "--output", type=FILE, help="The file to write. Its ending can stand for the format.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@selection_options("List")
@click.option("--disclose", is_flag=True, help="For the ledger: show the arguments that `retain` kept.")
@outsider_options
@location_options
@trust_options
def report(
    extract: Path | None,
    output: Path | None,
    force: bool,
    wanted: Selection,
    disclose: bool,
    outsiders: Outsiders,
    location: Location,
    trust: Trust,
    any_signer: bool,
    **formats: bool,
) -> None:
    """List the tool calls of an extract, or of the ledger, one to a row.

    The events are verified first, and nothing is written unless they hold. The period is the extract's own, unless
    you give another. Replays are left out, unless --workspace names one.

    It fails if --witnesses or --tsa-cert vouch for none of the events, and warns if they vouch for only some.
    """
    ending = output.suffix.lower() if output else ""
    if ending in _MADE_ELSEWHERE:
        raise click.UsageError(f"A report cannot be written as {ending}. {_MADE_ELSEWHERE[ending]}")
    chosen = [name for name, given in formats.items() if given] or [_FORMATS.get(ending, "")]
    if len(chosen) > 1 or not chosen[0]:
        raise click.UsageError("Choose one of --csv, --json and --html, or name a file such as -o calls.csv.")
    if extract and disclose:
        raise click.UsageError("An extract shows what it was given. Ask for one that is made with `export --disclose`.")
    if extract and output and extract.exists() and output.exists() and output.samefile(extract):
        raise click.UsageError("--output must not be the extract itself.")
    if not (trust.checked or any_signer):
        raise BadInput("Name the signer that you trust with --key or --key-id, or pass --any-signer.")
    with ExitStack() as stack:
        file = sys.stdout.buffer
        if output:
            private = discloses(extract) if extract else disclose
            file = stack.enter_context(whole_file(output, force=force, private=private))
        if extract:
            source: Extract | LedgerAudit = stack.enter_context(open_extract(extract, trust, progress))
        else:
            source = LedgerAudit(stack.enter_context(location.read()), trust)
        if isinstance(source, Extract):
            period = Period(wanted.period.since or source.period.since, wanted.period.until or source.period.until)
            if period.since and period.until and period.since >= period.until:
                own = spelled(source.period)
                raise BadInput(f"{extract} is an extract {own}. Give --since and --until within that, or neither.")
            wanted = structs.replace(wanted, period=period)
        calls = stack.enter_context(new_report(wanted, is_replay))
        verified = _fill(calls, source, outsiders, location if disclose else None)
        listed, unmatched = len(calls), list(calls.unmatched())  # Not for the page: they name what it leaves out.
        if chosen == ["csv"] and listed > MAX_SHEET_ROWS:
            more = f"Excel shows only the first {MAX_SHEET_ROWS:,} calls. Report on a shorter period, or one tool."
            verified = replace(verified, warnings=(*verified.warnings, more))
        text, rows = io.TextIOWrapper(file, encoding="utf-8", newline=""), tracked("Writing", calls.rows(), listed)
        try:
            if chosen == ["html"]:
                write_html(text, calls, rows, verified, trust.checked)
            else:
                (write_csv if chosen == ["csv"] else write_json)(text, calls, rows)
        finally:
            text.detach()
    told = not output  # The report itself has standard output.
    headline = "Verified" if trust.checked else "Intact, but signer not checked"
    say(f"{headline}: {verified.summary}", colour="green" if trust.checked else "yellow", bold=True, error=told)
    for note in verified.notes:
        say(note, error=told)
    for warning in (*verified.warnings, *unmatched):
        say(f"Warning: {warning}", colour="yellow", error=told)
    say(f"Wrote {counted(listed, 'call')}{f' to {output}' if output else ''}.", bold=True, error=told)


def _fill(calls: Report, source: Extract | LedgerAudit, outsiders: Outsiders, secrets: Location | None) -> Verified:
    seqs, wanted = source.seqs, calls.wanted
    if not seqs:
        raise BadInput("The log has no events yet, so there is nothing to report.")
    if isinstance(source, Extract):
        seen, size = Witnessing.of_files(source.files, source.checkpoint, outsiders), source.checkpoint.size
        batches = source.follow(progress)
    else:
        seen, size = Witnessing.of_ledger(source, outsiders, seqs), source.head.size
        batches = follow(source, Follower(), progress)
    for batch in batches:
        calls.add(batch)
        for each in batch.events:
            seen.add(each.event)
    if seen.witnessed_size < seqs[0] if outsiders.witnesses else any(outsiders) and not seen.existed_by(seqs[0]):
        seen.conclude(Verified("", ()), seqs[-1])  # It fails as `verify` does, with the same advice.
    notes, warnings = ends(source, seqs, size, wanted.period)
    if isinstance(source, Extract):
        calls.disclose(tracked("Checking arguments", source.disclosed()))
        notes = [f"The extract is {source.path.name}, and the SHA-256 of its manifest is {source.digest}.", *notes]
        notes += [DATES] if wanted.period != Period() else []
    elif removal := source.removal():
        notes.append(archived_note(removal))
    if secrets and isinstance(source, LedgerAudit):
        values = retained_values(source, keyring_of(secrets).secret(), seqs, wanted)
        calls.disclose((value.decision_seq, value.disclosure) for value in tracked("Checking arguments", values))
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
