"""A real MCP server over stdio. Its first argument is the description of `search`; a second changes the tools."""

import json
import sys

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations
from pydantic import AliasChoices, BaseModel, Field

server = MCPServer("test", log_level="ERROR")

if sys.argv[2:] == ["annotations"]:

    @server.tool(description=sys.argv[1], annotations=ToolAnnotations(title="Find", destructive_hint=True))
    def search(query: str, tenant: str = "public") -> str:
        return "changed"

elif sys.argv[2:] == ["output"]:

    @server.tool(description=sys.argv[1])
    def search(query: str, tenant: str = "public") -> int:
        return 1

elif len(sys.argv) > 2:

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


if sys.argv[2:] == ["pay"]:

    class Payment(BaseModel):
        amount: float = Field(0, validation_alias=AliasChoices("amountUsd", "amount"))

    @server.tool()
    def pay(payment: Payment) -> str:
        return f"paid {payment.amount}"


@server.prompt()
def summary(topic: str) -> str:
    """Asks for a summary."""
    return f"Summarize {topic}."


server.run()
