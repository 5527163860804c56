"""Decisions that the host creates and rules on itself, and outcomes, which only the host can know.

Each is answered once its event is on disk, and any mirror has it or is found to be away.
"""

import asyncio
from functools import partial

from spanseal.errors import BadInput
from spanseal.evidence.canonical import Json, clear, encode
from spanseal.evidence.commitments import Salts, new_seed
from spanseal.evidence.events import CREATED, OUTCOME, POLICY_EVALUATED, Actor, Draft, Event, new_id
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.names import checked_name
from spanseal.evidence.payloads import ALLOWED, APPROVAL_REQUIRED, BLOCKED, Trace, opening_payload
from spanseal.gate.session import Session, result_draft
from spanseal.ledger.mirror import Opening
from spanseal.ledger.state import approvals, idempotency
from spanseal.ledger.transaction import Transaction
from spanseal.protocol.messages import Authorize, EnterDecision, RecordOutcome, RecordPolicy, StartDecision


async def start(session: Session, declared: StartDecision) -> Json:
    _check(declared)
    verdict = None if declared.policy is None else _verdict_draft(declared.policy)
    opening, writer, mirror, key = _opening(session, declared), session.writer, session.mirror, None
    if declared.idempotency_key is not None:
        named = checked_name("idempotency_key", declared.idempotency_key)
        key = idempotency.key_digest(writer.secret, session.caller.workspace_id, named)

    def job(tx: Transaction, opening: Opening) -> tuple[Event, bool]:
        earlier = idempotency.made_by(tx, key) if key else None
        first = _same_call(tx, earlier, declared) if earlier else opening.write(tx)
        decision_id = first.body.decision_id
        if key and not earlier:
            idempotency.bind(tx, key, decision_id)
        if session.own(tx, decision_id).ruling != (verdict and verdict.payload) and verdict:
            tx.append(decision_id, verdict)
        return first, earlier is not None

    def under_lock(key: str) -> tuple[Event, bool]:
        """Of those who race with one key, only the first may make a decision in the mirror."""
        with mirror.alone(f"key/{key[0]}"):
            is_known = writer.read_blocking(lambda tx: idempotency.made_by(tx, key))
            registered = opening if is_known else mirror.register_keyed(opening, str(declared.idempotency_key))
            return writer.commit_blocking(partial(job, opening=registered)).value

    if key and mirror.is_on:
        first, replayed = await asyncio.to_thread(under_lock, key)
    else:
        first, replayed = (await writer.commit(partial(job, opening=await mirror.register(opening)))).value
    event = await _shared(session, first)
    return {"decision_id": first.body.decision_id, "event": event, "idempotent_replay": replayed or None}


async def record_policy(session: Session, request: RecordPolicy) -> Json:
    draft = _verdict_draft(request.policy)
    event, _ = await session.writer.commit(
        lambda tx: tx.append(hosts(session, request.decision_id, tx).decision_id, draft)
    )
    return await _shared(session, event)


async def enter(session: Session, request: EnterDecision) -> str:
    decision = await session.writer.read(partial(hosts, session, request.decision_id))
    session.mirror.require(decision)
    return decision.decision_id


async def record_outcome(session: Session, request: RecordOutcome) -> Json:
    actor, event_id = Actor("system", checked_name("observer", request.observer)), new_id("evt")
    if not request.outcome:
        raise BadInput("outcome is required.")
    observed = clear("outcome", request.outcome)

    def job(tx: Transaction) -> Event:
        decision = session.desk.own(tx, request.decision_id)
        decision_id = decision.decision_id
        if decision.open_requests and not decision.has_execution:
            if decision_id in request.running:
                raise BadInput(f"The call of {decision_id} is still running. Record its outcome once it has ended.")
            # The process died, or the result was lost. LoopGrid wants a result before any outcome.
            tx.append(decision_id, result_draft(Trace(), str(decision.tool), "unknown"))
        hide = decision.header.privacy_mode == "proof_only"
        payload = _hidden(tx.salts(decision_id), event_id, "outcome", observed) if hide else observed
        return tx.append(decision_id, Draft(OUTCOME, actor, payload, event_id))

    return await _shared(session, (await session.writer.commit(job)).value)


def hosts(session: Session, decision_id: str, tx: Transaction) -> Decision:
    decision = session.own(tx, decision_id)
    if not decision.by_host:
        raise BadInput(f"{decision_id} was not made with start_decision.")
    return decision


def is_declared(tx: Transaction, decision: Decision, call: Authorize) -> bool:
    """Whether its arguments are the declared ones, give or take defaults. The host did not know those yet."""
    if call.arguments is None:
        return False
    filled, salts = call.arguments.value, tx.salts(decision.decision_id)
    defaults = call.defaults.value if call.defaults and type(call.defaults.value) is dict else {}
    declared = [name for name in filled if _name_commitment(salts, name) in decision.header.declared]
    if any(name not in defaults or encode(filled[name]) != encode(defaults[name]) for name in filled.keys() - declared):
        return False
    as_given = filled | call.as_given.value if call.as_given and _is_part(call.as_given.value, filled) else filled
    return any(
        approvals.are_committed(tx, decision, encode({name: arguments[name] for name in declared}))
        for arguments in (filled, as_given)
    )


def document(session: Session, event: Event) -> Json:
    return event.document(session.writer.keyring.public_key(event.key_id).algorithm)


async def _shared(session: Session, event: Event) -> Json:
    await session.mirror.share(event.body.decision_id)
    return document(session, event)


def _is_part(given: object, filled: object) -> bool:
    """Whether only keys were added."""
    if isinstance(given, dict) and isinstance(filled, dict):
        return all(name in filled and _is_part(item, filled[name]) for name, item in given.items())
    if isinstance(given, list) and isinstance(filled, list):
        return len(given) == len(filled) and all(map(_is_part, given, filled))
    return encode(given) == encode(filled)


def _name_commitment(salts: Salts, name: str) -> str:
    return salts.commit("declared", "name", encode(name))[:32]


def _check(declared: StartDecision) -> None:
    checked_name("decision_type", declared.decision_type)
    checked_name("agent.id", declared.agent.get("id"))
    checked_name("model.name", declared.model.get("name"))
    checked_name("proposed_action.tool", declared.action.get("tool"))
    for name in ("authority", "context"):
        if not getattr(declared, name):
            raise BadInput(f"{name} is required.")
    if type(declared.arguments.value) is not dict:
        raise BadInput("proposed_action.arguments must be a mapping, even if it is empty.")
    if type(declared.max_tool_calls) is not int or declared.max_tool_calls < 1:
        raise BadInput("max_tool_calls must be a positive integer.")
    if declared.privacy_mode not in ("redacted", "full", "proof_only"):
        raise BadInput("privacy_mode must be redacted, full or proof_only.")


def _opening(session: Session, declared: StartDecision) -> Opening:
    salts, event_id = session.writer.secret.salts(new_seed()), new_id("evt")
    names = ("agent", "authority", "model", "context", "metadata", "action")
    parts = {name: clear(name, getattr(declared, name)) for name in names}
    if declared.privacy_mode == "proof_only":
        parts = {name: _hidden(salts, event_id, name, part) for name, part in parts.items()}
        parts["agent"]["id"], parts["model"]["name"] = declared.agent["id"], declared.model["name"]
    commitment = salts.commit(event_id, "arguments", declared.arguments.encoded)
    parts["action"] |= {"tool": declared.action["tool"], "arguments_commitment": commitment}
    header = session.header(
        "tool",
        subject=declared.subject,
        max_calls=declared.max_tool_calls,
        declared=tuple(sorted(_name_commitment(salts, name) for name in declared.arguments.value)),
        privacy_mode=declared.privacy_mode,
    )
    payload = opening_payload(header, declared.decision_type, **parts)
    draft = Draft(CREATED, Actor("agent", declared.agent["id"]), payload, event_id)
    return Opening(new_id("dec"), session.caller.workspace_id, draft, salts.seed)


def _same_call(tx: Transaction, decision_id: str, declared: StartDecision) -> Event:
    if file := tx.records.archive_of(decision_id):
        raise BadInput(f"The idempotency key was already used, by {decision_id}, which is in the archive {file}.")
    decision, action = tx.decision(decision_id), declared.action
    bound = (decision.tool, decision.header.max_calls) == (action["tool"], declared.max_tool_calls)
    if not bound or not approvals.are_committed(tx, decision, declared.arguments.encoded):
        raise BadInput(f"The idempotency key is already bound to a different call, in {decision_id}.")
    return tx.events(decision_id)[0]


def _verdict_draft(policy: Json) -> Draft:
    payload = clear("policy", policy)
    if payload.get("decision") not in (ALLOWED, APPROVAL_REQUIRED, BLOCKED):
        raise BadInput(f"policy.decision must be {ALLOWED}, {APPROVAL_REQUIRED} or {BLOCKED}.")
    if not (payload.get("policy_id") and payload.get("version")):
        raise BadInput("A verdict needs its policy_id and version.")
    return Draft(POLICY_EVALUATED, Actor("policy", str(payload["policy_id"])), payload)


def _hidden(salts: Salts, event_id: str, field: str, value: Json) -> Json:
    return {"commitment": salts.commit(event_id, field, encode(value))}
