"""The MCP gateway, as the real command or in this process."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from itertools import count

import httpx

from spanseal.adapters.mcp import http, stdio
from spanseal.adapters.mcp.calls import Gateway
from spanseal.adapters.mcp.upstream import Program
from spanseal.bridge import parts_of
from spanseal.client.scope import Scope
from spanseal.service.server import listen

from support.backends import program
from support.world import ALLOW_ALL, ROOT

BARE = [sys.executable, "-I", "-S", str(ROOT / "tests" / "programs" / "mcp_bare_server.py")]
CONFORMING = [sys.executable, str(ROOT / "tests" / "programs" / "mcp_conformance_server.py")]
STATELESS = {"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


def node(package, script="dist/index.js"):
    """The command for one of the protocol's own npm packages."""
    return [
        str(program("mcp/node/bin/node")),
        str(program(f"mcp/node_modules/@modelcontextprotocol/{package}/{script}")),
    ]


def command(world, *options, policy=ALLOW_ALL):
    where = ["--policy", world.policy(policy), "--ledger", world.ledger, "--keys", world.keys] if policy else []
    return [sys.executable, "-m", "spanseal", "mcp", "--name", "shop", *map(str, (*where, *options))]


@contextmanager
def listening(arguments, **options):
    """A program that prints its URL."""
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, **options) as process:
        try:
            yield json.loads(process.stdout.readline())["url"]
        finally:
            process.terminate()


def bare(*arguments):
    return partial(Program, [*BARE, *map(str, arguments)], {})


def text_of(response):
    return response["result"]["content"][0]["text"]


class Piped:
    """A client that writes and reads lines."""

    def __init__(self, writer, reader):
        self._writer, self._reader, self._ids = writer, reader, count(100)

    def write(self, line):
        self._writer.write(
            (line if isinstance(line, bytes) else json.dumps({"jsonrpc": "2.0"} | line).encode()) + b"\n"
        )
        self._writer.flush()

    async def line(self):
        return await asyncio.wait_for(self._reader.readline(), 60)

    async def read(self):
        return json.loads(await self.line())

    async def ask(self, method, /, **params):
        self.write({"id": (number := next(self._ids)), "method": method, "params": params})
        while (message := await self.read()).get("id") != number or "method" in message:
            pass
        return message

    async def call(self, name, arguments=None, **params):
        return await self.ask("tools/call", name=name, arguments=arguments or {}, **params)

    async def received(self):
        """The calls that the bare server has had."""
        return [json.loads(line)["params"] for line in (await self.ask("test/calls"))["result"]["lines"]]


@asynccontextmanager
async def piped(bridge, connect=None, subject="user:alice", name="shop", exports_spans=False):
    (source, writer), (reader, output) = ((os.fdopen(r, "rb"), os.fdopen(w, "wb")) for r, w in (os.pipe(), os.pipe()))
    lines, gateway = asyncio.StreamReader(2**24), Gateway(parts_of(bridge)[0], name, exports_spans)
    pipe, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), reader)
    serving = asyncio.create_task(stdio.serve(gateway, connect or bare(), Scope(subject), source, output))
    try:
        yield Piped(writer, lines)
    finally:
        writer.close()
        await serving
        output.close()
        pipe.close()


@asynccontextmanager
async def over_http(bridge, connect=None, subject="user:alice"):
    server = http.Server(http.App(Gateway(parts_of(bridge)[0], "shop"), connect or bare(), subject))
    with listen("127.0.0.1", 0, has_tls=False) as listener:
        serving, url = asyncio.create_task(server.serve([listener])), f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            async with httpx.AsyncClient(base_url=url, verify=False, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            await serving


def stateless(method, /, headers=None, meta=None, **params):
    """The arguments of a POST."""
    routing = {"mcp-protocol-version": "2026-07-28", "mcp-method": method}
    routing |= {"mcp-name": params["name"]} if "name" in params else {}
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params | {"_meta": STATELESS | (meta or {})}}
    return {"url": "/mcp", "json": body, "headers": routing | (headers or {})}
