"""An event as it is sent to Core. The same event always gives the same request, so the two can be compared later."""

import hashlib
from typing import Any, NamedTuple

from msgspec.structs import replace

from spanseal.evidence.canonical import Json, canonical
from spanseal.evidence.events import CREATED, INCIDENT, OUTCOME, POLICY_EVALUATED, Actor, Body, Draft

MAX_ACTOR_CHARACTERS = 128
MAX_DECISION_TYPE_CHARACTERS = 120
MAX_KEY_CHARACTERS = 160
# Core redacts the value of every key that contains one of these.
_REDACTED_WORDS = (
    *("email", "phone", "name", "address", "message", "prompt", "response", "customer"),
    *("account", "token", "secret", "password", "ssn", "dob", "content", "body"),
)
# LoopGrid's verifier splits a bundle's lines at the first three, and PostgreSQL stores no NUL.
_SPELT_OUT = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029, 0)}


class Outgoing(NamedTuple):
    event_type: str
    actor: Actor
    payload: Json
    idempotency_key: str

    @property
    def commitment(self) -> str:
        """The `payload_commitment` that Core signs, in any privacy mode."""
        return hashlib.sha256(canonical(self.payload)).hexdigest()


def outgoing(event: Draft | Body, workspace_id: str) -> Outgoing:
    actor = Actor(event.actor.type, _spelt_out(event.actor.id)[:MAX_ACTOR_CHARACTERS])
    payload = _spelt_out(event.payload)
    # Core picks its own ids, and its times are those of arrival.
    origin = {"spanseal_event": {"id": event.event_id, "occurred_at": event.occurred_at}}
    if event.event_type == CREATED:
        payload["agent"]["id"] = actor.id  # Core takes the actor from here.
        payload["decision_type"] = payload["decision_type"][:MAX_DECISION_TYPE_CHARACTERS]
        payload["metadata"] |= origin
    else:
        payload |= origin
    has_digest = event.event_type == POLICY_EVALUATED and "policy_digest" in payload
    if has_digest and not _digest_survives(payload, workspace_id):
        payload["host_policy_digest"] = payload.pop("policy_digest")
    return Outgoing(event.event_type, actor, payload, f"spanseal:{event.event_id}")


def as_incident(review: Body) -> Body:
    """Core takes one review. Where its own queue gave the first of several approvals, the deciding one goes so."""
    return replace(review, event_type=INCIDENT, payload=review.payload | {"code": review.event_type})


def privacy_mode(event_type: str, opening: Draft | Body) -> str:
    """Only the host's own data can go into Core's vault. Core must always be able to read verdicts and reviews."""
    asked = opening.payload["metadata"]["spanseal"].get("privacy_mode")
    return "full" if asked == "full" and event_type in (CREATED, OUTCOME) else "redacted"


def _digest_survives(verdict: Json, workspace_id: str) -> bool:
    """Core's bundle is invalid for good unless the digest is Core's own, over what redaction leaves."""
    policy = {name: verdict.get(name) for name in ("policy_id", "version", "rule")}
    digest = hashlib.sha256(canonical({"workspace_id": verdict.get("workspace_id") or workspace_id, **policy}))
    return verdict["policy_digest"] == digest.hexdigest() and not _is_redacted(policy)


def _is_redacted(value: object) -> bool:
    if isinstance(value, dict):
        return any(word in key.lower() for key in value for word in _REDACTED_WORDS) or _is_redacted([*value.values()])
    return isinstance(value, list) and any(map(_is_redacted, value))


def _spelt_out(value: object) -> Any:
    """A deep copy."""
    if isinstance(value, dict):
        return {_spelt_out(key): _spelt_out(item) for key, item in sorted(value.items())}
    if isinstance(value, list | tuple):
        return [_spelt_out(item) for item in value]
    return value.translate(_SPELT_OUT) if isinstance(value, str) else value
