"""The function that decides, from tables. Nothing here touches a ledger."""

import ast
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import msgspec
import pytest
from msgspec.structs import replace

from spanseal.client.proposal import Tool
from spanseal.evidence import refusals
from spanseal.evidence.clock import Clock
from spanseal.evidence.events import timestamp
from spanseal.evidence.halts import Halt
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import ALLOWED, APPROVAL_REQUIRED, BLOCKED, Header, Need, Review, Terms
from spanseal.gate.admit import Allow, Ask, Attempt, Budget, State, admit
from spanseal.policy.protocol import Limit, Ruling

from support.world import ROOT

NOW = datetime(2026, 3, 1, 12, tzinfo=UTC)
SOON, PAST = timestamp(NOW + timedelta(hours=1)), timestamp(NOW - timedelta(hours=30))
SCHEMA = {"properties": {"amount": {"type": "number"}}}
REFUND = Tool("refund", schema=SCHEMA).definition
ALLOW, ASK, DENY = Ruling("allow"), Ruling("ask", "large"), Ruling("deny", "no")
DANA = Review(True, "user:dana")
CAP = Limit(id="cap", measure="sum", per="workspace", max=Decimal(10))
HALT = {"dec_halt": Halt("Stop.")}


def room(left):
    return [Budget(CAP, Decimal(5), left and Decimal(left))]


class Opening(msgspec.Struct):
    payload: dict


def decision(subject="user:alice", max_calls=None, **changes):
    """A call that asked, and that Dana approved."""
    approved = Decision(
        opening=Opening({"agent": {"id": "support"}, "proposed_action": {"tool": "refund"}}),
        header=Header(1, "tool", subject, max_calls=max_calls),
        status="pending",
        verdict=APPROVAL_REQUIRED,
        ruled_at=timestamp(NOW),
        terms=Terms(SOON, schema_sha256=REFUND.schema_sha256),
        review=DANA,
        approvals=(DANA,),
    )
    return replace(approved, **changes)


def hosts(verdict=ALLOWED, max_calls=1, **changes):
    unreviewed = {"review": None, "approvals": ()} if verdict != APPROVAL_REQUIRED else {}
    return decision(None, max_calls, verdict=verdict, terms=None, **unreviewed | changes)


def outcome(**given):
    """In a word or two. Each keyword goes to whichever of the two inputs has it."""
    attempt = {"tool": REFUND, "ruling": ALLOW, "agent": "support", "subject": "user:alice"}
    state = {"clock": Clock.at(NOW), "same_arguments": True}
    for name, value in given.items():
        (attempt if name in Attempt.__struct_fields__ else state)[name] = value
    match result := admit(Attempt(**attempt), State(**state)):
        case Allow(despite):
            return f"allow despite {despite.code}" if despite else "allow"
        case Ask(lacking):
            return "ask again" if lacking else "ask"
    return f"{result.refusal.code}, {result.decision}"


NEW = [
    ({}, "allow"),
    ({"ruling": ASK}, "ask"),
    ({"always_ask": True}, "ask"),
    ({"ruling": DENY}, "policy, ends"),
    ({"ruling": DENY, "always_ask": True}, "policy, ends"),
    ({"ruling": refusals.NO_POLICY}, "policy, ends"),
    ({"ruling": refusals.policy_failed("It raised.")}, "policy_failed, stands"),
    ({"flaw": refusals.NOT_A_NUMBER}, "policy, ends"),
    ({"pin": "new"}, "pin, ends"),
    ({"pin": "changed", "ruling": ASK}, "pin, ends"),
    ({"budgets": room(5)}, "allow"),
    ({"budgets": room("4.99")}, "limit, ends"),
    ({"budgets": room("4.99"), "ruling": ASK}, "limit, ends"),
    ({"budgets": room(None)}, "limit, ends"),
    ({"halts": HALT}, "halted, ends"),
    ({"halts": {"h": Halt("", until=PAST)}}, "allow"),
    ({"halts": {"h": Halt("", tools=("get_*",))}}, "allow"),
    ({"halts": {"h": Halt("", workspace="other")}}, "allow"),
    ({"halts": {"h": Halt("", subjects=("user:bob",))}}, "allow"),
    ({"halts": {"h": Halt("", subjects=("user:bob",))}, "subject": None}, "halted, ends"),
    ({"halts": {"h": Halt("", agents=("billing",))}, "agent": None}, "halted, ends"),
]
OBSERVED = [
    ({}, "allow"),
    ({"ruling": ASK}, "allow"),
    ({"ruling": DENY}, "allow despite policy"),
    ({"pin": "new"}, "allow"),
    ({"pin": "changed"}, "allow despite pin"),
    ({"budgets": room(1)}, "allow despite limit"),
    ({"halts": HALT}, "halted, ends"),
    ({"ruling": refusals.policy_failed("It raised.")}, "policy_failed, stands"),
    ({"earlier": decision(), "ruling": DENY}, "policy, ends"),
    ({"earlier": hosts(), "ruling": DENY}, "allow despite policy"),
    ({"earlier": hosts(BLOCKED)}, "policy, ends"),
]
TWO = Terms(SOON, needs=(Need(count=2),))
RESUMED = [
    ({}, "allow"),
    ({"ruling": ALLOW}, "allow"),
    ({"ruling": DENY}, "policy, ends"),
    ({"ruling": Ruling("ask", reviewers=(("user:cfo",),))}, "not_a_reviewer, ends"),
    ({"budgets": room(1)}, "limit, ends"),
    ({"pin": "changed"}, "pin, ends"),
    ({"halts": HALT}, "halted, waits"),
    ({"same_arguments": False}, "call_changed, ends"),
    ({"tool": Tool("pay", schema=SCHEMA).definition}, "call_changed, ends"),
    ({"tool": Tool("refund").definition}, "tool_changed, stands"),
    ({"tool": Tool("refund", schema=SCHEMA | {"additionalProperties": False}).definition}, "allow"),
    ({"subject": "user:dana"}, "subject_changed, stands"),
    ({"subject": None}, "subject_changed, stands"),
    ({"agent": "prod-bot"}, "agent_changed, stands"),
    ({"clock": Clock.at(NOW + timedelta(hours=1))}, "expired, ends"),
    ({"clock": Clock.at(NOW - timedelta(hours=2))}, "dated_ahead, stands"),
    ({"restored_since": True}, "restored, ends"),
    ({"earlier": decision(requests=1)}, "already_used, ends"),
    ({"earlier": decision(review=None, approvals=())}, "not_reviewed, waits"),
    ({"earlier": decision(review=None, terms=TWO)}, "ask again"),
    ({"earlier": decision(review=Review(False, "user:dana"), approvals=())}, "rejected, ends"),
    ({"earlier": decision(status="denied", ended_by=refusals.revoked(""))}, "revoked, ends"),
    ({"earlier": decision(status="denied", ended_by=refusals.OTHER_CALL)}, "void, ends"),
]
BY_HOST = [
    ({"earlier": hosts()}, "allow"),
    ({"earlier": hosts(), "same_arguments": False}, "call_changed, ends"),
    ({"earlier": hosts(), "ruling": DENY}, "policy, ends"),
    ({"earlier": hosts(), "ruling": ASK}, "approval_missing, ends"),
    ({"earlier": hosts(), "halts": HALT}, "halted, waits"),
    ({"earlier": hosts(None)}, "no_verdict, ends"),
    ({"earlier": hosts(BLOCKED)}, "policy, ends"),
    ({"earlier": hosts(requests=1)}, "already_used, ends"),
    ({"earlier": hosts(requests=1, max_calls=2)}, "allow"),
    ({"earlier": hosts(APPROVAL_REQUIRED), "ruling": ASK}, "allow"),
    ({"earlier": hosts(APPROVAL_REQUIRED), "subject": "user:dana"}, "own_call, stands"),
    ({"earlier": hosts(APPROVAL_REQUIRED, ruled_at=PAST), "ruling": ASK}, "expired, ends"),
    ({"earlier": hosts(APPROVAL_REQUIRED, review=None, approvals=())}, "not_reviewed, waits"),
]


@pytest.mark.parametrize(
    ("usual", "table"),
    [({}, NEW), ({"mode": "observe"}, OBSERVED), ({"earlier": decision(), "ruling": ASK}, RESUMED), ({}, BY_HOST)],
    ids=["new", "observed", "resumed", "host-created"],
)
def test_each_call_gets_its_outcome(usual, table):
    assert [(given, outcome(**usual | given)) for given, _ in table] == table


def test_every_reason_for_a_refusal_is_in_one_file():
    makers = {
        path.name
        for path in (ROOT / "src").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "Refusal"
    }
    assert makers == {"refusals.py"}
