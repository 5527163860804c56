"""Chains that are rightly signed, and that the gate should never have written."""

import pytest

from spanseal.evidence import lifecycle, payloads
from spanseal.evidence.commitments import new_seed
from spanseal.evidence.events import Actor, Draft, new_id, timestamp

from support import released
from support.paused import Paused
from support.world import POLICY

TWO = POLICY.replace('reviewers: ["user:dana"]', "approvals: 2")
ANYONE = POLICY.replace(', reviewers: ["user:dana"]', "")
TOKENS = POLICY.replace("effect: ask", "effect: ask, assurance: verified")
TOKENS += "identity: {issuer: 'https://id.example', audience: app, jwks: 'https://127.0.0.1:9/never-fetched'}"


def approval(reviewer, **when):
    payload = {"approved": True, "reviewer": reviewer, "reason": "", "assurance": "asserted"}
    return Draft("human_approved", Actor("human", reviewer), payload, **when)


def request(tool="refund", agent="support", **when):
    return Draft("tool_requested", Actor("agent", agent), {"tool": tool}, **when)


def sign(bridge, job):
    bridge._embedded.writer.commit_blocking(job)


LATE = {"occurred_at": "2100-01-01" + timestamp()[10:]}
BREACHES = {
    "own_call": (ANYONE, [approval("user:alice")]),
    "not_a_reviewer": (POLICY, [approval("user:erin")]),
    "not_verified": (TOKENS, [approval("user:dana")]),
    "too_few_approvals": (TWO, [approval("user:dana")]),
    "expired": (POLICY, [approval("user:dana", **LATE)]),
    "expired-at-use": (POLICY, [approval("user:dana"), request(**LATE)]),
    "call_changed": (POLICY, [approval("user:dana"), request("delete_order")]),
    "agent_changed": (POLICY, [approval("user:dana"), request(agent="prod-bot")]),
}


@pytest.mark.parametrize("breach", BREACHES)
async def test_a_chain_that_breaks_the_terms_fails_and_the_term_is_named(world, monkeypatch, breach):
    (policy, drafts), paused = BREACHES[breach], Paused(world, lambda agent, **options: agent.run("Go", **options))
    await paused.start(policy=policy)
    with monkeypatch.context() as careless:
        careless.setattr(lifecycle, "_breach", lambda *_: None)
        sign(paused.bridge, lambda tx: [tx.append(paused.id, draft) for draft in drafts])
        bundle = world.export(paused.id)

    for target in ([], [paused.id], [bundle]):
        result = world.cli("verify", *target)
        assert (result.exit_code, f"({breach.partition('-')[0]})" in result.output) == (1, True), result.output


def test_what_the_first_release_let_through_gets_a_warning(world, time_machine):
    released.restore(world, 1, time_machine, "resumed-by-another")

    (entry,) = world.decisions(tool="refund")
    for target in ([], [entry.decision_id], [world.export(entry)]):
        result = world.cli("verify", *target)
        assert (result.exit_code, "run by prod-bot" in " ".join(result.output.split())) == (0, True), result.output


def test_a_decision_that_an_archive_kept_keeps_its_warning(books):
    decision_id, world = books.open().declare(), books.world
    sign(books.bridge, lambda tx: tx.append(decision_id, request("delete_order")))
    books.months()
    assert world.cli("archive", "--before", "2030-03-01", "-o", books.file()).exit_code == 0
    assert f"The call {decision_id} names another tool in its tool_requested." in world.cli_json("verify")["warnings"]


@pytest.mark.parametrize("later", [{"format": 3}, {"kind": "prophecy"}])
def test_evidence_from_a_later_release_asks_for_an_upgrade(world, monkeypatch, later):
    draft, decision_id, bridge = payloads.notice("archive", payloads.SPANSEAL, {}), new_id("dec"), world.bridge()
    draft.payload["metadata"]["spanseal"] |= {"kind": "pin"} | later
    with monkeypatch.context() as newer:
        newer.setattr(lifecycle, "NEWEST_FORMAT", 3)
        newer.setattr(lifecycle, "KINDS", ("policy", "pin", "prophecy"))
        convert = lifecycle.msgspec.convert

        def as_known(value, kind, **options):
            if kind is lifecycle._Opening:
                value = value | {"metadata": {"spanseal": {"format": 3, "kind": "pin"}}}
            return convert(value, kind, **options)

        newer.setattr(lifecycle.msgspec, "convert", as_known)
        sign(bridge, lambda tx: tx.create(decision_id, "default", draft, new_seed()))
        bundle = world.export(decision_id)

    state = world.folder / "watch.json"
    for command in (["verify"], ["verify", decision_id], ["verify", bundle], ["watch", "--once", "--state", state]):
        result = world.cli(*command)
        assert (result.exit_code, "Upgrade spanseal" in " ".join(result.output.split())) == (2, True), result.output
