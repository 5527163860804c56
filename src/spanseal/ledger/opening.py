"""Opens a ledger for writing, and makes a new one with its keys."""

import logging
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from spanseal.errors import BadInput, Invalid, LedgerUnavailable
from spanseal.evidence.checkpoints import Head
from spanseal.evidence.merkle import Frontier
from spanseal.evidence.signing import Signer
from spanseal.ledger import migration
from spanseal.ledger.database import LOCK_TIMEOUT_SECONDS, Database, NotPermitted
from spanseal.ledger.heads import Heads
from spanseal.ledger.keyring import CURRENT_KEY_FILE, Keyring, read_public_key
from spanseal.ledger.location import Location
from spanseal.ledger.records import Records
from spanseal.ledger.schema import LEDGER_VERSION, VERSION_1, version_of
from spanseal.ledger.state import warrant_key
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Writer

_SECRET_CHECK = "secret check"  # noqa: S105
_MAX_LOCK_TIMEOUT_SECONDS = 86_400

log = logging.getLogger("spanseal")


def open_writer(
    location: Location,
    signers: Sequence[Signer] = (),
    *,
    create: bool = True,
    upgrade: bool = True,
    restoring: bool = False,
    lock_timeout: float = LOCK_TIMEOUT_SECONDS,
) -> Writer:
    """Raises `LedgerUnavailable`, and makes no key, unless the keys are the ones that the ledger uses.

    Without `upgrade` an older ledger stays as it is, and the writer serves only for jobs that read.
    Otherwise a ledger that its keys folder shows to be lost or outdated is refused, unless one is `restoring` it.
    `lock_timeout` is how many seconds a write waits for a locked ledger.
    """
    if not isinstance(lock_timeout, int | float) or not 0 <= lock_timeout <= _MAX_LOCK_TIMEOUT_SECONDS:
        raise BadInput(f"lock_timeout must be a number of seconds from 0 to {_MAX_LOCK_TIMEOUT_SECONDS:,}.")
    if location.keys is None:
        raise LedgerUnavailable("A PostgreSQL ledger needs its keys folder: pass keys, or set SPANSEAL_KEYS.")
    heads = Heads(location, location.keys)
    was_used = not restoring and heads.notes()  # Read first: another worker may be making the ledger just now.
    if not create:
        with location.read():
            pass
    elif location.path and was_used and not location.path.exists():
        raise heads.lost()
    elif location.path:
        try:
            location.path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LedgerUnavailable(f"Cannot make the folder of {location.path}: {error.strerror}.") from None
    keyring, database = Keyring(location.keys, signers), location.database(writable=True, lock_timeout=lock_timeout)
    try:
        with database.transaction("read"):
            version = version_of(database)
        if was_used and not version:
            raise heads.lost()
        if not version or (upgrade and version < LEDGER_VERSION):
            _bring_up_to_date(database, keyring, version)
        notes = heads.unseen()
        with database.transaction("read"):
            transaction = _check_keys(database, keyring)
            if upgrade and not restoring:
                transaction.heads = heads
                heads.require(notes, transaction.records, transaction.head, transaction.generation)
                _warn_of_lost_rotation(transaction.records, keyring)
    except BaseException:
        database.close()
        raise
    if not notes and (upgrade or not version):  # The ledger's own head may not be on disk yet.
        heads.note(Head("", 0, Frontier().root), 0)
    writer = Writer(transaction)
    if writer.secret.is_weak:  # It cannot be changed, and the ledger must still open.
        log.warning(
            "The commitment secret in %s is so short that arguments can be guessed from the ledger alone. "
            "Start a new ledger with a new keys folder.",
            keyring.folder,
        )
    return writer


def _warn_of_lost_rotation(records: Records, keyring: Keyring) -> None:
    with suppress(BadInput):  # Workers need no public key file.
        if (current := read_public_key(keyring.folder / CURRENT_KEY_FILE).key_id) not in records.public_keys():
            log.warning(
                "The keys folder names %s as the current key, but the ledger has never used it. If the ledger was "
                "restored from before a rotation, run `spanseal restored`.",
                current,
            )


def _bring_up_to_date(database: Database[Any], keyring: Keyring, version: int) -> None:
    try:
        with database.transaction("synced"):  # The write lock also settles who makes the keys.
            if is_new := not version_of(database):
                _create(database, keyring)
            if version_of(database) < LEDGER_VERSION:
                _check_keys(database, keyring)  # A bridge that cannot start must not stop those that run.
                migration.upgrade(database, keyring.secret())
            if is_new:
                warrant_key.set_up(Records(database, LEDGER_VERSION), keyring)
    except NotPermitted as error:
        step = (
            f"It has format version {version}, and needs an upgrade. Run `spanseal migrate` as its owner."
            if version
            else "Run `spanseal keys init` as someone who may create it."
        )
        raise LedgerUnavailable(f"{error} {step}") from None


def _create(database: Database[Any], keyring: Keyring) -> None:
    database.create(VERSION_1)
    signer = keyring.set_up()
    key, head = signer.public_key, Head(f"spanseal/{secrets.token_hex(12)}", 0, Frontier().root)
    check = keyring.secret().derive(_SECRET_CHECK).hex()
    database.run("INSERT INTO ledger VALUES (1, ?, ?)", head.origin, check)
    database.run("INSERT INTO head VALUES (0, ?, ?, ?, 0)", b"", key.key_id, signer.sign(head.seal_digest))
    database.run("INSERT INTO public_keys VALUES (?, ?, 0)", key.key_id, key.pem.decode())


def _check_keys(database: Database[Any], keyring: Keyring) -> Transaction:
    records = Records(database, version_of(database))
    try:
        seal, origin = records.seal(), records.origin()
        head = seal.open(origin, keyring.signer(seal.key_id).public_key)
    except Invalid as error:
        raise LedgerUnavailable(f"The ledger {database.name} cannot be extended. {error}") from None
    secret = keyring.secret()
    if database.run("SELECT secret_check FROM ledger") != [(secret.derive(_SECRET_CHECK).hex(),)]:
        raise LedgerUnavailable(f"The commitment secret in {keyring.folder} belongs to another ledger.")
    return Transaction(records, keyring, secret, head, seal)
