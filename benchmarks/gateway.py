"""The processor time that a proxy takes for one MCP call: gateway.py beside_fastmcp FOLDER MODE FASTMCP_PYTHON.

The official client calls it over HTTP, and it calls the official server over stdio. Only the proxy's process counts.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

CALLS = 50  # In one turn.
TURNS = 8


def echo():
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("echo", log_level="ERROR")

    @server.tool()
    def echo(text: str) -> str:
        return text

    server.run()


def fastmcp_proxy(python):
    import uvicorn
    from fastmcp.client.transports import StdioTransport
    from fastmcp.server import create_proxy

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(json.dumps({"url": f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"}), flush=True)
    app = create_proxy(StdioTransport(python, [__file__, "echo"])).http_app()
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


def processor_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


async def seconds_per_call(proxies, mode):
    """For each proxy. They take short turns, so that both meet the same machine."""
    from mcp import Client

    async def turn(client):
        for n in range(CALLS):
            assert (await client.call_tool("echo", {"text": str(n)})).content[0].text == str(n)

    async with AsyncExitStack() as stack:
        urls = [json.loads(proxy.stdout.readline())["url"] for proxy in proxies]
        clients = [await stack.enter_async_context(Client(url, mode=mode)) for url in urls]

        async def clocks_after(turns):
            for client in clients * turns:
                await turn(client)
            return [processor_seconds(proxy.pid) for proxy in proxies]

        warm, done = await clocks_after(1), await clocks_after(TURNS)
    return [(end - start) / (CALLS * TURNS) for start, end in zip(warm, done, strict=True)]


def measure(folder, mode, fastmcp_python):
    rule = "{id: short, tools: [echo], when: size(args.text) < 100, effect: allow}"
    Path(folder, "policy.yaml").write_text(f"default: deny\nrules: [{rule}]\n")
    gateway = [sys.executable, "-m", "spanseal", "mcp", "--name", "echo", "--policy", "policy.yaml", "--json"]
    commands = (
        [*gateway, "--listen", "0", "--", sys.executable, __file__, "echo"],
        [fastmcp_python, __file__, "fastmcp_proxy", sys.executable],
    )
    environment, proxies = os.environ | {"FASTMCP_CHECK_FOR_UPDATES": "off"}, []
    with ExitStack() as stack:
        for command in commands:
            proxy = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, cwd=folder, env=environment))
            stack.callback(proxy.terminate)
            proxies.append(proxy)
        print(asyncio.run(seconds_per_call(proxies, mode)))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["echo"]:
            echo()
        case ["fastmcp_proxy", python]:
            fastmcp_proxy(python)
        case ["beside_fastmcp", *arguments]:
            measure(*arguments)
