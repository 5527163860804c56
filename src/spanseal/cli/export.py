"""`spanseal export`."""

from collections.abc import Sequence
from pathlib import Path

import click

from spanseal.cli.options import FILE, json_option, location_options, signer_option, write_file, writing
from spanseal.cli.output import say, say_json
from spanseal.evidence.signing import Signer
from spanseal.ledger.export import export_bundle
from spanseal.ledger.location import Location


@click.command()
@click.argument("decision_id", metavar="ID")
@click.option("-o", "--output", type=FILE, required=True, help="The ZIP file to write.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@location_options
@signer_option
@json_option
def export(
    decision_id: str, output: Path, force: bool, location: Location, signers: Sequence[Signer], as_json: bool
) -> None:
    """Write a decision's evidence bundle. It needs the private key."""
    with writing(location, signers) as writer:
        bundle = export_bundle(location, writer, decision_id)
    write_file(output, bundle, force=force)
    if as_json:
        say_json({"decision_id": decision_id, "file": str(output), "bytes": len(bundle)})
    else:
        say(f"Wrote {output} ({len(bundle):,} bytes). Send the auditor your public key by another route.")
