"""`bridge.approvals`, and revoking."""

import asyncio

import pytest

from spanseal import Denied, LedgerUnavailable, OidcToken
from spanseal.testing import call

from support.core import declare
from support.paused import LARGE, Paused
from support.tokens import VERIFIED, publish_keys, token
from support.world import POLICY


def plainly(agent, message="Go", **options):
    return agent.run(message, **options)


@pytest.fixture
async def paused(any_world):
    paused = Paused(any_world, plainly)
    await paused.start(policy=POLICY.replace("effect: ask", "effect: ask, reason: It is large., expires: 1h"))
    return paused


async def test_a_host_reads_a_waiting_call_and_follows_it_to_its_end(paused):
    approvals = paused.bridge.approvals
    (approval,) = approvals.pending()
    assert approval == approvals.get(paused.id)
    assert (approval.status, approval.tool, approval.subject) == ("waiting", "refund", "user:alice")
    assert (approval.rule_id, approval.reason, approval.missing) == ("large-refund", "It is large.", 1)
    assert approval.arguments == {"order": 7, "amount": 250, "currency": "USD"}
    assert "USD" not in repr(approval)

    waiting = asyncio.create_task(approvals.wait(paused.id))
    await asyncio.sleep(0.05)
    assert not waiting.done()
    paused.world.cli("approvals", "approve", paused.id, "--reviewer", "user:dana")
    answered = await waiting

    assert (answered.status, answered.approved_by, answered.arguments) == ("approved", ("user:dana",), None)
    assert approvals.pending() == []
    await paused.resume()
    assert approvals.get(paused.id).status == "used"


async def test_waiting_ends_with_the_calls_time(paused, skip_ahead):
    skip_ahead(minutes=61)
    assert ((await paused.bridge.approvals.wait(paused.id)).status, paused.bridge.approvals.pending()) == (
        "expired",
        [],
    )


async def test_a_host_lists_what_one_person_may_answer(world):
    publish_keys(world.folder)
    paused = Paused(world, plainly)
    await paused.start(policy=VERIFIED.replace('"user:dana"', '"user:dana", "user:alice"'))
    people = [OidcToken(token()), "user:dana", OidcToken(token(sub="bob")), OidcToken(token(sub="alice"))]
    assert [len(paused.bridge.approvals.pending(reviewer=each)) for each in people] == [1, 0, 0, 0]


async def test_a_bridge_sees_and_revokes_only_in_its_own_workspace(paused):
    other = paused.world.bridge(workspace_id="globex").approvals
    assert other.pending() == []
    for act in (other.get, other.revoke):
        with pytest.raises(ValueError, match="another workspace"):
            act(paused.id)


async def test_one_altered_call_does_not_hide_the_others(world, caplog):
    paused = Paused(world, plainly)
    await paused.start([LARGE, call("refund", order=8, amount=300)])
    moved = "(SELECT arguments FROM approvals WHERE decision_id != ?)"
    world.sql(f"UPDATE approvals SET arguments = {moved} WHERE decision_id = ?", paused.id, paused.id)
    assert [each.arguments["order"] for each in paused.bridge.approvals.pending()] == [8]
    assert paused.id in caplog.text
    with pytest.raises(LedgerUnavailable, match="altered"):
        paused.bridge.approvals.get(paused.id)


async def test_a_revoked_approval_runs_nothing_and_cannot_be_given_again(paused):
    world, approvals = paused.world, paused.bridge.approvals
    response = await paused.approve()
    with pytest.raises(Denied, match="does not list"):
        approvals.revoke(paused.id, reviewer="user:bob")

    for _ in range(2):
        revoked = approvals.revoke(paused.id, reviewer="user:dana", reason="Wrong order.")

    assert (revoked.status, revoked.rejected_by) == ("revoked", "user:dana")
    with pytest.raises(ValueError, match="was revoked"):
        await paused.approve()
    (told,) = await paused.resume(response)
    assert (world.ran, world.statuses(), "revoked the approval. Wrong order." in told) == ([], ["denied"], True)
    said = world.cli("show", paused.id).stdout
    assert said.count("Revoked by user:dana: A person revoked the approval. Wrong order.") == 1
    world.assert_verifies()
    world.assert_bundles_verify()


async def test_an_approval_that_was_used_cannot_be_revoked(paused):
    await paused.resume(await paused.approve())
    result = paused.world.cli("approvals", "revoke", paused.id, "--reviewer", "user:dana")
    assert (result.exit_code, "was used already" in result.output) == (2, True)


async def test_revoking_a_call_that_still_waits_rejects_it(paused):
    assert paused.bridge.approvals.revoke(paused.id).status == "rejected"


async def test_of_a_revocation_and_a_resume_at_the_same_moment_only_one_succeeds(paused):
    response, elsewhere = await paused.approve(), paused.world.bridge(traced=False).approvals
    revoking = asyncio.to_thread(elsewhere.revoke, paused.id)
    _, revoked = await asyncio.gather(paused.resume(response), revoking, return_exceptions=True)
    assert len(paused.world.ran) == isinstance(revoked, ValueError)
    paused.world.assert_verifies()


async def test_the_approval_of_a_hosts_decision_can_be_revoked_from_the_command_line(world):
    bridge = world.bridge(None)
    decision_id = declare(bridge, "human_approval_required")["decision_id"]
    bridge.record_human_review(decision_id, reviewer="user:dana", approved=True)
    assert world.cli("approvals", "revoke", decision_id, "--reviewer", "user:dana").exit_code == 0
    with bridge.decision_context(decision_id), pytest.raises(Denied, match="revoked"):
        await world.agent(bridge, call("refund", order=7, amount=25), "Done.").run("Go")
    assert world.ran == []
    world.assert_bundles_verify()
