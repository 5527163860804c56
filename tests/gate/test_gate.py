"""What the gate lets run, and what it records."""

import asyncio
import datetime
import logging
import threading
from decimal import Decimal

import pytest
from agent_framework import Content, FunctionTool, MiddlewareFailure, function_middleware, tool
from pydantic import BaseModel, SecretStr

from spanseal import Bridge, Denied, LedgerUnavailable, PolicyError, Ruling
from spanseal.testing import call

from support.world import ALLOW_ALL, POLICY, tool_results

GUESTS = POLICY + '  - {id: guests, tools: [refund], subjects: ["user:guest*"], effect: deny}\n'


async def test_an_allowed_call_runs_only_after_its_decision_is_stored(any_world, run):
    world = any_world
    bridge, seen = world.bridge(), []

    def refund(order: int, amount: float) -> str:
        with world.location.read() as records:
            seen.append(records.entry(bridge.current_decision_id).status)
        return "done"

    reply = await run(world.agent(bridge, call("refund", order=1, amount=25), "Refunded.", tools=[refund]))

    (decision,), (parent,) = world.decisions(), world.decisions("run")
    assert (reply.text, seen, bridge.current_decision_id) == ("Refunded.", ["started"], None)
    assert world.types(decision) == ["decision_created", "policy_evaluated", "tool_requested", "tool_executed"]
    assert world.types(parent) == ["decision_created", "model_completed", "model_completed", "telemetry_ingested"]
    assert (decision.verdict, decision.status, parent.status) == ("auto_allowed", "executed", "completed")
    assert world.payloads(parent, "telemetry_ingested")[0]["children"] == [decision.decision_id]
    header = world.payloads(decision, "decision_created")[0]["metadata"]["spanseal"]
    assert header["proposed_by"] == world.events(parent)[1].event_id
    world.assert_verifies()
    world.assert_bundles_verify()


async def test_parallel_calls_in_many_runs_each_get_a_decision(any_world, run):
    world = any_world
    bridge = world.bridge()
    agents = [
        world.agent(bridge, [call("refund", order=n, amount=1), call("get_order", order=n)], "Done.") for n in range(32)
    ]

    await asyncio.gather(*map(run, agents))

    decisions = world.decisions()
    assert (len(world.ran), world.statuses()) == (64, ["executed"] * 64)
    assert len({(entry.parent_decision_id, entry.tool) for entry in decisions}) == 64
    world.assert_verifies()


async def test_one_call_id_for_two_calls_gives_two_decisions_on_their_own_spans(world, run):
    calls = [
        Content.from_function_call("same", "get_order", arguments={"order": 1}),
        Content.from_function_call("same", "refund", arguments={"order": 1, "amount": 5}),
    ]
    await run(world.agent(world.bridge(), *calls, "Done."))

    spans = {span.attributes["loopgrid.decision_id"]: span for span in world.spans("execute_tool")}
    assert len(world.decisions()) == len(spans) == 2
    for entry in world.decisions():
        span = spans[entry.decision_id]
        assert span.attributes["gen_ai.tool.name"] == entry.tool
        assert world.payloads(entry, "tool_executed")[0]["span_id"] == f"{span.context.span_id:016x}"


async def test_one_call_id_twice_in_one_reply_gives_two_decisions(world):
    calls = [Content.from_function_call("same", "get_order", arguments={"order": n}) for n in (1, 2)]
    await world.agent(world.bridge(), calls, "Done.").run("Go")

    stamped = {span.attributes["loopgrid.decision_id"] for span in world.spans("execute_tool")}
    assert stamped == {entry.decision_id for entry in world.decisions()}
    assert len(stamped) == len(world.ran) == 2


class Broken:
    def __init__(self, answer=None):
        self.answer = answer

    def decide(self, call):
        if self.answer:
            return self.answer
        raise RuntimeError(f"cannot judge {call.args}")


@pytest.mark.parametrize("policy", [Broken(), Broken("allow")], ids=["raises", "wrong type"])
@pytest.mark.parametrize("mode", ["enforce", "observe"])
async def test_a_failing_policy_stops_the_run_with_a_policy_error(world, run, policy, mode):
    agent = world.agent(world.bridge(policy, mode=mode), call("refund", order=987654, amount=1), "Never said.")

    with pytest.raises(PolicyError) as caught:
        await run(agent)

    assert isinstance(caught.value, MiddlewareFailure)
    assert "987654" not in str(caught.value)
    assert (world.ran, tool_results(agent.client)) == ([], [])
    assert (world.statuses(), world.statuses("run")) == (["denied"], ["failed"])


async def test_a_ledger_that_cannot_be_written_stops_the_run(world, run):
    bridge = world.bridge()
    world.sql("CREATE TRIGGER outage BEFORE INSERT ON events BEGIN SELECT RAISE(ABORT, 'outage'); END")
    agent = world.agent(bridge, call("refund", order=1, amount=1), "Never said.")

    with pytest.raises(LedgerUnavailable) as caught:
        await run(agent)

    assert isinstance(caught.value, MiddlewareFailure)
    assert not isinstance(caught.value, Denied)
    assert (world.ran, tool_results(agent.client)) == ([], [])
    world.sql("DROP TRIGGER outage")
    assert (world.statuses(), world.statuses("run")) == ([], ["failed"])
    world.assert_verifies()


async def test_a_closed_bridge_refuses(world):
    bridge = world.bridge()
    bridge.close()
    with pytest.raises(LedgerUnavailable, match="closed"):
        await world.agent(bridge, call("get_order", order=1), "Never said.").run("Go")
    assert world.ran == []


async def test_a_denied_call_is_signed_shown_in_the_trace_and_explained_to_the_model(world, run):
    agent = world.agent(world.bridge(), call("delete_order", order=1), "I cannot.")

    reply = await run(agent)

    (decision,), (span,) = world.decisions(), world.spans("authorize_tool")
    assert (reply.text, world.ran, world.spans("execute_tool")) == ("I cannot.", [], [])
    assert tool_results(agent.client) == ["delete_order was denied by no-deleting: Nothing is ever deleted."]
    assert (decision.verdict, decision.status) == ("blocked", "denied")
    assert span.name == "authorize_tool delete_order"
    assert (span.attributes["loopgrid.decision_id"], span.attributes["loopgrid.verdict"]) == (
        decision.decision_id,
        "blocked",
    )
    world.assert_bundles_verify()


async def test_on_deny_raise_stops_the_run_with_an_error_unlike_an_outage(world, run):
    with pytest.raises(Denied) as caught:
        await run(world.agent(world.bridge(on_deny="raise"), call("delete_order", order=1), "Never said."))

    assert not isinstance(caught.value, LedgerUnavailable | PolicyError)
    assert (caught.value.rule_id, caught.value.decision_id) == ("no-deleting", world.decisions()[0].decision_id)


async def test_a_tool_error_is_recorded_by_type_and_its_text_goes_nowhere(world, run, caplog):
    caplog.set_level(logging.DEBUG, "spanseal")
    error, seen = KeyError("hunter2-secret"), []

    def get_key() -> str:
        raise error

    async def application(context, call_next):
        try:
            await call_next()
        except KeyError as caught:
            seen.append(caught)
            raise

    await run(
        world.agent(
            world.bridge(), call("get_key"), "Sorry.", tools=[get_key], before=[function_middleware(application)]
        )
    )

    (decision,) = world.decisions()
    assert (decision.status, seen) == ("failed", [error])
    assert world.payloads(decision, "tool_result")[0]["error_type"] == "KeyError"
    output = [caplog.text, world.cli("show", decision.decision_id).output, *(s.to_json() for s in world.spans())]
    assert "hunter2" not in "".join(output)
    assert b"hunter2" not in world.stored_bytes()
    world.assert_bundles_verify()


async def test_overlapping_streams_keep_their_own_subjects_and_spans(world):
    bridge = world.bridge(GUESTS)
    streams = {
        subject: world.agent(bridge, call("refund", order=n, amount=1), "All done now.").run(
            "Go", stream=True, middleware=[bridge.acting_for(subject)] if subject else []
        )
        for n, subject in enumerate(["user:alice", "user:guest7", None])
    }

    reading = list(streams.values())
    while reading:
        reading = [stream for stream in reading if await anext(stream, None)]

    decisions = {entry.subject: entry for entry in world.decisions()}
    assert {subject: entry.status for subject, entry in decisions.items()} == {
        "user:alice": "executed",
        "user:guest7": "denied",
        None: "denied",
    }
    assert "needs a subject" in world.payloads(decisions[None], "policy_evaluated")[0]["reason"]
    traces = {entry.decision_id: entry.trace_id for entry in world.decisions(None)}
    assert len(set(traces.values())) == 3
    for span in world.spans():
        assert traces[span.attributes["loopgrid.decision_id"]] == f"{span.context.trace_id:032x}"


@pytest.mark.parametrize("subject_first", [False, True])
async def test_the_subject_given_as_run_middleware_wins_over_the_readers(world, run, subject_first):
    bridge = world.bridge(GUESTS)
    agent = world.agent(None if subject_first else bridge, call("refund", order=1, amount=1), "Done.")
    with bridge.acting_for("user:guest1"):
        await run(agent, middleware=[bridge.acting_for("user:alice"), *bridge.middleware])
    assert [(entry.subject, entry.status) for entry in world.decisions(None)] == [
        ("user:alice", "completed"),
        ("user:alice", "executed"),
    ]


async def test_cancelling_while_a_synchronous_tool_runs_leaves_the_status_unknown(world, run):
    started, release = threading.Event(), threading.Event()

    def get_slow() -> str:
        started.set()
        release.wait(30)
        return "late"

    task = asyncio.create_task(run(world.agent(world.bridge(), call("get_slow"), "Never said.", tools=[get_slow])))
    await asyncio.to_thread(started.wait, 30)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    release.set()

    assert (world.statuses(), world.statuses("run")) == (["unknown"], ["failed"])
    world.assert_bundles_verify()


async def test_a_run_cancelled_while_its_decision_is_written_records_that_the_tool_did_not_run(world):
    class CancelsTheCall:
        def decide(self, call):
            asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
            return Ruling("allow")

    with pytest.raises(asyncio.CancelledError):
        await world.agent(world.bridge(CancelsTheCall()), call("get_order", order=1), "Never said.").run("Go")

    assert (world.ran, world.statuses()) == ([], ["skipped"])


def untyped_refund(world):
    def refund(**arguments):
        world.ran.append(arguments)

    return FunctionTool(name="refund", func=refund, input_model={"type": "object", "properties": {"amount": {}}})


@pytest.mark.parametrize(
    "arguments", ['{"amount": "500"}', "{}", '{"amount": NaN}', '{"amount": -Infinity}', '{"amount": 1e999}', "{broken"]
)
async def test_an_amount_that_a_rule_cannot_judge_is_denied_by_that_rule(world, arguments):
    policy = "default: allow\nrules: [{id: too-much, tools: [refund], when: args.amount > 100, effect: deny}]"
    proposed = Content.from_function_call("1", "refund", arguments=arguments)
    agent = world.agent(world.bridge(policy), proposed, "Sorry.", tools=[untyped_refund(world)])

    await agent.run("Go")

    assert (world.ran, world.statuses()) == ([], ["denied"])
    (told,) = tool_results(agent.client)
    assert "The rule too-much could not be evaluated" in told
    assert "500" not in told
    world.assert_bundles_verify()


@pytest.mark.parametrize(
    ("arguments", "cause"), [('{"a": [NaN]}', "NaN"), ('{"a": ' + "[" * 70 + "]" * 70 + "}", "more than 64 levels")]
)
async def test_arguments_past_the_limits_are_denied_even_where_no_rule_reads_them(world, arguments, cause):
    proposed = Content.from_function_call("1", "refund", arguments=arguments)
    agent = world.agent(world.bridge(ALLOW_ALL), proposed, "Sorry.", tools=[untyped_refund(world)])
    await agent.run("Go")
    assert world.ran == []
    assert cause in tool_results(agent.client)[0]


@pytest.mark.parametrize(("characters", "status"), [(992, "executed"), (993, "denied"), (100_000, "denied")])
async def test_arguments_may_be_as_large_as_the_bridge_says(world, characters, status):
    bridge = world.bridge(ALLOW_ALL, max_argument_bytes=len('{"a":""}') + 992)
    agent = world.agent(bridge, call("refund", a="x" * characters), "Done.", tools=[untyped_refund(world)])
    await agent.run("Go")
    assert (world.statuses(), bool(world.ran)) == ([status], status == "executed")
    assert ("larger than 1,000 bytes" in tool_results(agent.client)[0]) == (status == "denied")


async def test_observe_mode_runs_arguments_that_are_too_large_and_records_each_call_once(world):
    bridge = world.bridge(ALLOW_ALL, mode="observe", max_argument_bytes=1000)
    await world.agent(bridge, call("refund", a="x" * 2000), "Done.", tools=[untyped_refund(world)]).run("Go")
    bridge.guard(world.refund)(1, 5, "x" * 2000)
    assert len(world.ran) == 2
    assert [(entry.status, entry.would_have) for entry in world.decisions()] == [("executed", "blocked")] * 2


async def test_a_rule_sees_the_defaults_that_the_model_left_out(world):
    class Line(BaseModel):
        sku: str
        count: int = 1

    def ship(lines: list[Line], day: datetime.date, fee: Decimal = Decimal("1.50"), currency: str = "USD") -> str:
        return "shipped"

    when = "args.currency == 'USD' && args.fee == 1.5 && args.lines[0].count == 1 && args.day == '2026-03-01'"
    bridge = world.bridge(f'rules: [{{id: usual, when: "{when}", effect: allow}}]')
    order = {"lines": [{"sku": "a"}], "day": "2026-03-01"}
    await world.agent(bridge, call("ship", **order), call("ship", **order, currency="EUR"), "Done.", tools=[ship]).run(
        "Go"
    )

    assert world.statuses() == ["executed", "denied"]


async def test_a_secret_argument_is_judged_by_its_value(world):
    def log_in(password: SecretStr) -> str:
        return "in"

    bridge = world.bridge("rules: [{id: known, when: args.password == 'right', effect: allow}]")
    await world.agent(
        bridge, call("log_in", password="right"), call("log_in", password="wrong"), "Done.", tools=[log_in]
    ).run("Go")
    assert world.statuses() == ["executed", "denied"]


async def test_odd_names_stay_text_in_bundles_and_terminals(world):
    subject, name = "user:\u2028\U0001f600<b>[red]x\x1b[2J\u202e", "get_\u2029\U0001f4a3<script>\x85"
    bridge = world.bridge()
    with bridge.acting_for(subject):
        await world.agent(bridge, call(name), "Done.", tools=[FunctionTool(name=name, func=lambda: "ok")]).run("Go")

    (decision,) = world.decisions()
    assert (decision.subject, decision.tool, decision.status) == (subject, name, "executed")
    world.assert_bundles_verify()
    for command in (["log"], ["show", decision.decision_id], ["verify", decision.decision_id]):
        output = world.cli(*command).output
        assert "get_\\u2029\U0001f4a3<script>\\x85" in output
        assert not set(output) & set("\u2028\u2029\x85\x1b\u202e")
    assert "<b>[red]x\\x1b[2J" in world.cli("log").output


async def test_observe_mode_runs_everything_and_records_what_enforcing_would_have_done(world, run):
    calls = [call("delete_order", order=1), call("refund", order=1, amount=500), call("get_order", order=1)]
    await run(world.agent(world.bridge(mode="observe"), *calls, "Done."))

    decisions = world.decisions()
    would = [world.payloads(entry, "decision_created")[0]["metadata"]["spanseal"]["would_have"] for entry in decisions]
    assert [(entry.verdict, entry.status) for entry in decisions] == [(None, "executed")] * 3
    assert [verdict["decision"] for verdict in would] == ["blocked", "human_approval_required", "auto_allowed"]
    assert [span.attributes["spanseal.would_have"] for span in world.spans("authorize")] == [
        v["decision"] for v in would
    ]
    world.assert_bundles_verify()


async def test_an_asked_call_waits_and_does_not_run(world, run):
    agent = world.agent(world.bridge(), call("refund", order=1, amount=500))
    reply = await run(agent, session=agent.create_session())

    (decision,), (request,) = world.decisions(), reply.user_input_requests
    assert (world.ran, decision.verdict, decision.status) == ([], "human_approval_required", "pending")
    assert request.additional_properties["loopgrid.decision_id"] == decision.decision_id
    world.assert_bundles_verify()


async def test_a_policy_object_may_be_asynchronous(world):
    class EvenOrders:
        async def decide(self, call):
            return Ruling("deny" if call.args["order"] % 2 else "allow", "even", "Odd order.")

    await world.agent(world.bridge(EvenOrders()), call("get_order", order=1), call("get_order", order=2), "Done.").run(
        "Go"
    )
    assert world.ran == [("get_order", 2)]


async def test_the_middleware_twice_still_gives_one_record(world, run):
    bridge = world.bridge()
    await run(world.agent(bridge, call("get_order", order=1), "Done."), middleware=bridge.middleware)
    assert [len(world.events(entry)) for entry in world.decisions(None)] == [4, 4]


async def test_a_gated_tool_still_works_when_called_directly_and_as_a_method(world):
    class Shop:
        @tool
        def get_stock(self, sku: str) -> str:
            return f"{sku} in stock"

    stock = Shop().get_stock
    described = stock.to_dict()
    await world.agent(world.bridge(traced=False), call("get_stock", sku="a"), "Done.", tools=[stock]).run("Go")

    assert (await stock.invoke(arguments={"sku": "b"}))[0].text == "b in stock"
    assert stock.to_dict() == described | {"invocation_count": 2}
    assert world.statuses() == ["executed"]


@pytest.mark.parametrize(
    "options", [{"mode": "audit"}, {"on_deny": "ignore"}, {"workspace_id": ""}, {"max_argument_bytes": 0}]
)
def test_a_wrong_setting_is_refused_before_anything_is_written(world, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Bridge(ledger=world.ledger, **options)
    assert list(world.folder.iterdir()) == []
