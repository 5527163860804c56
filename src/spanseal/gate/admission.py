"""The transaction that lets a call run, or records why not. Each function here is one job for the writer."""

from datetime import UTC, datetime

import msgspec
from msgspec import Struct

from spanseal.evidence.canonical import Json, encode, label, plain
from spanseal.evidence.commitments import Salts
from spanseal.evidence.events import POLICY_EVALUATED, REQUESTED, Actor, Draft, new_id, timestamp
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import ALLOWED, APPROVAL_REQUIRED, BLOCKED, Terms
from spanseal.gate import approvals, history, limits, pins
from spanseal.gate.case import Case, Refusal
from spanseal.gate.defaults import with_defaults
from spanseal.gate.recorder import Opening, incident
from spanseal.ledger.transaction import Transaction

NOT_ACKNOWLEDGED = "not_acknowledged"


class Answer(Struct, frozen=True):
    """With neither `request` nor `refusal`, the call waits."""

    decision: Decision
    salts: Salts
    request: Draft | None = None  # The event that admits the call.
    refusal: Refusal | None = None
    charged_at: datetime | None = None


def obstacle(tx: Transaction, case: Case) -> Refusal | None:
    """What stands in the call's way now, short of a missing approval."""
    ruling, tool = case.ruling, case.proposal.tool
    if ruling.effect == "deny":
        return Refusal("policy", label(ruling.reason or "The policy denies this call."), label(ruling.rule_id))
    if pins.applies(case.policy_settings, tool) and (refusal := pins.refusal(tx, case.account.workspace_id, tool)):
        return refusal
    return limits.refusal(tx, case.account, ruling.charges, case.policy_settings.meters)


def verdict(case: Case, refusal: Refusal | None) -> Json:
    ruling = case.ruling
    return {
        "decision": BLOCKED if refusal else APPROVAL_REQUIRED if ruling.effect == "ask" else ALLOWED,
        "rule_id": refusal.rule_id if refusal else label(ruling.rule_id),
        "reason": refusal.reason if refusal else label(ruling.reason),
        "policy_id": label(ruling.policy_id),
        "version": label(ruling.version),
        "policy_sha256": ruling.policy_sha256,
    }


def new_call(tx: Transaction, case: Case, opening: Opening) -> Answer:
    decision_id, ruling = opening.decision_id, case.ruling
    refusal = obstacle(tx, case)
    payload = verdict(case, refusal) | case.trace.payload()
    asks = payload["decision"] == APPROVAL_REQUIRED
    if payload["decision"] == ALLOWED and case.proposal.approved_by_application:
        payload["approved_by"] = "application"
    if asks:
        terms = Terms(timestamp(datetime.now(UTC) + ruling.expires), ruling.reviewers, ruling.issuer)
        payload["approval_terms"] = plain(msgspec.to_builtins(terms))
    opening.write(tx)
    tx.append(decision_id, Draft(POLICY_EVALUATED, Actor("policy", payload["policy_id"]), payload))
    if asks or case.proposal.always_ask:
        approvals.hold(tx, decision_id, case.request, case.encoded)
    if asks or refusal:
        return Answer(tx.decision(decision_id), tx.salts(decision_id), refusal=refusal)
    return _admit(tx, case, decision_id, opening.core_error)


def unenforced_call(tx: Transaction, case: Case, opening: Opening) -> Answer:
    """Observe mode, or no policy at all: the call runs, and no verdict is signed."""
    opening.write(tx)
    would_have = tx.decision(opening.decision_id).header.would_have or {}
    # Budgets move as they would have, so that later calls get the verdicts that enforcing would give.
    return _admit(tx, case, opening.decision_id, opening.core_error, charge=would_have.get("decision") != BLOCKED)


def resumed_call(tx: Transaction, case: Case, decision_id: str) -> Answer:
    decision = tx.decision(decision_id)
    refusal = (
        _mismatch(case, decision, approvals.has_arguments(tx, decision, case.encoded))
        or _lack_of_authority(decision)
        or obstacle(tx, case)
        or _unmet_terms(case, decision)
    )
    if refusal is None:
        approvals.release(tx, decision_id)
        return _admit(tx, case, decision_id)
    # An unanswered call can still be answered. Any other refusal ends it.
    ends = decision.status == "pending" and refusal != approvals.NOT_REVIEWED
    if ends:
        approvals.release(tx, decision_id)
    return _refuse(tx, case, decision_id, refusal, "denied" if ends else None)


def host_call(tx: Transaction, case: Case, decision_id: str) -> Answer:
    """The host's verdict governs. A refused attempt is recorded, and leaves the decision as it was."""
    decision = tx.decision(decision_id)
    refusal = _mismatch(case, decision, _is_declared(tx, case, decision)) or _lack_of_authority(decision)
    if refusal:
        return _refuse(tx, case, decision_id, refusal)
    refusal = obstacle(tx, case) or _unmet_terms(case, decision)
    if refusal and not case.observe:
        return _refuse(tx, case, decision_id, refusal)
    return _admit(tx, case, decision_id, charge=refusal is None, note=verdict(case, refusal))


def take_back(tx: Transaction, case: Case, answer: Answer, code: str, reason: str) -> None:
    """If the call was admitted, records that it was never handed over, and frees what it had reserved."""
    decision_id = answer.decision.decision_id
    if answer.request and tx.holds(decision_id, answer.request.event_id):
        tx.append(decision_id, incident(case.trace, code, reason, tool=case.call.tool, status="skipped"))
        if answer.charged_at:
            limits.give_back(tx, case.account, case.ruling.charges, answer.charged_at)


def _admit(
    tx: Transaction,
    case: Case,
    decision_id: str,
    core_error: str | None = None,
    *,
    charge: bool = True,
    note: Json | None = None,
) -> Answer:
    if core_error:
        return _refuse(tx, case, decision_id, Refusal(NOT_ACKNOWLEDGED, core_error), "skipped")
    now, salts, event_id = datetime.now(UTC), tx.salts(decision_id), new_id("evt")
    if charge:
        limits.spend(tx, case.account, case.ruling.charges, now)
    history.remember(tx, case.conversations, case.call.tool)
    payload = case.trace.payload(tool=case.call.tool)
    if note and case.encoded:  # Under a host's decision: the arguments with their defaults, and our own ruling.
        payload |= {"arguments_commitment": salts.commit(event_id, "arguments", case.encoded), "bridge_policy": note}
    request = Draft(REQUESTED, Actor("agent", case.call.agent), payload, event_id)
    tx.append(decision_id, request)
    return Answer(tx.decision(decision_id), salts, request, charged_at=now if charge else None)


def _refuse(tx: Transaction, case: Case, decision_id: str, refusal: Refusal, status: str | None = None) -> Answer:
    salts, event_id = tx.salts(decision_id), new_id("evt")
    draft = incident(
        case.trace,
        refusal.code,
        refusal.reason,
        rule_id=refusal.rule_id,
        tool=case.call.tool,
        subject=case.call.subject,
        arguments_commitment=salts.commit(event_id, "arguments", case.encoded) if case.encoded else None,
        status=status,
    )
    tx.append(decision_id, msgspec.structs.replace(draft, event_id=event_id))
    return Answer(tx.decision(decision_id), salts, refusal=refusal)


def _mismatch(case: Case, decision: Decision, same_arguments: bool) -> Refusal | None:
    if case.call.tool != decision.tool or not same_arguments:
        return Refusal("call_changed", "The tool or its arguments differ from those in the decision.")
    subject = decision.header.subject
    if case.call.subject != subject and not (decision.by_host and subject is None):
        return Refusal("subject_changed", "The decision was made for another subject.")
    return None


def _lack_of_authority(decision: Decision) -> Refusal | None:
    review, ruling = decision.review, decision.ruling or {}
    if decision.verdict is None:
        return Refusal("no_verdict", "The decision has no verdict. Record one with `record_policy`.")
    if decision.verdict == BLOCKED:
        reason = str(ruling.get("reason") or "The verdict blocks this call.")
        return Refusal("policy", reason, str(ruling.get("rule_id") or ruling.get("policy_id")))
    if decision.requests >= (decision.header.max_calls or 1):
        return Refusal("already_used", "The decision has been used up. A retry needs a new one.")
    if review and not review.approved:
        return Refusal("rejected", f"A person rejected the call. {review.reason}".strip())
    if approvals.is_expired(decision):
        return approvals.EXPIRED
    if decision.status == "denied" and not decision.by_host:
        return Refusal("void", "An earlier attempt was refused, which ended the decision.")
    if decision.verdict == APPROVAL_REQUIRED and review is None:
        return approvals.NOT_REVIEWED
    return None


def _unmet_terms(case: Case, decision: Decision) -> Refusal | None:
    """The policy in force now has the last word on who may approve."""
    ruling = case.ruling
    if ruling.effect != "ask":
        return None
    if decision.review is None:
        reason = "The bridge's policy asks for an approval, and the host's decision has none."
        return Refusal("approval_missing", reason, label(ruling.rule_id))
    return approvals.objection(decision, decision.review, ruling.reviewers, ruling.issuer)


def _is_declared(tx: Transaction, case: Case, decision: Decision) -> bool:
    """Whether the call's arguments are the declared ones, give or take defaults on either side."""
    if case.encoded is None:
        return False
    salts, filled = tx.salts(decision.decision_id), case.call.args
    declared = [name for name in filled if name_commitment(salts, name) in decision.header.declared]
    defaults = with_defaults(case.proposal.tool, {})
    if any(name not in defaults or encode(filled[name]) != encode(defaults[name]) for name in filled.keys() - declared):
        return False
    as_given = {**filled, **plain(case.proposal.arguments)}
    return any(
        approvals.has_arguments(tx, decision, encode({name: arguments[name] for name in declared}))
        for arguments in (filled, as_given)
    )


def name_commitment(salts: Salts, name: str) -> str:
    return salts.commit("declared", "name", encode(name))[:32]
