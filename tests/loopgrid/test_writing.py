"""What a working LoopGrid Core is sent, and what it can say back: reviews and policies."""

import json

import httpx
import jwt
import pytest
from agent_framework import AgentSession, Message
from loopgrid import LoopGrid

from spanseal import Denied, LedgerUnavailable, PolicyError
from spanseal.evidence.halts import Halt
from spanseal.evidence.payloads import SPANSEAL
from spanseal.ledger.state import halts
from spanseal.loopgrid.policy import CorePolicy
from spanseal.testing import call

from support.core import (
    assert_core_agrees,
    assert_core_bundle_verifies,
    core,
    declare,
    digest,
    eventually,
    stand_in,
    written_through,
)
from support.tokens import KEY, VERIFIED
from support.world import POLICY, tool_results

__all__ = ["core", "stand_in"]  # Fixtures.

REFUND, LARGE = call("refund", order=7, amount=25), call("refund", order=7, amount=750)
REFUNDS = CorePolicy("refund-policy", tools=["refund"], send=["amount"])


async def told(world, bridge, *calls, **options):
    agent = world.agent(bridge, list(calls), "Done.", **options)
    with bridge.acting_for("user:alice"):
        await agent.run("Go")
    return tool_results(agent.client)


async def pause(world, bridge):
    """The decision of a call that waits, and a function that resumes it."""
    agent, session = world.agent(bridge, LARGE, "Done."), AgentSession()
    with bridge.acting_for("user:alice"):
        (request,) = (await agent.run("Go", session=session)).user_input_requests
    saved = json.dumps(session.to_dict())
    eventually(lambda: not world.sql("SELECT 1 FROM outbox"))  # A review that races with a write forks Core's chain.

    async def resume(bridge=bridge):
        again, answer = world.agent(bridge, "Done."), Message("user", [request.to_function_approval_response(True)])
        with bridge.acting_for("user:alice"):
            await again.run(answer, session=AgentSession.from_dict(json.loads(saved)))
        return tool_results(again.client)[0]

    return request.additional_properties["loopgrid.decision_id"], resume


def redacted_paths(value, path=""):
    if not isinstance(value, dict):
        return set()
    inner = (redacted_paths(item, f"{path}.{key}") for key, item in value.items())
    return {path} if value.get("redacted") else set().union(*inner)


async def test_core_has_the_request_before_the_tool_runs_under_the_id_on_the_spans(world, core, run):
    bridge, seen = world.bridge(**core.options), []

    def refund(order: int, amount: float) -> str:
        seen.extend(core.types(bridge.current_decision_id))
        return "refunded"

    await run(world.agent(bridge, REFUND, "Done.", tools=[refund]))

    assert seen == ["decision_created", "policy_evaluated", "tool_requested"]
    assert_core_agrees(world, core)
    ids = {span.attributes["loopgrid.decision_id"] for span in world.spans()}
    assert (ids, world.sql("SELECT * FROM core_ids")) == ({e.decision_id for e in written_through(world)}, [])


async def test_a_decision_that_only_the_processor_saw_resolves_under_both_ids(world, core):
    bridge = world.bridge(**core.options)
    await world.agent(None, REFUND, "Done.").run("Go")
    assert_core_agrees(world, core)
    (entry,) = world.decisions()

    core_id = bridge.get_decision(entry.decision_id)["core"]["decision_id"]
    assert core_id != entry.decision_id
    assert bridge.get_decision(core_id) == bridge.get_decision(entry.decision_id)


async def test_observe_mode_sends_no_verdict(world, core):
    assert await told(world, world.bridge("default: deny", mode="observe", **core.options), REFUND) == ["refunded 25.0"]
    assert_core_agrees(world, core)
    assert core.types(world.decisions()[0].decision_id) == ["decision_created", "tool_requested", "tool_executed"]


async def test_core_can_read_all_that_it_is_sent_but_two_names_and_gets_no_value(world, core):
    def get_card(order: int, note: str) -> str:
        raise ValueError("zorkmid")

    bridge = world.bridge(**core.options)
    await told(world, bridge, call("refund", order=7, amount=25, currency="zorkmid"), call("delete_order", order=7))
    await told(world, bridge, call("get_card", order=7, note="zorkmid"), tools=[get_card])
    decision_id, resume = await pause(world, bridge)
    bridge.record_human_review(decision_id, reviewer="user:dana", approved=True)
    await resume()
    assert_core_agrees(world, core)
    events = [event for entry in written_through(world) for event in core.events(entry.decision_id)]

    assert world.statuses().count("executed") == 2
    assert set().union(*(redacted_paths(event["payload"]) for event in events)) == {".service_name", ".model.name"}
    assert ({event["privacy_mode"] for event in events}, "zorkmid" in json.dumps(events)) == ({"redacted"}, False)


@pytest.mark.parametrize("privacy_mode", ["proof_only", "full"])
def test_core_can_read_and_enforce_the_verdict_in_any_privacy_mode(world, core, privacy_mode):
    decision_id = declare(world.bridge(None, **core.options), "blocked", privacy_mode=privacy_mode)["decision_id"]

    verdict = core.events(decision_id)[1]
    assert (verdict["privacy_mode"], verdict["payload"]["decision"]) == ("redacted", "blocked")
    with pytest.raises(httpx.HTTPStatusError, match="409 Conflict"):
        core.sdk.tool_executed(decision_id, {"tool": "refund"})


async def test_a_core_that_redacts_the_verdict_lets_no_tool_run(world, stand_in):
    stand_in.redaction_fields = ("decision",)
    with pytest.raises(LedgerUnavailable, match="redaction_fields"):
        await told(world, world.bridge(**stand_in.options), REFUND)
    assert world.ran == []


@pytest.mark.parametrize(
    ("rule", "cores_formula", "sent_as"),
    [
        ({"max": 5}, True, "policy_digest"),
        ({"max": 5}, False, "host_policy_digest"),
        ({"tool_name": "refund"}, True, "host_policy_digest"),
    ],
)
def test_a_policy_digest_never_spoils_a_bundle(world, core, rule, cores_formula, sent_as):
    policy = {"policy_id": "host", "version": "1", "rule": rule}
    claimed = digest(policy | {"workspace_id": "default"} if cores_formula else policy)
    bridge = world.bridge(None, **core.options)
    decision_id = declare(bridge, policy=policy | {"decision": "blocked", "policy_digest": claimed})["decision_id"]

    assert core.events(decision_id)[1]["payload"][sent_as] == claimed
    assert_core_bundle_verifies(world, core, decision_id)
    world.assert_bundles_verify()


@pytest.mark.parametrize("privacy_mode", ["redacted", "full"])
def test_line_separators_and_long_ids_never_spoil_a_bundle(world, core, privacy_mode):
    bridge, text = world.bridge(None, **core.options), "a\u2028b\u2029c\x85d 🙂"
    fields = {"agent": {"id": text * 30}, "decision_type": text * 30, "context": {text: [text]}}
    decision_id = declare(bridge, "human_approval_required", privacy_mode=privacy_mode, **fields)["decision_id"]
    bridge.record_human_review(decision_id, reviewer=text, approved=False, reason=text)
    bridge.record_outcome(decision_id, {"note": text}, observer=text)

    assert_core_agrees(world, core)
    assert max(len(event["actor"]["id"]) for event in core.events(decision_id)) == 128
    assert_core_bundle_verifies(world, core, decision_id)
    assert world.cli("verify", decision_id, "--core", core.url, env=core.environment).exit_code == 0


async def test_an_approval_in_cores_queue_releases_the_call_as_asserted(world, core):
    decision_id, resume = await pause(world, world.bridge(**core.options))
    with pytest.raises(Denied, match="No review is recorded"):
        await resume()
    assert_core_agrees(world, core)

    core.sdk.review(decision_id, "approve", "user:dana", "Checked.")

    assert await resume() == "refunded 750.0"
    (review,) = world.payloads(decision_id, "human_approved")
    assert (review["reviewer"], review["reason"], review["assurance"]) == ("user:dana", "Checked.", "asserted")
    assert_core_agrees(world, core)
    assert world.cli("verify", decision_id, "--core", core.url, env=core.environment).exit_code == 0


async def test_a_rejection_in_cores_queue_ends_the_call(world, core):
    decision_id, resume = await pause(world, world.bridge(**core.options))
    core.sdk.review(decision_id, "reject", "user:dana", "No receipt.")

    assert "A person rejected the call. No receipt." in await resume()
    assert (world.ran, world.statuses()) == ([], ["rejected"])


@pytest.mark.parametrize(
    ("reviewer", "action", "code", "cause"),
    [
        ("user:mallory", "approve", "not_a_reviewer", "does not list this reviewer"),
        ("user:mallory", "reject", "not_a_reviewer", "does not list this reviewer"),
        ("user:alice", "approve", "own_call", "Nobody can approve their own call"),
    ],
)
async def test_a_review_in_cores_queue_that_fails_the_terms_ends_the_call(world, core, reviewer, action, code, cause):
    bridge = world.bridge(**core.options)
    decision_id, resume = await pause(world, bridge)
    core.sdk.review(decision_id, action, reviewer)

    assert cause in await resume()
    with pytest.raises(ValueError, match=f"Core's queue cannot be accepted.*{cause}"):
        bridge.record_human_review(decision_id, reviewer="user:dana", approved=True)
    assert cause in await resume()
    first, second, *_ = world.payloads(decision_id, "incident_flagged")
    assert (first["code"], first["reviewer"], second["code"]) == (code, reviewer, "unfit_review")
    assert (world.ran, world.statuses()) == ([], ["denied"])


@pytest.mark.parametrize("through", ["the bridge", "the command line"])
async def test_a_local_approval_does_not_cover_an_unlisted_approver_in_core(world, core, through):
    bridge = world.bridge(**core.options)
    decision_id, resume = await pause(world, bridge)
    core.sdk.review(decision_id, "approve", "user:mallory")
    if through == "the bridge":
        with pytest.raises(ValueError, match="does not list this reviewer"):
            bridge.record_human_review(decision_id, reviewer="user:dana", approved=True)
    else:
        assert world.cli("approvals", "approve", decision_id, "--reviewer", "user:dana").exit_code == 0

    assert "does not list this reviewer" in await resume()
    assert (world.ran, world.statuses()) == ([], ["denied"])


async def test_the_hosts_decision_names_the_cause_after_a_self_approval_in_core(world, core):
    bridge = world.bridge(None, **core.options)
    with bridge.acting_for("user:alice"):
        decision_id = declare(bridge, "human_approval_required")["decision_id"]
    core.sdk.review(decision_id, "approve", "user:alice")

    for _ in range(2):
        with pytest.raises(Denied, match="their own call"), bridge.decision_context(decision_id):
            await told(world, bridge, REFUND)
    assert world.ran == []


@pytest.mark.parametrize(
    "answers",
    [
        [("here", "dana"), ("here", "erin")],
        [("here", "dana"), ("core", "erin")],
        [("core", "dana"), ("here", "erin")],
        [("here", "dana"), ("core", "dana"), ("here", "erin")],
    ],
)
async def test_two_approvals_reach_core_wherever_each_is_given(world, core, answers):
    bridge = world.bridge(POLICY.replace('reviewers: ["user:dana"]', "approvals: 2"), **core.options)
    decision_id, resume = await pause(world, bridge)
    for place, reviewer in answers:
        assert bridge.approvals.get(decision_id).status == "waiting"
        if place == "core":
            core.sdk.review(decision_id, "approve", reviewer)
            bridge.get_decision(decision_id)
        else:
            bridge.record_human_review(decision_id, reviewer=reviewer, approved=True)

    assert await resume() == "refunded 750.0"
    eventually(lambda: not world.sql("SELECT 1 FROM outbox"))
    assert {event["payload"].get("reviewer") for event in core.events(decision_id)} == {None, "dana", "erin"}
    compared = world.cli("verify", decision_id, "--core", core.url, env=core.environment)
    assert compared.exit_code == 0, compared.output


@pytest.mark.parametrize("approved_in_core", [False, True])
async def test_a_revocation_reaches_core_and_stops_the_call(world, core, approved_in_core):
    bridge = world.bridge(**core.options)
    decision_id, resume = await pause(world, bridge)
    if approved_in_core:
        core.sdk.review(decision_id, "approve", "user:dana")
    else:
        bridge.record_human_review(decision_id, reviewer="user:dana", approved=True)

    assert bridge.approvals.revoke(decision_id, reviewer="user:dana").status == "revoked"
    assert ("revoked the approval" in await resume(), world.ran) == (True, [])
    assert_core_agrees(world, core)


async def test_core_hears_of_a_halted_call_but_not_of_the_halt_or_the_policy(world, core):
    bridge = world.bridge(**core.options)
    bridge.span_processor.force_flush()
    halt_id = bridge._embedded.writer.commit_blocking(
        lambda tx: halts.impose(tx, Halt(reason="Drill."), SPANSEAL)
    ).value

    assert "halted" in (await told(world, bridge, REFUND))[0]
    assert_core_agrees(world, core)
    assert core.events(world.decisions()[0].decision_id)[1]["payload"]["decision"] == "blocked"
    for local_id in (halt_id, world.decisions("policy")[0].decision_id):
        compared = world.cli("verify", local_id, "--core", core.url, env=core.environment)
        assert (compared.exit_code, "stays in the ledger" in compared.output) == (2, True)
        (world.folder / "bundle.zip").write_bytes(bridge.export_evidence(local_id))
        world.assert_bundle_verifies(world.folder / "bundle.zip")


async def test_a_resumed_run_names_its_model_and_scores_as_any_other(world, core):
    bridge = world.bridge(**core.options)
    decision_id, resume = await pause(world, bridge)
    bridge.record_human_review(decision_id, reviewer="user:dana", approved=True)
    await resume()
    assert_core_agrees(world, core)

    def score(entry):
        return core.sdk.get_decision(entry.decision_id)["coverage"]["score"]

    runs, (call_entry,) = world.decisions("run"), world.decisions()
    assert [world.events(each)[0].payload["model"]["id"] for each in runs] == ["scripted"] * 2
    assert ([score(each) for each in runs], score(call_entry)) == ([62, 62], 89)
    bridge.record_outcome(decision_id, {"status": "paid"})
    assert score(call_entry) == 100


async def test_no_review_in_cores_queue_meets_a_rule_that_demands_a_token(world, core):
    public = jwt.algorithms.ECAlgorithm.to_jwk(KEY.public_key(), as_dict=True) | {"kid": "one"}
    (world.folder / "jwks.json").write_text(json.dumps({"keys": [public]}))
    decision_id, resume = await pause(world, world.bridge(VERIFIED, **core.options))
    core.sdk.human_approved(decision_id, "user:dana")

    assert "needs a reviewer with a token" in await resume()
    assert (world.ran, world.payloads(decision_id, "incident_flagged")[0]["code"]) == ([], "not_verified")


async def test_a_rejection_that_reached_core_first_beats_a_local_approval(world, core):
    bridge = world.bridge(**core.options)
    decision_id, resume = await pause(world, bridge)
    core.sdk.review(decision_id, "reject", "user:dana")
    with pytest.raises(ValueError, match="already rejected by user:dana"):
        bridge.record_human_review(decision_id, reviewer="user:dana", approved=True)

    assert "A person rejected" in await resume()
    assert (world.ran, world.statuses()) == ([], ["rejected"])
    assert_core_agrees(world, core)


async def test_a_rejection_that_is_found_after_a_local_approval_is_recorded_and_ends_the_call(world, core):
    decision_id, resume = await pause(world, world.bridge(**core.options))
    core.sdk.review(decision_id, "reject", "user:erin", "No receipt.")
    assert world.cli("approvals", "approve", decision_id, "--reviewer", "user:dana").exit_code == 0

    assert "rejected the call in Core's queue. No receipt." in await resume()
    (incident,) = world.payloads(decision_id, "incident_flagged")
    assert (world.ran, world.statuses(), incident["reviewer"]) == ([], ["denied"], "user:erin")


async def test_get_decision_brings_in_a_review_of_the_hosts_decision(world, core):
    bridge = world.bridge(None, **core.options)
    decision_id = declare(bridge, "human_approval_required", privacy_mode="full")["decision_id"]
    core.sdk.review(decision_id, "approve", "user:dana")

    assert bridge.get_decision(decision_id)["summary"]["lifecycle"]["state"] == "approved_awaiting_execution"
    with bridge.decision_context(decision_id):
        assert await told(world, bridge, REFUND) == ["refunded 25.0"]
    assert_core_agrees(world, core)


def test_looking_for_a_review_does_not_make_core_verify_its_workspace(world, stand_in):
    bridge = world.bridge(None, **stand_in.options)
    bridge.get_decision(declare(bridge, "human_approval_required")["decision_id"])
    assert (stand_in.count("listing"), stand_in.count("get")) == (1, 0)


async def test_an_outage_does_not_spend_an_approval(world, stand_in):
    bridge = world.bridge(**stand_in.options)
    decision_id, resume = await pause(world, bridge)
    bridge.record_human_review(decision_id, reviewer="user:dana", approved=True)
    fault = stand_in.fail("down")
    with pytest.raises(LedgerUnavailable):
        await resume()
    fault.end()

    assert await resume() == "refunded 750.0"
    assert_core_agrees(world, stand_in)


async def test_a_decision_from_before_core_cannot_run_under_it(world, stand_in):
    decision_id = declare(world.bridge(None, traced=False))["decision_id"]
    bridge = world.bridge(None, **stand_in.options)
    with pytest.raises(LedgerUnavailable, match="began before"), bridge.decision_context(decision_id):
        await told(world, bridge, REFUND)
    assert (world.ran, stand_in.ledger) == ([], [])


async def test_a_bridge_without_core_cannot_run_a_decision_that_is_written_through(world, stand_in):
    bridge, alone = world.bridge(**stand_in.options), world.bridge(traced=False)
    decision_id, resume = await pause(world, bridge)
    bridge.record_human_review(decision_id, reviewer="user:dana", approved=True)

    with pytest.raises(LedgerUnavailable, match="this bridge has none"):
        await resume(alone)
    with pytest.raises(LedgerUnavailable, match="has none"), alone.decision_context(declare(bridge)["decision_id"]):
        await told(world, alone, REFUND)
    assert world.ran == []
    assert await resume() == "refunded 750.0"


async def test_cores_policy_allows_asks_and_denies(world, core):
    bridge = world.bridge(REFUNDS, **core.options)
    for proposed in (REFUND, call("refund", order=7, amount=1501), call("delete_order", order=7)):
        await told(world, bridge, proposed)
    decision_id, resume = await pause(world, bridge)
    core.sdk.review(decision_id, "approve", "user:dana")
    await resume()

    assert [amount for _, _, amount, _ in world.ran] == [25, 750]
    assert [e.verdict for e in world.decisions()] == ["auto_allowed", "blocked", "blocked", "human_approval_required"]
    (verdict,) = world.payloads(decision_id, "policy_evaluated")
    assert (verdict["policy_id"], verdict["version"]) == ("refund-policy", "17.3")
    assert {"amount", "input_commitment"} & verdict.keys() == set()
    assert_core_agrees(world, core)
    assert_core_bundle_verifies(world, core, decision_id)


async def test_cores_policy_is_sent_only_the_named_arguments_of_the_named_tools(world, stand_in):
    policy = CorePolicy("refund-policy", tools=["ref*"], send=["amount"], authority={"limit_usd": 20}, default="allow")
    await told(world, world.bridge(policy, **stand_in.options), REFUND, call("get_order", order=7))

    (sent,) = [json.loads(text) for kind, text in stand_in.requests if kind == "evaluate"]
    assert (sent["proposed_action"], sent["authority"], sent["context"]) == ({"amount": 25}, {"limit_usd": 20}, {})
    assert world.ran == [("get_order", 7)]


async def test_cores_manual_review_required_blocks(world, core):
    bridge = world.bridge(CorePolicy("refund-policy", tools=["refund"], send=[]), **core.options)
    await told(world, bridge, REFUND)
    assert_core_agrees(world, core)
    assert (world.ran, core.events(world.decisions()[0].decision_id)[1]["payload"]["decision"]) == ([], "blocked")


async def test_a_policy_that_core_lacks_stops_the_run(world, core):
    with pytest.raises(PolicyError, match="answered 404"):
        await told(world, world.bridge(CorePolicy("missing", tools=["*"], send=[]), **core.options), REFUND)
    assert (world.ran, world.statuses()) == ([], ["denied"])


def test_a_bad_core_policy_is_named(world):
    with pytest.raises(PolicyError, match="needs LoopGrid Core"):
        world.bridge(REFUNDS)
    with pytest.raises(PolicyError, match="send must be a list"):
        CorePolicy("refund-policy", tools=["refund"], send="amount")


async def test_a_key_that_can_only_ingest_is_enough_to_run_tools(world, stand_in):
    stand_in.needs_key, stand_in.keys = True, {stand_in.key: {"ingest"}}
    assert await told(world, world.bridge(**stand_in.options), REFUND) == ["refunded 25.0"]
    assert_core_agrees(world, stand_in)


def test_a_subclass_of_the_sdks_client_keeps_its_own_transport(world, stand_in):
    class Counting(LoopGrid):
        sent = 0

        def _request(self, *arguments, **options):
            self.sent += 1
            return super()._request(*arguments, **options)

    client = Counting(stand_in.url, stand_in.key)
    declare(world.bridge(None, client=client))
    assert (client.sent, len(stand_in.ledger)) == (len(stand_in.requests), 2)
