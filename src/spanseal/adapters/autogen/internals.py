"""All that relies on AutoGen's private parts. tests/test_autogen.py fails if one of them moves."""

import asyncio
import inspect
from collections.abc import Callable, Iterator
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


def current_team() -> str | None:
    """The id of the team whose member is running. A member's address is `{name}_{team}/{team}`."""
    try:
        member = MessageHandlerContext.agent_id()
    except RuntimeError:
        return None
    return member.key if member.type.endswith(f"_{member.key}") and len(member.key) == 36 else None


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
