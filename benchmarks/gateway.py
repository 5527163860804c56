"""The processor time that a proxy takes for one MCP call: gateway.py SIDE FOLDER MODE [FASTMCP_PYTHON].

The official client calls it over HTTP, and it calls the official server over stdio. Only the proxy's process counts.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

CALLS = 300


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


async def seconds_per_call(url, pid, mode):
    from mcp import Client

    async with Client(url, mode=mode) as client:

        async def clock_after(calls):
            for n in range(calls):
                assert (await client.call_tool("echo", {"text": str(n)})).content[0].text == str(n)
            return processor_seconds(pid)

        return -(await clock_after(CALLS // 10) - await clock_after(CALLS)) / CALLS


def measure(command, folder, mode):
    environment = os.environ | {"FASTMCP_CHECK_FOR_UPDATES": "off"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=folder, env=environment) as proxy:
        try:
            print(asyncio.run(seconds_per_call(json.loads(proxy.stdout.readline())["url"], proxy.pid, mode)))
        finally:
            proxy.terminate()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["echo"]:
            echo()
        case ["fastmcp_proxy", python]:
            fastmcp_proxy(python)
        case ["fastmcp", folder, mode, python]:
            measure([python, __file__, "fastmcp_proxy", sys.executable], folder, mode)
        case ["spanseal", folder, mode]:
            rule = "{id: short, tools: [echo], when: size(args.text) < 100, effect: allow}"
            Path(folder, "policy.yaml").write_text(f"default: deny\nrules: [{rule}]\n")
            gateway = [sys.executable, "-m", "spanseal", "mcp", "--name", "echo", "--policy", "policy.yaml", "--json"]
            measure([*gateway, "--listen", "0", "--", sys.executable, __file__, "echo"], folder, mode)
