"""`claims` and `now` in conditions."""

import json
from datetime import UTC, datetime

import pytest

from spanseal import Ruling
from spanseal.errors import BadInput
from spanseal.testing import call

from support.plain import denial
from support.world import tool_results


def allowing(condition):
    return f"rules: [{{id: r, effect: allow, when: {json.dumps(condition)}}}]"


@pytest.mark.parametrize(
    ("condition", "allowed"),
    [
        ("claims.level > 1", False),
        ("claims['level'] != 1", False),
        ("!has(claims.level)", True),
        ("!('level' in claims)", True),
    ],
)
def test_a_missing_claim_denies_unless_it_is_tested_for(world, condition, allowed):
    bridge = world.bridge(allowing(condition))
    with bridge.acting_for("user:alice", claims={"other": 1}):
        assert (denial(bridge, "refund") is None) == allowed
    assert (denial(bridge, "refund") is None) == allowed


def test_claims_are_copied_and_never_pass_to_another_subject(world):
    bridge, claims = world.bridge(allowing("'support' in claims.roles")), {"roles": ["support"]}
    with bridge.acting_for("user:alice", claims=claims), bridge.run():
        claims["roles"].clear()
        assert denial(bridge, "refund") is None
        with bridge.acting_for("user:bob"):
            assert "a claim is missing" in denial(bridge, "refund")


@pytest.mark.parametrize("claims", [["support"], {"a": "x\0"}, {"a": float("nan")}, {"a": "x" * 100_001}])
def test_claims_that_a_condition_would_misread_are_refused(world, claims):
    with pytest.raises(BadInput, match="claims must be"):
        world.bridge().acting_for("user:alice", claims=claims)


def test_a_python_policy_gets_the_claims_and_the_time(world):
    seen = []

    class Noting:
        def decide(self, call):
            seen.append(call)
            return Ruling("allow")

    bridge, before = world.bridge(Noting()), datetime.now(UTC)
    with bridge.acting_for("user:alice", claims={"tenant": "acme"}):
        denial(bridge, "refund")
    assert (seen[0].claims, before <= seen[0].now <= datetime.now(UTC)) == ({"tenant": "acme"}, True)
    assert "acme" not in repr(seen)


def test_claims_are_committed_to_and_can_be_disclosed(world):
    bridge = world.bridge("default: allow")
    with bridge.acting_for("user:alice", claims={"tenant": "acme"}):
        denial(bridge, "refund")
    (entry,) = world.decisions()

    def disclose(tenant):
        return world.cli("disclose", entry.decision_id, "claims", "--value", f'{{"tenant": "{tenant}"}}', "-o", "d")

    assert [disclose(tenant).exit_code for tenant in ("globex", "acme")] == [1, 0]
    assert "the subject's claims" in world.cli("verify", world.export(entry), "--disclosure", "d").stdout


ASKING = """rules:
  - {id: staff, effect: ask, when: "'support' in claims.roles && now.getHours() < 18"}
"""


@pytest.mark.parametrize(
    ("claims", "hour", "runs"),
    [
        (None, 17, True),
        ({"roles": ["support", "x"]}, 17, True),
        ({"roles": []}, 17, False),
        ({}, 17, False),
        (None, 18, False),
    ],
)
async def test_a_resumed_call_is_judged_now_with_the_claims_given_else_those_held(
    any_world, time_machine, claims, hour, runs
):
    world = any_world
    time_machine.move_to(datetime(2030, 1, 1, 9, tzinfo=UTC))
    agent = world.agent(bridge := world.bridge(ASKING), call("refund", order=1, amount=5))
    session = agent.create_session()
    with bridge.acting_for("user:alice", claims={"roles": ["support"]}):
        (request,) = (await agent.run("Go", session=session)).user_input_requests
    answer = await bridge.review(request, approved=True, reviewer="user:dana")

    time_machine.move_to(datetime(2030, 1, 1, hour, tzinfo=UTC))
    agent = world.agent(bridge := world.bridge(ASKING), "Done.")
    with bridge.acting_for("user:alice", claims=claims):
        await agent.run(answer, session=session)

    assert bool(world.ran) == runs, tool_results(agent.client)
    assert world.sql("SELECT circumstances FROM approvals") == [(None,)]
