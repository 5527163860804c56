"""Opens a ledger for writing, and makes a new one with its keys."""

import secrets
from collections.abc import Sequence
from typing import Any

from spanseal.errors import Invalid, LedgerUnavailable
from spanseal.evidence.checkpoints import Head
from spanseal.evidence.merkle import Frontier
from spanseal.evidence.signing import Signer
from spanseal.ledger.database import Database
from spanseal.ledger.keyring import Keyring
from spanseal.ledger.location import Location
from spanseal.ledger.records import Records
from spanseal.ledger.schema import LEDGER_VERSION, TABLES, holds_ledger
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Writer

_SECRET_CHECK = "secret check"  # noqa: S105


def open_writer(location: Location, signers: Sequence[Signer] = (), *, create: bool = True) -> Writer:
    """Raises `LedgerUnavailable`, and makes no key, unless the keys are the ones that the ledger uses."""
    if location.keys is None:
        raise LedgerUnavailable("A PostgreSQL ledger needs its keys folder: pass keys, or set SPANSEAL_KEYS.")
    if not create:
        with location.read():
            pass
    elif location.path:
        try:
            location.path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LedgerUnavailable(f"Cannot make the folder of {location.path}: {error.strerror}.") from None
    keyring, database = Keyring(location.keys, signers), location.database(writable=True)
    try:
        with database.transaction("read"):
            exists = holds_ledger(database)
        if not exists:
            with database.transaction("synced"):  # The write lock also settles who makes the keys.
                if not holds_ledger(database):
                    _create(database, keyring)
        with database.transaction("read"):
            return Writer(_check_keys(database, keyring))
    except BaseException:
        database.close()
        raise


def _create(database: Database[Any], keyring: Keyring) -> None:
    database.create(TABLES)
    signer = keyring.set_up()
    key, head = signer.public_key, Head(f"spanseal/{secrets.token_hex(12)}", 0, Frontier().root)
    check = keyring.secret().derive(_SECRET_CHECK).hex()
    database.run("INSERT INTO ledger VALUES (?, ?, ?)", LEDGER_VERSION, head.origin, check)
    database.run("INSERT INTO head VALUES (0, ?, ?, ?, 0)", b"", key.key_id, signer.sign(head.seal_digest))
    database.run("INSERT INTO public_keys VALUES (?, ?, 0)", key.key_id, key.pem.decode())


def _check_keys(database: Database[Any], keyring: Keyring) -> Transaction:
    records = Records(database)
    try:
        seal, origin = records.seal(), records.origin()
        seal.open(origin, keyring.signer(seal.key_id).public_key)
    except Invalid as error:
        raise LedgerUnavailable(f"The ledger {database.name} cannot be extended. {error}") from None
    secret = keyring.secret()
    if database.run("SELECT secret_check FROM ledger") != [(secret.derive(_SECRET_CHECK).hex(),)]:
        raise LedgerUnavailable(f"The commitment secret in {keyring.folder} belongs to another ledger.")
    return Transaction(database, keyring, secret, origin)
