"""The `spanseal.*` metrics, and the log record of each verdict."""

import asyncio
import logging
import re
import threading
from contextlib import suppress

import pytest
from agent_framework import UserInputRequiredException
from opentelemetry import trace

from spanseal import Bridge, Denied, LedgerUnavailable, PolicyError
from spanseal.policy import live
from spanseal.testing import call
from spanseal.tracing import metrics, reporting

from support.core import stand_in
from support.faults import locked
from support.meters import Meters
from support.proxy import Proxy
from support.service import Served
from support.traces import approved_refund, support_chat
from support.waiting import until
from support.world import POLICY, ROOT, run_program

__all__ = ["stand_in"]  # A fixture.

TOOL, VERDICT, RULE, STATUS = "gen_ai.tool.name", "loopgrid.verdict", "spanseal.rule_id", "spanseal.status"
ALLOWED, ASKED, BLOCKED = "auto_allowed", "human_approval_required", "blocked"
PAGE = ROOT / "docs" / "monitoring.md"


@pytest.fixture
def meters(monkeypatch):
    return Meters(monkeypatch)


@pytest.fixture
def records(caplog):
    caplog.set_level(logging.INFO, "spanseal")

    def read():
        reporting.flush()
        return [record for record in caplog.records if record.name == "spanseal" and record.levelname == "INFO"]

    return read


def attempt(bridge, tool, **arguments):
    with suppress(Denied), bridge.authorize(tool, arguments):
        return True


async def test_each_call_is_counted_once_by_how_it_ended(any_world, meters):
    await support_chat(any_world)
    await approved_refund(any_world)
    bridge = any_world.bridge(traced=False)
    with pytest.raises(KeyError), bridge.authorize("get_order"):
        raise KeyError
    await any_world.agent(bridge, call("refund", order=1, amount=900)).run("Go")
    waiting = any_world.decisions()[-1].decision_id
    assert meters.by("calls", STATUS) == {"executed": 2, "denied": 1, "failed": 1}
    bridge.record_human_review(waiting, reviewer="user:dana", approved=False)

    assert meters.by("calls", TOOL, VERDICT, RULE, STATUS) == {
        ("refund", ALLOWED, "small-refund", "executed"): 1,
        ("delete_order", BLOCKED, "no-deleting", "denied"): 1,
        ("refund", ASKED, "large-refund", "executed"): 1,
        ("refund", ASKED, "large-refund", "rejected"): 1,
        ("get_order", ALLOWED, "look-ups", "failed"): 1,
    }
    assert meters.by("verdicts", VERDICT) == {ALLOWED: 2, BLOCKED: 1, ASKED: 2}
    assert meters.by("authorize.duration", "error.type") == {None: 6}
    assert "user:" not in str(meters.points())


def test_a_call_that_pauses_its_run_is_not_counted_as_unknown(world, meters):
    with suppress(UserInputRequiredException), world.bridge(traced=False).authorize("get_order"):
        raise UserInputRequiredException([])
    assert (world.statuses(), meters.by("calls", STATUS)) == (["paused"], {"paused": 1})


async def test_observed_ungoverned_and_refused_calls_are_told_apart(world, meters):
    attempt(world.bridge(mode="observe", traced=False), "delete_order")
    await approved_refund(world, resumed_for="user:mallory")
    await world.agent(None, call("get_order", order=1), "Done.").run("Go")
    world.flush()

    assert meters.by("calls", TOOL, VERDICT, "spanseal.would_have", STATUS) == {
        ("delete_order", None, BLOCKED, "executed"): 1,
        ("get_order", None, None, "ungoverned"): 1,
    }
    assert meters.by("incidents", "spanseal.incident") == {"subject_changed": 1}


async def test_a_batch_that_is_redone_counts_once_and_a_failed_one_not_at_all(world, meters):
    bridge = world.bridge(lock_timeout=0.05)

    async def one():
        async with bridge.authorize("get_order"):
            pass

    async def spoiler():
        with suppress(LedgerUnavailable):
            await bridge._embedded.writer.commit(lambda tx: 1 / 0)

    await asyncio.gather(*(step() for _ in range(20) for step in (one, spoiler)))
    with locked(world):
        with pytest.raises(LedgerUnavailable, match="locked"):
            await one()
        assert meters.by("authorize.duration", "error.type") == {None: 20, "LedgerUnavailable": 1}
        assert set(meters.by("commit.duration", "error.type")) == {None, "LedgerUnavailable"}

    assert (meters.total("verdicts"), meters.total("calls"), len(world.decisions())) == (20, 20, 20)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_commit_whose_reply_is_lost_counts_once(make_world, postgres_server, meters, when):
    world, cuts = make_world(postgres_server.new_database()), [when]
    with Proxy(postgres_server.port) as proxy:
        ledger = world.ledger.replace(f":{postgres_server.port}/", f":{proxy.port}/")
        with Bridge(world.policy(POLICY), ledger, keys=world.keys) as bridge:
            assert bridge.health(60)
            proxy.cut = lambda request: cuts.pop() if cuts and b"COMMIT\0" in request else None
            assert attempt(bridge, "get_order")
    assert (cuts, meters.total("verdicts"), meters.total("calls")) == ([], 1, 1)


def test_cores_backlog_is_what_it_has_not_taken(world, meters, stand_in):
    fault = stand_in.fail(500, "tool_executed")
    assert attempt(world.bridge(**stand_in.options), "get_order")
    until(lambda: fault.hits and meters.total("core.backlog") == 1)
    fault.end()
    until(lambda: meters.total("core.backlog") == 0)


def test_a_policy_that_fails_is_a_failure_and_a_denial_is_not(world, meters):
    class Broken:
        def decide(self, call):
            raise OSError

    attempt(world.bridge(), "delete_order")
    with pytest.raises(PolicyError):
        attempt(world.bridge(Broken()), "get_order")
    assert meters.by("authorize.duration", "error.type") == {None: 1, "PolicyError": 1}


def test_invented_names_are_bounded_and_denied_ones_crowd_out_no_real_tool(world, meters, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_NAMES", 3)
    monkeypatch.setattr(metrics, "MAX_DENIED_NAMES", 2)
    bridge = world.bridge()
    for tool in ("a", "b", "c", "d", "refund", "get_1", "get_2", "get_3", "a"):
        attempt(bridge, tool, amount=1)
    attempt(bridge, "refund")
    assert meters.by("calls", TOOL) == {"a": 2, "b": 1, "refund": 2, "get_1": 1, "get_2": 1, "_OTHER": 3}


async def test_gauges_show_the_ledger_and_the_bridge_as_they_are(any_world, meters, monkeypatch, skip_ahead):
    monkeypatch.setattr(live, "STEADY_SECONDS", 0)
    world, bridge = any_world, any_world.bridge(reload=True, workspace_id="eu")
    path, broken = world.folder / "policy.yaml", world.folder / "broken.yaml"
    world.bridge(path, workspace_id="eu", traced=False), world.bridge(path, workspace_id="us", traced=False)
    for _ in range(2):
        await world.agent(bridge, call("refund", order=1, amount=900)).run("Go")
    world.cli("halt", "--tool", "x", "--reason", "Test.")
    skip_ahead(minutes=10)
    broken.write_text("rules: 7")
    broken.replace(path)  # A write in place empties the file first, which could count as a failure too.
    until(lambda: bridge.health().warnings)

    def gauge(name):
        return meters.by(name, "loopgrid.workspace_id")

    assert gauge("approvals.waiting") == {"eu": 2, "us": 0}
    assert 540 < gauge("approvals.oldest_age")["eu"] < 660
    assert gauge("policy.failed_reloads") == gauge("policy.stale_files") == {"eu": 1, "us": 0}
    assert (gauge("halts.active"), gauge("core.backlog")) == ({"eu": 1, "us": 1}, {"eu": 0, "us": 0})
    assert set(meters.points()) | {"spanseal.calls", "spanseal.incidents", "spanseal.request.duration"} == set(
        re.findall(r"^\| `(spanseal\.[\w.]+)` \| (?:Counter|Histogram|Gauge)", PAGE.read_text(), re.MULTILINE)
    )
    world.policy(POLICY)
    until(lambda: gauge("policy.stale_files")["eu"] == 0)
    world.close()
    assert gauge("approvals.waiting") == gauge("queue.size") == {}


def test_the_gate_service_times_each_request_under_its_client(world, meters):
    served = Served(world)
    served.post(served.credential("bot"), "flush"), served.post("spanseal_unknown", "flush")
    until(lambda: meters.by("request.duration", "http.response.status_code") == {200: 1, 401: 1})
    assert meters.by("request.duration", "spanseal.client")["bot"] == 1


def test_the_queue_is_seen_while_the_ledger_is_locked(world, meters):
    bridge = world.bridge(lock_timeout=0.05)
    with locked(world):
        for _ in range(3):
            bridge._embedded.writer.post(lambda tx: None)
        until(lambda: meters.total("queue.size") == 3)
    until(lambda: meters.total("queue.size") == 0)


async def test_each_verdict_is_one_record_with_fields_and_its_trace(world, records, caplog, monkeypatch):
    traces = []
    noting = [lambda _: traces.append(trace.get_current_span().get_span_context().trace_id) or True]
    monkeypatch.setattr(caplog.handler, "filters", noting)
    allowed, denied = await support_chat(world)
    asked = await approved_refund(world, resumed_for="user:mallory")
    attempt(world.bridge(mode="observe"), "delete\n\x1b", card="SECRET")
    observed = world.decisions()[-1]

    assert [record.getMessage() for record in records()] == [
        f"refund was allowed by small-refund ({allowed.decision_id}).",
        f"delete_order was denied by no-deleting ({denied.decision_id}).",
        f"refund was held for approval by large-refund ({asked.decision_id}).",
        f"refund had the incident subject_changed ({asked.decision_id}).",
        f"delete\\n\\x1b would have been denied by default ({observed.decision_id}).",
    ]
    assert {key: value for key, value in vars(records()[1]).items() if "." in key} == {
        TOOL: "delete_order",
        VERDICT: BLOCKED,
        RULE: "no-deleting",
        "gen_ai.agent.name": "support",
        "loopgrid.decision_id": denied.decision_id,
        "loopgrid.workspace_id": "default",
        "spanseal.trace_id": denied.trace_id,
    }
    assert int(denied.trace_id, 16) in traces
    assert not re.search("SECRET|user:", str([vars(record) for record in records()]))


@pytest.mark.parametrize("fault", ["hangs", "raises"])
def test_telemetry_that_fails_stops_no_call(world, meters, records, caplog, monkeypatch, fault):
    back, reached = threading.Event(), threading.Event()

    def fail(*_):
        reached.set()
        if fault == "raises":
            raise OSError
        return back.wait()

    monkeypatch.setattr(caplog.handler, "filters", [fail])
    monkeypatch.setattr(reporting.instruments, "count", fail)
    monkeypatch.setattr(reporting, "MAX_QUEUED_REPORTS", 5)
    bridge = world.bridge()
    try:
        assert [attempt(bridge, "get_order") for _ in range(10)] == [True] * 10
        assert (reached.wait(30), bridge.health().ok) == (True, True)
    finally:
        back.set()
        reporting.flush()


def test_a_handler_that_raises_at_an_outage_does_not_end_the_writer(world, caplog, monkeypatch):
    monkeypatch.setattr(caplog.handler, "filters", [lambda _: 1 / 0])
    bridge = world.bridge(lock_timeout=0.05)
    with locked(world):
        assert "locked" in bridge.health(10).problems[0]
    assert attempt(bridge, "get_order")


def test_without_a_provider_or_a_handler_no_thread_starts(world):
    program = """
import threading, spanseal
with spanseal.Bridge("policy.yaml") as bridge, bridge.authorize("get_order"):
    print(*sorted(thread.name for thread in threading.enumerate()))
"""
    world.policy(POLICY)
    threads = run_program("-c", program, cwd=world.folder).stdout
    assert ("spanseal-writer" in threads, "spanseal-reporting" in threads) == (True, False)


def test_a_global_provider_that_wraps_the_sdks_gets_the_counts(world):
    program = """
import spanseal
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

reader = InMemoryMetricReader()

class Wrapping(metrics.MeterProvider):
    get_meter = MeterProvider([reader]).get_meter

metrics.set_meter_provider(Wrapping())
with spanseal.Bridge("policy.yaml") as bridge, bridge.authorize("get_order"):
    pass
print(reader.get_metrics_data())
"""
    world.policy(POLICY)
    assert "spanseal.calls" in run_program("-c", program, cwd=world.folder).stdout
