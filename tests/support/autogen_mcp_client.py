"""Runs AutoGen's own MCP clients against mcp_server.py. They need mcp 1.x, so this is a process of its own."""

import asyncio
import json
import sys
from pathlib import Path

from autogen_ext.tools.mcp import McpWorkbench, StdioServerParams, mcp_server_tools
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from spanseal import Bridge
from spanseal.adapters.autogen import GatedWorkbench

from support.adapters import assistant, call, model, on_core, told


async def main(policy, description):
    script = str(Path(__file__).parents[1] / "programs" / "mcp_server.py")
    server = StdioServerParams(command=sys.executable, args=[script, description], read_timeout_seconds=60)
    client = model(call("search", query="cats"), call("search", query=7), call("ping"), "Done.")
    with Bridge(policy) as bridge:
        provider = TracerProvider()
        provider.add_span_processor(bridge.span_processor)
        trace.set_tracer_provider(provider)
        async with GatedWorkbench(bridge, McpWorkbench(server), server="docs") as workbench:
            await assistant(workbench, client).run(task="Go")
        adapted = await on_core(bridge, await mcp_server_tools(server), call("ping"))
    print(json.dumps(told(client) + adapted))


asyncio.run(main(*sys.argv[1:]))
