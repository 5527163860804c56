"""The gateway as an HTTP server, and as the client of one."""

import asyncio
import json
import re
from contextlib import asynccontextmanager
from functools import partial

import pytest
import uvicorn
from mcp.server.mcpserver import Context, MCPServer

from spanseal.adapters.mcp import http
from spanseal.adapters.mcp.upstream import Remote
from spanseal.service.server import listen

from support.gateway import HELLO, STATELESS, over_http, piped, stateless, text_of
from support.tokens import ISSUER, OTHER_KEY, publish_keys, token
from support.world import ALLOW_ALL, POLICY

URL = "https://tools.example/mcp"
USERS = f"""\
subject_identity: {{issuer: '{ISSUER}', audience: '{URL}', jwks: jwks.json, prefix: 'user:'}}
default: deny
rules: [{{id: staff, tools: ["*"], when: "claims.role == 'staff'", effect: allow}}]
"""


def bearer(**claims):
    return {"authorization": f"Bearer {token(**{'aud': URL, 'role': 'staff'} | claims)}"}


async def ask(client, method, headers, **params):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return await client.post("/mcp", json=body, headers=headers)


async def session(client, headers):
    return headers | {"mcp-session-id": (await ask(client, "initialize", headers, **HELLO)).headers["mcp-session-id"]}


@pytest.fixture
async def upstream():
    """The official SDK's server, on loopback. `restart` makes it forget its sessions.

    It is in this process, so a bridge that is `traced` would take its spans for ungoverned calls.
    """

    class Upstream:
        def __init__(self):
            self.requests, self.lives = [], []

        async def restart(self):
            server, up = MCPServer("shop", log_level="CRITICAL"), asyncio.Event()

            @server.tool()
            async def get_order(ctx: Context) -> str:
                await ctx.report_progress(1, 2)
                return "delivered"

            async def live():
                async with server.session_manager.run():
                    up.set()
                    await asyncio.Event().wait()

            self.app = server.streamable_http_app()
            self.lives.append(asyncio.create_task(live()))
            await up.wait()

        async def __call__(self, scope, receive, send):
            self.requests.append((scope["method"], {name.decode(): value.decode() for name, value in scope["headers"]}))
            await self.app(scope, receive, send)

    await (app := Upstream()).restart()
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    with listen("127.0.0.1", 0, has_tls=False) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        app.connect = partial(Remote, f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", {})
        yield app
        for life in app.lives:
            life.cancel()
        server.should_exit = server.force_exit = True
        await asyncio.gather(serving, *app.lives, return_exceptions=True)


async def test_the_subject_is_that_of_a_token_for_the_gateway_which_goes_no_further(world, upstream):
    publish_keys(world.folder)
    async with over_http(world.bridge(USERS, traced=False), upstream.connect, subject=None) as client:
        for headers in ({}, bearer(aud="another"), bearer(key=OTHER_KEY), bearer(exp=1), bearer(typ="ID")):
            refused = await client.post(**stateless("tools/list", headers))
            where = 'Bearer resource_metadata="https://tools.example/.well-known/oauth-protected-resource/mcp"'
            assert (refused.status_code, refused.headers["www-authenticate"].startswith(where)) == (401, True)
        assert upstream.requests == []
        about = (await client.get("/.well-known/oauth-protected-resource/mcp")).json()
        assert (about["resource"], about["authorization_servers"]) == (URL, [ISSUER])

        call = partial(stateless, "tools/call", name="get_order")
        assert text_of((await client.post(**call(bearer() | {"cookie": "a=b"}))).json()) == "delivered"
        assert "denied" in text_of((await client.post(**call(bearer(sub="eve", role="guest")))).json())
        danas = await session(client, bearer())
        assert (await ask(client, "ping", danas | bearer(sub="eve"))).status_code == 404
        assert (await ask(client, "ping", danas)).status_code == 200
    assert [(each.subject, each.status) for each in world.decisions()] == [
        ("user:dana", "executed"),
        ("user:eve", "denied"),
    ]
    assert [name for _, headers in upstream.requests for name in headers if name in ("authorization", "cookie")] == []


async def test_a_web_page_and_headers_that_disagree_with_the_body_are_refused(world):
    async with over_http(world.bridge(ALLOW_ALL)) as client:
        call = partial(stateless, "tools/call", name="refund", arguments={"region": "eu"})
        for headers, status in (
            ({"origin": "https://elsewhere.example"}, 403),
            ({"host": "elsewhere.example"}, 403),
            ({"content-type": "text/plain"}, 415),
            ({"mcp-name": "get_order"}, 400),
            ({"mcp-method": "tools/list"}, 400),
            ({"mcp-param-region": "us"}, 400),
            ({}, 200),
        ):
            assert (await client.post(**call({"mcp-param-region": "eu"} | headers))).status_code == status
    assert world.statuses() == ["executed"]


async def test_after_a_handshake_no_header_tells_the_server_of_another_call(world, upstream):
    async with over_http(world.bridge(ALLOW_ALL, traced=False), upstream.connect) as client:
        headers = await session(client, {}) | {"mcp-name": "refund", "mcp-param-region": "us", "baggage": "a=b"}
        await ask(client, "tools/call", headers, name="get_order")
    sent = {name for _, headers in upstream.requests for name in headers}
    assert sent & {"mcp-name", "mcp-param-region", "baggage"} == {"baggage"}


async def test_each_session_has_one_server_which_ends_with_it(world, monkeypatch):
    monkeypatch.setattr(http, "MAX_SESSIONS_PER_SUBJECT", 2)

    async def server_of(headers):
        response = await ask(client, "test/calls", headers)
        return response.json()["result"]["pid"] if response.is_success else response.status_code

    async with over_http(world.bridge()) as client:
        one, two = await session(client, {}), await session(client, {})
        assert await server_of(one) == await server_of(one) != await server_of(two)
        three = await session(client, {})
        await client.delete("/mcp", headers=three)
        assert [await server_of(each) for each in (one, three, {})] == [404, 404, 400]
        assert (await ask(client, "ping", two)).is_success


async def test_stateless_clients_with_the_same_ids_get_their_own_answers(world, upstream):
    async with over_http(world.bridge()) as client:
        calls = [stateless("tools/call", name="get_order", arguments={"order": n}) for n in range(8)]
        responses = await asyncio.gather(*(client.post(**each) for each in calls))
        assert [(each.json()["id"], text_of(each.json())) for each in responses] == [
            (1, f'{{"order": {n}}}') for n in range(8)
        ]
    async with over_http(world.bridge(traced=False), upstream.connect) as client:
        events = await client.post(**stateless("tools/call", name="get_order", meta={"progressToken": "mine"}))
        progress, result = (json.loads(line[5:]) for line in events.text.splitlines() if line.startswith("data:"))
        assert (progress["params"]["progressToken"], text_of(result)) == ("mine", "delivered")


async def test_one_upstream_session_serves_a_client_and_is_opened_anew_after_a_restart(world, upstream):
    def sessions():
        return {headers["mcp-session-id"] for _, headers in upstream.requests if "mcp-session-id" in headers}

    async with piped(world.bridge(POLICY, traced=False), upstream.connect) as client:
        assert text_of(await client.call("get_order", _meta=STATELESS)) == "delivered"
        await client.ask("initialize", **HELLO)
        client.write({"method": "notifications/initialized"})
        assert [text_of(await client.call("get_order")) for _ in range(3)] == ["delivered"] * 3
        assert len(sessions()) == 1
        await upstream.restart()
        assert (text_of(await client.call("get_order")), len(sessions())) == ("delivered", 2)
    assert (upstream.requests[-1][0], world.statuses()) == ("DELETE", ["executed"] * 5)


@asynccontextmanager
async def replying(world, *replies):
    """A client of a server that gives these to its calls, requests for a task's result, and resumptions."""
    waiting, calls = list(replies), []

    async def serve(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        length = re.search(rb"content-length: (\d+)", head)
        request = json.loads(await reader.readexactly(int(length[1]))) if length else {}
        calls.extend([request] * (request.get("method") == "tools/call"))
        is_scripted = request.get("method") in ("tools/call", "tasks/result") or b"last-event-id" in head
        status, body = waiting.pop(0) if is_scripted and waiting else (200, {"result": HELLO})
        kind = "text/event-stream" if isinstance(body, str) else "application/json"
        text = body if isinstance(body, str) else json.dumps({"jsonrpc": "2.0", "id": request.get("id")} | body)
        writer.write(f"HTTP/1.0 {status} -\r\ncontent-type: {kind}\r\nmcp-session-id: s\r\n\r\n{text}".encode())
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        connect = partial(Remote, f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/mcp", {})
        async with piped(world.bridge(ALLOW_ALL), connect) as client:
            await client.ask("initialize", **HELLO)
            yield client, calls


async def test_a_call_that_the_server_had_begun_is_not_sent_again_after_its_restart(world):
    forgotten = {"error": {"code": -32600, "message": "Session not found"}}
    async with replying(world, (200, "id: e1\nretry: 1\ndata:\n\n"), (404, forgotten)) as (client, calls):
        response = await client.call("refund")
        assert (len(calls), "error" in response, world.statuses()) == (1, True, ["unknown"])


async def test_a_call_has_failed_only_if_the_server_says_so_or_did_not_take_it(world):
    replies = (504, "Timed out."), (202, ""), (200, {"result": {}, "Result": {}}), (429, "Too many.")
    async with replying(world, *replies) as (client, _):
        assert ["error" in await client.call("refund") for _ in replies] == [True] * 4
    assert world.statuses() == ["unknown", "unknown", "unknown", "failed"]


async def test_a_tasks_result_that_cannot_be_fetched_is_no_failure_of_the_call(world):
    task, lost = (200, {"result": {"task": {"taskId": "t"}}}), {"error": {"code": -32602, "message": "Expired."}}
    async with replying(world, task, (429, "Too many."), (200, {"result": {}}), task, (200, lost)) as (client, _):
        await client.call("refund", task={})
        assert ["error" in await client.ask("tasks/result", taskId="t") for _ in range(2)] == [True, False]
        await client.call("refund", task={})
        assert (await client.ask("tasks/result", taskId="t"))["error"] == lost["error"]
    assert world.statuses() == ["executed", "unknown"]


async def test_a_stream_that_the_server_breaks_off_is_resumed(world):
    async def serve(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        resumed = b"last-event-id: e1" in head
        await reader.readexactly(0 if resumed else int(head.split(b"content-length: ")[1].split()[0]))
        events = b'data: {"jsonrpc": "2.0",\r\ndata: "id": 1, "result": {}}' if resumed else b"id: e1\nretry: 1\ndata:"
        writer.write(b"HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n: hello\n\n" + events + b"\n\n")
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        connect = partial(Remote, f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/mcp", {})
        async with piped(world.bridge(), connect) as client:
            assert (await client.ask("ping"))["result"] == {}
