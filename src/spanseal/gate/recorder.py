"""What every part of the gate shares: the settings, the policies, the ledger's writer, and the start of a decision."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from opentelemetry.trace import Span

from spanseal.approvals.desk import Desk
from spanseal.evidence import attributes
from spanseal.evidence.canonical import Json, Unencodable, encode
from spanseal.evidence.commitments import PAYLOAD_KEYS, Field, Salts, new_seed
from spanseal.evidence.events import CREATED, RESULT, Actor, Draft, new_id, timestamp
from spanseal.evidence.payloads import FORMAT_VERSION, Header, Kind, Trace, opening_payload
from spanseal.gate.scope import Scopes
from spanseal.ledger.mirror import Mirror, Opening
from spanseal.ledger.writer import Writer
from spanseal.policy.live import LivePolicies
from spanseal.policy.protocol import PolicySettings

MAX_ARGUMENT_BYTES = 10_000_000  # A model's whole reply is seldom a tenth of this.
# The decision of each call that this process has admitted and not yet ended, under any bridge.
UNDER_WAY: dict[object, str] = {}


@dataclass(frozen=True)
class Settings:
    workspace_id: str = "default"
    agent_id: str | None = None
    observe: bool = False
    on_deny: Literal["tell_model", "raise"] | None = None
    viewer_url: str | None = None
    require_scope: bool = True
    ask_timeout: float | None = None
    max_argument_bytes: int = MAX_ARGUMENT_BYTES


class Recorder:
    def __init__(self, writer: Writer, settings: Settings, policies: LivePolicies, mirror: Mirror) -> None:
        self.writer = writer
        self.settings = settings
        self.policies = policies
        self.mirror = mirror
        self.desk = Desk(writer, mirror, settings.workspace_id, lambda: policies.current.settings.identity)
        self.scopes = Scopes()

    @property
    def policy_settings(self) -> PolicySettings:
        return self.policies.current.settings

    def new_salts(self) -> Salts:
        return self.writer.secret.salts(new_seed())

    def header(self, kind: Kind, **header: Any) -> Header:
        return self.mirror.mark(Header(FORMAT_VERSION, kind, **header))

    def opening(
        self,
        header: Header,
        agent: str,
        trace: Trace,
        salts: Salts,
        *,
        model: str | None = None,
        action: Json | None = None,
        committed: Mapping[Field, bytes | None] | None = None,
        decision_id: str | None = None,
        at: str | None = None,
    ) -> Opening:
        """The start of a run's or a tool call's decision. `committed` holds canonical encodings."""
        event_id, action = new_id("evt"), dict(action or {})
        for field, encoded in (committed or {}).items():
            if encoded is not None:
                action[PAYLOAD_KEYS[field]] = salts.commit(event_id, field, encoded)
        payload = opening_payload(
            header,
            "agent_run" if header.kind == "run" else "tool_call",
            agent={"id": agent},
            context=trace.payload(),
            # LoopGrid's coverage looks for `name`, and its redaction spares only `id`.
            model={"id": model, "name": model} if model else None,
            action=action,
        )
        draft = Draft(CREATED, Actor("agent", agent), payload, event_id, at or timestamp())
        return Opening(decision_id or new_id("dec"), self.settings.workspace_id, draft, salts.seed)

    def stamp(self, span: Span, decision_id: str, more: Json | None = None) -> None:
        """Puts a decision's ids on a span."""
        if not span.is_recording():
            return
        stamps = {attributes.DECISION_ID: decision_id, attributes.WORKSPACE_ID: self.settings.workspace_id}
        if self.settings.viewer_url:
            stamps[attributes.EVIDENCE_URL] = f"{self.settings.viewer_url.rstrip('/')}/decisions/{decision_id}"
        span.set_attributes(stamps | more if more else stamps)


def commit_if_possible(salts: Salts, event_id: str, field: str, value: object) -> str | None:
    """For what has already happened, and so cannot be refused: a value with no canonical form gets no commitment."""
    try:
        return salts.commit(event_id, field, encode(value))
    except Unencodable:
        return None


def result_draft(trace: Trace, tool: str, status: str, error_type: str | None = None) -> Draft:
    return Draft(RESULT, Actor("tool", tool), trace.payload(tool=tool, status=status, error_type=error_type))
