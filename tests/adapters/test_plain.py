"""`bridge.run`, `bridge.authorize` and `bridge.guard`, with no framework."""

import asyncio
import inspect
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
from pydantic import BaseModel, Field

from spanseal import Denied, LedgerUnavailable, PolicyError
from spanseal.testing import call

from support import adapters
from support.core import assert_core_agrees, declare, eventually, stand_in
from support.traces import as_jaeger, verify_spans
from support.world import ALLOW_ALL, ROOT, run_program, tool_results

__all__ = ["stand_in"]  # A fixture.

SMALL, LARGE = {"order": 7, "amount": 25}, {"order": 7, "amount": 250}
ONCE = "default: allow\nrules: [{id: once, tools: [refund], when: \"'refund' in history\", effect: deny}]"
TWO_A_RUN = "default: allow\nlimits: [{id: two, per: run, max: 2}]"
LOOK_FIRST = """\
default: allow
facts: [{id: orders, tools: [get_order], key: result.id, value: result.total}]
rules: [{id: paid, tools: [refund], when: "args.amount > facts.orders[args.order]", effect: deny}]
"""


@pytest.fixture(params=["with", "async with", "guard", "async guard"])
def make(request):
    """Makes one call of a tool whose body is `body`, in each of the four ways."""

    async def make(bridge, tool, arguments, body=lambda: "done", **options):
        async def async_body(**_):
            return body()

        def sync_call():
            if request.param == "guard":
                return bridge.guard(name=tool, **options)(lambda **_: body())(**arguments)
            with bridge.authorize(tool, arguments, **options) as permit:
                permit.result = body()
            return permit.result

        if request.param == "async guard":
            return await bridge.guard(name=tool, **options)(async_body)(**arguments)
        if request.param == "async with":
            async with bridge.authorize(tool, arguments, **options) as permit:
                permit.result = body()
            return permit.result
        return await asyncio.to_thread(sync_call)

    return make


def never():
    pytest.fail("The tool ran.")


async def waiting(bridge):
    async with asyncio.timeout(30):
        while not (pending := await asyncio.to_thread(bridge.approvals.pending)):
            await asyncio.sleep(0.01)
    return pending[0].decision_id


async def test_the_decision_is_in_the_ledger_before_the_body_runs(world, make):
    bridge = world.bridge()

    def body():
        with world.location.read() as records:
            return records.entry(bridge.current_decision_id).status + " zorkmid"

    assert await make(bridge, "refund", SMALL | {"note": "zorkmid"}, body) == "started zorkmid"
    (entry,) = world.decisions()
    assert world.payloads(entry, "tool_executed")[0]["result_commitment"]
    assert (bridge.current_decision_id, b"zorkmid" in world.stored_bytes()) == (None, False)
    world.assert_bundles_verify()


async def test_a_refusal_raises_denied(world, make):
    with pytest.raises(Denied, match="Nothing is ever deleted") as caught:
        await make(world.bridge(), "delete_order", {"order": 7}, never)
    (entry,), denial = world.decisions(), caught.value
    assert (denial.decision_id, denial.rule_id, entry.status) == (entry.decision_id, "no-deleting", "denied")


async def test_the_bodys_error_is_raised_as_it_is_and_only_its_type_is_recorded(world, make):
    bridge = world.bridge()
    with pytest.raises(KeyError, match="zorkmid"), bridge.run():
        await make(bridge, "refund", SMALL, lambda: {}["zorkmid"])

    assert world.payloads(world.decisions()[0], "tool_result")[0]["error_type"] == "KeyError"
    assert (world.statuses("run"), b"zorkmid" in world.stored_bytes()) == (["failed"], False)
    assert not any("zorkmid" in span.to_json() for span in world.spans())


async def test_a_closed_bridge_runs_nothing(world, make):
    bridge = world.bridge()
    bridge.close()
    with pytest.raises(LedgerUnavailable):
        await make(bridge, "refund", SMALL, never)


async def test_rules_read_the_subject_the_claims_and_the_agent(world, make):
    rule = "subject == 'user:alice' && 'support' in claims.roles && agent == 'helpdesk'"
    bridge = world.bridge(f'default: deny\nrules: [{{id: staff, tools: [refund], when: "{rule}", effect: allow}}]')
    with bridge.acting_for("user:alice", claims={"roles": ["support"]}), bridge.run(agent="helpdesk"):
        await make(bridge, "refund", SMALL)
        with bridge.acting_for("user:alice", claims={"roles": []}), pytest.raises(Denied):
            await make(bridge, "refund", SMALL, never)


async def test_a_run_shares_limits_and_a_call_outside_one_has_none_to_draw_on(world, make):
    bridge = world.bridge(TWO_A_RUN)
    for _ in range(2):
        async with bridge.run():
            await make(bridge, "refund", SMALL)
            with bridge.run(agent="helper"):
                await make(bridge, "refund", SMALL)
                with pytest.raises(Denied, match="limit two has been reached"):
                    await make(bridge, "refund", SMALL, never)
    with pytest.raises(Denied, match="needs a run"):
        await make(bridge, "refund", SMALL, never)
    assert world.statuses("run") == ["completed"] * 4
    world.assert_verifies()


async def test_a_conversation_keeps_its_history_through_a_restart_and_a_run_does_not(world, make):
    for conversation in ("ticket-7", "ticket-8", None, None):
        bridge = world.bridge(ONCE, traced=False)
        with bridge.run(conversation=conversation):
            await make(bridge, "refund", SMALL)
            with pytest.raises(Denied):
                await make(bridge, "refund", SMALL, never)
        bridge.close()
    bridge = world.bridge(ONCE)
    with bridge.run(conversation="ticket-7"), pytest.raises(Denied):
        await make(bridge, "refund", SMALL, never)


async def test_a_result_teaches_facts_to_its_run(world, make):
    bridge = world.bridge(LOOK_FIRST)
    with bridge.run():
        await make(bridge, "get_order", {"order": 7}, lambda: {"id": 7, "total": 30})
        await make(bridge, "refund", SMALL)
        with pytest.raises(Denied):
            await make(bridge, "refund", LARGE, never)
    with bridge.run(), pytest.raises(Denied, match="get_order"):
        await make(bridge, "refund", SMALL, never)


async def test_a_hosts_decision_governs_the_call(world, make):
    bridge = world.bridge(None)
    with bridge.decision_context(declare(bridge)["decision_id"]):
        with pytest.raises(Denied, match="differ"):
            await make(bridge, "refund", LARGE, never)
        await make(bridge, "refund", SMALL)
    assert world.statuses() == ["executed"]


async def test_an_ask_without_a_timeout_is_denied(world, make):
    bridge = world.bridge()
    with pytest.raises(Denied, match="no way to ask"):
        await make(bridge, "refund", LARGE, never)
    assert (world.statuses(), bridge.approvals.pending()) == (["denied"], [])


@pytest.mark.parametrize("given_to", ["the call", "the bridge"])
async def test_an_ask_waits_in_place_for_its_approval(world, make, given_to):
    here, there = ({"ask_timeout": 60}, {}) if given_to == "the call" else ({}, {"ask_timeout": 60})
    bridge = world.bridge(**there)
    calling = asyncio.create_task(make(bridge, "refund", LARGE, **here))
    assert world.cli("approvals", "approve", await waiting(bridge), "--reviewer", "user:dana").exit_code == 0

    assert (await calling, world.statuses()) == ("done", ["executed"])


async def test_a_call_that_waits_in_place_cannot_be_approved_long_after_its_process_died(world, skip_ahead):
    bridge = world.bridge()
    calling = asyncio.create_task(bridge.authorize("refund", LARGE, ask_timeout=600).__aenter__())
    decision_id = await waiting(bridge)
    skip_ahead(minutes=12)  # The wait itself goes by another clock, and so does not end.
    refused = world.cli("approvals", "approve", decision_id, "--reviewer", "user:dana")
    assert (refused.exit_code != 0, "expired" in refused.output) == (True, True)
    with pytest.raises(Denied, match="expired"):
        await calling


async def test_an_ask_that_times_out_cannot_be_approved_later(world, make):
    bridge = world.bridge(ask_timeout=60)
    with pytest.raises(Denied, match="in time") as caught:
        await make(bridge, "refund", LARGE, never, ask_timeout=0.05)
    with pytest.raises(ValueError, match="no longer waits"):
        bridge.record_human_review(caught.value.decision_id, reviewer="user:dana", approved=True)


@pytest.mark.parametrize("answer", ["reject", "change the arguments", "cancel"])
async def test_a_waiting_call_ends_without_running(world, answer):
    bridge, arguments = world.bridge(ask_timeout=60), dict(LARGE)

    async def refund():
        async with bridge.authorize("refund", arguments):
            never()

    calling = asyncio.create_task(refund())
    decision_id = await waiting(bridge)
    if answer == "cancel":
        calling.cancel()
    else:
        arguments["amount"] = 2500
        bridge.record_human_review(decision_id, reviewer="user:dana", approved=answer != "reject")

    with pytest.raises(asyncio.CancelledError if answer == "cancel" else Denied):
        await calling
    assert world.statuses() == ["rejected" if answer == "reject" else "denied"]


@pytest.mark.parametrize("steps", range(1, 5))
async def test_a_call_that_is_cancelled_before_its_body_is_not_left_started(world, steps, pytestconfig):
    bridge, began = world.bridge(), []

    @bridge.guard
    async def get_order(order):
        began.append(order)
        await asyncio.Event().wait()

    calling = asyncio.create_task(get_order(7))
    for _ in range(steps):
        await asyncio.sleep(0)
    calling.cancel()
    await asyncio.wait([calling])
    # Over HTTP, giving up can overtake the request, which the gate then refuses to take.
    may_be_unheard = pytestconfig.getoption("--gate") == "http" and not began
    assert world.statuses() in [["unknown" if began else "skipped"], *[[]] * may_be_unheard]


async def test_a_body_that_is_cancelled_has_an_unknown_result(world):
    bridge = world.bridge()
    with pytest.raises(asyncio.CancelledError):
        async with bridge.run(), bridge.authorize("refund", SMALL):
            raise asyncio.CancelledError
    assert (world.statuses(), world.statuses("run")) == (["unknown"], ["failed"])


async def test_the_plain_forms_also_work_inside_an_event_loop(world):
    bridge = world.bridge()
    with bridge.run(), bridge.authorize("refund", SMALL) as permit:
        assert permit.decision_id == bridge.current_decision_id
    assert "result_commitment" not in world.payloads(permit.decision_id, "tool_executed")[0]


@pytest.mark.parametrize("with_core", [False, True])
def test_threads_that_share_a_run_share_its_history(world, stand_in, with_core):
    bridge, ready = world.bridge(ONCE, **stand_in.options if with_core else {}), threading.Barrier(6)
    refund = bridge.guard(on_deny="tell_model")(world.refund)

    def at_once():
        ready.wait()
        return refund(7, 25)

    with bridge.run(), ThreadPoolExecutor(6) as threads:
        results = [future.result() for future in [threads.submit(copy_context().run, at_once) for _ in range(6)]]

    assert (results.count("refunded 25"), len(world.ran), world.statuses("run")) == (1, 1, ["completed"])
    assert verify_spans(world, "--strict")[0] == 0
    if with_core:
        assert_core_agrees(world, stand_in)


def test_a_thread_without_the_context_has_no_subject(world):
    bridge = world.bridge((ROOT / "examples" / "guard.yaml").read_text())
    with bridge.acting_for("user:alice"), bridge.run(), ThreadPoolExecutor() as threads, pytest.raises(Denied):
        threads.submit(bridge.guard(world.refund), 7, 25).result()
    assert world.decisions()[0].subject is None


def test_a_run_and_a_permit_are_entered_once(world):
    bridge = world.bridge()
    for block in (bridge.run(), bridge.authorize("refund", SMALL)):
        with block:
            pass
        with pytest.raises(ValueError, match="anew"), block:
            never()


def test_guard_keeps_what_a_framework_makes_a_tool_of(world):
    bridge = world.bridge()
    for function in (world.refund, world.get_order):
        for read in (inspect.signature, inspect.getdoc, inspect.iscoroutinefunction, lambda each: each.__name__):
            assert read(bridge.guard(function)) == read(function)


async def test_tell_model_returns_only_its_own_denial(world):
    bridge = world.bridge()
    telling, delete_order = bridge.guard(on_deny="tell_model"), bridge.guard(world.tools[2])

    @telling
    async def delete_user():
        never()

    @telling
    def get_rid_of(order):
        delete_order(order)

    assert telling(world.tools[2])(7) == "delete_order was denied by no-deleting: Nothing is ever deleted."
    assert (await delete_user()).startswith("delete_user was denied")
    with pytest.raises(Denied, match="delete_order"):
        get_rid_of(7)


async def test_on_deny_gets_the_denial_and_returns_or_raises(world):
    bridge = world.bridge()

    async def later(denial):
        return denial.decision_id

    def raising(denial):
        raise LookupError(denial.rule_id)

    assert bridge.guard(on_deny=lambda denial: [denial.rule_id])(world.tools[2])(7) == ["no-deleting"]
    assert await bridge.guard(on_deny=later, name="delete_it")(world.get_order)(7) == world.decisions()[1].decision_id
    with pytest.raises(LookupError, match="no-deleting"):
        bridge.guard(on_deny=raising)(world.tools[2])(7)


class Mail(BaseModel):
    bcc: str | None = Field(None, alias="bccAddress")
    labels: list[str] = Field(default_factory=list)


class UrgentMail(Mail):
    pager: str = Field(alias="pagerNumber")


async def test_a_model_has_its_aliases_whatever_the_annotation_says(world, make):
    rule = "args.mail == [{'bccAddress': 'b', 'labels': [], 'pagerNumber': '1'}]"
    bridge = world.bridge(f'rules: [{{id: exact, when: "{rule}", effect: allow}}]')
    mail = [UrgentMail(bccAddress="b", pagerNumber="1")]

    def send(mail: "list[Mail]"):
        return "done"

    assert await make(bridge, "send", {"mail": mail}) == bridge.guard(send)(mail) == "done"


def test_a_policy_sees_the_arguments_by_name_with_defaults_and_without_the_excluded(world):
    seen = []

    class Watching:
        def decide(self, call):
            seen.append(call.args)

    bridge = world.bridge([Watching(), world.policy(ALLOW_ALL)])

    class Shop:
        @bridge.guard(exclude=["connection"])
        def refund(self, connection, order, /, *notes, currency="USD", **more):
            return connection

    connection = threading.Lock()
    assert Shop().refund(connection, 7, "late", amount=25) is connection
    assert seen == [{"order": 7, "notes": ["late"], "currency": "USD", "amount": 25}]
    with pytest.raises(TypeError, match="positional"):
        Shop().refund(connection, 7, order=8)


def test_an_injected_object_that_is_not_excluded_is_refused_by_name(world):
    with pytest.raises(Denied, match=r'unreadable-arguments.*exclude=\["connection"\]'):
        world.bridge(ALLOW_ALL).guard(lambda connection: never())(threading.Lock())


@pytest.mark.parametrize("odd", [2**100, b"\0", "a\udc80"], ids=["number", "NUL", "surrogate"])
def test_a_denial_says_when_another_argument_is_why_a_rule_failed(world, odd):
    bridge = world.bridge("rules: [{id: small, when: args.ml < 50, effect: allow}]")
    told = bridge.guard(on_deny="tell_model", name="dispense")(lambda name, ml: "Done.")(odd, 1)
    assert "need not be one that it reads" in told


def test_what_cannot_be_guarded_is_named(world):
    bridge = world.bridge(ALLOW_ALL)
    for attempt, cause in (
        (lambda: bridge.guard(exclude=["ctx"])(world.refund), "has no ctx"),
        (lambda: bridge.guard(exclude="order")(world.refund), "a list"),
        (lambda: bridge.guard(object()), "below any tool decorator"),
        (lambda: bridge.guard(staticmethod(world.refund)), "directly above"),
        (lambda: bridge.guard(classmethod(world.refund)), "directly above"),
        (lambda: bridge.run(conversation=7), "must be a string, not int"),
        (lambda: bridge.guard(lambda: (yield)), "generator"),
        (lambda: bridge.guard(on_deny=world.get_order)(world.refund), "on_deny is async"),
        (lambda: bridge.guard(on_deny="tell"), "on_deny"),
        (lambda: bridge.guard(ask_timeout=0), "ask_timeout"),
        (lambda: bridge.authorize("refund", [7]), "mapping"),
    ):
        with pytest.raises(ValueError, match=cause):
            attempt()
    assert world.ran == []


async def test_a_guarded_function_under_the_middleware_is_judged_once(world, run):
    bridge = world.bridge(TWO_A_RUN)
    tools = [bridge.guard(world.refund), bridge.guard(name="look_up")(world.get_order)]
    agent = world.agent(bridge, [call("refund", **SMALL), call("get_order", order=7)], "Done.", tools=tools)
    await run(agent)

    assert (tool_results(agent.client), world.statuses()) == (["refunded 25.0", "delivered"], ["executed"] * 2)
    assert verify_spans(world, "--strict")[0] == 0


async def test_a_tools_permit_covers_only_the_one_call_that_it_is_for(world):
    bridge, left_behind = world.bridge(ALLOW_ALL), []
    guarded = bridge.guard(world.get_order)

    async def get_order(order: int) -> str:
        if order == 1:
            return " ".join([await guarded(2), await guarded(1), await guarded(1)])
        left_behind.append(copy_context())
        return "later"

    await world.agent(bridge, call("get_order", order=1), "Done.", tools=[get_order]).run("Go")
    assert len(world.decisions()) == len(world.ran) == 3

    await world.agent(bridge, call("get_order", order=9), "Done.", tools=[get_order]).run("Go")
    await asyncio.create_task(guarded(9), context=left_behind[0])
    assert len(world.decisions()) == 5


@pytest.mark.parametrize("drive", [adapters.on_core, adapters.on_agentchat])
async def test_autogen_judges_a_guarded_async_function_once_and_a_plain_one_twice(world, drive):
    """It runs a plain function on a thread that lacks the context, where the permit cannot be seen."""
    bridge = world.bridge()
    tools = [bridge.guard(world.get_order), bridge.guard(world.refund)]
    await drive(bridge, tools, adapters.call("get_order", order=7), adapters.call("refund", **SMALL))

    assert ([entry.tool for entry in world.decisions()], len(world.ran)) == (["get_order", "refund", "refund"], 2)


def test_the_page_s_example_runs_and_imports_no_framework(world):
    policy, code = re.findall(r"```(?:yaml|python)\n(.*?)```", (ROOT / "docs" / "any-code.md").read_text(), re.S)[:2]
    world.policy(policy)
    check = "import sys; assert not {'agent_framework', 'autogen_core'} & set(sys.modules)"
    result = run_program("-c", f"{code}\n{check}", cwd=world.folder, env=world.environment())

    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [line.partition("  # ")[2] for line in code.splitlines() if "print(" in line]


def tool_span(world, name):
    """As a library that follows the GenAI conventions makes it."""
    about = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
    return world.provider.get_tracer("library").start_as_current_span(f"execute_tool {name}", attributes=about)


@pytest.mark.parametrize("traced", [True, False], ids=["with the processor", "without"])
async def test_a_librarys_tool_spans_and_their_guards_are_one_decision_each(world, make, traced):
    bridge = world.bridge(traced=traced)
    with bridge.run(agent="support"):
        with tool_span(world, "refund"):
            await make(bridge, "refund", SMALL)
        for tool, arguments in (("delete_order", {"order": 7}), ("refund", LARGE)):
            with pytest.raises(Denied), tool_span(world, tool):
                await make(bridge, tool, arguments, never)

    assert world.statuses() == ["executed", "denied", "denied"]
    status, report = verify_spans(world, *["--strict"] * traced)
    assert status == 0, report
    if traced:
        spans = world.spans("execute_tool")
        assert [span.attributes["loopgrid.decision_id"] for span in spans] == [e.decision_id for e in world.decisions()]
        assert world.payloads(world.decisions()[0], "tool_executed")[0]["span_id"] == f"{spans[0].context.span_id:016x}"
        assert not any(value is True for span in spans for value in span.attributes.values())


async def test_the_trace_of_a_guard_that_fails_waits_or_is_cancelled_verifies(world):
    class Fragile:
        def decide(self, call):
            assert call.tool != "get_order"

    bridge = world.bridge([Fragile(), ROOT / "examples" / "support.yaml"], ask_timeout=60, viewer_url="http://viewer")

    async def attempt(tool):
        with tool_span(world, tool):
            async with bridge.authorize(tool, LARGE):
                pass

    with bridge.acting_for("user:alice"), bridge.run():
        with pytest.raises(PolicyError):
            await attempt("get_order")
        approved = asyncio.create_task(attempt("refund"))
        bridge.record_human_review(await waiting(bridge), reviewer="user:dana", approved=True)
        await approved
        cancelled = asyncio.create_task(attempt("refund"))
        await waiting(bridge)
        cancelled.cancel()
        await asyncio.wait([cancelled])

    assert world.statuses() == ["denied", "executed", "denied"]
    status, report = verify_spans(world, "--strict")
    assert status == 0, report


async def test_a_denial_does_not_excuse_a_tool_span_that_its_guard_is_not_in(world):
    bridge = world.bridge()
    with bridge.run(), pytest.raises(Denied), tool_span(world, "delete_order"), bridge.authorize("delete_order"):
        never()
    spans = as_jaeger(world.spans())
    (denied,) = [span for span in spans if span["operationName"].startswith("execute_tool")]

    for tags, problem in ((denied["tags"], "has no result"), ({"gen_ai.tool.name": "delete_order"}, "has no decision")):
        status, report = verify_spans(world, spans=[*spans, denied | {"spanID": "ab" * 8, "tags": tags}])
        assert (status, problem in str(report["problems"])) == (1, True)


def test_a_tool_span_with_no_guard_inside_is_still_recorded_as_ungoverned(world):
    bridge = world.bridge()
    bridge.guard(world.refund)
    with tool_span(world, "refund"):
        pass
    with tool_span(world, "send_mail"):
        eventually(lambda: len(world.sql("SELECT 1 FROM decisions WHERE kind = 'tool'")) == 2)
    assert world.statuses() == ["ungoverned"] * 2
