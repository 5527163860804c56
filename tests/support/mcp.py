"""The test MCP server, as a tool."""

import sys

from agent_framework import MCPStdioTool

from support.world import ROOT

SERVER = str(ROOT / "tests" / "programs" / "mcp_server.py")


def server(name, *arguments, **options):
    return MCPStdioTool(
        name, sys.executable, args=[SERVER, *(arguments or ["Searches."])], **{"load_prompts": False} | options
    )
