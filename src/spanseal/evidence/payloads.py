"""The parts of event payloads that spanseal reads back, and the shape of a decision's first event.

No key that spanseal chooses contains a word that LoopGrid Core redacts, such as "name", "token" or "prompt".
"""

from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Struct

from spanseal.evidence.canonical import Json
from spanseal.evidence.events import (
    CREATED,
    EXECUTED,
    INCIDENT,
    POLICY_EVALUATED,
    REQUESTED,
    RESULT,
    Actor,
    Body,
    Draft,
)

FORMAT_VERSION = 1
# A decision has the lowest format that can express it, so that older verifiers still read what they can.
NEWEST_FORMAT = 2

ALLOWED = "auto_allowed"
APPROVAL_REQUIRED = "human_approval_required"
BLOCKED = "blocked"

ALSO_MATCHED = "also_matched"  # In a verdict: the rules that matched, beside its `rule_id`.
PARTIAL_APPROVAL = "approval"  # The code of an incident that holds an approval which is not the last.
ABANDONED = "abandoned"  # The code of an incident that gives up on a run, and that run's status.
SPANSEAL = Actor("system", "spanseal")

Kind = Literal["run", "tool", "pin", "key", "halt", "policy", "archive", "erasure", "restored", "client", "reset"]
KINDS: tuple[str, ...] = get_args(Kind)
KINDS_OF_FORMAT_1 = KINDS[:4]
Assurance = Literal["asserted", "verified"]


class Trace(Struct, frozen=True):
    """Where an event happened in a trace. Both ids are None without one."""

    trace_id: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{32}$", max_length=32)] | None = None
    span_id: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$", max_length=16)] | None = None

    def payload(self, **fields: object) -> Json:
        """`fields` without those that are None, and the two ids."""
        present: Json = {key: value for key, value in fields.items() if value is not None}
        present["trace_id"], present["span_id"] = self.trace_id, self.span_id
        return present


class Header(Struct, frozen=True, gc=False, omit_defaults=True):
    """`metadata.spanseal` of a decision's first event."""

    format: int
    kind: Kind
    subject: str | None = None
    parent_decision_id: str | None = None
    proposed_by: str | None = None  # The event id of the model call that proposed a tool call.
    called_by: str | None = None  # The tool decision inside which a sub-agent ran.
    would_have: Json | None = None  # Observe mode: the verdict that enforcing would have signed.
    # How a call passed by the gate.
    ungoverned: Literal["span", "provider", "host", "middleware", "no_policy"] | None = None
    max_calls: Annotated[int, msgspec.Meta(ge=1)] | None = None  # Only a host-created decision has this.
    declared: tuple[str, ...] = ()  # Commitments to the names of the arguments that the host declared.
    privacy_mode: str = "redacted"  # What the host asked for.
    core: bool = False  # Whether the decision's events are also due to LoopGrid Core.
    client: str | None = None  # Whose credential it was made under, behind the gate service.


class Need(Struct, frozen=True, omit_defaults=True):
    """What one asking rule demands of those who approve."""

    reviewers: tuple[str, ...] | None = None  # Patterns. Without any, all but the call's subject and agent may.
    issuer: str | None = None  # If set, a reviewer must present a token from this issuer.
    when: str | None = None  # A condition on that token's claims.
    count: Annotated[int, msgspec.Meta(ge=1)] | None = None  # How many different people, if the rule says.

    @property
    def says_who(self) -> bool:
        return self.reviewers is not None or self.when is not None


class Terms(Struct, frozen=True, gc=False, omit_defaults=True):
    """`approval_terms` of a verdict that asks a person."""

    expires_at: str
    reviewers: tuple[tuple[str, ...], ...] = ()  # A reviewer must match a pattern of each list.
    issuer: str | None = None  # If set, a reviewer must present a token from this issuer.
    # Where a rule has a count or a condition, these stand in place of the two above.
    needs: tuple[Need, ...] = ()
    schema_sha256: str | None = None  # Of the tool's parameters.
    listed_only: bool = False  # A need that does not say who may approve admits nobody through a sign-in.

    @property
    def all_needs(self) -> tuple[Need, ...]:
        return self.needs or tuple(Need(patterns, self.issuer) for patterns in self.reviewers or [None])


class Review(Struct, frozen=True, gc=False):
    """The payload of an approval or a rejection. `reviewer` is None if the host named nobody."""

    approved: bool
    reviewer: str | None
    reason: str = ""
    assurance: Assurance = "asserted"
    issuer: str | None = None
    met: tuple[str, ...] = ()  # The conditions that the reviewer's token met, by the signer's word.


class Closing(Struct, frozen=True, gc=False):
    """The payload of a run's last event."""

    status: Literal["completed", "failed"]
    children: tuple[str, ...]
    resumed: tuple[str, ...] = ()  # The calls that an earlier run proposed, and this one took up again.


def opening_payload(
    header: Header,
    decision_type: str,
    *,
    agent: Json,
    context: Json,
    authority: Json | None = None,
    model: Json | None = None,
    action: Json | None = None,
    metadata: Json | None = None,
) -> Json:
    """A `decision_created` payload, in the very shape that Core signs, so that both commit to the same."""
    return {
        "spec_version": "loopgrid/3.0-draft",
        "decision_type": decision_type,
        "service_name": "spanseal",
        "agent": agent,
        "authority": authority or ({"acting_for": header.subject} if header.subject else {}),
        "model": model or {},
        "context": context,
        "input": {},
        "proposed_action": action or {},
        "metadata": {**(metadata or {}), "spanseal": msgspec.to_builtins(header)},
    }


def incident(trace: Trace, code: str, reason: str, **fields: object) -> Draft:
    """With a `status` among `fields`, the incident ends the call."""
    return Draft(INCIDENT, SPANSEAL, trace.payload(code=code, reason=reason, **fields))


def also_matched(verdict: object) -> list[str]:
    """A host's own verdict can hold anything."""
    names = verdict.get(ALSO_MATCHED) if isinstance(verdict, dict) else None
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def rules_in(body: Body) -> list[str]:
    """The rules that fired by this event: in a verdict, in a later refusal, or on a result. An id can repeat."""
    event_type, payload = body.event_type, body.payload
    if event_type in (POLICY_EVALUATED, INCIDENT):
        holders: object = [payload]
    elif event_type == CREATED:
        holders = [payload["metadata"]["spanseal"].get("would_have")]
    elif event_type == REQUESTED:
        holders = [payload.get("bridge_policy")]
    else:
        holders = payload.get("result_rules") if event_type in (EXECUTED, RESULT) else None
    names: list[object] = []
    for holder in holders if isinstance(holders, list) else ():
        if isinstance(holder, dict):
            names += holder.get("rule_id"), *also_matched(holder)
    return [name for name in names if name and isinstance(name, str)] if names else []


def is_partial_approval(body: Body) -> bool:
    return body.event_type == INCIDENT and body.payload.get("code") == PARTIAL_APPROVAL


def notice(kind: Kind, actor: Actor, action: Json) -> Draft:
    """The only event of a decision that is about the ledger or its operation, such as a halt."""
    payload = opening_payload(Header(NEWEST_FORMAT, kind), kind, agent={"id": "spanseal"}, context={}, action=action)
    return Draft(CREATED, actor, payload)


def is_ours(opening: Body) -> bool:
    """Whether spanseal signed this first event. Core's copy of one has its `service_name` redacted."""
    metadata = opening.payload.get("metadata")
    has_header = isinstance(metadata, dict) and "spanseal" in metadata
    return has_header and opening.payload.get("service_name") == "spanseal"


def trace_of(body: Body) -> Trace:
    return Trace(trace_id_of(body), _id(body, "span_id", 16))


def trace_id_of(body: Body) -> str | None:
    return _id(body, "trace_id", 32)


def _id(body: Body, key: str, digits: int) -> str | None:
    """A host's own payload may use these keys for anything."""
    holder = body.payload.get("context") if body.event_type == CREATED else body.payload
    value = holder.get(key) if isinstance(holder, dict) else None
    return value if isinstance(value, str) and len(value) == digits and value.isalnum() else None
