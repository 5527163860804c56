"""`spanseal clients`."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial

import click
import msgspec

from spanseal.cli.options import json_option, location_options, login, signer_option, single_option, writing
from spanseal.cli.output import say, say_json, say_table
from spanseal.evidence.events import Actor
from spanseal.evidence.names import checked_name
from spanseal.evidence.signing import Signer
from spanseal.ledger.location import Location
from spanseal.ledger.opening import open_writer
from spanseal.ledger.state import clients as stored
from spanseal.policy.schema import pattern


def _patterns(_context: click.Context, option: click.Parameter, given: Sequence[str]) -> tuple[str, ...]:
    """A comma separates them, except in a name such as `cn=dana,ou=staff`."""
    texts = (part.strip() for each in given for part in ([each] if "=" in each else each.split(",")))
    try:
        return tuple(pattern(checked_name("a pattern", text)) for text in texts)
    except ValueError as error:
        raise click.BadParameter(str(error), param=option) from None


_listed = partial(click.option, metavar="PATTERN", multiple=True, callback=_patterns)


@click.group()
def clients() -> None:
    """Add, list and revoke the credentials of the gate service."""


@clients.command()
@click.argument("name")
@single_option("--role", type=click.Choice(["agent", "host"]), help="A host can also record reviews. Default: agent.")
@single_option("--workspace", metavar="ID", help="The only one that it can use. Default: default.")
@_listed("--subjects", default=["*"], help="Whom it may act for. With exactly one, that is the default. Default: *.")
@_listed("--agents", default=["*"], help="The agents that it may name. Default: *.")
@_listed("--claims", help="The claims that it may assert. Default: none.")
@_listed("--audiences", help="The services that it gets warrants for. Default: none.")
@click.option("--observe", is_flag=True, help="Record what the policy would say, and stop none of its calls.")
@location_options
@signer_option
@json_option
def add(
    name: str,
    role: str | None,
    workspace: str | None,
    location: Location,
    signers: Sequence[Signer],
    as_json: bool,
    **bounds: object,
) -> None:
    """Sign a new client into the ledger, and print its credential. That is shown only once."""
    named = {"name": checked_name("NAME", name), "role": role or "agent"}
    named["workspace"] = "default" if workspace is None else checked_name("--workspace", workspace)
    grant, credential = msgspec.convert(named | bounds, stored.Grant), stored.new_credential()
    with closing(open_writer(location, signers)) as writer:
        job = partial(stored.add, grant=grant, credential=credential, actor=Actor("human", login()))
        decision_id = writer.commit_blocking(job).value
    if as_json:
        say_json(_described(decision_id, grant) | {"credential": credential})
        return
    say(f"Added {name} in {decision_id}. Give it this as SPANSEAL_CREDENTIAL. It is not shown again.", error=True)
    say(credential)


@clients.command("list")
@location_options
@signer_option
@json_option
def list_clients(location: Location, signers: Sequence[Signer], as_json: bool) -> None:
    """List the clients that have not been revoked."""
    with writing(location, signers, upgrade=False) as writer:
        grants = writer.commit_blocking(stored.in_force, sync=False).value
    rows = [_described(decision_id, grant) for decision_id, grant in grants.items()]
    if as_json:
        for row in rows:
            say_json(row)
    elif rows:
        cells = ([" ".join(cell) or None if isinstance(cell, tuple) else cell for cell in row.values()] for row in rows)
        say_table([key.upper() for key in rows[0]], cells)
    else:
        say("There is no client. `spanseal clients add NAME` makes one.")


@clients.command()
@click.argument("name")
@location_options
@signer_option
@json_option
def revoke(name: str, location: Location, signers: Sequence[Signer], as_json: bool) -> None:
    """End a credential. No gate admits another call under it."""
    with writing(location, signers) as writer:
        decision_id = writer.commit_blocking(partial(stored.revoke, name=name, actor=Actor("human", login()))).value
    if as_json:
        say_json({"decision_id": decision_id, "name": name})
    else:
        say(f"Revoked {name} in {decision_id}.")


def _described(decision_id: str, grant: stored.Grant) -> dict[str, object]:
    fields = msgspec.structs.asdict(grant)
    del fields["sha256"]
    return fields | {"decision_id": decision_id}
