"""A decision as LoopGrid presents it: its summary, its lifecycle state and its evidence coverage."""

from collections.abc import Sequence

from spanseal.evidence import events as ev
from spanseal.evidence.canonical import Json
from spanseal.evidence.events import Body
from spanseal.evidence.lifecycle import Progress, follow_loopgrid
from spanseal.evidence.payloads import ALLOWED, APPROVAL_REQUIRED, BLOCKED

_AFTER_A_STOP = (ev.OUTCOME, "replay_executed", ev.ADJUDICATED)
_TO_RUN = (ev.REQUESTED, ev.EXECUTED)
# state: (label, terminal, expected_next)
_STATES = {
    "evidence_complete": ("Evidence complete", True, ("replay_executed", ev.INCIDENT, ev.ADJUDICATED)),
    "blocked": ("Blocked by policy", True, _AFTER_A_STOP),
    "rejected": ("Rejected by human reviewer", True, _AFTER_A_STOP),
    "awaiting_outcome": ("Awaiting outcome", False, (ev.OUTCOME,)),
    "approved_awaiting_execution": ("Approved, awaiting execution", False, _TO_RUN),
    "awaiting_human_review": ("Awaiting human review", False, (ev.APPROVED, ev.REJECTED)),
    "authorized_awaiting_execution": ("Authorized, awaiting execution", False, _TO_RUN),
    "policy_evaluated": ("Policy evaluated", False, _TO_RUN),
    "model_captured": ("Model captured", False, (ev.POLICY_EVALUATED, *_TO_RUN, ev.OUTCOME)),
    "captured": ("Decision captured", False, (ev.MODEL_COMPLETED, ev.POLICY_EVALUATED, *_TO_RUN, ev.OUTCOME)),
}
_COVERAGE_LABELS = {
    "integrity_alert": "Integrity alert",
    "awaiting_human_review": "Awaiting human review",
    "awaiting_execution_outcome": "Awaiting execution and outcome",
    "incomplete": "Incomplete evidence",
    "complete": "Evidence complete",
}


def summary(bodies: Sequence[Body]) -> Json:
    opening, progress = bodies[0], _progress(bodies)
    copied = ("decision_type", "service_name", "agent", "authority", "model", "context", "input")
    state = _state(progress)
    label, terminal, expected = _STATES[state]
    return {
        "decision_id": opening.decision_id,
        "workspace_id": opening.workspace_id,
        "privacy_mode": opening.privacy_mode,
        "created_at": opening.occurred_at,
        **{key: opening.payload.get(key) for key in (*copied, "proposed_action", "metadata")},
        "policy": _last(bodies, ev.POLICY_EVALUATED),
        "approval": _last(bodies, ev.APPROVED, ev.REJECTED, ev.ADJUDICATED),
        "approval_event": progress.last_review,
        "tool": _last(bodies, ev.EXECUTED, ev.REQUESTED, "mcp_tool_requested"),
        "outcome": _last(bodies, ev.OUTCOME),
        "last_replay": _last(bodies, "replay_executed"),
        "event_count": len(bodies),
        "lifecycle": {"state": state, "label": label, "terminal": terminal, "expected_next": list(expected)},
    }


def coverage(bodies: Sequence[Body], verified: bool) -> Json:
    """Which kinds of evidence are present. A full score does not mean that the action succeeded."""
    seen, progress = summary(bodies), _progress(bodies)
    needs_review, rejected = progress.verdict == APPROVAL_REQUIRED, progress.last_review == ev.REJECTED
    waiting, approved = needs_review and not progress.last_review, progress.last_review == ev.APPROVED
    policy, under_way = seen["policy"] or {}, waiting or approved
    # (id, label, evidence, applies, may still come)
    rows = (
        ("agent_identity", "Agent identity", (seen["agent"] or {}).get("id"), True, False),
        ("authority", "Delegated authority", seen["authority"], True, False),
        ("model", "Model provenance", (seen["model"] or {}).get("name"), True, False),
        ("context", "Prompt / context version", seen["context"], True, False),
        ("policy", "Policy provenance", policy.get("policy_id") or policy.get("version"), True, False),
        ("human_oversight", "Human oversight", seen["approval"], needs_review, waiting),
        ("action", "Action evidence", seen["tool"], progress.verdict != BLOCKED and not rejected, under_way),
        ("outcome", "Observed outcome", seen["outcome"], not rejected, under_way),
        ("cryptographic_proof", "Cryptographic proof", verified, True, False),
    )
    checks = []
    for check_id, label, evidence, applies, may_come in rows:
        absent = "pending" if may_come else "missing"
        status = "not_applicable" if not applies else "present" if evidence else absent
        checks.append({"id": check_id, "label": label, "present": status == "present", "status": status})
    passed, pending, missing = (
        sum(check["status"] == status for check in checks) for status in ("present", "pending", "missing")
    )
    state = _first(
        integrity_alert=not verified,
        awaiting_human_review=waiting,
        awaiting_execution_outcome=approved and not progress.has_outcome,
        incomplete=missing,
        complete=True,
    )
    total = passed + pending + missing
    return {
        "score": round(passed / total * 100),
        "passed": passed,
        "total": total,
        "pending": pending,
        "missing": missing,
        "complete": state == "complete",
        "state": state,
        "label": _COVERAGE_LABELS[state],
        "checks": checks,
    }


def _state(progress: Progress) -> str:
    return _first(
        evidence_complete=progress.has_outcome,
        blocked=progress.verdict in (BLOCKED, "block"),
        rejected=progress.last_review == ev.REJECTED,
        awaiting_outcome=progress.has_execution,
        approved_awaiting_execution=progress.last_review,
        awaiting_human_review=progress.verdict == APPROVAL_REQUIRED,
        authorized_awaiting_execution=progress.verdict == ALLOWED,
        policy_evaluated=progress.verdict,
        model_captured=progress.has_model_call,
        captured=True,
    )


def _first(**conditions: object) -> str:
    return next(name for name, holds in conditions.items() if holds)


def _progress(bodies: Sequence[Body]) -> Progress:
    return follow_loopgrid((body.event_type, body.payload) for body in bodies[1:])


def _last(bodies: Sequence[Body], *event_types: str) -> Json | None:
    return next((body.payload for body in reversed(bodies) if body.event_type in event_types), None)
