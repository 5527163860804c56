"""A call that its tool pauses keeps its share of a limit, and only the same call can take that over."""

from contextlib import suppress

import pytest
from agent_framework import UserInputRequiredException

from support.plain import denial


def policy(limit):
    return f"default: allow\nlimits: [{{id: most, tools: [refund], sum: args.amount, max: 100, {limit}}}]"


def pause(bridge, **arguments):
    with suppress(UserInputRequiredException), bridge.authorize("refund", arguments):
        raise UserInputRequiredException([])


@pytest.mark.parametrize("limit", ["per: subject, window: 24h", "per: workspace", "per: run"])
def test_pauses_and_the_call_that_ends_them_take_one_share(any_world, limit):
    bridge = any_world.bridge(policy(limit))
    with bridge.acting_for("user:alice"), bridge.run():
        pause(bridge, order=1, amount=60)
        pause(bridge, order=1, amount=60)
        assert denial(bridge, "refund", order=2, amount=60)
        assert not denial(bridge, "refund", order=1, amount=60)
        assert denial(bridge, "refund", order=1, amount=60)
        assert denial(bridge, "refund", order=3, amount=41)
        assert not denial(bridge, "refund", order=3, amount=40)
    assert any_world.statuses()[:4] == ["paused", "paused", "denied", "executed"]
    assert "paused the run" in any_world.cli("show", any_world.decisions()[0].decision_id).output
    assert any_world.cli("verify", "--strict").exit_code == 0
    any_world.assert_bundle_verifies(any_world.export(any_world.decisions()[0]))


def test_a_resumed_call_that_is_refused_leaves_the_share_where_it_was(any_world):
    closed = "\nrules: [{id: closed, when: \"'closed' in claims\", effect: ask}]"
    bridge = any_world.bridge(policy("per: workspace, window: 24h") + closed)
    with bridge.acting_for("user:alice"):
        pause(bridge, amount=60)
    with bridge.acting_for("user:alice", claims={"closed": True}):
        assert "no way to ask" in denial(bridge, "refund", amount=60)
    with bridge.acting_for("user:bob"):
        assert "limit most" in denial(bridge, "refund", amount=60)
    with (restarted := any_world.bridge(policy("per: workspace, window: 24h"))).acting_for("user:alice"):
        assert not denial(restarted, "refund", amount=60)


def test_the_share_is_dated_by_the_resumed_call(world, skip_ahead):
    bridge = world.bridge(policy("per: workspace, window: 24h"))
    pause(bridge, amount=60)
    skip_ahead(hours=23)
    assert not denial(bridge, "refund", amount=60)
    skip_ahead(hours=25)
    assert denial(bridge, "refund", amount=41)
    assert not denial(bridge, "refund", amount=40)
