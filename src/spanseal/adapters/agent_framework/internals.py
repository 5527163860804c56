"""Every use of Agent Framework's private parts. tests/test_framework_internals.py fails when one moves."""

import inspect
from collections.abc import Mapping
from typing import Any

from agent_framework import FunctionTool
from agent_framework._mcp import MCPTool as MCPTool

from spanseal.errors import PolicyError


def mcp_origin(function: FunctionTool) -> tuple[MCPTool, str] | None:
    """The server behind an MCP tool, and the tool's name there."""
    properties = function.additional_properties or {}
    if not properties.get("_mcp_is_tool"):
        return None
    closure = inspect.getclosurevars(function.func).nonlocals if inspect.isfunction(function.func) else {}
    if not isinstance(server := closure.get("mcp_tool"), MCPTool):
        raise PolicyError(f"The MCP server of {function.name} cannot be told, so the call cannot be checked.")
    return server, properties["_mcp_remote_name"]


def mcp_arguments(server: MCPTool, remote_name: str, offered: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `offered` that the framework would send to the server."""
    arguments, _ = server._prepare_call_kwargs(remote_name, {k: v for k, v in offered.items() if k != "_meta"})
    return arguments


def wrapped_agent(function: object) -> object | None:
    """The sub-agent behind a tool that `as_tool` made."""
    return getattr(function, "_wrapped_agent", None)
