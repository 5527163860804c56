"""Anyone can open a connection to the gate service or the gateway, with no credential."""

import asyncio
from contextlib import suppress

import pytest
import uvicorn
from starlette.responses import Response

from spanseal import serving
from spanseal.service.ports import open_port

REQUEST = b"GET / HTTP/1.1\r\n\r\n"


@pytest.mark.parametrize("sent", [b"", REQUEST[:-2], REQUEST + REQUEST[:-2]])
async def test_one_that_brings_no_request_is_closed_and_a_slow_answer_is_not(monkeypatch, sent):
    monkeypatch.setattr(serving, "IDLE_SECONDS", 0.05)
    others_left = asyncio.Event()

    async def app(scope, receive, send):
        if scope["path"] == "/slow":
            await others_left.wait()
        await Response("Done")(scope, receive, send)

    listener, server = open_port("127.0.0.1", 0), uvicorn.Server(serving.configured(app, None, 1, log_config=None))
    (slow, to_slow), (silent, to_silent) = [await asyncio.open_connection(*listener.getsockname()) for _ in range(2)]
    to_slow.write(REQUEST.replace(b"/ ", b"/slow "))
    to_silent.write(sent.partition(REQUEST)[1] or sent)
    running = asyncio.create_task(server.serve([listener]))
    try:
        async with asyncio.timeout(60):
            if sent.startswith(REQUEST):
                await silent.readuntil(b"Done")
                to_silent.write(sent.removeprefix(REQUEST))
            with suppress(ConnectionError):  # It may have been closed before the last write.
                assert await silent.read() == b""
            others_left.set()
            await slow.readuntil(b"Done")
    finally:
        to_slow.close()
        to_silent.close()
        server.should_exit = True
        await running
