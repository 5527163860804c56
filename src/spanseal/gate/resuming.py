"""Stops a run that is resumed too early, while its session can still be resumed again."""

from opentelemetry.trace import get_current_span

from spanseal.errors import LedgerUnavailable
from spanseal.evidence.payloads import Trace
from spanseal.gate import approvals, core_reviews
from spanseal.gate.approvals import NOT_REVIEWED
from spanseal.gate.gate import Gate
from spanseal.gate.recorder import incident, trace_of_span
from spanseal.ledger.transaction import Transaction


async def require_review(gate: Gate, request_id: str | None, claimed: str | None) -> None:
    """Raises `Denied` if nobody has answered yet. Passing grants nothing: the gate checks again at the call."""
    host, mirror, writer = gate.scopes.get().host, gate.recorder.mirror, gate.recorder.writer
    decision_id = claimed if host and claimed == host.decision_id else await gate.find_request(request_id, claimed)
    if decision_id is None:
        return
    decision, _ = await writer.commit(lambda tx: tx.decision(decision_id), sync=False)
    if not approvals.is_unanswered(decision) or approvals.is_expired(decision):
        return
    try:
        in_core = await mirror.fetch_review(decision_id) if mirror and decision.header.core else None
    except LedgerUnavailable:
        return  # The gate records the outage.
    trace = Trace(trace_of_span(get_current_span()).trace_id)

    def refuse(tx: Transaction) -> bool:
        if in_core:
            core_reviews.adopt(tx, decision_id, in_core)
        if unanswered := approvals.is_unanswered(tx.decision(decision_id)):
            tx.append(decision_id, incident(trace, NOT_REVIEWED.code, NOT_REVIEWED.reason, tool=decision.tool))
        return unanswered

    if (await writer.commit(refuse)).value:
        raise NOT_REVIEWED.error(decision.tool or "The call", decision_id)
