"""`spanseal report`."""

import io
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import click
from msgspec import structs

from spanseal.audit.periods.checking import spelled
from spanseal.audit.periods.reading import Extract, discloses, open_extract
from spanseal.audit.periods.retained_values import Selection
from spanseal.audit.progress import tracked
from spanseal.audit.reports.calls import new_report
from spanseal.audit.reports.filling import fill
from spanseal.audit.reports.page import write_html
from spanseal.audit.reports.sheets import MAX_SHEET_ROWS, write_csv, write_json
from spanseal.audit.text import counted
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.trust import Trust
from spanseal.audit.witnesses.checking import Outsiders
from spanseal.cli.options import FILE, keyring_of, location_options, trust_options
from spanseal.cli.output import progress, say
from spanseal.cli.peers import outsider_options
from spanseal.cli.selection import selection_options
from spanseal.errors import BadInput
from spanseal.evidence.extracts import Period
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
        verified = fill(calls, source, outsiders, keyring_of(location) if disclose else None, progress)
        listed, unmatched = len(calls), list(calls.unmatched())  # Not for the page: they name what it leaves out.
        if chosen == ["csv"] and listed > MAX_SHEET_ROWS:
            more = f"Excel shows only the first {MAX_SHEET_ROWS:,} calls. Report on a shorter period, or one tool."
            verified = replace(verified, warnings=(*verified.warnings, more))
        text, rows = (
            io.TextIOWrapper(file, encoding="utf-8", newline=""),
            tracked(progress, "Writing", calls.rows(), listed),
        )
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
