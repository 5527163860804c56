"""Signed heads of the log, in the C2SP `tlog-checkpoint` and `signed-note` formats."""

import base64
import hashlib
import re
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple, Self

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_der_public_key
from msgspec import Struct

from spanseal.errors import BadInput, Invalid
from spanseal.evidence.signing import ED25519, PublicKey, Signer

_ED25519_KEY, _ECDSA_KEY, COSIGNING_KEY = 0x01, 0x02, 0x04  # The types of `signed-note`.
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


class Note(NamedTuple):
    """A checkpoint taken apart. No signature has been checked."""

    head: Head
    text: str  # What is signed.
    signatures: list[tuple[str, bytes]]  # The signer's name, and its key's hash followed by the signature.

    @classmethod
    def parse(cls, note: str) -> Self:
        match = _NOTE.fullmatch(note)
        try:
            if not match:
                raise ValueError
            head = Head(match[2], int(match[3]), base64.b64decode(match[4], validate=True))
            lines = (line[2:].rpartition(" ") for line in match["signatures"].splitlines())
            return cls(head, match["text"], [(name, base64.b64decode(data, validate=True)) for name, _, data in lines])
        except ValueError:
            raise BadInput(
                "This is not a checkpoint: expected an origin, a size, a root, an empty line and a signature."
            ) from None


class UnknownKeyType(BadInput):
    def __init__(self, kind: int) -> None:
        super().__init__(f"This key has the type {kind:#04x}, which this release cannot check. Ask for an Ed25519 one.")
        self.kind = kind


class NoteKey(Struct, frozen=True, dict=True):
    """A key under the name that it signs notes with. As text it is a C2SP verifier key."""

    name: str
    kind: int
    data: bytes

    @classmethod
    def of_log(cls, origin: str, key: PublicKey) -> Self:
        return cls(origin, _ED25519_KEY if key.algorithm == ED25519 else _ECDSA_KEY, key.raw)

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            name, key_hash, encoded = text.split("+", 2)
            kind, *data = base64.b64decode(encoded, validate=True)
            key = cls(name, kind, bytes(data))
            if kind not in (_ED25519_KEY, _ECDSA_KEY, COSIGNING_KEY):
                raise UnknownKeyType(kind)
            if key.public_key.raw != key.data:
                raise ValueError
        except UnknownKeyType:
            raise
        except (ValueError, UnsupportedAlgorithm):
            raise BadInput("This is not a verifier key, NAME+HASH+KEY. Copy it again, whole and unquoted.") from None
        if key.key_hash.hex() != key_hash.lower():
            raise BadInput("The verifier key's hash does not match its name and key. Copy it again, unquoted.")
        return key

    @property
    def key_hash(self) -> bytes:
        named = b"" if self.kind == _ECDSA_KEY else self.name.encode() + b"\n" + bytes([self.kind])
        return hashlib.sha256(named + self.data).digest()[:4]

    @cached_property
    def public_key(self) -> PublicKey:
        key = (
            load_der_public_key(self.data) if self.kind == _ECDSA_KEY else Ed25519PublicKey.from_public_bytes(self.data)
        )
        return PublicKey(key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo))

    def __str__(self) -> str:
        return f"{self.name}+{self.key_hash.hex()}+{base64.b64encode(bytes([self.kind]) + self.data).decode()}"


def sign_checkpoint(head: Head, signer: Signer) -> str:
    """Only for a head that is synced to disk."""
    key = signer.public_key
    stamp = NoteKey.of_log(head.origin, key).key_hash + signer.sign(_message(head.text, key))
    return f"{head.text}\n— {head.origin} {base64.b64encode(stamp).decode()}\n"


def open_checkpoint(note: str, keys: Iterable[PublicKey]) -> Head:
    """The head that one of `keys` signed. As the format asks, other signers' lines are skipped."""
    head, text, signatures = Note.parse(note)
    for key in keys:
        message, key_hash = _message(text, key), NoteKey.of_log(head.origin, key).key_hash
        if any(stamp[:4] == key_hash and key.signed(message, stamp[4:]) for _, stamp in signatures):
            return head
    raise Invalid("The checkpoint does not carry a valid signature by the log's key.")


def _message(text: str, key: PublicKey) -> bytes:
    return text.encode() if key.algorithm == ED25519 else hashlib.sha256(text.encode()).digest()
