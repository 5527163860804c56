"""The same agent, with and without spanseal, sends its model the same requests.

Each test plays one conversation twice through a real OpenAI client. Without spanseal, `pay` is marked `always_require`
where the policy would ask about it.
"""

import json
from itertools import groupby, product

import pytest
from agent_framework import (
    Agent,
    AgentExecutor,
    AgentSession,
    InlineSkill,
    InMemoryHistoryProvider,
    Message,
    SkillFrontmatter,
    SkillsProvider,
    ToolApprovalMiddleware,
    chat_middleware,
    create_harness_agent,
    tool,
)
from agent_framework.openai import OpenAIChatCompletionClient
from agent_framework.security import SecureAgentConfig
from agent_framework_orchestrations import HandoffBuilder, SequentialBuilder

from support.mcp import server
from support.provider import Provider
from support.thrift import THOROUGH

POLICY = "default: allow\nrules: [{id: payments, tools: [pay, ping], effect: ask}]\n"
LOOK, PAY, PAY_MORE = ("look", {"order": 1}), ("pay", {"amount": 5}), ("pay", {"amount": 7})
SIGN, FAIL, INVENTED = ("sign", {}), ("look", {"order": 0}), ("invented", {})
SKILL = ("load_skill", {"skill_name": "refunds"})

# The API, and who keeps the history.
KEEPERS = [
    *product(["chat", "responses"], ["session", "per-call", "harness"]),
    *product(["responses"], ["provider", "provider+per-call", "provider+harness"]),
]
every_keeper = pytest.mark.parametrize(("api", "history"), KEEPERS)
either_way = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        yield provider


class Host:
    """An application. With a `bridge` it uses spanseal."""

    def __init__(self, client, history, stream, bridge):
        self.client, self.history, self.stream, self.bridge = client, history, stream, bridge
        self.ran, self.asked = [], []
        self.asks = "never_require" if bridge else "always_require"

    def agent(self, name="support", *, tools=(), rules=None, protect=False, **options):
        def look(order: int) -> str:
            self.ran.append(("look", order))
            return f"Order {order} has {10 // order} parts."

        def pay(amount: int) -> str:
            self.ran.append(("pay", amount))
            return f"Paid {amount}."

        def sign() -> str:
            self.ran.append(("sign",))
            return "Signed."

        own = [look, tool(pay, approval_mode=self.asks), tool(sign, approval_mode="always_require")]
        options |= {"name": name, "tools": [*own, *tools], "default_options": {"store": "provider" in self.history}}
        middleware = self.bridge.middleware if self.bridge and not protect else []
        if "harness" in self.history:
            options |= {"disable_web_search": True, "disable_file_memory": True, "auto_approval_rules": rules}
            # The harness puts its to-do list between a paused call and its result, which Chat Completions refuses.
            options["disable_todo"] = isinstance(self.client, OpenAIChatCompletionClient)
            agent = create_harness_agent(self.client, middleware=middleware, **options)
        else:
            if "per-call" in self.history:
                options["context_providers"] = [InMemoryHistoryProvider(), *options.get("context_providers", ())]
                options["require_per_service_call_history_persistence"] = True
            approving = [ToolApprovalMiddleware(auto_approval_rules=rules)] if rules else []
            agent = Agent(self.client, middleware=[*approving, *middleware], **options)
        return self.protect(agent) if protect else agent

    def protect(self, target):
        return self.bridge.protect(target) if self.bridge else target

    async def run(self, target, *arguments, **options):
        if self.stream:
            return await target.run(*arguments, stream=True, **options).get_final_response()
        return await target.run(*arguments, **options)

    async def answer(self, request, rejecting=None):
        call = request.function_call
        self.asked.append((call.name, call.parse_arguments()))
        approved = self.asked[-1] != rejecting
        if self.bridge:
            return await self.bridge.review(request, approved=approved, reviewer="user:dana")
        return request.to_function_approval_response(approved)

    async def converse(self, *, rejecting=None, at_once=None, restarts=True, **options):
        """Two turns. Unless told otherwise, each run has a new agent and a session that was saved as JSON."""
        agent, session = self.agent(**options), AgentSession()
        for message in ("Please help.", "Thank you."):
            for _ in range(10):
                if restarts:
                    agent = self.agent(**options)
                    session = AgentSession.from_dict(json.loads(json.dumps(session.to_dict())))
                reply = await self.run(agent, message, session=session)
                if not (requests := reply.user_input_requests):
                    break
                message = Message("user", [await self.answer(request, rejecting) for request in requests[:at_once]])
            assert reply.text

    async def complete(self, workflow, early=False):
        result = await self.run(workflow, "Please help.")
        if early and self.bridge:
            unreviewed = {
                e.request_id: e.data.to_function_approval_response(True) for e in result.get_request_info_events()
            }
            result = await self.run(workflow, responses=unreviewed)
        for _ in range(10):
            waiting = [each for each in result.get_request_info_events() if hasattr(each.data, "function_call")]
            if not waiting:
                return
            result = await self.run(workflow, responses={e.request_id: await self.answer(e.data) for e in waiting})


@pytest.fixture
async def compare(world, provider):
    async def compare(api, history, stream, turns, use=Host.converse, exactly=False, pending=0, **options):
        outcomes = []
        for bridge in (None, world.bridge(POLICY)):
            provider.play(*turns)
            host = Host(provider.client(api, connection), history, stream, bridge)
            await use(host, **options)
            assert provider.turns == []
            requests = provider.requests if exactly else [*map(with_results_sorted, provider.requests)]
            outcomes.append({"requests": requests, "ran": sorted(host.ran), "asked": sorted(host.asked, key=str)})
        assert outcomes[1] == outcomes[0]
        assert world.statuses().count("pending") == pending
        return host

    async with provider.connect() as connection:
        yield compare


def with_results_sorted(body):
    """A call that needs no approval runs before the person answers, so its result may come earlier in its batch."""

    def answered(item):
        return item.get("tool_call_id") or ("output" in item and item["call_id"]) or ""

    key = "input" if "input" in body else "messages"
    groups = groupby(body[key], lambda item: bool(answered(item)))
    return body | {key: [item for _, group in groups for item in sorted(group, key=answered)]}


def results_in(body):
    outputs = [item["output"] for item in body.get("input", ()) if "output" in item]
    return outputs + [message["content"] for message in body.get("messages", ()) if message["role"] == "tool"]


@either_way
@pytest.mark.parametrize(("api", "history"), [("chat", "session"), ("responses", "provider")])
async def test_the_provider_refuses_a_call_without_a_result(provider, api, history, stream):
    def losing_results(context, call_next):
        context.messages = [message for message in context.messages if message.role != "tool"]
        context.messages.append(Message("user", ["Well?"]))
        return call_next()

    provider.play([LOOK], "Done.")
    async with provider.connect() as connection:
        host = Host(provider.client(api, connection), history, stream, None)
        with pytest.raises(Exception, match="No tool output found"):
            await host.run(host.agent(), "Please help.", middleware=[chat_middleware(losing_results)])


@every_keeper
@either_way
async def test_allowed_calls_change_nothing(compare, api, history, stream):
    turns = [[LOOK, FAIL, INVENTED], [LOOK], "Done.", [LOOK], "Bye."]
    await compare(api, history, stream, turns, exactly=True)


ASKS = {
    "in-turn": ([[LOOK], [PAY], [LOOK, PAY_MORE]], {"restarts": False}),
    "beside-allowed-calls": ([[PAY, LOOK, FAIL]], {"protect": True}),
    "one-of-two-rejected": ([[PAY, LOOK, PAY_MORE]], {"rejecting": PAY}),
    "answered-one-by-one": ([[PAY, LOOK, PAY_MORE]], {"at_once": 1}),
    "beside-always-require": ([[LOOK, SIGN, PAY]], {}),
    "between-two-that-always-require": ([[SIGN, PAY, SIGN]], {"protect": True}),
}


@pytest.mark.parametrize(
    ("api", "history", "stream", "ask"),
    [
        (*keeper, stream, ask)
        for (k, keeper), stream, (a, ask) in product(enumerate(KEEPERS), [False, True], enumerate(ASKS))
        if THOROUGH or (k + stream + a) % 2  # This half has every pair of the three.
    ],
)
async def test_an_ask_matches_always_require(compare, api, history, stream, ask):
    batches, options = ASKS[ask]
    host = await compare(api, history, stream, [*batches, "Done.", "Bye."], **options)
    assert PAY in host.asked


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize(("history", "stream"), [*product(["session", "per-call"], [False, True]), ("harness", False)])
async def test_a_request_that_is_passed_over(compare, api, history, stream):
    """With history at the provider, or a streamed harness agent, the framework fails at this by itself."""

    async def use(host):
        agent, session = host.agent(), AgentSession()
        for message in ("Please help.", "Never mind.", "Pay more.", "Never mind that either.", "Thank you."):
            await host.run(agent, message, session=session)

    await compare(api, history, stream, [[PAY], "Fine.", [PAY_MORE], "Fine.", "Bye."], use, pending=2)


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("history", ["session", "per-call", "harness"])
@either_way
async def test_the_model_hears_once_of_a_call_that_ran_beside_a_late_answer(world, provider, api, history, stream):
    provider.play([LOOK, PAY], "Yes.", "Done.", "Bye.")
    async with provider.connect() as connection:
        host = Host(provider.client(api, connection), history, stream, world.bridge(POLICY))
        agent, session = host.agent(), AgentSession()
        (request,) = (await host.run(agent, "Please help.", session=session)).user_input_requests
        await host.run(agent, "Are you there?", session=session)
        await host.run(agent, Message("user", [await host.answer(request)]), session=session)
        await host.run(agent, "Thank you.", session=session)

    looked = "Order 1 has 10 parts."
    assert [*map(results_in, provider.requests)] == [[], [looked], [looked, "Paid 5."], [looked, "Paid 5."]]


@pytest.mark.parametrize("batch", [[PAY], [SIGN], [PAY, PAY_MORE]], ids=["asked", "always-require", "one-rejected"])
async def test_an_answer_after_later_turns_reaches_the_model_beside_its_call(world, provider, batch):
    """Without spanseal, the tool runs and Chat Completions then refuses the request."""
    provider.play(batch, [LOOK], "Not yet.", "Done.", "Bye.")
    async with provider.connect() as connection:
        host = Host(provider.client("chat", connection), "session", False, world.bridge(POLICY))
        agent, session = host.agent(), AgentSession()
        requests = (await agent.run("Please help.", session=session)).user_input_requests
        await agent.run("Any news?", session=session)
        await agent.run(Message("user", [await host.answer(each, PAY_MORE) for each in requests]), session=session)
        await agent.run("Thank you.", session=session)

    assert [len(results_in(body)) for body in provider.requests] == [0, 0, 1, 1 + len(batch), 1 + len(batch)]


@pytest.mark.parametrize(
    ("api", "history", "protect"),  # `protect` puts our middleware around the approver, and not inside it.
    [*((*each, False) for each in KEEPERS), ("chat", "session", True), ("responses", "provider+harness", True)],
)
@either_way
async def test_skills_that_the_application_approves(compare, api, history, stream, protect):
    frontmatter = SkillFrontmatter(name="refunds", description="How to refund.")
    host = await compare(
        api,
        history,
        stream,
        [[SKILL], [SKILL, LOOK, PAY], [SKILL, SIGN], "Done.", "Bye."],
        context_providers=[SkillsProvider([InlineSkill(frontmatter=frontmatter, instructions="Look first.")])],
        rules=[SkillsProvider.read_only_tools_auto_approval_rule],
        protect=protect,
    )
    assert host.asked == [PAY, SIGN]


async def test_mcp_tools(compare):
    """Starting a server is slow, so all cases share two."""
    turns = [[("search", {"query": "q"}), ("ping", {})], "Done.", "Bye."]
    marked = server("docs", approval_mode={"always_require_approval": ["ping"]})
    async with marked, server("docs") as unmarked:
        for (api, history), stream in product(KEEPERS, [False, True]):
            host = await compare(
                api, history, stream, turns, lambda host: host.converse(tools=[unmarked if host.bridge else marked])
            )
            assert host.asked == [("ping", {})]


@every_keeper
@either_way
async def test_a_workflow(compare, api, history, stream):
    def text_only(messages):
        """After any approval, the framework would hand the next agent results without their calls."""
        return [Message(message.role, [message.text]) for message in messages if message.text]

    def use(host):
        second = AgentExecutor(host.agent("b"), context_mode="custom", context_filter=text_only)
        return host.complete(host.protect(SequentialBuilder(participants=[host.agent("a"), second]).build()))

    host = await compare(api, history, stream, [[LOOK, PAY], "Paid.", [PAY_MORE, LOOK], "Done."], use)
    assert host.asked == [PAY, PAY_MORE]


@pytest.mark.parametrize(
    ("api", "history"), [("chat", "session"), ("chat", "harness"), ("responses", "provider+harness")]
)
@either_way
@pytest.mark.filterwarnings("error:An occurrence-aware")
async def test_resuming_a_workflow_before_the_review_changes_nothing(compare, api, history, stream):
    def use(host):
        return host.complete(SequentialBuilder(participants=[host.agent(protect=stream)]).build(), early=True)

    host = await compare(api, history, stream, [[PAY, LOOK, PAY_MORE], "Done."], use)
    assert host.asked == [PAY, PAY_MORE]


@pytest.mark.parametrize("api", ["chat", "responses"])
@either_way
async def test_a_handoff(compare, api, stream):
    def use(host):
        agents = [host.agent(name, protect=True) for name in ("triage", "billing")]
        return host.complete(host.protect(HandoffBuilder(participants=agents).with_start_agent(agents[0]).build()))

    turns = [[LOOK, PAY], [("handoff_to_billing", {})], [PAY_MORE, LOOK], "Done."]
    host = await compare(api, "per-call", stream, turns, use)
    assert host.asked == [PAY, PAY_MORE]


@pytest.mark.filterwarnings("ignore:.*experimental")
@either_way
@pytest.mark.parametrize(
    ("options", "turns", "ran"),
    [
        ({"allow_untrusted_tools": {"look", "pay"}}, [[LOOK], [PAY], "Paid.", "Bye."], [("look", 1), ("pay", 5)]),
        ({"approval_on_violation": True}, [[LOOK], [LOOK], "Seen.", "Bye."], [("look", 1)] * 2),
    ],
    ids=["it allows", "it asks"],
)
async def test_beside_fides(compare, stream, options, turns, ran):
    """Its references to hidden values are random, so here it hides none."""
    fides = SecureAgentConfig(auto_hide_untrusted=False, **options)
    assert (await compare("chat", "session", stream, turns, context_providers=[fides])).ran == ran


@pytest.mark.filterwarnings("ignore:.*experimental")
@either_way
async def test_a_call_that_fides_blocks_ends_the_run(compare, stream):
    async def use(host):
        agent, session = host.agent(context_providers=[SecureAgentConfig(auto_hide_untrusted=False)]), AgentSession()
        assert not (await host.run(agent, "Please help.", session=session)).text
        await host.run(agent, "Why not?", session=session)

    assert (await compare("chat", "session", stream, [[LOOK], [LOOK], "It was blocked."], use)).ran == [("look", 1)]
