"""The same conversation on each adapter, with real agents. Only the model is scripted."""

import asyncio
import json
from contextlib import asynccontextmanager, nullcontext

from agent_framework import Agent, Content
from autogen_agentchat.agents import AssistantAgent
from autogen_core import AgentId, FunctionCall, SingleThreadedAgentRuntime
from autogen_core.models import CreateResult, FunctionExecutionResultMessage, ModelInfo, RequestUsage, UserMessage
from autogen_core.tool_agent import ToolAgent, tool_agent_caller_loop
from autogen_core.tools import BaseTool, FunctionTool, StaticStreamWorkbench
from autogen_ext.models.replay import ReplayChatCompletionClient

from spanseal.adapters.autogen import GatedWorkbench, GateHandler
from spanseal.client.waiting import Question
from spanseal.testing import ScriptedClient

from support.world import tool_results

TOOLS = AgentId("tools", "default")
PATIENCE_SECONDS = 20
_MODEL = ModelInfo(vision=False, function_calling=True, json_output=False, family="unknown", structured_output=False)


def call(tool, /, **arguments):
    """Every call has the same id, which no adapter may rely on."""
    return FunctionCall("call_1", json.dumps(arguments), tool)


def model(*turns):
    """A turn is text, a call, or a list of parallel calls."""
    usage = RequestUsage(prompt_tokens=1, completion_tokens=1)
    replies = [
        turn
        if isinstance(turn, str)
        else CreateResult(finish_reason="function_calls", content=_listed(turn), usage=usage, cached=False)
        for turn in turns
    ]
    return ReplayChatCompletionClient(replies, _MODEL)


def told(client):
    """What the model was told that its calls returned."""
    messages = client.create_calls[-1]["messages"]
    return [item.content for m in messages if isinstance(m, FunctionExecutionResultMessage) for item in m.content]


def as_tools(functions):
    return [each if isinstance(each, BaseTool) else FunctionTool(each, each.__doc__ or "") for each in functions]


def gated(bridge, functions, *arguments, **options):
    return GatedWorkbench(bridge, StaticStreamWorkbench(as_tools(functions)), *arguments, **options)


def assistant(workbench, client, name="support", **options):
    return AssistantAgent(name, client, workbench=workbench, max_tool_iterations=50, **options)


@asynccontextmanager
async def runtime_with(functions, *handlers, **options):
    """A started runtime with a `ToolAgent`. Leaving it proves that `stop_when_idle` does not hang."""
    runtime = SingleThreadedAgentRuntime(intervention_handlers=list(handlers), **options)
    await ToolAgent.register(runtime, TOOLS.type, lambda: ToolAgent("Tools", as_tools(functions)))
    runtime.start()
    try:
        yield runtime
    finally:
        await asyncio.wait_for(runtime.stop_when_idle(), PATIENCE_SECONDS)


async def caller_loop(runtime, *turns, recipient=TOOLS):
    client = model(*turns, "Done.")
    await tool_agent_caller_loop(runtime, recipient, client, [UserMessage(content="Go", source="user")], [])
    return told(client)


async def on_core(bridge, tools, *turns, subject=None, ask=None):
    async with runtime_with(tools, GateHandler(bridge, subject, ask=ask)) as runtime:
        return await caller_loop(runtime, *turns)


async def on_agentchat(bridge, tools, *turns, subject=None, ask=None):
    """Raises what the host was told of, as the other two do by themselves."""
    errors, client = [], model(*turns, "Done.")
    agent = assistant(gated(bridge, tools, subject, ask=ask, on_error=errors.append), client)
    await asyncio.wait_for(agent.run(task="Go"), PATIENCE_SECONDS)
    if errors:
        raise errors[0]
    return told(client)


async def on_agent_framework(bridge, tools, *turns, subject=None, ask=None):
    script = [
        [Content.from_function_call(f"{n}_{m}", c.name, arguments=c.arguments) for m, c in enumerate(_listed(turn))]
        for n, turn in enumerate(turns)
    ]
    client = ScriptedClient([*script, "Done."])
    agent = Agent(client=client, name="support", tools=tools, middleware=bridge.middleware)
    session = agent.create_session()
    with bridge.acting_for(subject) if subject else nullcontext():
        reply = await agent.run("Go", session=session)
        for request in reply.user_input_requests:
            asked = request.function_call
            answer = await ask(Question("", asked.name, subject, asked.parse_arguments()))
            response = await bridge.review(request, approved=answer.approved, reviewer=answer.reviewer)
            await agent.run(response, session=session)
    return tool_results(client)


def _listed(turn):
    return turn if isinstance(turn, list) else [turn]
