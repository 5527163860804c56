"""A real MCP server over stdio that sends one order in each of the forms that servers use."""

import json

from mcp.server.mcpserver import MCPServer
from mcp.types import CallToolResult, ImageContent, TextContent
from pydantic import BaseModel

server = MCPServer("shop", log_level="ERROR")
IMAGE = ImageContent(type="image", data="aGk=", mime_type="image/png")
SUMMARY = TextContent(type="text", text="The order was paid.")


class Order(BaseModel):
    paid: float


@server.tool()
def get_model(order: int) -> Order:
    return Order(paid=80)


@server.tool()
def get_json_text(order: int) -> str:
    return json.dumps({"paid": 80})


@server.tool()
def get_with_image(order: int) -> CallToolResult:
    return CallToolResult(content=[TextContent(type="text", text=json.dumps({"paid": 80})), IMAGE])


@server.tool()
def get_with_summary(order: int) -> CallToolResult:
    return CallToolResult(content=[SUMMARY], structured_content={"paid": 80})


@server.tool()
def get_with_summary_and_image(order: int) -> CallToolResult:
    return CallToolResult(content=[SUMMARY, IMAGE], structured_content={"paid": 80})


server.run()
