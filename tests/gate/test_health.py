"""`bridge.health()` and `Bridge(lock_timeout=)`."""

import dataclasses
import json

import pytest

from spanseal import LedgerUnavailable, SpansealError
from spanseal.testing import call

from support.faults import locked


def test_a_sound_bridge_is_healthy_and_the_check_adds_no_event(any_world):
    bridge = any_world.bridge()
    before = any_world.sql("SELECT count(*) FROM events")
    health = bridge.health(timeout=60)
    assert json.loads(json.dumps(dataclasses.asdict(health))) == {
        "ok": True,
        "problems": [],
        "warnings": [],
        "queued": 0,
    }
    assert (bool(health), any_world.sql("SELECT count(*) FROM events")) == (True, before)


@pytest.mark.parametrize(("lock_timeout", "timeout", "words"), [(0.05, 60, "lock"), (60, 0.05, "no write within 0.05")])
def test_a_locked_ledger_is_unhealthy_and_recovers_without_any_call(any_world, lock_timeout, timeout, words):
    bridge = any_world.bridge(lock_timeout=lock_timeout)
    with locked(any_world):
        health = bridge.health(timeout)
    assert (bool(health), words in health.problems[0]) == (False, True)
    assert bridge.health(60)


def test_an_altered_head_and_a_closed_bridge_are_unhealthy(world):
    bridge = world.bridge()
    world.sql("UPDATE head SET size = size + 1")
    assert "does not verify" in bridge.health(60).problems[0]
    bridge.close()
    assert bridge.health().problems == ("The bridge is closed.",)


async def test_a_call_is_refused_after_the_lock_timeout_and_the_next_one_runs(any_world):
    bridge = any_world.bridge(lock_timeout=0.05)
    with locked(any_world), pytest.raises(LedgerUnavailable, match="lock"):
        await any_world.agent(bridge, call("get_order", order=1), "Done.").run("Go")
    assert any_world.ran == []
    await any_world.agent(bridge, call("get_order", order=2), "Done.").run("Go")
    assert any_world.ran == [("get_order", 2)]


@pytest.mark.parametrize("seconds", [-1, "5", None, float("nan"), float("inf")])
def test_a_timeout_must_be_a_number_of_seconds(world, seconds):
    with pytest.raises(SpansealError, match="lock_timeout must be"):
        world.bridge(lock_timeout=seconds)
    with pytest.raises(SpansealError, match="timeout must be"):
        world.bridge().health(seconds)
