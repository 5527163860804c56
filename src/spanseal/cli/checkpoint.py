"""`spanseal checkpoint`."""

from collections.abc import Sequence
from pathlib import Path

import click

from spanseal.cli.options import FILE, json_option, location_options, signer_option, write_file, writing
from spanseal.cli.output import say, say_json
from spanseal.evidence.signing import Signer
from spanseal.ledger.export import export_checkpoint
from spanseal.ledger.location import Location


@click.command()
@click.option("-o", "--output", type=FILE, help="Write it to this file.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@location_options
@signer_option
@json_option
def checkpoint(output: Path | None, force: bool, location: Location, signers: Sequence[Signer], as_json: bool) -> None:
    """Print a signed head of the log, to keep elsewhere.

    `spanseal verify --checkpoint FILE` later proves that the ledger still extends it. It needs the private key.
    """
    with writing(location, signers, upgrade=False) as writer:
        note = export_checkpoint(writer)
    origin, size, root = note.splitlines()[:3]
    if output:
        write_file(output, note.encode(), force=force)
    if as_json:
        say_json({"origin": origin, "size": int(size), "root_base64": root, "checkpoint": note})
    elif output:
        say(f"Wrote {output}, at event {int(size):,}. Keep it where the ledger's operator cannot change it.")
    else:
        click.echo(note.encode(), nl=False)  # As bytes: the format is UTF-8, whatever the terminal's encoding.
