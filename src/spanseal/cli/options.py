"""Options that several commands share."""

import getpass
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext, redirect_stdout, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any

import click

from spanseal.audit.verifying.trust import Trust
from spanseal.errors import BadInput
from spanseal.evidence.names import checked_name
from spanseal.evidence.signing import Signer
from spanseal.ledger.keyring import Keyring, public_keys_in, read_public_key
from spanseal.ledger.location import Location
from spanseal.ledger.opening import open_writer
from spanseal.ledger.writer import Writer

Command = Callable[..., Any]
_KEY_FILES = ("*.key", "*.pem", "*.secret", "seen-*", ".gitignore")
FILE = click.Path(path_type=Path)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
workspace_option = click.option("--workspace", default="default", show_default=True, help="The bridge's workspace_id.")


def single_option(
    *names: str, callback: Callable[[Any], Any] | None = None, **settings: Any
) -> Callable[[Command], Command]:
    """For an option that looks as if it could be repeated. Click would keep the last value, and say nothing."""

    def only(context: click.Context, _option: click.Parameter, values: Sequence[Any]) -> Any:
        if len(set(values)) > 1:
            context.fail(f"{names[0]} takes one value. Give it once, and repeat the command for another.")
        return (callback(values[0]) if callback else values[0]) if values else None

    return click.option(*names, multiple=True, callback=only, **settings)


def location_options(command: Command) -> Command:
    """Passes `location`, and keeps the command's `output` off its files, and its messages out of that output."""

    @click.option("--ledger", metavar="PATH|URL", help="The ledger. Default: SPANSEAL_LEDGER, else spanseal.db.")
    @click.option("--keys", type=FILE, help="The keys folder. Default: SPANSEAL_KEYS, else <ledger>.keys.")
    @wraps(command)
    def with_location(ledger: str | None, keys: Path | None, **options: Any) -> Any:
        location, output = Location.of(ledger, keys), options.get("output")
        if output and output.exists() and any(map(output.samefile, _files_of(location))):
            raise BadInput(f"{output} belongs to the ledger or its keys, and is never replaced. Name another file.")
        with redirect_stdout(sys.stderr) if output and _is_standard_output(output) else nullcontext():
            return command(location=location, **options)

    return with_location


def _is_standard_output(path: Path) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
    except (OSError, AttributeError):
        return False


def _files_of(location: Location) -> list[Path]:
    ledger = [Path(f"{location.path}{ending}") for ending in ("", "-wal", "-shm")] if location.path else []
    keys = [path for kind in _KEY_FILES if location.keys for path in location.keys.glob(kind)]
    return [path for path in (*ledger, *keys) if path.exists()]


def key_options(command: Command) -> Command:
    """Passes `key_files` and `key_ids`."""
    files = click.option("--key", "key_files", type=FILE, multiple=True, help="A trusted public key (PEM). Repeatable.")
    ids = click.option("--key-id", "key_ids", metavar="ID", multiple=True, help="A trusted key's id. Repeatable.")
    return files(ids(command))


def trust_of(location: Location, key_files: Sequence[Path], key_ids: Sequence[str]) -> Trust:
    if key_files or key_ids:
        return Trust(map(read_public_key, key_files), key_ids)
    return Trust(public_keys_in(location.keys), reread=partial(public_keys_in, location.keys))


def trust_options(command: Command) -> Command:
    """Passes `trust` and `any_signer`. Put it below `location_options`."""

    @key_options
    @click.option("--any-signer", is_flag=True, help="Accept whoever signed. This shows consistency only.")
    @wraps(command)
    def with_trust(key_files: Sequence[Path], key_ids: Sequence[str], any_signer: bool, **options: Any) -> Any:
        if any_signer and (key_files or key_ids):
            raise click.UsageError("--any-signer cannot be combined with --key or --key-id.")
        trust = Trust() if any_signer else trust_of(options["location"], key_files, key_ids)
        return command(trust=trust, any_signer=any_signer, **options)

    return with_trust


def load_signer(name: str) -> Signer:
    try:
        signer: Signer = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise BadInput(f"The signer {name} cannot be imported: {error}.") from None
    if not hasattr(signer, "sign") or not hasattr(signer, "public_key"):
        raise BadInput(f"{name} is not a signer: it needs `public_key` and `sign`.")
    return signer


signer_option = click.option(
    "--signer",
    "signers",
    metavar="MODULE:NAME",
    multiple=True,
    envvar="SPANSEAL_SIGNER",
    callback=lambda _context, _option, names: [load_signer(name) for name in names],
    help="The signer of a key that is held elsewhere. Repeatable.",
)


def writing(location: Location, signers: Sequence[Signer], *, upgrade: bool = True) -> closing[Writer]:
    """A writer for a ledger that already exists. A command that adds nothing to it passes `upgrade=False`."""
    return closing(open_writer(location, signers, create=False, upgrade=upgrade))


def keyring_of(location: Location, signers: Sequence[Signer] = ()) -> Keyring:
    if location.keys is None:
        raise BadInput("This needs the ledger's keys folder: pass --keys, or set SPANSEAL_KEYS.")
    return Keyring(location.keys, signers)


def recordable(text: str) -> str:
    return checked_name("a value", text)


def login() -> str:
    with suppress(KeyError, OSError):  # A container's user can have no name.
        return checked_name("--by", getpass.getuser())
    return "unnamed"
