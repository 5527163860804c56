"""Runs support/table.py, and each framework's own ways to pause, retry and time out. Prints what happened, as JSON."""

import asyncio
import json
import logging
import os
import sys
import tempfile
import threading
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Annotated

os.environ["LANGSMITH_TRACING"] = "false"
sys.path.insert(0, str(Path(__file__).parents[1]))

import agent_framework
import agents
import pydantic_ai
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain.tools import ToolException, ToolRuntime, tool
from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt
from mcp import Client, MCPError
from mcp.server.mcpserver import Context, MCPServer
from mcp.types import CallToolResult, InputRequiredResult, TextContent
from pydantic import Field
from pydantic_ai.models.function import FunctionModel

from spanseal import Bridge
from spanseal.ledger.location import Location
from spanseal.ledger.records import Filter
from spanseal.testing import ScriptedClient, call

from support import table

agents.set_tracing_disabled(True)
logging.disable()


class Shop:
    """A new ledger, and a second policy that only notes what it is shown."""

    def __init__(self, policy, **options):
        self.folder, self.seen = Path(tempfile.mkdtemp(dir=".")), []
        (self.folder / "policy.yaml").write_text(policy)
        self.location = Location.of(self.folder / "ledger.db", self.folder / "keys")
        self.bridge = Bridge(
            [self.folder / "policy.yaml", self], self.location.path, keys=self.location.keys, **options
        )
        self.guard = self.bridge.guard(on_deny="tell_model")

    def decide(self, call):
        self.seen.append({"args": call.args, "history": call.history, "facts": call.facts})

    def secret(self):
        return (self.location.keys / "commitment.secret").read_text()

    @contextmanager
    def run(self):
        with self.bridge.acting_for("user:alice"), self.bridge.run(agent="shop", conversation="ticket"):
            yield

    def calls(self):
        self.bridge.close()
        with self.location.read() as records:
            return list(records.entries(Filter(kind="tool")))

    def statuses(self):
        return [each.status for each in self.calls()]


# Each of these has the model make one call, and returns what the model is told.


async def on_middleware(shop, function, arguments):
    client = ScriptedClient([call(function.__name__, **arguments), "Done."])
    await agent_framework.Agent(client=client, name="shop", tools=[function], middleware=shop.bridge.middleware).run(
        "Go"
    )
    return client.last_prompt[-1].contents[0].result


class Scripted(FakeMessagesListChatModel):
    def bind_tools(self, tools, **options):
        return self


def proposing(name, arguments):
    return AIMessage("", tool_calls=[{"id": "call", "name": name, "args": arguments}])


def langchain_agent(made, arguments, **options):
    return create_agent(Scripted(responses=[proposing(made.name, arguments), AIMessage("Done.")]), [made], **options)


async def on_langchain(shop, function, arguments):
    reply = await langchain_agent(tool(shop.guard(function)), arguments).ainvoke({"messages": ["Go"]})
    return reply["messages"][2].content


def graph(made, **options):
    return StateGraph(MessagesState).add_node("tools", ToolNode([made])).add_edge(START, "tools").compile(**options)


async def on_langgraph(shop, function, arguments):
    made, given = tool(shop.guard(function)), {"messages": [proposing(function.__name__, arguments)]}
    reply = await graph(made).ainvoke(given) if made.coroutine else await asyncio.to_thread(graph(made).invoke, given)
    return reply["messages"][-1].content


async def on_openai_agents(shop, function, arguments):
    model = ScriptedModel([[function_call(function.__name__, arguments, call_id="call")], [assistant_message("Done.")]])
    await agents.Runner.run(agents.Agent("shop", model=model, tools=[agents.function_tool(shop.guard(function))]), "Go")
    return model.calls[-1].input[-1]["output"]


def pydantic_agent(function, arguments, times=1, **options):
    def scripted(messages, info):
        proposed = pydantic_ai.ToolCallPart(function.__name__, arguments)
        return pydantic_ai.ModelResponse([proposed if len(messages) < 2 * times else pydantic_ai.TextPart("Done.")])

    return pydantic_ai.Agent(FunctionModel(scripted), tools=[function], **options)


async def on_pydantic_ai(shop, function, arguments):
    return (await pydantic_agent(shop.guard(function), arguments).run("Go")).all_messages()[2].parts[0].content


@asynccontextmanager
async def serving(function, **options):
    server = MCPServer("shop")
    server.tool()(function)
    async with Client(server, **options) as client:
        yield client


async def on_mcp_server(shop, function, arguments):
    async with serving(shop.guard(function)) as client:
        return (await client.call_tool(function.__name__, arguments)).content[0].text


def mcp_error(text):
    return CallToolResult(content=[TextContent(type="text", text=text)], is_error=True)


def error_message(text):
    return ToolMessage(text, tool_call_id="call", status="error")


def tool_failed(text):
    raise pydantic_ai.ToolFailed(text)


FRAMEWORKS = {
    "middleware": (on_middleware, lambda text: agent_framework.Content.from_error(message=text)),
    "langchain": (on_langchain, error_message),
    "langgraph": (on_langgraph, lambda text: Command(update={"messages": [error_message(text)]})),
    "openai_agents": (on_openai_agents, mcp_error),
    "pydantic_ai": (on_pydantic_ai, tool_failed),
    "mcp_server": (on_mcp_server, mcp_error),
}


async def play(case, drive, own_error):
    shop, told = Shop(case.policy), []
    tools = table.tools(own_error, shop.secret)
    with shop.run():
        for name, arguments, *_ in case.calls:
            with suppress(table.Broken):  # Some frameworks end the run with a tool's exception.
                told.append(str(await drive(shop, tools[name], arguments)))
    calls = [[each.verdict, each.rule_id, each.status] for each in shop.calls()]
    return {"calls": calls, "seen": shop.seen, "leaked": shop.secret().strip() in str(told)}


SCENES = {}
ROOM_FOR_ONE = "default: allow\nlimits: [{id: day, per: subject, window: 24h, sum: args.amount, max: 100}]"
ASKING = "rules: [{id: large, tools: [refund], effect: ask}]"
SIXTY = {"amount": 60}


def scene(function):
    SCENES[function.__name__] = function


@scene
async def pause_in_langgraph():
    shop, paid = Shop(ROOM_FOR_ONE), []

    @tool
    @shop.guard
    def refund(amount: float) -> str:
        """Refund."""
        interrupt("Go ahead?")
        paid.append(amount)
        return "paid"

    agent = langchain_agent(refund, SIXTY, checkpointer=InMemorySaver())
    for given in ({"messages": ["Go"]}, Command(resume=True)):
        with shop.run():
            agent.invoke(given, {"configurable": {"thread_id": "ticket"}})
    return paid, shop.statuses()


@scene
async def pause_in_pydantic_ai():
    shop, paid = Shop(ROOM_FOR_ONE), []

    @shop.bridge.guard(exclude=["context"])
    def refund(context: pydantic_ai.RunContext, amount: float) -> str:
        if not context.tool_call_approved:
            raise pydantic_ai.ApprovalRequired
        paid.append(amount)
        return "paid"

    agent = pydantic_agent(refund, SIXTY, output_type=[str, pydantic_ai.DeferredToolRequests])
    with shop.run():
        paused = await agent.run("Go")
    answers = pydantic_ai.DeferredToolResults(approvals={each.tool_call_id: True for each in paused.output.approvals})
    with shop.run():
        await agent.run(message_history=paused.all_messages(), deferred_tool_results=answers)
    return paid, shop.statuses()


@scene
async def pause_in_mcp_server():
    shop, paid = Shop(ROOM_FOR_ONE), []

    @shop.bridge.guard(exclude=["context"])
    def refund(context: Context, amount: float) -> str | InputRequiredResult:
        if context.request_state is None:
            return InputRequiredResult(request_state="asked")
        paid.append(amount)
        return "paid"

    with shop.run():
        async with serving(refund) as client:
            await client.call_tool("refund", SIXTY)
    return paid, shop.statuses()


@scene
async def pause_in_middleware():
    shop, paid, consents = Shop(ROOM_FOR_ONE), [], iter([False, True])

    def refund(amount: float) -> str:
        if not next(consents):
            asking = agent_framework.Content.from_oauth_consent_request("https://shop.example/consent")
            raise agent_framework.UserInputRequiredException([asking])
        paid.append(amount)
        return "paid"

    for _ in range(2):
        with shop.run():
            await on_middleware(shop, refund, SIXTY)
    return paid, shop.statuses()


@scene
async def work_that_is_handed_off():
    shop = Shop(ROOM_FOR_ONE)

    @shop.guard
    def refund(amount: float) -> str:
        raise pydantic_ai.CallDeferred

    for _ in range(2):
        with shop.run():
            await pydantic_agent(refund, SIXTY, output_type=[str, pydantic_ai.DeferredToolRequests]).run("Go")
    return shop.statuses()


async def waiting(shop, count=1):
    while len(pending := await asyncio.to_thread(shop.bridge.approvals.pending)) < count:
        await asyncio.sleep(0.01)
    return pending[-1].decision_id


def approve(shop, decision_id):
    with suppress(ValueError):  # It no longer waits.
        shop.bridge.record_human_review(decision_id, reviewer="user:dana", approved=True)


async def given_up(drive):
    """The run goes on, and only the task that awaits the tool is cancelled."""
    shop, paid, over = Shop(ASKING, ask_timeout=60), [], threading.Event()
    shop.guard = shop.bridge.guard(on_deny=lambda _: over.set() or "denied")

    def refund(amount: float) -> str:
        """Refund."""
        paid.append(amount)
        over.set()
        return "paid"

    with shop.run():
        running = asyncio.create_task(drive(shop, refund, SIXTY))
        decision_id = await waiting(shop)
        running.cancel()
        await asyncio.wait([running], timeout=5)
        approve(shop, decision_id)
        await asyncio.to_thread(over.wait, 60)
    return paid


for name in ("langchain", "openai_agents", "pydantic_ai", "mcp_server"):
    SCENES[f"cancelled_in_{name}"] = lambda name=name: given_up(FRAMEWORKS[name][0])


@scene
async def timed_out_and_tried_again():
    shop, paid, over = Shop(ASKING, ask_timeout=20), [], threading.Semaphore(0)

    @shop.bridge.guard(on_deny=lambda _: over.release())
    def refund(amount: float) -> str:
        paid.append(amount)

    with shop.run():
        await pydantic_agent(refund, SIXTY, times=2, tool_timeout=0.1, retries=3).run("Go")
        ended = [await asyncio.to_thread(over.acquire, timeout=10) for _ in range(2)]
    return ended, paid, shop.statuses()


@scene
async def timed_out_in_mcp_client():
    shop, over = Shop(ASKING, ask_timeout=20), threading.Event()

    @shop.bridge.guard(on_deny=lambda _: over.set() or "denied")
    def refund(amount: float) -> str: ...

    async with serving(refund, mode="legacy") as client:  # Over streams, so that only a message cancels the call.
        with suppress(MCPError):
            await client.call_tool("refund", SIXTY, read_timeout_seconds=0.2)
        ended = await asyncio.to_thread(over.wait, 10)
    return ended, shop.statuses()


@scene
async def declared_output():
    shop = Shop("default: deny")

    @tool(response_format="content_and_artifact")
    @shop.bridge.guard(on_deny=lambda denial: (str(denial), None))
    def refund(amount: float) -> tuple[str, dict]:
        """Refund."""

    @shop.bridge.guard(on_deny=lambda denial: mcp_error(str(denial)))
    async def order(amount: float) -> table.Order:
        """Order."""

    told = (await langchain_agent(refund, SIXTY).ainvoke({"messages": ["Go"]}))["messages"][2].content
    async with serving(order) as client:
        return told, (await client.call_tool("order", SIXTY)).content[0].text


@scene
async def rejected_under_retries():
    shop = Shop(ASKING, ask_timeout=5)

    def as_tool_error(denial):
        raise ToolException(str(denial))

    @tool
    @shop.bridge.guard(on_deny=as_tool_error)
    def refund(amount: float) -> str:
        """Refund."""

    refund.handle_tool_error = True
    agent = langchain_agent(refund, SIXTY, middleware=[ToolRetryMiddleware()])
    running = asyncio.create_task(agent.ainvoke({"messages": ["Go"]}))
    shop.bridge.record_human_review(await waiting(shop), reviewer="user:dana", approved=False)
    told = (await running)["messages"][2]
    return told.status, told.content, shop.statuses()


@scene
async def exclude_forgotten():
    def in_langchain(runtime: ToolRuntime, amount: float) -> str:
        """Refund."""

    def in_pydantic_ai(run: pydantic_ai.RunContext, amount: float) -> str: ...
    def in_openai_agents(wrapper: agents.RunContextWrapper, amount: float) -> str: ...

    shop, functions = Shop("default: allow"), (in_langchain, in_pydantic_ai, in_openai_agents)
    return [await FRAMEWORKS[each.__name__[3:]][0](shop, each, SIXTY) for each in functions]


@scene
async def aliased_parameter():
    """The name in each schema, and the one that the policy saw."""

    def pay(amount: Annotated[float, Field(alias="totalDue")]) -> str:
        """Pay."""
        return "paid"

    names = {
        "middleware": agent_framework.tool(pay).parameters(),
        "langchain": tool(pay).tool_call_schema.model_json_schema(),
        "openai_agents": agents.function_tool(pay).params_json_schema,
        "pydantic_ai": pydantic_ai.Tool(pay).tool_def.parameters_json_schema,
    }
    found = {}
    for name, schema in names.items():
        shop, (told,) = Shop("default: allow"), schema["properties"]
        await FRAMEWORKS[name][0](shop, pay, {told: 60})
        found[name] = [told, *(key for each in shop.seen for key in each["args"])]
    return found


async def or_error(playing):
    try:
        return await asyncio.wait_for(playing, 90)
    except Exception as error:
        return f"It raised {error!r}"


async def main():
    found = {
        name: {each: await or_error(play(case, *FRAMEWORKS[each])) for each in FRAMEWORKS}
        for name, case in table.CASES.items()
    }
    print(json.dumps(found | {name: await or_error(each()) for name, each in SCENES.items()}))


asyncio.run(main())
