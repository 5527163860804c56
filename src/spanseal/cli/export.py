"""`spanseal export`."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import click

from spanseal.audit.periods.checking import ends
from spanseal.audit.periods.reading import open_extract
from spanseal.audit.periods.retained_values import Selection, retained_values
from spanseal.audit.periods.writing import covering, write_extract
from spanseal.audit.progress import tracked
from spanseal.audit.text import counted
from spanseal.audit.verifying.disclosure import disclosure_line
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.left_by_archive import archived_note
from spanseal.audit.verifying.trust import Trust
from spanseal.cli.core import core_option
from spanseal.cli.options import FILE, json_option, keyring_of, location_options, signer_option, writing
from spanseal.cli.output import progress, say, say_json
from spanseal.cli.selection import selection_options
from spanseal.evidence.extracts import Period
from spanseal.evidence.signing import Signer
from spanseal.files import whole_file
from spanseal.ledger.export import export_bundle, sync_head
from spanseal.ledger.keyring import public_keys_in
from spanseal.ledger.location import Location
from spanseal.ledger.state import outbox
from spanseal.loopgrid.comparing import delivered_as
from spanseal.loopgrid.fetching import fetch_bundle


@click.command()
@click.argument("decision_id", metavar="[ID]", required=False)
@click.option("-o", "--output", type=FILE, required=True, help="The ZIP file to write.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@selection_options("Disclose")
@click.option("--disclose", is_flag=True, help="Add the arguments that the policy's `retain` kept, in the clear.")
@click.option("--from", "archive", type=FILE, help="Take the events from this archive of the ledger.")
@core_option("Fetch the bundle that this LoopGrid Core signs, in place of the ledger's.")
@location_options
@signer_option
@json_option
def export(
    decision_id: str | None,
    output: Path,
    force: bool,
    wanted: Selection,
    disclose: bool,
    archive: Path | None,
    core_url: str | None,
    location: Location,
    signers: Sequence[Signer],
    as_json: bool,
) -> None:
    """Write a decision's evidence bundle, or an extract of a period. It needs the private key.

    An extract is an unbroken range of the log, so it holds the events of every workspace and tool. --tool and
    --workspace hold back only what --disclose adds.

    With --core, no key is needed, and it exits 1 if the bundle lacks events that Core refused.
    """
    if decision_id and (wanted != Selection() or disclose or archive):
        raise click.UsageError("An ID gives one decision's bundle. Leave it out to get an extract of a period.")
    if decision_id:
        _bundle(decision_id, output, force, core_url, location, signers, as_json)
        return
    if core_url or not (archive or wanted.period != Period()):
        raise click.UsageError("Give a decision's ID, or for an extract of the ledger, --since or --until.")
    if (wanted.tools or wanted.workspace) and not disclose:
        raise click.UsageError("An extract holds every workspace and tool. --tool and --workspace need --disclose.")
    if archive and output.exists() and archive.exists() and output.samefile(archive):
        raise click.UsageError("--output must not be the archive itself.")
    keyring, values = keyring_of(location, signers), count()
    trust = Trust([*public_keys_in(keyring.folder), *(signer.public_key for signer in signers)])
    with whole_file(output, force=force, private=disclose) as file, ExitStack() as reading:
        source = reading.enter_context(open_extract(archive, trust, progress)) if archive else None
        audit = LedgerAudit(records := reading.enter_context(location.read()), trust)
        signer, seqs = keyring.signer(audit.seal.key_id), covering(source or audit, wanted.period, progress)
        retained = (
            tracked(progress, "Disclosing", retained_values(audit, keyring.secret(), seqs, wanted)) if disclose else ()
        )
        lines = (disclosure_line(value.seq, value.disclosure) for value, _ in zip(retained, values, strict=False))
        write_extract(file, audit, signer, seqs, wanted.period, source=source, disclosures=lines, meter=progress)
        shown, doubted = ends(source or audit, seqs, audit.head.size, wanted.period)
        if not source and seqs[0] == audit.seqs.start and (removal := audit.removal()):
            shown.append(f"{archived_note(removal)} --from makes an extract of an archive.")
        sync_head(location, records)
        size = file.tell()
    disclosed = next(values)
    if disclose and not disclosed:
        spelling = " Check the spelling." if wanted.scope() else ""
        doubted.append(
            f"No arguments of these calls{wanted.scope()} are kept.{spelling} "
            "The policy's `retain` keeps them, from when it is added until they expire or are erased."
        )
    if as_json:
        about = {"first": seqs[0], "last": seqs[-1], "events": len(seqs), "disclosed": disclosed, "warnings": doubted}
        say_json({"file": str(output), "bytes": size} | about)
        return
    say(f"Wrote {output} ({size:,} bytes): events {seqs[0]:,} to {seqs[-1]:,}.", bold=True)
    say("It holds every workspace's events in that range, with the names of their subjects and reviewers.")
    if disclosed:
        say(f"It also holds the arguments of {counted(disclosed, 'event')} in the clear.")
    for note in shown:
        say(note)
    for warning in doubted:
        say(f"Warning: {warning}", colour="yellow")
    say(f"Send the auditor your public keys by another route: {', '.join(dict.fromkeys(audit.signers))}.")
    say(f"Each is a .pem file in {keyring.folder}. Send no other file of that folder.")


def _bundle(
    decision_id: str,
    output: Path,
    force: bool,
    core_url: str | None,
    location: Location,
    signers: Sequence[Signer],
    as_json: bool,
) -> None:
    lacking = 0
    if core_url is None:
        with writing(location, signers, upgrade=False) as writer:
            bundle = export_bundle(location, writer, decision_id)
    else:
        with location.read() as records:
            entry = records.entry(decision_id)
            core_id = delivered_as(records, entry)
            lacking = len(outbox.of_decision(records, entry.decision_id))
        bundle = fetch_bundle(core_url, entry.workspace_id, core_id)
    with whole_file(output, force=force) as file:
        file.write(bundle)
    if as_json:
        refused = {} if core_url is None else {"refused_events": lacking}
        say_json({"decision_id": decision_id, "file": str(output), "bytes": len(bundle)} | refused)
    else:
        whose = "your" if core_url is None else "Core's"
        say(f"Wrote {output} ({len(bundle):,} bytes). Send the auditor {whose} public key by another route.")
    if lacking:
        say(f"The bundle lacks {lacking} events that Core refused. See `spanseal sync`.", colour="red", error=True)
        raise SystemExit(1)
