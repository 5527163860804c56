"""Hands a ledger from one signing key to the next."""

from spanseal.errors import BadInput
from spanseal.evidence.commitments import new_seed
from spanseal.evidence.events import CREATED, Actor, Draft, new_id
from spanseal.evidence.payloads import FORMAT_VERSION, Header, opening_payload
from spanseal.evidence.signing import PublicKey
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Writer


def rotate(writer: Writer, key_id: str) -> str:
    """Has the old key sign for the new one, and returns that decision's id. Both private keys must be at hand."""
    key = writer.keyring.signer(key_id).public_key
    writer.keyring.add_public_key(key)  # Before any event needs it.
    decision_id = writer.commit_blocking(lambda tx: hand_over(tx, key)).value
    writer.keyring.make_current(key)
    return decision_id


def hand_over(tx: Transaction, key: PublicKey) -> str:
    if key.key_id in tx.records.public_keys():
        raise BadInput(f"The ledger has already used {key.key_id}. Rotate to a new key.")
    payload = opening_payload(
        Header(FORMAT_VERSION, "key"),
        "key_rotation",
        agent={"id": "spanseal"},
        context={"replaces": tx.key_id},
        action={"key_id": key.key_id, "public_key": key.pem.decode()},
    )
    decision_id = new_id("dec")
    tx.create(decision_id, "default", Draft(CREATED, Actor("system", "spanseal"), payload), new_seed())
    tx.switch_key(key)
    return decision_id
