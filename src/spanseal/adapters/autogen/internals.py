"""All that relies on AutoGen's private parts. Its tests fail if one of them moves."""

import asyncio
import gc
import inspect
from collections.abc import Callable, Iterator
from contextvars import Context
from types import FrameType
from typing import Any

from autogen_core import Agent, AgentId, MessageHandlerContext, SingleThreadedAgentRuntime
from autogen_core.tools import StaticWorkbench, Tool


def calling_runtime() -> SingleThreadedAgentRuntime | None:
    """The runtime that is calling an intervention handler. It passes no reference to itself."""
    owners = (frame.f_locals.get("self") for frame in _callers("_process_next"))
    return next((owner for owner in owners if isinstance(owner, SingleThreadedAgentRuntime)), None)


def before_each_delivery(runtime: SingleThreadedAgentRuntime, prepare: Callable[[Agent], None]) -> None:
    """Calls `prepare` with each agent that is about to get a message, sent or published, however it was made."""
    get_agent = runtime._get_agent

    async def prepared(agent_id: AgentId) -> Agent:
        agent = await get_agent(agent_id)
        prepare(agent)
        return agent

    runtime._get_agent = prepared  # type: ignore[method-assign]


def awaited_reply() -> asyncio.Future[Any] | None:
    """What the sender of the message being delivered waits on. Nothing else shows that its task was cancelled."""
    return next((frame.f_locals["message_envelope"].future for frame in _callers("_process_send")), None)


def calling_agent() -> str | None:
    """The name of the `AssistantAgent` that is calling a workbench. It is otherwise only on a span, if sampled."""
    return next((frame.f_locals.get("agent_name") for frame in _callers("_execute_tool_call")), None)


def handling_agent() -> AgentId | None:
    """The agent whose message handler is running, if this code was reached through a runtime's queue."""
    try:
        return MessageHandlerContext.agent_id()
    except RuntimeError:
        return None


def contexts_of_own_runtimes() -> list[Context]:
    """The context that each runtime was started in, and hands to every handler. It looks through all tasks.

    A team that made its runtime is left out: it starts that anew in each `run`, and so in its caller's context.
    """
    started, teams = [], []
    for task in asyncio.all_tasks():
        frame = getattr(task.get_coro(), "cr_frame", None)
        if frame and frame.f_code.co_qualname == "RunContext._run":
            # `Task.get_context` is new in Python 3.12.
            context = next(each for each in gc.get_referents(task) if isinstance(each, Context))
            started.append((frame.f_locals["self"]._runtime, context))
        elif frame and frame.f_code.co_qualname == "BaseGroupChat.run_stream.<locals>.stop_runtime":
            teams.append(frame.f_locals["self"]._runtime)
    return [context.copy() for runtime, context in started if runtime not in teams]


def current_team() -> str | None:
    """The id of the team whose member is running. A member's address is `{name}_{team}/{team}`."""
    member = handling_agent()
    return member.key if member and member.type.endswith(f"_{member.key}") and len(member.key) == 36 else None


def static_tool(workbench: StaticWorkbench, name: str) -> Tool | None:
    """The tool that the workbench runs under this name."""
    original = workbench._override_name_to_original.get(name, name)
    tools: list[Any] = workbench._tools
    return next((tool for tool in tools if tool.name == original), None)


def _callers(function: str) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name == function:
            yield frame
        frame = frame.f_back
