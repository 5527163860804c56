"""Writing through to a LoopGrid Core that fails: no tool runs unrecorded, and no event is doubled."""

import asyncio
import base64
import json
import logging
import time
import traceback

import pytest
from agent_framework import MiddlewareFailure
from loopgrid import LoopGrid

from spanseal import LedgerUnavailable, PolicyError
from spanseal.loopgrid import courier
from spanseal.loopgrid.policy import CorePolicy
from spanseal.testing import call

from support.core import API_KEY, assert_core_agrees, declare, eventually, stand_in, written_through
from support.world import ALLOW_ALL, ROOT, run_program, tool_results

__all__ = ["stand_in"]  # A fixture.

REFUND = call("refund", order=7, amount=25)
BEFORE_THE_TOOL = ("decision_created", "policy_evaluated", "tool_requested")
NOT_WAITED_FOR = ("model_completed", "tool_executed", "telemetry_ingested")
PASSING_FAULTS = (401, 429, 500, "slow", "lost")


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    for name in ("POLL_SECONDS", "FIRST_REST_SECONDS", "PACED_SECONDS_PER_EVENT"):
        monkeypatch.setattr(courier, name, 0.02)


def bridge_for(world, core, how=None, policy=ALLOW_ALL):
    """Only a fault that lasts until the deadline gets a short one."""
    return world.bridge(policy, client=core.client(timeout=0.9 if how in ("slow", 429) else 30))


async def refund(world, bridge, **options):
    """What the model was told."""
    agent = world.agent(bridge, REFUND, "Done.", **options)
    await agent.run("Go")
    return tool_results(agent.client)


def shut_down(world, bridge):
    bridge.close()
    world.bridges.remove(bridge)


def of_a_tool(event_type):
    return (lambda body: body.get("decision_type") == "tool_call") if event_type == "decision_created" else event_type


def refused(world):
    return [event["event_type"] for event in world.cli_json("sync")["refused"]]


@pytest.mark.parametrize("how", PASSING_FAULTS)
@pytest.mark.parametrize("write", BEFORE_THE_TOOL)
async def test_a_tool_does_not_run_without_cores_acknowledgement(world, stand_in, write, how):
    fault, bridge = stand_in.fail(how, of_a_tool(write)), bridge_for(world, stand_in, how)
    with pytest.raises(LedgerUnavailable, match="refund did not run, as Core has not acknowledged it") as caught:
        await refund(world, bridge)
    assert (isinstance(caught.value, MiddlewareFailure), world.ran, world.statuses()) == (True, [], ["skipped"])

    fault.end()
    assert_core_agrees(world, stand_in)
    assert (fault.hits > 0, stand_in.most_writing) == (True, 1)
    assert await refund(world, bridge) == ["refunded 25.0"]


@pytest.mark.parametrize("how", PASSING_FAULTS)
@pytest.mark.parametrize("write", NOT_WAITED_FOR)
async def test_an_event_after_the_tool_reaches_core_later_and_once(world, stand_in, write, how):
    faults = []

    def refund_and_break(order: int, amount: float) -> str:
        faults.append(stand_in.fail(how, write, times=1 if how == 429 else float("inf")))
        return "refunded"

    refund_and_break.__name__ = "refund"
    bridge = world.bridge(ALLOW_ALL, **stand_in.options)
    assert await refund(world, bridge, tools=[refund_and_break]) == ["refunded"]

    eventually(lambda: faults[0].hits)
    faults[0].end()
    assert_core_agrees(world, stand_in)


@pytest.mark.parametrize("how", [500, "down", "lost"])
async def test_one_failure_at_every_write_costs_no_call(world, stand_in, how):
    faults = [stand_in.fail(how, of_a_tool(write), times=1) for write in (*BEFORE_THE_TOOL, *NOT_WAITED_FOR)]

    assert await refund(world, bridge_for(world, stand_in)) == ["refunded 25.0"]
    assert_core_agrees(world, stand_in)
    assert ([fault.hits for fault in faults], world.sql("SELECT * FROM core_ids")) == ([1] * 6, [])


@pytest.mark.parametrize(
    ("write", "lost_with_it"),
    [
        ("decision_created", ["policy_evaluated", "incident_flagged"]),
        ("policy_evaluated", ["tool_requested", "incident_flagged"]),
        ("tool_requested", []),
    ],
)
async def test_a_409_stops_the_tool_and_is_reported(world, stand_in, write, lost_with_it):
    fault, bridge = stand_in.fail(409, of_a_tool(write)), bridge_for(world, stand_in)
    with pytest.raises(LedgerUnavailable, match=r"answered 409 \(injected\)"):
        await refund(world, bridge)
    eventually(lambda: not world.cli_json("sync")["due"])

    assert (world.ran, world.statuses(), refused(world)) == ([], ["skipped"], [write, *lost_with_it])
    fault.end()
    assert await refund(world, bridge) == ["refunded 25.0"]


@pytest.mark.parametrize("write", NOT_WAITED_FOR)
async def test_an_event_that_core_never_takes_is_reported_and_holds_up_nothing(world, stand_in, write, caplog):
    fault, bridge = stand_in.fail(409, write, times=1), bridge_for(world, stand_in)
    assert [await refund(world, bridge) for _ in range(2)] == [["refunded 25.0"]] * 2
    eventually(lambda: not world.cli_json("sync")["due"])

    assert (fault.hits, refused(world), "will not reach Core" in caplog.text) == (1, [write], True)
    assert len(stand_in.ledger) == sum(len(world.events(entry)) for entry in written_through(world)) - 1


async def test_a_decision_that_always_gets_500_holds_up_no_other(world, stand_in, caplog):
    bridge = bridge_for(world, stand_in)
    stuck = declare(bridge, "blocked")["decision_id"]
    stand_in.fail(500, "outcome_observed")
    bridge.record_outcome(stuck, {"status": "blocked"})
    assert await refund(world, bridge) == ["refunded 25.0"]

    eventually(lambda: world.sql("SELECT decision_id FROM outbox") == [(stuck,)])
    eventually(lambda: f"The events of {stuck} will be tried again" in caplog.text)
    assert "no tool runs" not in caplog.text


@pytest.mark.parametrize("how", PASSING_FAULTS)
@pytest.mark.parametrize("write", ["decision_created", "human_approved", "outcome_observed"])
async def test_the_hosts_writes_succeed_locally_and_reach_core_later(world, stand_in, write, how):
    bridge = bridge_for(world, stand_in, how, policy=None)
    fault = stand_in.fail(how, write, times=1 if how == 429 else float("inf"))
    decision_id = declare(bridge, "human_approval_required")["decision_id"]
    bridge.record_human_review(decision_id, reviewer="user:dana", approved=write != "outcome_observed")
    if write == "outcome_observed":
        bridge.record_outcome(decision_id, {"status": "rejected"})
    elif how != 429:
        with pytest.raises(LedgerUnavailable), bridge.decision_context(decision_id):
            await refund(world, bridge)
    assert (fault.hits > 0, world.ran) == (True, [])

    fault.end()
    assert_core_agrees(world, stand_in)
    if write != "outcome_observed":  # The outage has not spent the decision's one use.
        with bridge.decision_context(decision_id):
            assert await refund(world, bridge) == ["refunded 25.0"]


async def test_core_goes_down_after_the_tool_and_the_next_start_delivers(world, stand_in, run, caplog):
    def refund(order: int, amount: float) -> str:
        stand_in.fail("down")
        return "refunded"

    bridge = world.bridge(ALLOW_ALL, traced=False, **stand_in.options)
    agent = world.agent(bridge, REFUND, "Done.", tools=[refund])
    await run(agent)
    shut_down(world, bridge)
    (entry,) = world.decisions()
    assert (tool_results(agent.client), entry.status) == (["refunded"], "executed")
    assert (stand_in.types(entry.decision_id), "have not reached" in caplog.text) == (list(BEFORE_THE_TOOL), True)

    stand_in.faults[0].end()
    world.bridge(ALLOW_ALL, **stand_in.options)
    assert_core_agrees(world, stand_in)


async def test_a_delivery_that_a_crash_left_unmarked_is_not_doubled(world, stand_in):
    await refund(world, bridge_for(world, stand_in))
    assert_core_agrees(world, stand_in)
    sent = len(stand_in.requests)

    every_event = "SELECT e.seq, decision_id, workspace_id, NULL FROM events e JOIN decisions d ON d.seq = decision"
    world.sql(f"INSERT INTO outbox {every_event} WHERE kind <> ?", "policy")
    assert_core_agrees(world, stand_in)
    assert len(stand_in.requests) == sent + 8


async def test_an_event_that_was_edited_in_the_ledger_is_not_sent(world, stand_in):
    fault, bridge = stand_in.fail("down"), world.bridge(None, **stand_in.options)
    declare(bridge, "blocked")
    shut_down(world, bridge)
    world.sql("UPDATE events SET body = replace(body, 'blocked', 'auto_allowed')")
    fault.end()
    report = world.cli_json("sync", "--core", stand_in.url, env=stand_in.environment)

    assert (len(stand_in.ledger), "was altered" in report["refused"][0]["reason"]) == (1, True)


async def test_a_call_that_core_did_not_acknowledge_gives_its_budget_back(world, stand_in):
    bridge = bridge_for(world, stand_in, policy=ALLOW_ALL + "limits: [{id: once, per: workspace, window: 1h, max: 1}]")
    fault = stand_in.fail(401, "tool_requested")
    with pytest.raises(LedgerUnavailable):
        await refund(world, bridge)
    fault.end()
    assert await refund(world, bridge) == ["refunded 25.0"]


async def test_a_run_that_is_cancelled_while_it_waits_for_core_is_recorded_as_not_run(world, stand_in):
    fault = stand_in.fail("slow", "tool_requested")
    running = asyncio.create_task(refund(world, bridge_for(world, stand_in)))
    await asyncio.to_thread(eventually, lambda: fault.hits)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    fault.end()

    assert (world.ran, world.statuses()) == ([], ["skipped"])
    assert_core_agrees(world, stand_in)


async def test_runs_without_tools_do_not_wait_for_a_core_that_is_known_to_be_away(world, stand_in):
    down, bridge = stand_in.fail("down"), world.bridge(ALLOW_ALL, client=stand_in.client(timeout=600))
    await world.agent(bridge, "Hello.").run("Hi")
    hanging = stand_in.fail("slow")
    down.end()
    await asyncio.to_thread(eventually, lambda: hanging.hits)

    for _ in range(5):
        await world.agent(bridge, "Hello.").run("Hi")

    assert (hanging.hits, stand_in.ledger, world.statuses("run")) == (1, [], ["completed"] * 6)
    hanging.end()
    assert_core_agrees(world, stand_in)


async def test_a_denial_needs_no_core(world, stand_in):
    fault = stand_in.fail("down")
    (told,) = await refund(world, bridge_for(world, stand_in, policy="default: deny"))
    assert "was denied" in told
    fault.end()
    assert_core_agrees(world, stand_in)


async def test_retry_after_is_waited_out_within_the_deadline(world, stand_in):
    arrivals = []

    def is_the_request(body):
        arrivals.append((body.get("event_type"), time.monotonic()))
        return body.get("event_type") == "tool_requested"

    stand_in.fail(429, is_the_request, times=1, retry_after=2)
    assert await refund(world, bridge_for(world, stand_in)) == ["refunded 25.0"]

    refused_at = [kind for kind, _ in arrivals].index("tool_requested")
    assert arrivals[refused_at + 1][1] - arrivals[refused_at][1] >= 2


async def test_a_retry_after_past_the_deadline_refuses_calls_and_sends_nothing_more(world, stand_in):
    fault, bridge = stand_in.fail(429, "decision_created", retry_after=60), world.bridge(ALLOW_ALL, **stand_in.options)
    for _ in range(3):
        with pytest.raises(LedgerUnavailable, match=r"rate limit is reached for another \d+ s"):
            await refund(world, bridge)
    assert (fault.hits, world.ran) == (1, [])


async def test_connections_are_reused(world, stand_in):
    bridge = bridge_for(world, stand_in)
    for _ in range(5):
        await refund(world, bridge)
    assert_core_agrees(world, stand_in)
    # One for the calls, and one if the courier ever asked at the same moment.
    assert (len(stand_in.ledger), stand_in.connections <= 2) == (40, True)


@pytest.mark.parametrize("provider", ["sqlite", "postgresql"])
def test_processes_take_turns_unless_core_runs_on_postgresql(any_world, stand_in, provider):
    world, stand_in.provider, stand_in.write_seconds = any_world, provider, 0.01
    arguments = (world.policy(ALLOW_ALL), json.dumps(stand_in.options), "race")
    program = ROOT / "tests" / "programs" / "core_worker.py"
    result = run_program(program, *arguments, cwd=world.folder, env=world.environment())

    assert (result.returncode, world.statuses()) == (0, ["executed"] * 10), result.stderr
    assert (stand_in.most_writing == 1) == (provider == "sqlite")
    assert_core_agrees(world, stand_in)


async def test_the_stand_in_forks_under_parallel_writes_as_core_does(stand_in):
    stand_in.write_seconds = 0.5
    await asyncio.gather(*(asyncio.to_thread(stand_in.sdk.record_decision, decision_type="x") for _ in range(2)))
    assert not stand_in.is_intact()


@pytest.mark.parametrize("how", [401, 403, 409, 422, 500, "down"])
async def test_the_api_key_is_in_no_error_log_span_or_ledger(world, stand_in, how, caplog):
    """The stand-in's errors echo the request's headers."""
    caplog.set_level(logging.DEBUG)
    stand_in.fail(how, lambda body: body != {})
    policies, shown = (ALLOW_ALL, CorePolicy("refund-policy", tools=["refund"], send=["amount"])), []
    for policy in policies:
        with pytest.raises((LedgerUnavailable, PolicyError)) as caught:
            await refund(world, world.bridge(policy, traced=False, **stand_in.options))
        shown += traceback.format_exception(caught.value)
    shown.append(world.cli("sync", "--core", stand_in.url, env=stand_in.environment).output)
    shown += [caplog.text, *(span.to_json() for span in world.spans())]

    assert "LoopGrid Core at" in "".join(shown)
    assert API_KEY not in "".join(shown) + world.stored_bytes().decode("latin-1")


def test_a_password_in_cores_url_is_sent_but_not_logged(world, stand_in, caplog, monkeypatch):
    sent, serve = set(), stand_in.serve
    monkeypatch.setattr(stand_in, "serve", lambda *request: sent.add(request[2]["Authorization"]) or serve(*request))
    caplog.set_level(logging.DEBUG)
    declare(world.bridge(None, base_url=stand_in.url.replace("//", "//proxy:hunter2@"), api_key=API_KEY))

    assert sent == {"Basic " + base64.b64encode(b"proxy:hunter2").decode()}
    assert ("HTTP Request" in caplog.text, "hunter2" in caplog.text) == (True, False)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda url: {"api_key": API_KEY}, "Name LoopGrid Core's URL"),
        (lambda url: {"base_url": url.removeprefix("http://")}, "must look like"),
        (lambda url: {"base_url": f"{url}?key={API_KEY}"}, "must look like"),
        (lambda url: {"base_url": url, "api_key": f"{API_KEY}\nX: y"}, "not printable ASCII"),
        (lambda url: {"base_url": url, "workspace_id": "a/../b"}, "workspace_id is up to 64"),
        (lambda url: {"client": LoopGrid(url), "base_url": url}, "not both"),
        (lambda url: {"client": LoopGrid(url), "api_key": API_KEY}, "not both"),
        (lambda url: {"client": url}, "must be a loopgrid.LoopGrid"),
        (lambda url: {"client": LoopGrid(url), "workspace_id": "other"}, "differs from the client's"),
    ],
)
def test_a_bad_way_to_name_core_is_refused_before_any_request(world, stand_in, options, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        world.bridge(**options(stand_in.url))
    assert (API_KEY in str(caught.value), stand_in.connections) == (False, 0)
