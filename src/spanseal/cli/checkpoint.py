"""`spanseal checkpoint`."""

from collections.abc import Sequence
from pathlib import Path

import click

from spanseal.audit.witnesses.asking import attest, require_addresses
from spanseal.cli.options import FILE, json_option, location_options, signer_option, writing
from spanseal.cli.output import say, say_json
from spanseal.cli.peers import tsa_option, witnesses_option
from spanseal.evidence.signing import Signer
from spanseal.evidence.witnesses import WitnessPolicy
from spanseal.files import whole_file
from spanseal.ledger.export import export_checkpoint
from spanseal.ledger.location import Location


@click.command()
@click.option("-o", "--output", type=FILE, help="Write it to this file.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@witnesses_option
@tsa_option
@location_options
@signer_option
@json_option
def checkpoint(
    output: Path | None,
    force: bool,
    witnesses: WitnessPolicy | None,
    tsa: str | None,
    location: Location,
    signers: Sequence[Signer],
    as_json: bool,
) -> None:
    """Print a signed head of the log, to keep elsewhere. It needs the private key.

    `spanseal verify --checkpoint FILE` later proves that the ledger still extends it.

    With --witnesses or --tsa, outsiders cosign or stamp it, and the ledger stores their proofs. It then exits 1 if
    a witness refuses the log as forked, and 2 if the quorum or the stamp is missing.
    """
    if witnesses:
        require_addresses(witnesses)
    with writing(location, signers, upgrade=bool(witnesses or tsa)) as writer:
        outcome = attest(location, writer, witnesses, tsa) if witnesses or tsa else None
        note = outcome.attested.note if outcome else export_checkpoint(writer)
    origin, size, root = note.splitlines()[:3]
    if output:
        with whole_file(output, force=force) as file:
            file.write(note.encode())
    if as_json:
        document = {"origin": origin, "size": int(size), "root_base64": root, "checkpoint": note}
        if outcome:
            stamped = bool(outcome.attested.stamp)
            document |= {"cosigned_by": outcome.cosigners, "time_stamped": stamped, "problems": outcome.failures}
        say_json(document)
    elif output:
        say(f"Wrote {output}, at event {int(size):,}. Keep it where the ledger's operator cannot change it.")
    else:
        click.echo(note.encode(), nl=False)  # As bytes: the format is UTF-8, whatever the terminal's encoding.
    if not outcome:
        return
    if not as_json:
        if outcome.cosigners:
            say(f"Cosigned at event {int(size):,} by {', '.join(outcome.cosigners)}.", error=True)
        if outcome.attested.stamp:
            say(f"Time-stamped at event {int(size):,}.", error=True)
        for failure in outcome.failures:
            say(f"{'Warning' if outcome.is_enough else 'Error'}: {failure}", colour="yellow", error=True)
    raise SystemExit(0 if outcome.is_enough else 2)
