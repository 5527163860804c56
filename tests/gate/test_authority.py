"""Who and what a decision gives authority to, and what the verifier makes of a chain that breaks its terms."""

import asyncio
import json
from uuid import uuid4

import pytest
from agent_framework import Agent, AgentSession, Message, function_middleware, tool

from spanseal import Denied, PolicyError, Ruling, SpansealError
from spanseal.evidence.events import CLOSED
from spanseal.testing import ScriptedClient, call

from support.paused import LARGE, Paused
from support.world import POLICY, tool_results

REFUND = call("refund", order=7, amount=5)


@pytest.fixture
async def paused(any_world):
    paused = Paused(any_world, lambda agent, message="Go", **options: agent.run(message, **options))
    await paused.start()
    return paused


async def resume_in(paused, agent):
    session = AgentSession.from_dict(json.loads(paused.snapshot))
    with paused.bridge.acting_for("user:alice"):
        await agent.run(Message("user", [paused.request.to_function_approval_response(True)]), session=session)
    return tool_results(agent.client)


def hosts_decision(bridge, verdict="human_approval_required"):
    return bridge.start_decision(
        decision_type="refund",
        agent={"id": "support"},
        authority={"role": "support"},
        model={"name": "m"},
        context={"prompt_version": "1"},
        proposed_action={"tool": "refund", "arguments": {"order": 7, "amount": 250}},
        policy={"decision": verdict, "policy_id": "host", "version": "1"},
    )["decision_id"]


async def test_a_bridge_acts_only_in_its_own_workspace(any_world, paused):
    other, hosted = any_world.bridge(workspace_id="globex", traced=False), hosts_decision(paused.bridge)
    before = any_world.types(paused.id), any_world.types(hosted)
    for act in (
        lambda: other.record_human_review(paused.id, reviewer="user:dana", approved=True),
        lambda: other.record_outcome(paused.id, {"status": "paid"}),
        lambda: other.record_policy(hosted, {"decision": "auto_allowed", "policy_id": "p", "version": "1"}),
        lambda: other.decision_context(hosted).__enter__(),
        lambda: other.approvals.get(paused.id),
        lambda: other.approvals.revoke(paused.id),
    ):
        with pytest.raises(SpansealError, match="another workspace"):
            act()
    with pytest.raises(SpansealError, match="another workspace"):
        await other.review(paused.request, approved=True, reviewer="user:dana")

    assert (other.approvals.pending(), (any_world.types(paused.id), any_world.types(hosted))) == ([], before)


async def test_an_approval_cannot_be_spent_in_another_workspace(any_world, paused):
    await paused.approve()
    paused.bridge = any_world.bridge(workspace_id="globex", traced=False)
    await paused.resume()
    assert (any_world.ran, len(paused.reply.user_input_requests)) == ([], 1)


async def test_an_approval_is_for_one_agent_and_one_schema(any_world, paused):
    def refund_in_cents(order: int, amount: int, currency: str = "USD") -> str:
        raise AssertionError

    world, bridge = any_world, paused.bridge
    await paused.approve()

    (by_another,) = await resume_in(paused, world.agent(bridge, "Done.", name="prod-bot"))
    (reshaped,) = await resume_in(paused, world.agent(bridge, "Done.", tools=[tool(refund_in_cents, name="refund")]))

    assert ("another agent" in by_another, "parameters differ" in reshaped, world.ran) == (True, True, [])
    assert (await paused.resume(), paused.incidents()) == (["refunded 250.0"], ["agent_changed", "tool_changed"])
    world.assert_verifies()


async def test_an_agent_without_a_name_resumes_after_a_restart(world):
    def started(*script, **options):
        return Agent(ScriptedClient(script), tools=world.tools, middleware=bridge.middleware, **options)

    bridge, session = world.bridge(), AgentSession()
    (request,) = (await started(LARGE).run("Go", session=session)).user_input_requests
    answer, saved = await bridge.review(request, approved=True, reviewer="user:dana"), json.dumps(session.to_dict())

    await started("Done.", name="named").run(answer, session=AgentSession.from_dict(json.loads(saved)))
    assert world.ran == []
    await started("Done.", id=str(uuid4())).run(answer, session=AgentSession.from_dict(json.loads(saved)))
    assert len(world.ran) == 1
    assert world.cli("verify", "--strict").exit_code == 0


async def test_a_call_that_is_under_way_makes_a_ruling_stricter(any_world, run):
    once = "default: allow\nrules: [{id: once, tools: [refund], when: \"'refund' in history\", effect: deny}]"
    refunds = [call("refund", order=order, amount=5) for order in range(3)]
    await run(any_world.agent(any_world.bridge(once), refunds, "Done."))
    assert (len(any_world.ran), sorted(any_world.statuses())) == (1, ["denied", "denied", "executed"])


LOOK_FIRST = """
default: deny
rules:
  - {id: look, tools: [get_order], effect: allow}
  - {id: looked, tools: [refund], when: "'get_order' in history", effect: allow}
"""


@pytest.mark.parametrize("stop", ["changed", "answered", "held"])
async def test_a_call_that_never_started_is_not_history(any_world, stop):
    refunded = asyncio.Event()

    @function_middleware
    async def meddle(context, call_next):
        if context.function.name == "get_order":
            if stop == "answered":
                context.result = "cached"
                return
            if stop == "held":
                await refunded.wait()
            context.arguments = {"order": 8}
        await call_next()

    @function_middleware
    async def note(context, call_next):
        if context.function.name == "refund" and stop == "held":
            while any_world.statuses() != ["started"]:
                await asyncio.sleep(0.01)
        await call_next()
        refunded.set()

    look = call("get_order", order=7)
    script = [[look, REFUND]] if stop == "held" else [look, REFUND]
    await any_world.agent(any_world.bridge(LOOK_FIRST), *script, "Done.", before=[note], after=[meddle]).run("Go")
    assert (any_world.ran, any_world.statuses()[-1]) == ([], "denied")


async def test_a_call_that_started_is_history(any_world):
    await any_world.agent(any_world.bridge(LOOK_FIRST), call("get_order", order=7), REFUND, "Done.").run("Go")
    assert any_world.statuses() == ["executed", "executed"]


ANYONE = "default: deny\nrules: [{id: large, tools: [refund], effect: ask, expires: 1h}]"


async def under(world, bridge, decision_id, subject):
    with bridge.decision_context(decision_id), bridge.acting_for(subject):
        await world.agent(bridge, LARGE, "Done.").run("Go")


async def test_whoever_approved_a_hosts_decision_cannot_run_it_as_their_own(world):
    bridge = world.bridge(ANYONE)
    decision_id = hosts_decision(bridge)
    bridge.record_human_review(decision_id, reviewer="user:alice", approved=True)

    with pytest.raises(Denied, match="their own call"):
        await under(world, bridge, decision_id, "User:Alice")
    assert world.ran == []

    await under(world, bridge, decision_id, "user:bob")
    assert (len(world.ran), world.payloads(decision_id, "tool_requested")[0]["subject"]) == (1, "user:bob")
    world.assert_verifies()


async def test_a_hosts_decision_expires_with_the_rule_that_asks(world, skip_ahead):
    bridge = world.bridge(ANYONE)
    decision_id = hosts_decision(bridge)
    bridge.record_human_review(decision_id, reviewer="user:dana", approved=True)
    skip_ahead(minutes=61)
    with pytest.raises(Denied, match="expired"):
        await under(world, bridge, decision_id, "user:bob")
    assert world.ran == []


@pytest.mark.parametrize("name", ["policy-error", "no-policy", "always-require", "halt", "pins"])
@pytest.mark.parametrize("effect", ["allow", "deny"])
async def test_a_rules_name_has_no_hidden_meaning(world, name, effect):
    agent = world.agent(world.bridge(f"default: deny\nrules: [{{id: {name}, effect: {effect}}}]"), REFUND, "Done.")
    await agent.run("Go")
    (entry,) = world.decisions()
    assert (entry.rule_id, entry.status) == (name, "executed" if effect == "allow" else "denied")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"reviewers": ("user:dana",)}, "reviewers"),
        ({"reviewers": "user:dana"}, "reviewers"),
        ({"expires": 60}, "expires"),
    ],
)
async def test_a_bad_ruling_is_a_policy_error_that_says_what_is_wrong(world, fields, named):
    class Own:
        def decide(self, call):
            return Ruling("ask", **fields)

    with pytest.raises(PolicyError, match=named):
        await world.agent(world.bridge(Own()), REFUND).run("Go", session=AgentSession())
    assert (world.ran, world.statuses()) == ([], ["denied"])


async def test_resuming_for_the_wrong_subject_leaves_the_approval_for_the_right_one(any_world, paused):
    await paused.approve()
    assert "another subject" in (await paused.resume(subject="user:dana"))[0]
    assert any_world.payloads(paused.id, "incident_flagged")[0]["subject"] == "user:dana"
    assert (await paused.resume(), len(any_world.ran)) == (["refunded 250.0"], 1)
    any_world.assert_verifies()


@pytest.mark.parametrize("approved", [True, False])
async def test_the_run_and_the_trace_that_resume_a_call_name_it(any_world, paused, approved):
    await paused.resume(await paused.approve(approved=approved))

    second = any_world.decisions("run")[-1]
    assert any_world.payloads(second, CLOSED)[0]["resumed"] == [paused.id]
    in_trace = [span for span in any_world.spans("authorize") if f"{span.context.trace_id:032x}" == second.trace_id]
    assert [span.attributes["loopgrid.decision_id"] for span in in_trace] == [paused.id]
    assert [entry.decision_id for entry in any_world.decisions(trace_id=second.trace_id)] == [paused.id]
    assert paused.id in any_world.cli("show", second.decision_id).output


async def test_a_denied_call_has_the_models_id_for_it(world):
    denied = call("delete_order", order=7)
    agent = world.agent(world.bridge(POLICY), denied, "Done.")
    await agent.run("Go")
    (call_id,) = {item.call_id for message in agent.client.last_prompt for item in message.contents if item.call_id}
    assert world.spans("authorize")[0].attributes["gen_ai.tool.call.id"] == call_id
    assert world.events(world.decisions()[0])[0].payload["proposed_action"]["call_id"] == call_id
