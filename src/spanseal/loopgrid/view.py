"""One decision in the shape that LoopGrid's API returns it."""

from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.surroundings import Surroundings
from spanseal.audit.verifying.trust import Trust
from spanseal.errors import Invalid
from spanseal.evidence.canonical import Json
from spanseal.evidence.signing import ECDSA_P256, ED25519
from spanseal.evidence.summary import coverage, summary
from spanseal.ledger.records import Records
from spanseal.ledger.state import outbox
from spanseal.loopgrid.comparing import is_written_through


def decision_view(records: Records, decision_id: str, trust: Trust) -> Json:
    """`verification` says whether the rest can be believed. Raises `Invalid` if the events make no sense at all."""
    entry = records.entry(decision_id)
    events, failures = records.events(entry), []
    try:
        LedgerAudit(records, trust).by_id(decision_id)
    except Invalid as error:
        failures = [{"reason": problem} for problem in error.problems]
    bodies, key_id = [event.body for event in events], events[0].key_id
    algorithm = ED25519 if key_id.startswith("ed25519:") else ECDSA_P256
    state = Surroundings.unverified(records).state_of_row(entry, records.is_erased(entry.decision_id))
    view: Json = {
        "summary": summary(bodies) | {"kind": entry.kind, "verdict": entry.verdict} | state.fields(),
        "events": [event.document(algorithm) for event in events],
        "coverage": coverage(bodies, verified=not failures),
        "verification": {
            "valid": not failures,
            "checked_events": len(events),
            "total_ledger_events": records.seal().size,
            "failures": failures,
            "key_id": key_id,
            "signature_algorithm": algorithm,
            "signer_provider": "spanseal",
            "workspace_id": entry.workspace_id,
            "algorithm": f"{algorithm} + SHA-256 decision chain + RFC 6962 log",
            "chain_scope": "decision",
        },
    }
    if is_written_through(bodies[0]):
        left = outbox.of_decision(records, entry.decision_id)
        due = sum(event.refusal is None for event in left)
        view["core"] = {"decision_id": outbox.core_id(records, entry), "due": due, "refused": len(left) - due}
    return view
