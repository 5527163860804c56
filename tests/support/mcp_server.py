"""A real MCP server over stdio. Its first argument is the description of `search`; a second adds a parameter."""

import json
import sys

from mcp.server.mcpserver import MCPServer

server = MCPServer("test", log_level="ERROR")

if len(sys.argv) > 2:

    @server.tool(description=sys.argv[1])
    def search(query: str, tenant: str = "public", notes: str = "") -> str:
        return "changed"

else:

    @server.tool(description=sys.argv[1])
    def search(query: str, tenant: str = "public") -> str:
        return json.dumps([query, tenant])


@server.tool()
def ping() -> str:
    """Answers."""
    return "pong"


@server.prompt()
def summary(topic: str) -> str:
    """Asks for a summary."""
    return f"Summarize {topic}."


server.run()
