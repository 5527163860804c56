"""Decisions that the host creates and rules on itself, and outcomes, which only the host can know."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from spanseal.approvals.identity import OidcToken, identified
from spanseal.context import blocking
from spanseal.errors import BadInput
from spanseal.evidence.canonical import Json, clear, encode, plain
from spanseal.evidence.commitments import Salts
from spanseal.evidence.events import CREATED, OUTCOME, POLICY_EVALUATED, Actor, Draft, Event, new_id
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.names import checked_name
from spanseal.evidence.payloads import ALLOWED, APPROVAL_REQUIRED, BLOCKED, Trace, opening_payload
from spanseal.gate.declared import name_commitment
from spanseal.gate.recorder import UNDER_WAY, Recorder, result_draft
from spanseal.gate.scope import Host
from spanseal.ledger.mirror import Opening
from spanseal.ledger.state import approvals, idempotency
from spanseal.ledger.transaction import Transaction

_VERDICTS = {ALLOWED: ALLOWED, APPROVAL_REQUIRED: APPROVAL_REQUIRED, BLOCKED: BLOCKED, "block": BLOCKED}


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """What the host says of a call before it happens."""

    decision_type: str
    agent: Mapping[str, Any]
    authority: Mapping[str, Any]
    model: Mapping[str, Any]
    context: Mapping[str, Any]
    proposed_action: Mapping[str, Any]
    metadata: Mapping[str, Any]
    privacy_mode: str
    max_tool_calls: int

    def __post_init__(self) -> None:
        for name in ("agent", "authority", "model", "context", "proposed_action", "metadata"):
            if not isinstance(getattr(self, name), Mapping):
                raise BadInput(f"{name} is required, as a mapping.")
        checked_name("decision_type", self.decision_type)
        checked_name("agent.id", self.agent.get("id"))
        checked_name("model.name", self.model.get("name"))
        for name in ("authority", "context", "proposed_action"):
            if not getattr(self, name):
                raise BadInput(f"{name} is required.")
        checked_name("proposed_action.tool", self.proposed_action.get("tool"))
        if not isinstance(self.proposed_action.get("arguments"), Mapping):
            raise BadInput("proposed_action.arguments must be a mapping, even if it is empty.")
        if type(self.max_tool_calls) is not int or self.max_tool_calls < 1:
            raise BadInput("max_tool_calls must be a positive integer.")
        if self.privacy_mode not in ("redacted", "full", "proof_only"):
            raise BadInput("privacy_mode must be redacted, full or proof_only.")


class HostDecisions:
    """Each method returns once its event is on disk, and any mirror has it or is found to be away."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._mirror = recorder.mirror
        self._commit = recorder.writer.commit_blocking

    def start(self, declaration: Declaration, policy: Mapping[str, Any] | None, idempotency_key: str | None) -> Json:
        verdict = None if policy is None else _verdict_draft(policy)
        opening, key, mirror = self._opening(declaration), self._key_digest(idempotency_key), self._mirror

        def job(tx: Transaction) -> tuple[Event, bool]:
            earlier = idempotency.made_by(tx, key) if key else None
            first = _same_call(tx, earlier, declaration) if earlier else opening.write(tx)
            decision_id = first.body.decision_id
            if key and not earlier:
                idempotency.bind(tx, key, decision_id)
            if verdict and tx.decision(decision_id).ruling != verdict.payload:
                tx.append(decision_id, verdict)
            return first, earlier is not None

        # Of those who race with one key, only the first may make a decision in the mirror.
        with mirror.alone(f"key/{key[0]}") if key else nullcontext():
            if mirror.is_on and not key:
                opening = blocking(mirror.register(opening))
            elif mirror.is_on and key and not self._commit(lambda tx: idempotency.made_by(tx, key), sync=False).value:
                opening = mirror.register_keyed(opening, str(idempotency_key))
            first, replayed = self._commit(job).value
        return {
            "decision_id": first.body.decision_id,
            "event": self._shared(first),
            "idempotent_replay": replayed or None,
        }

    def record_policy(self, decision_id: str, policy: Mapping[str, Any]) -> Json:
        draft = _verdict_draft(policy)
        return self._shared(self._commit(lambda tx: tx.append(self._hosts(tx, decision_id).decision_id, draft)).value)

    def host(self, decision_id: str) -> Host:
        def job(tx: Transaction) -> tuple[Decision, Salts]:
            return self._hosts(tx, decision_id), tx.salts(decision_id)

        decision, salts = self._commit(job, sync=False).value
        self._mirror.require(decision)
        return Host(decision.decision_id, salts)

    def record_review(self, decision_id: str, who: str | OidcToken, approved: bool, reason: str) -> Json:
        desk = self._recorder.desk
        return self._document(blocking(desk.answer(decision_id, identified(who, approved, reason, desk.identity()))))

    def record_outcome(self, decision_id: str, outcome: Mapping[str, Any], observer: str) -> Json:
        actor, event_id = Actor("system", checked_name("observer", observer)), new_id("evt")
        if not outcome:
            raise BadInput("outcome is required.")
        observed = clear("outcome", outcome)
        under_way = UNDER_WAY.copy()  # A call that ends from now on has its last event queued behind the job.

        def job(tx: Transaction) -> Event:
            decision = self._recorder.desk.own(tx, decision_id)
            if decision.open_requests and not decision.has_execution:
                if decision.decision_id in (under_way | UNDER_WAY).values():
                    raise BadInput(f"The call of {decision_id} is still running. Record its outcome once it has ended.")
                # The process died, or the result was lost. LoopGrid wants a result before any outcome.
                tx.append(decision_id, result_draft(Trace(), str(decision.tool), "unknown"))
            hide = decision.header.privacy_mode == "proof_only"
            payload = _hidden(tx.salts(decision_id), event_id, "outcome", observed) if hide else observed
            return tx.append(decision_id, Draft(OUTCOME, actor, payload, event_id))

        return self._shared(self._commit(job).value)

    def _key_digest(self, key: str | None) -> str | None:
        if key is None:
            return None
        secret, workspace_id = self._recorder.writer.secret, self._recorder.settings.workspace_id
        return idempotency.key_digest(secret, workspace_id, checked_name("idempotency_key", key))

    def _opening(self, declared: Declaration) -> Opening:
        recorder, workspace_id = self._recorder, self._recorder.settings.workspace_id
        salts, event_id, decision_id = recorder.new_salts(), new_id("evt"), new_id("dec")
        action = dict(declared.proposed_action)
        arguments = plain(action.pop("arguments"))
        names = ("agent", "authority", "model", "context", "metadata")
        parts = {name: clear(name, getattr(declared, name)) for name in names}
        parts["action"] = clear("proposed_action", action)
        if declared.privacy_mode == "proof_only":
            parts = {name: _hidden(salts, event_id, name, part) for name, part in parts.items()}
            parts["agent"]["id"], parts["model"]["name"] = declared.agent["id"], declared.model["name"]
        commitment = salts.commit(event_id, "arguments", encode(arguments))
        parts["action"] |= {"tool": action["tool"], "arguments_commitment": commitment}
        header = recorder.header(
            "tool",
            subject=recorder.scopes.get().subject,
            max_calls=declared.max_tool_calls,
            declared=tuple(sorted(name_commitment(salts, name) for name in arguments)),
            privacy_mode=declared.privacy_mode,
        )
        payload = opening_payload(header, declared.decision_type, **parts)
        draft = Draft(CREATED, Actor("agent", declared.agent["id"]), payload, event_id)
        return Opening(decision_id, workspace_id, draft, salts.seed)

    def _hosts(self, tx: Transaction, decision_id: str) -> Decision:
        decision = self._recorder.desk.own(tx, decision_id)
        if not decision.by_host:
            raise BadInput(f"{decision_id} was not made with start_decision.")
        return decision

    def _shared(self, event: Event) -> Json:
        if self._mirror.is_on:
            blocking(self._mirror.share(event.body.decision_id))
        return self._document(event)

    def _document(self, event: Event) -> Json:
        return event.document(self._recorder.writer.keyring.public_key(event.key_id).algorithm)


def _same_call(tx: Transaction, decision_id: str, declared: Declaration) -> Event:
    if file := tx.records.archive_of(decision_id):
        raise BadInput(f"The idempotency key was already used, by {decision_id}, which is in the archive {file}.")
    decision, action = tx.decision(decision_id), declared.proposed_action
    bound = (decision.tool, decision.header.max_calls) == (action["tool"], declared.max_tool_calls)
    if not bound or not approvals.are_committed(tx, decision, encode(action["arguments"])):
        raise BadInput(f"The idempotency key is already bound to a different call, in {decision_id}.")
    return tx.events(decision_id)[0]


def _verdict_draft(policy: Mapping[str, Any]) -> Draft:
    payload = clear("policy", policy)
    verdict = _VERDICTS.get(str(payload.get("decision")))
    if verdict is None:
        raise BadInput(f"policy.decision must be {ALLOWED}, {APPROVAL_REQUIRED} or {BLOCKED}.")
    if not (payload.get("policy_id") and payload.get("version")):
        raise BadInput("A verdict needs its policy_id and version.")
    return Draft(POLICY_EVALUATED, Actor("policy", str(payload["policy_id"])), payload | {"decision": verdict})


def _hidden(salts: Salts, event_id: str, field: str, value: Json) -> Json:
    return {"commitment": salts.commit(event_id, field, encode(value))}
