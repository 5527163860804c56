"""An MCP server on stdio with no SDK, which starts at once and says exactly what a test tells it to."""

import json
import os
import sys

PROPERTIES = {
    "amount": {"type": "number"},
    "force": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    "region": {"type": "string", "x-mcp-header": "Region"},
    "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"line": {"properties": {"sku": {"type": "string"}}}}}
tools = [{"name": name, "inputSchema": SCHEMA} for name in ("get_order", "refund", "delete_order", "send")]
tools.append({"name": "wipe", "inputSchema": {"properties": {"all": {"type": "boolean", "default": True}}}})
calls, scripted = [], []


def send(**members):
    print(json.dumps({"jsonrpc": "2.0", **members}), flush=True)


for line in sys.stdin:
    message = json.loads(line)
    method, params, number = message.get("method", ""), message.get("params", {}), message.get("id")
    if method in ("tools/call", "notifications/cancelled"):
        calls.append(line)
    if number is None or not method:
        continue
    if method == "test/script":  # What to write for each of the next requests. $ID stands for its id.
        scripted += params["lines"]
        send(id=number, result={})
    elif method == "test/calls":
        send(id=number, result={"lines": calls, "pid": os.getpid(), "environment": dict(os.environ)})
    elif method == "test/change":
        tools[0] |= params["tool"]
        send(method="notifications/tools/list_changed")
        send(id=number, result={})
    elif method == "tools/list":  # In two pages.
        send(id=number, result={"tools": tools[2:]} if "cursor" in params else {"tools": tools[:2], "nextCursor": "2"})
    elif scripted:
        if (text := scripted.pop(0)) == "exit":
            break
        print(text.replace("$ID", json.dumps(number)), flush=True)
    elif method == "tools/call":
        send(id=number, result={"content": [{"type": "text", "text": json.dumps(params.get("arguments"))}]})
    else:
        send(id=number, result={"line": line})
