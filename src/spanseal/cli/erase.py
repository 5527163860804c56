"""`spanseal erase`."""

from collections import Counter
from collections.abc import Sequence

import click

from spanseal.approvals import erasing
from spanseal.audit.reports.listing import as_of_now
from spanseal.audit.text import counted
from spanseal.cli.options import json_option, location_options, login, recordable, signer_option, single_option, writing
from spanseal.cli.output import progress, say, say_json, say_table
from spanseal.errors import BadInput
from spanseal.evidence.events import Actor
from spanseal.evidence.signing import Signer
from spanseal.ledger.location import Location
from spanseal.ledger.records import Entry
from spanseal.ledger.state import erasure

_UNTOUCHED = (
    "Backups, extracts, archives and disclosures that were made before are untouched, and so are subjects' names in "
    "signed events. Limits keep their totals."
)
_ON_POSTGRESQL = (
    "PostgreSQL keeps the old rows in its files until they are rewritten, and in its write-ahead log and replicas. "
    "See docs/retention.md."
)
_ARCHIVED = "Decisions that were archived lost their seeds and values then."
_NOT_VACUUMED = "The ledger's files can still hold old copies. Repeat the command without --no-vacuum to remove them."


@click.command()
@single_option("--subject", type=recordable, metavar="NAME", help="All decisions for this subject, spelled exactly.")
@click.option("--decision", "decision_ids", metavar="ID", multiple=True, help="This call or run. Repeatable.")
@single_option("--workspace", type=recordable, metavar="ID", help="With --subject, only this workspace. Default: all.")
@click.option("--reason", type=recordable, metavar="TEXT", help="Recorded in the clear, such as a ticket's number.")
@click.option(
    "--by", "operator", type=recordable, metavar="NAME", help="Who does it, as asserted. Default: your login."
)
@click.option("--dry-run", is_flag=True, help="List the decisions, and change nothing.")
@click.option("--no-vacuum", is_flag=True, help="Leave rewriting a SQLite file, which pauses workers, to a later run.")
@location_options
@signer_option
@json_option
def erase(
    subject: str | None,
    decision_ids: Sequence[str],
    workspace: str | None,
    reason: str | None,
    operator: str | None,
    dry_run: bool,
    no_vacuum: bool,
    location: Location,
    signers: Sequence[Signer],
    as_json: bool,
) -> None:
    """Destroy, for good, what could reveal the values of a subject's decisions, or of named ones.

    That is their seeds, facts, claims, and held or retained arguments. The evidence still verifies. A call that
    waits is ended. With a named call goes the run round it, and with a named run go its calls.
    """
    if bool(subject) == bool(decision_ids) or (workspace and not subject):
        raise click.UsageError("Give either --subject, perhaps with --workspace, or --decision.")
    with location.read() as records:
        entries, archived = erasing.find(records, subject, workspace, decision_ids)
    if subject and not entries:
        cause = f"No decision in the {f'workspace {workspace}' if workspace else 'ledger'} is for that subject"
        cause += ", so nothing was erased. Check the spelling."
        if archived:  # The ledger cannot tell whose those were, and their seeds can still lie in free pages.
            cause += f" {_ARCHIVED}"
            if location.path and not (dry_run or no_vacuum):
                with progress("Rewriting"):
                    erasure.vacuum(location.path)
                cause += " The ledger's files were rewritten, and hold no old copy of them."
        raise BadInput(cause)
    if dry_run:
        _list(location, entries, as_json)
        return
    actor, asked = Actor("human", operator or login()), {"subject": subject, "reason": reason or ""}
    with writing(location, signers) as writer, progress("Erasing", len(entries)) as advance:
        signed, counts = erasing.erase(writer, entries, workspace or "default", actor, asked, advance)
    if location.path and not no_vacuum:
        if not as_json:
            say("Rewriting the ledger's files. Workers wait meanwhile.", error=True)
        with progress("Rewriting"):
            erasure.vacuum(location.path)
    running = sum(entry.status in ("open", "started") for entry in entries)
    left = _ON_POSTGRESQL if location.path is None else _NOT_VACUUMED if no_vacuum else None
    if as_json:
        totals = {"found": len(entries)} | {name: counts[name] for name in ("decisions", *erasure.HOLDINGS, "ended")}
        notes = [_UNTOUCHED, *filter(None, [left, archived and _ARCHIVED])]
        say_json({"signed_in": signed, **totals, "unfinished": running, "vacuumed": not left, "notes": notes})
    else:
        _tell(signed, counts, running, left, bool(entries))
        if archived:
            say(_ARCHIVED)


def _list(location: Location, entries: Sequence[Entry], as_json: bool) -> None:
    if as_json:
        say_json({"would_erase": [entry.decision_id for entry in entries], "found": len(entries)})
        return
    with location.read() as records:
        rows = [
            (e.decision_id, e.created_at[:10], e.workspace_id, e.subject, e.tool or "(run)", state.word)
            for e, state in as_of_now(records, iter(entries))
        ]
    say_table(("DECISION", "DATE (UTC)", "WORKSPACE", "SUBJECT", "TOOL", "STATUS"), rows)
    say(f"Nothing was changed. Without --dry-run, the values of {counted(len(entries), 'decision')} are erased.")


def _tell(signed: Sequence[str], counts: Counter[str], running: int, left: str | None, found: bool) -> None:
    if signed:
        say(
            f"Erased the values of {counted(counts['decisions'], 'decision')}. Signed in {', '.join(signed)}.",
            bold=True,
        )
        gone = {"seeds": "seed", "facts": "fact", "held": "held call", "retained": "retained call"}
        say(f"Destroyed: {', '.join(counted(counts[name], noun) for name, noun in gone.items())}.")
    elif found:
        say("Their values were already erased.", bold=True)
    else:
        say("No such decision is left in the ledger, so nothing was erased.", bold=True)
    if counts["ended"]:
        say(f"Ended {counted(counts['ended'], 'waiting call')}.")
    if running:
        say(
            f"Warning: {running:,} of these decisions had not finished. What a run does from now on is recorded as "
            "usual, so repeat the command once it has.",
            colour="yellow",
        )
    say(left or "The ledger's files were rewritten, and hold no old copy.", colour="yellow" if left else None)
    say(_UNTOUCHED)
