"""Asks an MCP server for its tools, as an agent would see them."""

from collections.abc import Sequence

from agent_framework import MCPStdioTool, MCPStreamableHTTPTool

from spanseal.adapters.agent_framework.tools import describe
from spanseal.client.proposal import Tool
from spanseal.errors import BadInput
from spanseal.extras import require_extra

TIMEOUT_SECONDS = 60


async def list_tools(name: str, command: Sequence[str], url: str | None, prefix: str | None) -> list[Tool]:
    # The framework hides an ImportError in errors of its own.
    require_extra("Connecting to an MCP server", "mcp", "mcp", "tenacity")
    server = (
        MCPStreamableHTTPTool(name, url, tool_name_prefix=prefix, request_timeout=TIMEOUT_SECONDS)
        if url
        else MCPStdioTool(
            name, command[0], args=list(command[1:]), tool_name_prefix=prefix, request_timeout=TIMEOUT_SECONDS
        )
    )
    try:
        async with server:
            return [describe(function) for function in server.functions]
    except Exception as error:
        raise BadInput(
            f"The MCP server {name} could not be reached: {error.args[0] if error.args else error!r}"
        ) from None
