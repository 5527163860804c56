"""Signed heads of the log, in the C2SP `tlog-checkpoint` and `signed-note` formats."""

import base64
import hashlib
import re
from collections.abc import Iterable

from msgspec import Struct

from spanseal.errors import BadInput, Invalid
from spanseal.evidence.signing import ED25519, PublicKey, Signer

_NOTE = re.compile(r"(?P<text>(\S+)\n(0|[1-9][0-9]{0,17})\n(\S{44})\n(?:.+\n)*)\n(?P<signatures>(?:— .+\n)+)")


class Head(Struct, frozen=True):
    """The state of one log: its name, its number of events and its Merkle root."""

    origin: str
    size: int
    root: bytes

    @property
    def text(self) -> str:
        return f"{self.origin}\n{self.size}\n{base64.b64encode(self.root).decode()}\n"

    @property
    def seal_digest(self) -> bytes:
        """What the ledger signs with each commit.

        A commit can still be lost in a power cut, and a log must never sign two checkpoints that contradict
        each other. So this signature is not a checkpoint and cannot be turned into one.
        """
        return hashlib.sha256(b"spanseal ledger seal\n" + self.text.encode()).digest()


def sign_checkpoint(head: Head, signer: Signer) -> str:
    """Only for a head that is synced to disk."""
    key = signer.public_key
    stamp = _key_hash(head.origin, key) + signer.sign(_message(head.text, key))
    return f"{head.text}\n— {head.origin} {base64.b64encode(stamp).decode()}\n"


def open_checkpoint(note: str, keys: Iterable[PublicKey]) -> Head:
    """The head that one of `keys` signed. As the format asks, other signers' lines are skipped."""
    match = _NOTE.fullmatch(note)
    try:
        if not match:
            raise ValueError
        head = Head(match[2], int(match[3]), base64.b64decode(match[4], validate=True))
        lines = match["signatures"].splitlines()
        stamps = [base64.b64decode(line.rpartition(" ")[2], validate=True) for line in lines]
    except ValueError:
        raise BadInput(
            "This is not a checkpoint: expected an origin, a size, a root, an empty line and a signature."
        ) from None
    for key in keys:
        message, key_hash = _message(match["text"], key), _key_hash(head.origin, key)
        if any(stamp[:4] == key_hash and key.signed(message, stamp[4:]) for stamp in stamps):
            return head
    raise Invalid("The checkpoint does not carry a valid signature by the log's key.")


def _key_hash(name: str, key: PublicKey) -> bytes:
    named = name.encode() + b"\n\x01" + key.raw if key.algorithm == ED25519 else key.raw
    return hashlib.sha256(named).digest()[:4]


def _message(text: str, key: PublicKey) -> bytes:
    return text.encode() if key.algorithm == ED25519 else hashlib.sha256(text.encode()).digest()
