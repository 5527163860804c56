"""A generator that yields inside `authorize` leaves that block open in its reader's context."""

import pytest

from spanseal import Ruling


class Watching:
    def decide(self, call):
        self.saw = call.subject, dict(call.claims), call.history
        return Ruling("allow")


@pytest.fixture
def bridge(world):
    policy = Watching()
    bridge = world.bridge(policy)

    def sees():
        with bridge.authorize("probe"):
            return policy.saw

    bridge.sees = sees
    return bridge


def stream(bridge):
    with bridge.authorize("search"):
        yield from "ab"


def test_a_subject_and_a_run_end_with_their_blocks_although_a_stream_is_half_read(bridge, world):
    with bridge.acting_for("user:alice", claims={"role": "admin"}), bridge.run():
        next(half_read := stream(bridge))
    assert bridge.sees() == (None, {}, ())
    assert list(half_read) == ["b"]
    assert bridge.sees() == (None, {}, ())
    assert world.statuses() == ["executed"] * 3


def test_a_stream_that_ends_does_not_bring_its_subject_into_another_block(bridge):
    with bridge.acting_for("user:alice"):
        next(half_read := stream(bridge))
        with bridge.acting_for("user:bob"):
            list(half_read)
            assert bridge.sees()[0] == "user:bob"
        assert (bridge.sees()[0], bridge.current_decision_id) == ("user:alice", None)
    assert bridge.sees()[0] is None
