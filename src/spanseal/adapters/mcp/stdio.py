"""Serves the one client that started the gateway, over standard input and output."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from spanseal.adapters.mcp.calls import Gateway
from spanseal.adapters.mcp.messages import MAX_MESSAGE_BYTES, Message, Refused, parse
from spanseal.adapters.mcp.relay import Relay
from spanseal.adapters.mcp.upstream import Connect
from spanseal.client.scope import Scope

LAST_ANSWERS_SECONDS = 10  # For the requests that are under way when the input ends.


async def serve(gateway: Gateway, connect: Connect, who: Scope, source: BinaryIO, output: BinaryIO) -> bool:
    """Returns True when the client leaves, and False if the server ends first."""

    def send(message: Message) -> None:
        with suppress(BrokenPipeError):
            output.write(message.text + b"\n")
            output.flush()

    loop, lines = asyncio.get_running_loop(), asyncio.Queue[bytes]()
    put = lambda line: loop.call_soon_threadsafe(lines.put_nowait, line)  # noqa: E731
    threading.Thread(target=_read, args=[source, put], name="spanseal-input", daemon=True).start()
    relay = Relay(gateway, connect, send)
    reading, ending = asyncio.create_task(_pass_on(lines, relay, who, send)), asyncio.create_task(relay.ended.wait())
    if os.name == "posix" and threading.current_thread() is threading.main_thread():
        loop.add_signal_handler(signal.SIGTERM, reading.cancel)
    try:
        await asyncio.wait([reading, ending], return_when=asyncio.FIRST_COMPLETED)
        if reading.done() and not reading.cancelled():
            reading.result()
        if ending.done() and relay.under_way:  # They are about to be told.
            await asyncio.wait(relay.under_way, timeout=LAST_ANSWERS_SECONDS)
        return not ending.done()
    finally:
        reading.cancel()
        ending.cancel()
        await relay.close()


async def _pass_on(lines: asyncio.Queue[bytes], relay: Relay, who: Scope, send: Callable[[Message], None]) -> None:
    while line := await lines.get():
        if not line.strip():
            continue
        try:
            message = parse(line)
        except Refused as refusal:
            send(refusal.answer)
            continue
        if message.is_request:
            relay.ask(message, who, send)
            await asyncio.sleep(0)  # It sets out before the next message does.
        else:
            await relay.tell(message)
    if relay.under_way:
        await asyncio.wait(relay.under_way, timeout=LAST_ANSWERS_SECONDS)


def _read(source: BinaryIO, put: Callable[[bytes], object]) -> None:
    """On a thread, since an event loop cannot watch a file, nor a pipe on Windows."""
    with suppress(RuntimeError):  # The loop has closed.
        with suppress(OSError):
            while line := source.readline(MAX_MESSAGE_BYTES + 1):
                put(line)
                while line and not line.endswith(b"\n"):  # The rest of one that is too long.
                    line = source.readline(MAX_MESSAGE_BYTES)
        put(b"")
