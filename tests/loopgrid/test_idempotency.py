"""An idempotency key that Core knows and the ledger does not."""

import pytest

from spanseal import Denied, LedgerUnavailable

from support.core import core, declare, stand_in

__all__ = ["core", "stand_in"]  # Fixtures.


@pytest.fixture
def key(tmp_path):
    """A real Core's keys never expire."""
    return f"{tmp_path.parent.name}/{tmp_path.name}"


def paid_before_the_move(core, key, privacy_mode="redacted"):
    """As `loopgrid-microsoft-agent` records it."""
    made = core.sdk.record_decision(decision_type="refund", privacy_mode=privacy_mode, idempotency_key=key)
    core.sdk.tool_executed(made["decision_id"], {"tool": "refund"})
    return made["decision_id"]


@pytest.mark.parametrize("privacy_mode", ["redacted", "full", "proof_only"])
def test_a_key_from_before_the_move_makes_no_second_decision(world, core, key, privacy_mode):
    paid, bridge = paid_before_the_move(core, key, privacy_mode), world.bridge(None, **core.options)
    with pytest.raises(Denied, match=f"already made {paid} in Core") as caught:
        declare(bridge, idempotency_key=key)

    assert (caught.value.decision_id, world.decisions()) == (paid, [])
    assert core.types(paid) == ["decision_created", "tool_executed"]


def test_a_key_that_another_ledger_used_makes_no_second_decision(make_world, core, key):
    first, second = (make_world().bridge(None, **core.options) for _ in range(2))
    made = declare(first, idempotency_key=key)["decision_id"]
    with pytest.raises(Denied, match=made):
        declare(second, idempotency_key=key)


def test_an_outage_lets_no_new_key_past_and_a_known_one_needs_no_core(world, stand_in, key):
    paid_before_the_move(stand_in, key)
    bridge = world.bridge(None, **stand_in.options)
    known = declare(bridge, idempotency_key="known")["decision_id"]
    fault = stand_in.fail("down")

    with pytest.raises(LedgerUnavailable, match="only Core knows"):
        declare(bridge, idempotency_key=key)
    assert declare(bridge, idempotency_key="known")["decision_id"] == known
    fault.end()
    assert len(world.decisions()) == 1


@pytest.mark.parametrize("privacy_mode", ["redacted", "full", "proof_only"])
def test_a_key_whose_first_use_never_reached_the_ledger_can_be_used_again(world, stand_in, key, privacy_mode):
    bridge, fault = world.bridge(None, **stand_in.options), stand_in.fail("lost", "decision_created")
    with pytest.raises(LedgerUnavailable):
        declare(bridge, idempotency_key=key, privacy_mode=privacy_mode)
    fault.end()

    made = declare(bridge, idempotency_key=key, privacy_mode=privacy_mode)["decision_id"]
    assert stand_in.types(made) == world.types(made) == ["decision_created", "policy_evaluated"]


def test_a_key_that_is_too_long_for_core_still_makes_one_decision(world, core):
    bridge = world.bridge(None, **core.options)
    assert len({declare(bridge, idempotency_key="k" * 161)["decision_id"] for _ in range(2)}) == 1
