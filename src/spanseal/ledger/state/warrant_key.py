"""Which key signs warrants. The ledger holds its id, so that no copy of the keys folder comes by another."""

from spanseal.errors import LedgerUnavailable
from spanseal.evidence.warrants import WarrantKey
from spanseal.ledger.keyring import Keyring, MissingKey
from spanseal.ledger.records import Records

_SINCE_VERSION = 3


def current(records: Records, keyring: Keyring) -> WarrantKey:
    """Raises `MissingKey`. Only the folder is trusted for the key itself."""
    if key := keyring.warrant_key(wanted := _id_in(records)):
        return key
    if wanted:
        raise MissingKey(
            f"The key for warrants, {keyring.warrant_path(wanted)}, is missing. Copy it from the keys folder where "
            "it was made. If it is lost, run `spanseal keys rotate --warrants`."
        )
    raise MissingKey("There is no key for warrants. Run `spanseal keys init` once, where it can write the keys folder.")


def take(records: Records, keyring: Keyring) -> WarrantKey:
    """As `current`, in a write transaction. A ledger that knows no key yet adopts the folder's."""
    if (wanted := _id_in(records)) and (key := keyring.warrant_key(wanted)):
        return key
    key = current(records, keyring)
    if records.version >= _SINCE_VERSION:
        replace(records, key)
    return key


def set_up(records: Records, keyring: Keyring) -> str | None:
    """Makes the key unless the ledger or the folder has one. Returns why this folder cannot sign warrants."""
    try:
        if not _id_in(records) and not keyring.warrant_key(None):
            keyring.make_warrant_key()
        current(records, keyring)
    except LedgerUnavailable as error:  # A folder may be read-only, and most policies have no warrants.
        return str(error)
    take(records, keyring)
    return None


def replace(records: Records, key: WarrantKey) -> str | None:
    """Returns the id of the key before it."""
    before = _id_in(records)
    records.database.run("DELETE FROM warrant_key")
    records.database.run("INSERT INTO warrant_key VALUES (?)", key.key_id)
    return before


def _id_in(records: Records) -> str | None:
    row = records.database.one("SELECT key_id FROM warrant_key") if records.version >= _SINCE_VERSION else None
    return row[0] if row else None
