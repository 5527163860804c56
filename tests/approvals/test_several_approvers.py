"""Rules that count their approvals, or read the reviewer's token."""

import pytest

from spanseal import Denied, OidcToken
from spanseal.evidence import terms
from spanseal.testing import call

from support.pages import browse, words
from support.paused import Paused
from support.tokens import IDENTITY, publish_keys, token

TWO = 'rules: [{id: large, tools: [refund], effect: ask, approvals: 2, reviewers: ["user:*"], expires: 1h}]\n'
TIERS = """\
rules:
  - {id: large, tools: [refund], when: args.amount > 100, effect: ask, reviewers: ["user:dana", "user:lee"]}
  - {id: huge, tools: [refund], when: args.amount > 1000, effect: ask, reviewers: ["user:cfo"]}
"""
MANAGERS = "'managers' in reviewer.groups && args.amount <= reviewer.limit"
BY_GROUP = f'rules: [{{id: large, tools: [refund], effect: ask, reviewer_when: "{MANAGERS}"}}]\n{IDENTITY}'
HUGE = call("refund", order=7, amount=2000)


@pytest.fixture
def paused(world):
    publish_keys(world.folder)
    return Paused(world, lambda agent, message="Go", **options: agent.run(message, **options))


def told(world, decision_id):
    return words(browse(world).get(f"/decisions/{decision_id}")), world.cli("show", decision_id).stdout


async def test_resuming_asks_again_until_there_are_enough_and_all_are_in_the_record(any_world, run):
    world, paused = any_world, Paused(any_world, run)
    await paused.start(policy=TWO)

    await paused.resume(await paused.approve(reason="Receipt seen."))
    (again,) = paused.reply.user_input_requests
    assert (world.ran, again.additional_properties["loopgrid.decision_id"]) == ([], paused.id)
    assert "human_approved" not in world.types(paused.id)
    world.assert_bundles_verify()
    for said in told(world, paused.id):
        assert "for 2 reviewers who match user:*. The call needs the approval of one more person." in said

    assert await paused.resume(await paused.approve(reviewer="user:lee")) == ["refunded 250.0"]
    assert [review["reviewer"] for review in world.payloads(paused.id, "human_approved")] == ["user:lee"]
    asserted = "approved it (name asserted, not checked)."
    for said in told(world, paused.id):
        assert f'user:dana {asserted} Reason: "Receipt seen." More approvals were needed.' in said
        assert "was refused" not in said
    assert f"user:dana {asserted} user:lee {asserted}" in world.cli("verify", paused.id).stdout
    found = [paused.id in world.cli("log", "--reviewer", f"user:{name}").stdout for name in ("dana", "lee", "kim")]
    assert found == [True, True, False]
    world.assert_verifies()
    world.assert_bundles_verify()


async def test_one_person_counts_once_however_often_and_however_spelt(world, paused):
    await paused.start(policy=TWO)
    for name in ("user:dana", "user:dana", "user:DANA", "user:dana ", "user:ｄana"):
        await paused.approve(reviewer=name)
    with pytest.raises(Denied, match="own call"):
        await paused.approve(reviewer="user:alice")
    await paused.resume()
    approval = paused.bridge.approvals.get(paused.id)
    assert (world.ran, approval.missing, approval.approved_by) == ([], 1, ("user:dana",))


@pytest.mark.parametrize("rejecter", ["user:lee", "user:dana"])
async def test_one_rejection_ends_it(world, paused, rejecter):
    await paused.start(policy=TWO)
    await paused.approve()
    await paused.approve(reviewer=rejecter, approved=False)
    for name in ("user:dana", "user:kim"):
        with pytest.raises(ValueError, match=f"already rejected by {rejecter}"):
            await paused.approve(reviewer=name)
    await paused.resume()
    assert (world.ran, world.statuses()) == ([], ["rejected"])
    world.assert_bundles_verify()


async def test_too_few_approvals_expire(world, paused, skip_ahead):
    await paused.start(policy=TWO)
    await paused.approve()
    skip_ahead(minutes=61)
    for name in ("user:dana", "user:lee"):
        with pytest.raises(Denied, match="expired"):
            await paused.approve(reviewer=name)
    assert "expired with too few approvals" in told(world, paused.id)[0]


@pytest.mark.parametrize("reviewer", ["user:dana", "user:cfo"])
async def test_where_no_one_person_satisfies_every_rule_either_can_reject(world, paused, reviewer):
    await paused.start(HUGE, TIERS)
    with pytest.raises(Denied, match="does not list"):
        await paused.approve(reviewer=reviewer)
    with pytest.raises(Denied, match="does not list"):
        await paused.approve(reviewer="user:bob", approved=False)
    await paused.approve(reviewer=reviewer, approved=False)
    assert world.statuses() == ["rejected"]


async def test_with_a_count_on_one_rule_the_approvals_together_satisfy_every_rule(world, paused):
    await paused.start(HUGE, TIERS.replace('["user:cfo"]', '["user:cfo"], approvals: 1'))
    for name in ("user:dana", "user:lee"):  # Two people, and still none for the second rule.
        await paused.resume(await paused.approve(reviewer=name))
    assert world.ran == []
    assert await paused.resume(await paused.approve(reviewer="user:cfo")) == ["refunded 2000.0"]
    world.assert_bundles_verify()


async def test_a_count_that_was_raised_meanwhile_refuses_the_call(world, paused):
    await paused.start(policy=TWO.replace("approvals: 2", "approvals: 1"))
    await paused.resume(await paused.approve(), policy=TWO)
    assert (world.ran, paused.incidents()) == ([], ["too_few_approvals"])


async def test_the_verifier_counts_the_approvals_itself(world, paused, monkeypatch):
    await paused.start(policy=TWO)
    with monkeypatch.context() as a_signer_that_cannot_count:
        a_signer_that_cannot_count.setattr(terms, "shortfall", lambda *_: 0)
        await paused.resume(await paused.approve())
        bundle = world.export(paused.id)
    assert len(world.ran) == 1
    for target in ([], [paused.id], [bundle]):
        result = world.cli("verify", *target)
        assert (result.exit_code, "too_few_approvals" in result.output) == (1, True)


@pytest.mark.parametrize(
    "claims", [{"groups": ["support"], "limit": 900}, {"limit": 900}, {"groups": ["managers"], "limit": 200}]
)
async def test_a_token_that_does_not_meet_the_condition_answers_nothing(paused, claims):
    await paused.start(policy=BY_GROUP)
    for approved in (True, False):
        with pytest.raises(Denied, match="reviewer_when"):
            await paused.approve(reviewer=OidcToken(token(**claims)), approved=approved)


async def test_a_condition_needs_a_token_and_is_reported_as_the_signers_word(world, paused):
    await paused.start(policy=BY_GROUP)
    with pytest.raises(Denied, match="token from"):
        await paused.approve()

    manager = OidcToken(token(groups=["managers", "secret-club"], limit=900))
    assert await paused.resume(await paused.approve(reviewer=manager)) == ["refunded 250.0"]

    for said in told(world, paused.id):
        assert f"By the signer's word, their token met: {MANAGERS}." in said
    for target in (paused.id, world.export(paused.id), world.decisions()[0].trace_id):
        assert "is the signer's word" in world.cli("verify", target).stdout
    assert b"secret-club" not in world.stored_bytes()
    world.assert_bundles_verify()


async def test_the_command_line_says_how_many_are_missing(world, paused):
    await paused.start(policy=TWO)
    assert "one more person" in world.cli("approvals", "approve", paused.id, "--reviewer", "user:dana").stdout
    assert "by user:dana, and needs 1 more" in world.cli("approvals", "show", paused.id).stdout
    assert "missing" not in world.cli_json("approvals", "approve", paused.id, "--reviewer", "user:lee")
    assert await paused.resume() == ["refunded 250.0"]
