"""`spanseal export`."""

from collections.abc import Sequence
from pathlib import Path

import click

from spanseal.cli.core import core_option, fetch_bundle
from spanseal.cli.options import FILE, json_option, location_options, signer_option, write_file, writing
from spanseal.cli.output import say, say_json
from spanseal.evidence.signing import Signer
from spanseal.ledger.export import export_bundle
from spanseal.ledger.location import Location
from spanseal.ledger.state import outbox
from spanseal.loopgrid.comparing import delivered_as


@click.command()
@click.argument("decision_id", metavar="ID")
@click.option("-o", "--output", type=FILE, required=True, help="The ZIP file to write.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@core_option("Fetch the bundle that this LoopGrid Core signs, in place of the ledger's.")
@location_options
@signer_option
@json_option
def export(
    decision_id: str,
    output: Path,
    force: bool,
    core_url: str | None,
    location: Location,
    signers: Sequence[Signer],
    as_json: bool,
) -> None:
    """Write a decision's evidence bundle. The ledger's own needs the private key.

    With --core, it exits 1 if the bundle lacks events that Core refused.
    """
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
    write_file(output, bundle, force=force)
    if as_json:
        refused = {} if core_url is None else {"refused_events": lacking}
        say_json({"decision_id": decision_id, "file": str(output), "bytes": len(bundle)} | refused)
    else:
        whose = "your" if core_url is None else "Core's"
        say(f"Wrote {output} ({len(bundle):,} bytes). Send the auditor {whose} public key by another route.")
    if lacking:
        say(f"The bundle lacks {lacking} events that Core refused. See `spanseal sync`.", colour="red", error=True)
        raise SystemExit(1)
