"""`spanseal restored`."""

from collections.abc import Sequence
from contextlib import closing

import click

from spanseal.approvals import restoring
from spanseal.audit.text import counted
from spanseal.cli.options import json_option, location_options, login, signer_option
from spanseal.cli.output import say, say_json
from spanseal.errors import BadInput
from spanseal.evidence.events import Actor
from spanseal.evidence.signing import Signer
from spanseal.ledger.heads import Heads
from spanseal.ledger.keyring import SECRET_FILE
from spanseal.ledger.location import Location
from spanseal.ledger.opening import open_writer


@click.command()
@location_options
@signer_option
@json_option
def restored(location: Location, signers: Sequence[Signer], as_json: bool) -> None:
    """Accept a ledger that was restored from a backup, or begin a new one in place of one that is lost.

    It signs that into the log, and voids every open approval, since it may have been used already. Run it once, with
    the workers stopped and with any copy of the keys folder.
    """
    if location.keys is None or not (location.keys / SECRET_FILE).exists():
        raise BadInput(f"There is no keys folder at {location.keys or '--keys'}. Name the ledger's own with --keys.")
    with closing(open_writer(location, signers, restoring=True)) as writer:
        heads = Heads(location, location.keys)
        done = restoring.accept(writer, heads, Actor("human", login()))
    if as_json:
        say_json(done._asdict())
        return
    if done.events:
        say(f"Accepted {heads.name}, with {counted(done.events, 'event')}, in {done.decision_id}.", bold=True)
    else:
        say(f"Began an empty ledger at {heads.name}, in {done.decision_id}.", bold=True)
        say("If you meant to accept a backup, run this again with --ledger set to where you put it.")
    say(f"This keys folder had seen {done.seen:,}. Voided {counted(done.voided, 'open approval')}.")
    if done.rotated_to:
        say(f"The ledger signs with {done.rotated_to} again.")
    say(
        "What came after the backup is lost: repeat its halts, erasures and revoked clients, then restart every worker."
    )
