"""`on_ask="defer"`: asking now, and running when the same call is made again."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import pytest
from opentelemetry import trace

from spanseal import Denied, Pending
from spanseal.errors import BadInput
from spanseal.evidence.attributes import DECISION_ID, STILL_WAITING, VERDICT

from support.traces import as_jaeger, trace_id, verify_spans
from support.world import POLICY


def attempt(bridge, subject="user:alice", agent="support", conversation="ticket-1", amount=250):
    """The denial, or None if it ran."""
    try:
        with (
            bridge.acting_for(subject),
            bridge.run(agent, conversation),
            bridge.authorize("refund", {"amount": amount}, on_ask="defer"),
        ):
            return None
    except Denied as denial:
        return denial


def answer(world, how, pending):
    assert (
        world.cli("approvals", how, pending.decision_id, "--reviewer", "user:dana", "--reason", "Because.").exit_code
        == 0
    )


def test_the_same_call_waits_under_one_decision_and_runs_once_in_any_worker(any_world):
    world, (one, other) = any_world, (any_world.bridge(viewer_url="https://evidence.example") for _ in range(2))
    first, again = attempt(one), attempt(other)
    assert (type(first), again.decision_id) == (Pending, first.decision_id)
    assert f"https://evidence.example/approvals/{first.decision_id}" in str(first)
    assert (world.types(first.decision_id), len(one.approvals.pending())) == (
        ["decision_created", "policy_evaluated"],
        1,
    )

    answer(world, "approve", first)
    assert attempt(other) is None
    assert attempt(one).decision_id != first.decision_id
    assert world.statuses() == ["executed", "pending"]
    world.assert_verifies()


@pytest.mark.parametrize(
    "other", [{"subject": "user:bob"}, {"agent": "billing"}, {"conversation": "ticket-2"}, {"amount": 251}], ids=str
)
def test_another_call_gets_nothing_of_an_approval(world, other):
    bridge = world.bridge()
    answer(world, "approve", first := attempt(bridge))
    assert (type(second := attempt(bridge, **other)), second.decision_id == first.decision_id) == (Pending, False)
    assert attempt(bridge) is None


def test_a_tool_whose_definition_has_changed_is_another_call(world):
    def refund(amount: int):
        world.ran.append(amount)

    bridge = world.bridge()
    before = bridge.guard(on_ask="defer", on_deny=lambda denial: denial)(refund)
    refund.__doc__ = "Also closes the account."
    after = bridge.guard(on_ask="defer", on_deny=lambda denial: denial)(refund)
    answer(world, "approve", before(250))
    assert (type(after(250)), before(250), world.ran) == (Pending, None, [250])


@pytest.mark.parametrize("answers", [["reject"], ["approve", "revoke"]], ids="-".join)
def test_a_rejection_stands_until_the_request_expires(world, skip_ahead, answers):
    bridge = world.bridge()
    first = attempt(bridge)
    for how in answers:
        answer(world, how, first)
    refused = attempt(bridge)
    assert (type(refused), refused.decision_id, "Because." in str(refused)) == (Denied, first.decision_id, True)
    skip_ahead(hours=25)
    assert (type(anew := attempt(bridge)), anew.decision_id == first.decision_id) == (Pending, False)


def test_an_approved_call_is_judged_again(world):
    answer(world, "approve", attempt(bridge := world.bridge()))
    halt = world.cli_json("halt", "--reason", "Fraud.")["decision_id"]
    assert attempt(bridge).rule_id == "halt"
    world.cli("halt", "--lift", halt)
    assert attempt(world.bridge(POLICY + "  - {id: closed, tools: [refund], effect: deny}\n")).rule_id == "closed"


def test_calls_that_race_share_one_request_and_one_approval(any_world):
    bridges = [any_world.bridge() for _ in range(2)] * 3
    with ThreadPoolExecutor(6) as pool:
        asked = list(pool.map(attempt, bridges))
        assert len({each.decision_id for each in asked}) == 1
        answer(any_world, "approve", asked[0])
        assert list(pool.map(attempt, bridges)).count(None) == 1
    assert any_world.statuses() == ["executed", "pending"]


async def test_calls_that_are_written_together_share_one_request(any_world):
    @(bridge := any_world.bridge()).guard(on_ask="defer")
    async def refund(amount): ...

    with bridge.acting_for("user:alice"):
        asked = await asyncio.gather(*(refund(250) for _ in range(20)), return_exceptions=True)
    assert (len({each.decision_id for each in asked}), any_world.statuses()) == (1, ["pending"])


def test_an_erasure_leaves_no_digest_of_the_call(any_world):
    attempt(any_world.bridge())
    assert any_world.cli("erase", "--subject", "user:alice").exit_code == 0
    assert any_world.sql("SELECT request FROM approvals") == [(None,)]


@pytest.mark.parametrize("options", [{"on_ask": "later"}, {"on_ask": "defer", "ask_timeout": 5}], ids=str)
def test_a_slip_in_the_options_is_named(world, options):
    with pytest.raises(BadInput, match="on_ask"):
        world.bridge().guard(**options)


def traced_attempt(bridge, around="step", amount=250):
    span = trace.get_tracer("library").start_as_current_span(around)
    with suppress(Pending), span, bridge.authorize("refund", {"amount": amount}, on_ask="defer"):
        pass


@pytest.mark.parametrize("traced", [True, False], ids=["with the processor", "without"])
@pytest.mark.parametrize("around", ["step", "execute_tool refund", "tools/call refund"])
@pytest.mark.parametrize("in_one_trace", [True, False])
def test_the_trace_of_a_call_that_still_waits_verifies(world, traced, around, in_one_trace):
    bridge = world.bridge(traced=traced)
    with trace.get_tracer("app").start_as_current_span("request") if in_one_trace else nullcontext():
        traced_attempt(bridge, around)
        traced_attempt(bridge, around)
        answer(world, "approve", world.decisions()[0])
        traced_attempt(bridge, around)

    (repeated,) = (span for span in world.spans() if STILL_WAITING in span.attributes)
    its_trace = as_jaeger(span for span in world.spans() if trace_id(span) == trace_id(repeated))
    assert world.statuses() == ["executed"]
    assert (verify_spans(world)[0], verify_spans(world, spans=its_trace)[0]) == (0, 0)


@pytest.mark.parametrize("change", ["no mark", "an allowed call", "another call's span"])
def test_only_a_call_that_asked_can_still_wait(world, change):
    bridge = world.bridge()
    for amount in (250, 250, 25):
        traced_attempt(bridge, amount=amount)
    spans = as_jaeger(world.spans())
    _, again, allowed = (span["tags"] for span in spans if VERDICT in span["tags"])
    if change == "no mark":
        del again[STILL_WAITING]
    else:
        altered, named = (again, allowed) if change == "an allowed call" else (allowed, again)
        stamp = named[DECISION_ID]
        altered.clear()
        altered |= {DECISION_ID: stamp, STILL_WAITING: True}
    assert (verify_spans(world)[0], verify_spans(world, spans=spans)[0]) == (0, 1)
