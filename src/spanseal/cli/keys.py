"""`spanseal keys`."""

from collections.abc import Sequence

import click

from spanseal.cli.options import json_option, keyring_of, location_options, signer_option, writing
from spanseal.cli.output import say, say_json, say_table
from spanseal.errors import BadInput
from spanseal.evidence.checkpoints import NoteKey
from spanseal.evidence.signing import ED25519, Signer
from spanseal.ledger import rotation
from spanseal.ledger.keyring import CURRENT_KEY_FILE, Keyring, public_keys_in
from spanseal.ledger.location import Location
from spanseal.ledger.opening import open_writer
from spanseal.ledger.state import warrant_key
from spanseal.ledger.writer import Writer


@click.group()
def keys() -> None:
    """Make, list and rotate signing keys."""


@keys.command()
@location_options
@signer_option
@json_option
def init(location: Location, signers: Sequence[Signer], as_json: bool) -> None:
    """Make a new ledger and its keys folder, or check that an existing pair belongs together."""
    writer = open_writer(location, signers, upgrade=False)
    try:
        key_id = writer.commit_blocking(lambda tx: tx.key_id).value
        set_up_warrants(writer)
    finally:
        writer.close()
    _say_key(key_id, f"The ledger signs with {key_id}. Back up {location.keys}.", as_json)


@keys.command()
@location_options
@json_option
def new(location: Location, as_json: bool) -> None:
    """Add a key to the folder without using it yet, so that it can reach every machine first."""
    if location.keys is None or not (location.keys / CURRENT_KEY_FILE).exists():
        raise BadInput("There is no keys folder to add to. Name it with --keys, or run `spanseal keys init`.")
    key_id = Keyring(location.keys).make_key().public_key.key_id
    _say_key(
        key_id, f"Made {key_id}. Copy the folder to every worker, then: spanseal keys rotate --to {key_id}", as_json
    )


@keys.command("list")
@location_options
@json_option
def list_keys(location: Location, as_json: bool) -> None:
    """List the keys of the ledger and of its folder."""
    with location.read() as records:
        used, current = records.public_keys(), records.seal().key_id
    in_folder = {key.key_id: key for key in public_keys_in(location.keys)}
    rows = [
        {
            "key_id": key_id,
            "state": "current" if key_id == current else "retired" if key_id in used else "unused",
            "algorithm": key.algorithm,
            "trusted": key_id in in_folder,
            "private": bool(location.keys and Keyring(location.keys).has_private_key(key_id)),
        }
        for key_id, key in (used | in_folder).items()
    ]
    if as_json:
        for row in rows:
            say_json(row)
    else:
        cells = ([{True: "yes", False: "no"}[v] if isinstance(v, bool) else v for v in row.values()] for row in rows)
        say_table(("KEY", "STATE", "ALGORITHM", "PUBLIC KEY HERE", "PRIVATE KEY HERE"), cells)


@keys.command()
@click.argument("key_id", required=False)
@location_options
@signer_option
@json_option
def vkey(key_id: str | None, location: Location, signers: Sequence[Signer], as_json: bool) -> None:
    """Print the log's verifier key, to enrol with a witness. KEY_ID defaults to the current key."""
    with location.read() as records:
        origin, key_id, used = records.origin(), key_id or records.seal().key_id, records.public_keys()
    at_hand = [*public_keys_in(location.keys), *(signer.public_key for signer in signers)]
    if not (key := (used | {key.key_id: key for key in at_hand}).get(key_id)):
        raise BadInput(f"Neither the ledger nor its folder has the key {key_id}. See `spanseal keys list`.")
    verifier_key = str(NoteKey.of_log(origin, key))
    if as_json:
        say_json({"key_id": key_id, "origin": origin, "verifier_key": verifier_key})
    else:
        say(verifier_key)
    if key.algorithm != ED25519:
        say("This is an ECDSA key. Many witnesses take only Ed25519: ask yours.", colour="yellow", error=True)


@keys.command()
@location_options
@json_option
def jwks(location: Location, as_json: bool) -> None:
    """Print the public key for warrants, as a JWKS, for the services that check them."""
    with location.read() as records:
        say_json({"keys": [warrant_key.current(records, keyring_of(location)).jwk]})


@keys.command()
@click.option("--warrants", is_flag=True, help="Replace the key for warrants, and leave the signing key.")
@click.option("--to", "key_id", metavar="KEY_ID", help="A key from `keys new` or --signer. Default: make one.")
@location_options
@signer_option
@json_option
def rotate(key_id: str | None, warrants: bool, location: Location, signers: Sequence[Signer], as_json: bool) -> None:
    """Sign new decisions with another key. Keep the old one: its decisions are finished and exported with it."""
    if key_id == "":
        raise click.UsageError(
            "--to is empty. Give a key's id from `spanseal keys list`, or leave --to out to make one."
        )
    if warrants and key_id:
        raise click.UsageError("--warrants always makes a key, so it takes no --to.")
    with writing(location, signers) as writer:
        if warrants:
            _rotate_warrant_key(writer, as_json)
            return
        with location.read() as records:
            unused = [signer for signer in signers if signer.public_key.key_id not in records.public_keys()]
        if signers and not unused and not key_id:
            raise BadInput("The ledger has used every signer given. Add a new --signer, or use `keys new` and --to.")
        key_id = key_id or (unused[0] if unused else writer.keyring.make_key()).public_key.key_id
        decision_id = rotation.rotate(writer, key_id)
    _say_key(
        key_id, f"Rotated to {key_id} in {decision_id}. Give your auditors and witnesses the new public key.", as_json
    )


def set_up_warrants(writer: Writer) -> None:
    if fault := writer.commit_blocking(lambda tx: warrant_key.set_up(tx.records, tx.keyring)).value:
        say(f"This keys folder cannot sign warrants. {fault}", colour="yellow", error=True)


def _rotate_warrant_key(writer: Writer, as_json: bool) -> None:
    key, path_of = writer.keyring.make_warrant_key(), writer.keyring.warrant_path
    before = writer.commit_blocking(lambda tx: warrant_key.replace(tx.records, key)).value
    if before and before != key.key_id:
        path_of(before).unlink(missing_ok=True)
    steps = "Copy it to every other keys folder, and give your services the new `spanseal keys jwks`."
    _say_key(key.key_id, f"Warrants are signed with {path_of(key.key_id)}. {steps}", as_json)


def _say_key(key_id: str, sentence: str, as_json: bool) -> None:
    if as_json:
        say_json({"key_id": key_id})
    else:
        say(sentence)
