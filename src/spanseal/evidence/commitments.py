"""Salted commitments: digests that can be opened one at a time and cannot be guessed without the keys."""

import hashlib
import hmac
import os
from typing import Literal

from msgspec import Struct

Field = Literal["arguments", "claims", "result", "shown", "prompt", "reply"]

# The payload key that holds each field's commitment. LoopGrid Core rewrites any key containing "prompt".
PAYLOAD_KEYS: dict[Field, str] = {
    "arguments": "arguments_commitment",
    "claims": "claims_commitment",
    "result": "result_commitment",
    "shown": "shown_commitment",
    "prompt": "input_commitment",
    "reply": "reply_commitment",
}
# In an event whose commitments salt a value's SHA-256, and not the value itself.
SCHEME_KEY, SALTED_DIGEST = "commitment_scheme", "salted-sha256"


def new_seed() -> bytes:
    return os.urandom(16)


def commitment(salt: bytes, encoded: bytes) -> str:
    return hashlib.sha256(salt + encoded).hexdigest()


def digest_of(encoded: bytes) -> str:
    """What a gate is told of a result, a prompt or a reply. It could confirm a guess, so it is never stored."""
    return hashlib.sha256(encoded).hexdigest()


class Salts(Struct, frozen=True):
    """The source of one decision's salts. It takes both the keys folder's secret and the ledger's seed."""

    keyed: hmac.HMAC  # With the secret, and nothing else yet.
    seed: bytes

    def salt(self, event_id: str, field: str) -> bytes:
        salt = self.keyed.copy()
        salt.update(self.seed + f"{event_id}/{field}".encode())
        return salt.digest()

    def commit(self, event_id: str, field: str, encoded: bytes) -> str:
        return commitment(self.salt(event_id, field), encoded)

    def commit_to_digest(self, event_id: str, field: str, digest: str | None) -> str | None:
        """The event must name the `SALTED_DIGEST` scheme."""
        return digest and self.commit(event_id, field, bytes.fromhex(digest))

    def owner(self, purpose: str) -> str:
        """What a held value is encrypted under, so that it is lost with the decision's seed."""
        return self.salt("held", purpose).hex()

    def __repr__(self) -> str:
        return "Salts(...)"
