"""What an operator meets on taking an embedded application to the gate service."""

from spanseal import Pending
from support.service import Served
from support.world import POLICY


def deferred_refund(bridge):
    with bridge.acting_for("user:alice"), bridge.run(agent="support", conversation="ticket-7"):
        try:
            with bridge.authorize("refund", {"amount": 900}, on_ask="defer") as permit:
                return "ran" if permit.warrant else "no warrant", permit.decision_id
        except Pending as pending:
            return "waits", pending.decision_id


def test_a_call_that_was_deferred_before_the_move_runs_once_after_it(any_world):
    world, policy = any_world, POLICY + "warrants: [{tools: [refund], audience: payments}]\n"
    _, asked = deferred_refund(world.bridge(policy))
    world.close()
    served = Served(world, policy)
    bridge, other = (served.bridge(name, "--audiences", "payments") for name in ("bot", "other"))
    assert deferred_refund(bridge) == ("waits", asked)
    world.cli("approvals", "approve", asked, "--reviewer", "user:dana")
    assert deferred_refund(bridge) == ("ran", asked)
    outcomes, ids = zip(deferred_refund(bridge), deferred_refund(other), strict=True)
    assert (outcomes, len({asked, *ids})) == (("waits", "waits"), 3)
    world.assert_verifies()
