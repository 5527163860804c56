"""`spanseal migrate`."""

from collections.abc import Sequence

import click

from spanseal.cli.keys import set_up_warrants
from spanseal.cli.options import json_option, location_options, signer_option, writing
from spanseal.cli.output import progress, say, say_json
from spanseal.evidence.signing import Signer
from spanseal.ledger.location import Location
from spanseal.ledger.schema import LEDGER_VERSION


@click.command()
@location_options
@signer_option
@json_option
def migrate(location: Location, signers: Sequence[Signer], as_json: bool) -> None:
    """Upgrade a ledger of an earlier release. Workers of that release can then no longer write to it.

    A bridge does this by itself if it may. On PostgreSQL, run it as the owner of the tables: other roles get the
    same rights on what is new as they had on the rest.
    """
    with location.read() as records:
        before, name = records.version, records.database.name
    with progress("Upgrading"), writing(location, signers) as writer:
        set_up_warrants(writer)
    if as_json:
        say_json({"from_version": before, "version": LEDGER_VERSION})
    elif before == LEDGER_VERSION:
        say(f"The ledger {name} already has format version {LEDGER_VERSION}.")
    else:
        say(f"Upgraded {name} from format version {before} to {LEDGER_VERSION}. Restart workers on this release.")
