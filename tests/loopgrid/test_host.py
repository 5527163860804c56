"""Decisions that the host creates, on the embedded ledger and on LoopGrid Core alike."""

import asyncio
import inspect
import io
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from agent_framework import Agent, MiddlewareFailure

from spanseal import Bridge, Denied
from spanseal.testing import ScriptedClient, call

from support.core import assert_core_agrees, assert_core_bundle_verifies, core, declare, either, stand_in
from support.recordings import exchanges, route
from support.world import POLICY, ROOT, run_program

__all__ = ["core", "either", "stand_in"]  # Fixtures.

REFUND = call("refund", order=7, amount=25)
RAN = ("refund", 7, 25.0, "USD")
ASKS = "human_approval_required"


@pytest.fixture
def start(world, either):
    """Starts a bridge. With Core, the test ends by checking that Core has what the ledger has."""
    yield lambda policy=None, **options: world.bridge(policy, **(either.options if either else {}), **options)
    if either and world.bridges and world.decisions(kind=None):  # A test that skipped made no ledger.
        assert_core_agrees(world, either)


async def attempt(world, bridge, decision_id, proposed=REFUND, **options):
    with bridge.decision_context(decision_id):
        await world.agent(bridge, proposed, "Done.", **options).run("Go")


def incidents(world, decision_id):
    return [payload["code"] for payload in world.payloads(decision_id, "incident_flagged")]


def bare(method):
    """A signature without its annotations."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


@pytest.mark.parametrize(
    ("name", "signature"),
    {
        "start_decision": "(*, decision_type, agent, authority, model, context, proposed_action, policy=None, "
        "metadata=None, privacy_mode='redacted', idempotency_key=None, max_tool_calls=1)",
        "record_policy": "(decision_id, policy)",
        "decision_context": "(decision_id)",
        "record_human_review": "(decision_id, *, reviewer, approved, reason='')",
        "record_outcome": "(decision_id, outcome, *, observer='application')",
        "get_decision": "(decision_id)",
        "export_evidence": "(decision_id, include_payloads=True)",
    }.items(),
)
def test_a_method_takes_the_arguments_of_loopgrid_microsoft_agent_0_1_0(name, signature):
    assert bare(getattr(Bridge, name)) == signature


async def test_results_have_the_shapes_that_core_was_recorded_giving(world, start):
    recorded = {route(each): each["response"]["json"] for each in exchanges("auto_allowed_redacted")}
    bridge = start()
    created = declare(bridge, verdict=None)
    decision_id = created["decision_id"]
    events = [created["event"], bridge.record_policy(decision_id, {"policy_id": "p", "version": "1", "decision": ASKS})]
    events.append(bridge.record_human_review(decision_id, reviewer="user:dana", approved=True))
    await attempt(world, bridge, decision_id)
    events.append(bridge.record_outcome(decision_id, {"status": "succeeded"}))
    shown = bridge.get_decision(decision_id)

    assert (created.keys(), created["idempotent_replay"]) == (recorded["create"].keys(), None)
    for event in (*events, *shown["events"]):
        assert (event.keys(), event["proof"].keys()) == (recorded["append"].keys(), recorded["append"]["proof"].keys())
    for part in ("summary", "coverage", "verification"):
        assert recorded["get"][part].keys() - shown[part].keys() == set()
    assert (shown["coverage"]["complete"], shown["verification"]["valid"]) == (True, True)


@pytest.mark.parametrize(
    ("scenario", "verdict", "approved", "outcome"),
    [
        ("auto_allowed_redacted", "auto_allowed", None, True),
        ("approval_via_event", ASKS, True, True),
        ("rejected", ASKS, False, False),
        ("blocked", "blocked", None, True),
    ],
)
async def test_lifecycle_and_coverage_end_as_recorded(world, start, either, scenario, verdict, approved, outcome):
    recorded = [each["response"]["json"] for each in exchanges(scenario) if route(each) == "get"][-1]
    bridge = start(on_deny="tell_model")
    decision_id = declare(bridge, verdict)["decision_id"]
    if approved is not None:
        bridge.record_human_review(decision_id, reviewer="user:dana", approved=approved)
    await attempt(world, bridge, decision_id)
    if outcome:
        bridge.record_outcome(decision_id, {"status": "succeeded"})

    for source in (bridge, either.sdk) if either else (bridge,):
        shown = source.get_decision(decision_id)
        assert shown["summary"]["lifecycle"] == recorded["summary"]["lifecycle"]
        assert shown["coverage"] == recorded["coverage"]


async def test_model_calls_join_the_decision_and_no_outcome_is_made_up(world, start, run):
    bridge, seen = start(), []

    def refund(order: int, amount: float) -> str:
        seen.append(bridge.current_decision_id)
        return "refunded"

    decision_id = declare(bridge)["decision_id"]
    with bridge.decision_context(decision_id) as entered:
        seen.append(entered.current_decision_id)
        await run(world.agent(bridge, REFUND, "Done.", tools=[refund]))

    assert (seen, bridge.current_decision_id) == ([decision_id] * 2, None)
    (entry,) = world.decisions(kind=None)
    assert world.types(entry) == [
        *("decision_created", "policy_evaluated", "model_completed"),
        *("tool_requested", "tool_executed", "model_completed"),
    ]
    assert all(payload["reply_commitment"] for payload in world.payloads(entry, "model_completed"))
    assert {span.attributes["loopgrid.decision_id"] for span in world.spans()} == {decision_id}
    assert bridge.get_decision(decision_id)["summary"]["lifecycle"]["state"] == "awaiting_outcome"


async def test_the_two_middlewares_of_the_old_package_are_enough(world, start):
    bridge = start(traced=False)
    decision_id, middleware = declare(bridge)["decision_id"], bridge.middleware[1:]
    with bridge.decision_context(decision_id):
        await Agent(client=ScriptedClient([REFUND, "Done."]), tools=world.tools, middleware=middleware).run("Go")

    assert (world.ran, world.statuses(kind=None)) == ([RAN], ["executed"])
    assert world.types(decision_id).count("model_completed") == 2


@pytest.mark.parametrize(
    ("declared", "proposed"), [({"amount": 25.0}, {"amount": 25}), ({"currency": "USD"}, {}), ({}, {"currency": "USD"})]
)
async def test_equal_numbers_and_defaults_match(world, start, declared, proposed):
    bridge, common = start(), {"order": 7, "amount": 25}
    decision_id = declare(bridge, arguments=common | declared)["decision_id"]
    await attempt(world, bridge, decision_id, call("refund", **common | proposed))
    assert world.ran == [RAN]


async def test_another_call_is_refused_on_the_record_and_leaves_the_decision_usable(world, start):
    bridge = start()
    decision_id = declare(bridge)["decision_id"]
    others = [call("refund", order=7, amount=26), call("refund", order=7, amount=25, currency="EUR")]
    for other in (*others, call("delete_order", order=7)):
        with pytest.raises(Denied, match="differ from those in the decision") as caught:
            await attempt(world, bridge, decision_id, other)
        assert isinstance(caught.value, MiddlewareFailure)
    await attempt(world, bridge, decision_id)

    assert (world.ran, incidents(world, decision_id)) == ([RAN], ["call_changed"] * 3)


@pytest.mark.parametrize(
    ("verdict", "approved", "code"),
    [(None, None, "no_verdict"), ("blocked", None, "policy"), (ASKS, None, "not_reviewed"), (ASKS, False, "rejected")],
)
async def test_a_call_without_the_hosts_yes_is_refused_on_the_record(world, start, verdict, approved, code):
    bridge = start("default: allow")
    decision_id = declare(bridge, verdict)["decision_id"]
    if approved is not None:
        bridge.record_human_review(decision_id, reviewer="user:dana", approved=approved)
    with pytest.raises(Denied):
        await attempt(world, bridge, decision_id)

    assert (world.ran, incidents(world, decision_id)) == ([], [code])


@pytest.mark.parametrize(("policy", "code"), [("default: deny", "policy"), ("default: ask", "approval_missing")])
async def test_the_bridges_policy_must_allow_it_too(world, start, policy, code):
    bridge = start(policy)
    decision_id = declare(bridge)["decision_id"]
    with pytest.raises(Denied):
        await attempt(world, bridge, decision_id)
    assert (world.ran, incidents(world, decision_id)) == ([], [code])

    await attempt(world, start(POLICY, traced=False), decision_id)
    assert world.ran == [RAN]


async def test_the_binding_the_review_and_the_count_survive_a_restart(world, start):
    first = start(traced=False)
    decision_id = declare(first, ASKS, max_tool_calls=2)["decision_id"]
    first.record_human_review(decision_id, reviewer="user:dana", approved=True)
    await attempt(world, first, decision_id)
    first.close()
    world.bridges.remove(first)

    second = start()
    with pytest.raises(Denied, match="differ"):
        await attempt(world, second, decision_id, call("refund", order=7, amount=2500))
    await attempt(world, second, decision_id)
    with pytest.raises(Denied, match="used up"):
        await attempt(world, second, decision_id)
    assert world.ran == [RAN] * 2


async def test_runs_that_race_for_three_calls_make_three(world, start):
    bridge = start(on_deny="tell_model")
    decision_id = declare(bridge, max_tool_calls=3)["decision_id"]
    await asyncio.gather(*(attempt(world, bridge, decision_id) for _ in range(5)))

    assert (world.ran, incidents(world, decision_id)) == ([RAN] * 3, ["already_used"] * 2)


async def test_a_failed_tool_leaves_its_errors_type_and_takes_an_outcome(world, start):
    def refund(order: int, amount: float) -> str:
        raise TimeoutError("card 4111-1111")

    bridge = start()
    decision_id = declare(bridge)["decision_id"]
    await attempt(world, bridge, decision_id, tools=[refund])
    bridge.record_outcome(decision_id, {"status": "failed"})

    (result,) = world.payloads(decision_id, "tool_result")
    assert (result["status"], result["error_type"]) == ("failed", "TimeoutError")
    assert b"4111-1111" not in world.stored_bytes()


@pytest.mark.parametrize("privacy_mode", ["redacted", "full", "proof_only"])
async def test_declared_arguments_are_kept_as_a_commitment_in_every_mode(world, start, either, privacy_mode):
    bridge, arguments = start(), {"order": 7, "amount": 25, "currency": "zorkmid"}
    decision_id = declare(bridge, arguments=arguments, privacy_mode=privacy_mode)["decision_id"]
    await attempt(world, bridge, decision_id, call("refund", **arguments))
    bridge.record_outcome(decision_id, {"receipt": "R-5521"})
    shown = json.dumps([bridge.get_decision(decision_id), either and either.events(decision_id)])

    assert world.ran == [("refund", 7, 25.0, "zorkmid")]
    assert ("zorkmid" in shown, b"zorkmid" in world.stored_bytes()) == (False, False)
    assert ("T-1" in shown, "R-5521" in shown) == (privacy_mode != "proof_only",) * 2
    assert bridge.get_decision(decision_id)["coverage"]["complete"]
    world.assert_bundles_verify()
    if either:
        assert_core_bundle_verifies(world, either, decision_id)


def test_one_idempotency_key_makes_one_decision_and_is_bound_to_its_call(world, start):
    bridges = [start(), start(traced=False)]
    with ThreadPoolExecutor(8) as threads:
        made = list(threads.map(lambda bridge: declare(bridge, idempotency_key="order-7"), bridges * 4))

    (entry,) = world.decisions()
    assert {each["decision_id"] for each in made} == {entry.decision_id}
    assert sorted(bool(each["idempotent_replay"]) for each in made) == [False, *[True] * 7]
    with pytest.raises(ValueError, match="already bound to a different call"):
        declare(bridges[0], arguments={"order": 7, "amount": 2500}, idempotency_key="order-7")
    with pytest.raises(ValueError, match="already has a verdict"):
        declare(bridges[0], "blocked", idempotency_key="order-7")
    assert world.types(entry) == ["decision_created", "policy_evaluated"]


async def test_a_run_outside_a_decision_is_refused_unless_no_scope_is_required(world, start):
    bridge = start()
    with pytest.raises(MiddlewareFailure, match="decision_context"):
        await world.agent(bridge, REFUND, "Done.").run("Go")
    assert (world.ran, bridge.require_scope) == ([], True)

    await world.agent(start(require_scope=False), REFUND, "Done.").run("Go")
    assert (world.ran, world.statuses()) == ([RAN], ["ungoverned"])


async def test_a_decision_that_the_policy_made_takes_an_outcome(world, start):
    bridge = start(POLICY)
    await world.agent(bridge, REFUND, "Done.").run("Go")
    (entry,) = world.decisions()
    event = bridge.record_outcome(entry.decision_id, {"status": "succeeded"}, observer="bank")

    assert (event["actor"], event["payload"]) == ({"type": "system", "id": "bank"}, {"status": "succeeded"})
    assert bridge.get_decision(entry.decision_id)["summary"]["lifecycle"]["state"] == "evidence_complete"
    with pytest.raises(ValueError, match="not made with start_decision"), bridge.decision_context(entry.decision_id):
        pass


async def test_a_call_that_is_still_running_takes_no_outcome(world, start):
    bridge = start()
    decision_id = declare(bridge)["decision_id"]

    def refund(order: int, amount: float) -> str:
        with pytest.raises(ValueError, match="still running"):
            bridge.record_outcome(decision_id, {"status": "succeeded"})
        return "refunded"

    await attempt(world, bridge, decision_id, tools=[refund])
    bridge.record_outcome(decision_id, {"status": "succeeded"})

    assert (world.statuses(), world.payloads(decision_id, "tool_result")) == (["executed"], [])


def test_a_decision_that_a_crash_left_started_takes_an_outcome(world, start, either):
    options = json.dumps(either.options if either else {})
    program = ROOT / "tests" / "programs" / "core_worker.py"
    result = run_program(program, world.policy(POLICY), options, "crash", cwd=world.folder, env=world.environment())
    (entry,) = world.decisions()
    assert (result.returncode, entry.status) == (9, "started")

    start().record_outcome(entry.decision_id, {"status": "succeeded"})

    assert (world.statuses(), world.types(entry)[-2:]) == (["unknown"], ["tool_result", "outcome_observed"])
    world.assert_verifies()


def test_export_evidence_gives_the_bundle_of_the_ledger_of_record(world, start, either):
    bridge = start()
    decision_id = declare(bridge)["decision_id"]
    key = zipfile.ZipFile(io.BytesIO(bridge.export_evidence(decision_id))).read("public-key.pem")

    assert (key == (world.keys / "public-key.pem").read_bytes()) == (either is None)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"agent": {"id": 7}}, "agent.id is required, as a string"),  # It would break Core's chain for good.
        ({"agent": {"id": None}}, "agent.id is required"),
        ({"verdict": "deny"}, "policy.decision must be"),  # Core would let a tool run under it.
        ({"verdict": "manual_review_required"}, "policy.decision must be"),
        ({"policy": {"decision": "blocked"}}, "policy_id and version"),
        ({"authority": {}}, "authority is required"),
        ({"model": None}, "model is required"),
        ({"context": {"score": float("nan")}}, "context must be an object of JSON values"),
        ({"metadata": {"note": "\ud800"}}, "metadata must be an object of JSON values"),
        ({"proposed_action": {"tool": "refund"}}, "arguments must be a mapping"),
        ({"max_tool_calls": True}, "positive integer"),
        ({"privacy_mode": "none"}, "privacy_mode must be"),
    ],
)
def test_a_bad_declaration_is_named_and_written_nowhere(world, stand_in, changes, cause):
    with pytest.raises(ValueError, match=cause):
        declare(world.bridge(None, **stand_in.options), **changes)
    assert (world.decisions(), stand_in.requests) == ([], [])


def test_an_event_out_of_turn_is_named_and_written_nowhere(world, start):
    bridge = start()
    decision_id = declare(bridge)["decision_id"]
    for cause, record in {
        "did not run": lambda: bridge.record_outcome(decision_id, {"status": "succeeded"}),
        "outcome is required": lambda: bridge.record_outcome(decision_id, {}),
        "expected only after": lambda: bridge.record_human_review(decision_id, reviewer="dana", approved=True),
        "has no decision dec_0": lambda: bridge.get_decision("dec_0"),
    }.items():
        with pytest.raises(ValueError, match=cause):
            record()
    assert world.types(decision_id) == ["decision_created", "policy_evaluated"]
