"""One caller's session with the gate: who calls, what all callers share, and the start of a decision."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from spanseal.approvals.desk import Desk
from spanseal.errors import BadInput, NotAccepted
from spanseal.evidence.canonical import Json, label
from spanseal.evidence.commitments import PAYLOAD_KEYS, Field, new_seed
from spanseal.evidence.events import CREATED, RESULT, Actor, Draft, new_id, timestamp
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.names import UNKNOWN_AGENT
from spanseal.evidence.payloads import FORMAT_VERSION, Header, Kind, Trace, opening_payload
from spanseal.gate.admit import Caller
from spanseal.ledger.mirror import Mirror, Opening
from spanseal.ledger.state import clients
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Ahead, Job, Writer
from spanseal.policy.live import LivePolicies
from spanseal.protocol.messages import Authorize

MAX_REMEMBERED_SCHEMAS = 1024


class Work(NamedTuple):
    """What a record comes to."""

    job: Job[None]
    ahead: Ahead = tuple
    meanwhile: Job[None] | None = None  # As for `Writer.settle`.


class Session:
    def __init__(self, writer: Writer, policies: LivePolicies, mirror: Mirror, caller: Caller) -> None:
        self.writer = writer
        self.policies = policies
        self.mirror = mirror
        self.caller = caller
        self.resets: dict[str, str] = {}  # By owner, the last that was seen of a subject's conversation.
        self.desk = Desk(writer, mirror, caller.workspace_id, lambda: policies.current.settings.identity)
        # The schemas that the ledger has noted, by agent and tool. Only a hash is kept: a schema can be megabytes.
        self._schemas: dict[tuple[str | None, str], int] = {}

    def knows_schema(self, request: Authorize) -> bool:
        return self._schemas.get((request.agent, request.tool.name)) == _schema_hash(request)

    def remember_schema(self, request: Authorize) -> None:
        if len(self._schemas) >= MAX_REMEMBERED_SCHEMAS:
            self._schemas.clear()
        self._schemas[request.agent, request.tool.name] = _schema_hash(request)

    def own(self, tx: Transaction, decision_id: str) -> Decision:
        """Raises `BadInput` unless the caller may add to it."""
        if not self.owns(decision := self.desk.own(tx, decision_id)):
            raise BadInput(f"{decision.decision_id} belongs to another client.")
        return decision

    def owns(self, decision: Decision) -> bool:
        """A call of an embedded gate is any client's that may name its subject, so that its session can be resumed."""
        header, subjects = decision.header, self.caller.subjects
        if not self.caller.name or header.client == self.caller.name:
            return True
        may_name = subjects is None or (header.subject in subjects if header.subject else "*" in subjects.texts)
        return header.client is None and header.kind == "tool" and may_name

    def require_links(self, tx: Transaction, *decision_ids: str | None) -> None:
        """A client cannot put its own decisions inside another's."""
        for decision_id in filter(None, decision_ids) if self.caller.name else ():
            if tx.exists(decision_id):
                self.own(tx, decision_id)

    def require_credential(self, tx: Transaction) -> None:
        """Under the ledger's lock, so that no call is admitted after its client's revocation."""
        if self.caller.granted_by and self.caller.granted_by not in clients.in_force(tx):
            raise NotAccepted

    def header(self, kind: Kind, **header: Any) -> Header:
        return self.mirror.mark(Header(FORMAT_VERSION, kind, client=self.caller.name, **header))

    def opening(
        self,
        header: Header,
        agent: str | None,
        trace: Trace,
        *,
        model: str | None = None,
        action: Json | None = None,
        committed: Mapping[Field, bytes | None] | None = None,
        decision_id: str | None = None,
        at: str | None = None,
    ) -> Opening:
        """The start of a run's or a tool call's decision. `committed` holds canonical encodings."""
        event_id, action, seed = new_id("evt"), dict(action or {}), new_seed()
        agent, model = label(agent or UNKNOWN_AGENT), model and label(model)
        for field, encoded in (committed or {}).items():
            if encoded is not None:
                action[PAYLOAD_KEYS[field]] = self.writer.secret.salts(seed).commit(event_id, field, encoded)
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
        return Opening(decision_id or new_id("dec"), self.caller.workspace_id, draft, seed)


def _schema_hash(request: Authorize) -> int:
    return hash(repr(request.tool.schema.value))


def result_draft(trace: Trace, tool: str, status: str, error_type: str | None = None) -> Draft:
    """A pause is signed as a kind of `unknown`, which every verifier reads."""
    ending = {"status": "unknown", "paused": True} if status == "paused" else {"status": status}
    return Draft(
        RESULT, Actor("tool", tool), trace.payload(tool=tool, error_type=error_type and label(error_type), **ending)
    )
