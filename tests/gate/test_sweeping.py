"""What the gate clears out, and what it never does."""

from spanseal.testing import call

from support.plain import denial
from support.waiting import until
from support.world import POLICY


async def test_a_call_does_not_wait_for_all_the_approvals_that_expired_together(world, skip_ahead):
    await world.agent(world.bridge(), [call("refund", order=n, amount=250) for n in range(200)]).run("Go")
    for hours in (25, 28):  # One reading of the clock ends nothing.
        skip_ahead(hours=hours)
        assert denial(world.bridge(traced=False), "get_order") is None

    until(lambda: world.statuses().count("denied") == 200)
    [(ended_first,)] = world.sql(
        "SELECT count(*) FROM events WHERE body LIKE '%incident_flagged%' AND seq < ?", world.decisions()[-1].seq
    )
    assert ended_first < 200


def test_a_conversations_history_never_expires(any_world, skip_ahead):
    policy = POLICY + "  - {id: tainted, tools: [refund], when: \"'get_page' in history\", effect: deny}\n"
    with any_world.bridge(policy) as bridge, bridge.run(conversation="saved"):
        denial(bridge, "get_page")
    skip_ahead(days=3650)
    with any_world.bridge(policy) as bridge, bridge.run(conversation="saved"):
        assert "tainted" in denial(bridge, "refund", amount=5)
