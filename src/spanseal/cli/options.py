"""Options that several commands share."""

import pkgutil
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import wraps
from pathlib import Path
from typing import Any

import click

from spanseal.audit.trust import Trust
from spanseal.errors import BadInput
from spanseal.evidence.signing import Signer
from spanseal.ledger.keyring import public_keys_in, read_public_key
from spanseal.ledger.location import Location
from spanseal.ledger.opening import open_writer
from spanseal.ledger.writer import Writer

Command = Callable[..., Any]
FILE = click.Path(path_type=Path)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
workspace_option = click.option("--workspace", default="default", show_default=True, help="The bridge's workspace_id.")


def location_options(command: Command) -> Command:
    """Passes `location`."""

    @click.option("--ledger", metavar="PATH|URL", help="The ledger. Default: SPANSEAL_LEDGER, else spanseal.db.")
    @click.option("--keys", type=FILE, help="The keys folder. Default: SPANSEAL_KEYS, else <ledger>.keys.")
    @wraps(command)
    def with_location(ledger: str | None, keys: Path | None, **options: Any) -> Any:
        return command(location=Location.of(ledger, keys), **options)

    return with_location


def trust_options(command: Command) -> Command:
    """Passes `trust` and `any_signer`. Put it below `location_options`."""

    @click.option("--key", "key_files", type=FILE, multiple=True, help="A trusted public key (PEM). Repeatable.")
    @click.option("--key-id", "key_ids", metavar="ID", multiple=True, help="A trusted key's id. Repeatable.")
    @click.option("--any-signer", is_flag=True, help="Accept whoever signed. This shows consistency only.")
    @wraps(command)
    def with_trust(key_files: Sequence[Path], key_ids: Sequence[str], any_signer: bool, **options: Any) -> Any:
        if any_signer and (key_files or key_ids):
            raise click.UsageError("--any-signer cannot be combined with --key or --key-id.")
        named = any_signer or key_files or key_ids
        keys = map(read_public_key, key_files) if named else public_keys_in(options["location"].keys)
        return command(trust=Trust(keys, key_ids), any_signer=any_signer, **options)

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


def writing(location: Location, signers: Sequence[Signer]) -> closing[Writer]:
    """A writer for a ledger that already exists."""
    return closing(open_writer(location, signers, create=False))


def write_file(path: Path, data: bytes, *, force: bool = False) -> None:
    try:
        with path.open("wb" if force else "xb") as file:
            file.write(data)
    except FileExistsError:
        raise BadInput(f"{path} already exists. Pass --force to replace it.") from None
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.") from None
