"""Every use of Agent Framework's private parts. Its tests fail when one moves."""

import inspect
from collections.abc import Mapping
from typing import Any

from agent_framework import AgentExecutor, Executor, FunctionInvocationContext, FunctionTool
from agent_framework._mcp import MCPTool as MCPTool

from spanseal.errors import PolicyError


def validated(function: FunctionTool, arguments: Any, context: FunctionInvocationContext | None) -> dict[str, Any]:
    """What `invoke` would pass to the function. With a context, `invoke` then reuses these very values."""
    if context is None:
        return function._prepare_arguments(arguments)
    return function._prepare_context_arguments(context, arguments)


def mcp_origin(function: FunctionTool) -> tuple[MCPTool, str | None] | None:
    """The server behind an MCP tool, and the tool's name there. A prompt that is offered as a tool has no such name."""
    properties = function.additional_properties or {}
    if "_mcp_remote_name" not in properties:
        return None
    closure = inspect.getclosurevars(function.func).nonlocals if inspect.isfunction(function.func) else {}
    if not isinstance(server := closure.get("mcp_tool"), MCPTool):
        raise PolicyError(f"The MCP server of {function.name} cannot be told, so the call cannot be checked.")
    return server, properties["_mcp_remote_name"] if properties.get("_mcp_is_tool") else None


def mcp_arguments(server: MCPTool, remote_name: str, offered: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `offered` that the framework would send to the server."""
    arguments, _ = server._prepare_call_kwargs(remote_name, {k: v for k, v in offered.items() if k != "_meta"})
    return arguments


def wrapped_agent(function: object) -> object | None:
    """The sub-agent behind a tool that `as_tool` made."""
    return getattr(function, "_wrapped_agent", None)


def managing_agent(executor: Executor) -> object | None:
    """The agent that leads a group chat or a Magentic workflow."""
    return getattr(getattr(executor, "_manager", executor), "_agent", None)


def session_id(executor: AgentExecutor) -> str:
    """That of a workflow's participant. It is in the workflow's checkpoints, and the workflow's own id is not."""
    return executor._session.session_id
