"""Signed events in LoopGrid's format."""

import base64
import hashlib
import os
import time
from collections.abc import Container
from datetime import UTC, datetime

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from spanseal.errors import Invalid
from spanseal.evidence.canonical import Json, canonical_payload
from spanseal.evidence.signing import PublicKey

GENESIS = bytes(32)

Signed = tuple[str, bytes, bytes]  # A key id, a chain hash and its signature.

CREATED = "decision_created"
MODEL_COMPLETED = "model_completed"
POLICY_EVALUATED = "policy_evaluated"
APPROVED = "human_approved"
REJECTED = "human_rejected"
ADJUDICATED = "human_adjudicated"
REQUESTED = "tool_requested"
EXECUTED = "tool_executed"
RESULT = "tool_result"
OUTCOME = "outcome_observed"
INCIDENT = "incident_flagged"
CLOSED = "telemetry_ingested"


def new_id(prefix: str) -> str:
    """24 hex digits, as in LoopGrid. The first 11 are the time, so that new ids land together in an index."""
    return f"{prefix}_{time.time_ns() // 1_000_000:011x}{os.urandom(7).hex()[1:]}"


def timestamp(moment: datetime | None = None) -> str:
    """UTC at a fixed width, so that timestamps sort as text."""
    return (moment.astimezone(UTC) if moment else datetime.now(UTC)).isoformat(timespec="microseconds")


# A verifier holds thousands of events at once. They form no cycles, so `gc=False` spares the collector the search.
class Actor(Struct, frozen=True, gc=False):
    type: str
    id: str


class Draft(Struct, frozen=True):
    """Something that happened, before it has a place in a chain."""

    event_type: str
    actor: Actor
    payload: Json
    event_id: str = msgspec.field(default_factory=lambda: new_id("evt"))
    occurred_at: str = msgspec.field(default_factory=timestamp)


class Body(Struct, frozen=True, gc=False):
    """The nine fields that a signature covers."""

    event_id: str
    decision_id: str
    workspace_id: str
    event_type: str
    occurred_at: str
    actor: Actor
    privacy_mode: str
    payload_commitment: str
    payload: Json


class Event(Struct, frozen=True, gc=False):
    """A body with its proof. `body` is always parsed from, or encoded to, the bytes in `signed`."""

    seq: int
    body: Body
    signed: bytes
    previous: bytes
    chain_hash: bytes
    signature: bytes
    key_id: str

    def check(self, key: PublicKey, good: Container[Signed] = ()) -> None:
        """`good` holds signatures that were already checked."""
        if link(self.previous, hashlib.sha256(self.signed).digest()) != self.chain_hash:
            raise Invalid(f"Event {self.seq} ({self.body.event_type}) was altered: its hash does not match.")
        holds = (key.key_id, self.chain_hash, self.signature) in good or key.signed(self.chain_hash, self.signature)
        if self.key_id != key.key_id or not holds:
            raise Invalid(f"Event {self.seq} ({self.body.event_type}) was not signed by {key.key_id}.")

    def document(self, algorithm: str) -> Json:
        """The event as LoopGrid's API and bundles show it."""
        proof = {
            "content_hash": hashlib.sha256(self.signed).hexdigest(),
            "previous_chain_hash": self.previous.hex(),
            "chain_hash": self.chain_hash.hex(),
            "signature": base64.b64encode(self.signature).decode(),
            "key_id": self.key_id,
            "signature_algorithm": algorithm,
        }
        return {**msgspec.to_builtins(self.body), "proof": proof, "seq": self.seq}


_BODY_DECODER = msgspec.json.Decoder(Body)
# Around its payload a body holds only text, which this writes exactly as `canonical` does, and much faster.
_BODY_ENCODER = msgspec.json.Encoder(order="sorted")


def parse_body(seq: int, signed: bytes) -> Body:
    try:
        return _BODY_DECODER.decode(signed)
    except (ValueError, RecursionError):
        raise Invalid(f"Event {seq} was altered: it is not a LoopGrid event.") from None


def link(previous: bytes, content_hash: bytes) -> bytes:
    return hashlib.sha256(previous + content_hash).digest()


def unsigned_event(draft: Draft, decision_id: str, workspace_id: str, seq: int, previous: bytes, key_id: str) -> Event:
    """`draft` as the event that follows `previous` in its decision's chain. Its `chain_hash` is what gets signed."""
    payload = canonical_payload(draft.payload)
    body = Body(
        event_id=draft.event_id,
        decision_id=decision_id,
        workspace_id=workspace_id,
        event_type=draft.event_type,
        occurred_at=draft.occurred_at,
        actor=draft.actor,
        privacy_mode="redacted",  # LoopGrid's mode in which the signed payload is readable.
        payload_commitment=hashlib.sha256(payload).hexdigest(),
        payload=draft.payload,
    )
    signed = _BODY_ENCODER.encode(replace(body, payload=msgspec.Raw(payload)))
    chain_hash = link(previous, hashlib.sha256(signed).digest())
    return Event(seq, body, signed, previous, chain_hash, b"", key_id)
