"""What every part of the gate shares: the settings, the ledger's writer, and the start of a decision."""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace
from opentelemetry.trace import Span

from spanseal.errors import LedgerUnavailable
from spanseal.evidence import attributes
from spanseal.evidence.canonical import Json, Unencodable, encode
from spanseal.evidence.commitments import Salts, new_seed
from spanseal.evidence.events import CREATED, INCIDENT, Actor, Draft, Event, new_id
from spanseal.evidence.payloads import FORMAT_VERSION, Header, Kind, Trace, opening_payload
from spanseal.gate.scope import Scopes
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Writer
from spanseal.loopgrid.mirror import Mirror
from spanseal.policy.protocol import PolicySettings

SPANSEAL = Actor("system", "spanseal")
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


class Opening(Struct, frozen=True):
    """A decision that is ready to enter the ledger."""

    decision_id: str
    workspace_id: str
    draft: Draft
    seed: bytes
    in_core: bool = False
    core_error: str | None = None

    def write(self, tx: Transaction) -> Event:
        return tx.create(self.decision_id, self.workspace_id, self.draft, self.seed, in_core=self.in_core)


class Recorder:
    def __init__(
        self, writer: Writer, settings: Settings, policy_settings: PolicySettings, mirror: Mirror | None
    ) -> None:
        self.writer = writer
        self.settings = settings
        self.policy_settings = policy_settings
        self.mirror = mirror
        self.scopes = Scopes()

    def new_salts(self) -> Salts:
        return self.writer.secret.salts(new_seed())

    def header(self, kind: Kind, **header: Any) -> Header:
        if self.mirror:
            self.mirror.start()  # In a forked child, this is the first sign that there will be something to send.
        return Header(FORMAT_VERSION, kind, core=self.mirror is not None, **header)

    def opening(
        self,
        header: Header,
        agent: str,
        trace: Trace,
        salts: Salts,
        *,
        model: str | None = None,
        tool: str | None = None,
        arguments: bytes | None = None,
        decision_id: str | None = None,
    ) -> Opening:
        """The start of a run's or a tool call's decision. `arguments` is their canonical encoding."""
        event_id, action = new_id("evt"), {"tool": tool} if tool is not None else {}
        if arguments is not None:
            action["arguments_commitment"] = salts.commit(event_id, "arguments", arguments)
        payload = opening_payload(
            header,
            "agent_run" if header.kind == "run" else "tool_call",
            agent={"id": agent},
            context=trace.payload(),
            # Core's coverage looks for `name`, but redacts it.
            model={"id": model, "name": model} if model else None,
            action=action,
        )
        draft = Draft(CREATED, Actor("agent", agent), payload, event_id)
        return Opening(decision_id or new_id("dec"), self.settings.workspace_id, draft, salts.seed)

    async def register(self, opening: Opening, *, needed: bool = False) -> Opening:
        """Takes Core's id for the decision. While Core is away the local id stays, and it is sent later.

        Only a decision that is `needed` for a tool to run tries a Core that is known to be away.
        """
        if self.mirror is None:
            return opening
        try:
            core_id = await self.mirror.register(opening.draft, needed=needed)
        except LedgerUnavailable as error:
            return replace(opening, core_error=str(error))
        return replace(opening, decision_id=core_id, in_core=True)

    def stamp(self, span: Span, decision_id: str, more: Json | None = None) -> None:
        """Puts a decision's ids on a span."""
        if not span.is_recording():
            return
        stamps = {attributes.DECISION_ID: decision_id, attributes.WORKSPACE_ID: self.settings.workspace_id}
        if self.settings.viewer_url:
            stamps[attributes.EVIDENCE_URL] = f"{self.settings.viewer_url.rstrip('/')}/decisions/{decision_id}"
        span.set_attributes(stamps | more if more else stamps)


def trace_of_span(span: Span | None) -> Trace:
    context = span.get_span_context() if span else None
    return Trace(f"{context.trace_id:032x}", f"{context.span_id:016x}") if context and context.is_valid else Trace()


def commit_if_possible(salts: Salts, event_id: str, field: str, value: object) -> str | None:
    """For what has already happened, and so cannot be refused: a value with no canonical form gets no commitment."""
    try:
        return salts.commit(event_id, field, encode(value))
    except Unencodable:
        return None


def incident(trace: Trace, code: str, reason: str, **fields: object) -> Draft:
    """With a `status` among `fields`, the incident ends the call."""
    return Draft(INCIDENT, SPANSEAL, trace.payload(code=code, reason=reason, **fields))
