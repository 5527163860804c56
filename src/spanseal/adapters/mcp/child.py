"""Starts a server's program, without holding up the gateway or handing on any of its descriptors."""

import asyncio
import socket
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from spanseal.adapters.mcp.messages import MAX_MESSAGE_BYTES

_POLL_SECONDS = 0.01


class _Output(asyncio.StreamReaderProtocol):
    def eof_received(self) -> bool:
        super().eof_received()
        return False  # Nothing is written this way, so the socket can be closed.


class _OnSockets:
    """As much of asyncio's `Process` as the gateway uses."""

    def __init__(self, process: subprocess.Popen[bytes], stdin: asyncio.WriteTransport, stdout: asyncio.StreamReader):
        self._process, self.pid, self.kill, self.stdin, self.stdout = process, process.pid, process.kill, stdin, stdout
        threading.Thread(target=process.wait, name="spanseal-child", daemon=True).start()

    async def wait(self) -> int:
        while self._process.returncode is None:  # noqa: ASYNC110 - only while a session closes
            await asyncio.sleep(_POLL_SECONDS)
        return self._process.returncode


Child = asyncio.subprocess.Process | _OnSockets


async def start(command: Sequence[str], environment: Mapping[str, str]) -> Child:
    """Raises `OSError`.

    uvloop's own way runs Python's fork hooks, so the loop would stand still for as long as the ledger is busy. It also
    leaves inherited descriptors open, and closes a pipe that it is given twice. So it gets sockets.
    """
    loop, pipe = asyncio.get_running_loop(), subprocess.PIPE
    if isinstance(loop, asyncio.BaseEventLoop):
        return await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, env=environment, limit=MAX_MESSAGE_BYTES, start_new_session=True
        )
    with ExitStack() as its, ExitStack() as on_failure:
        to_it, its_input = map(its.enter_context, socket.socketpair())
        from_it, its_output = map(its.enter_context, socket.socketpair())
        reader = asyncio.StreamReader(MAX_MESSAGE_BYTES)
        writing, _ = await loop.create_unix_connection(asyncio.Protocol, sock=to_it.dup())
        on_failure.callback(writing.close)
        reading, _ = await loop.create_unix_connection(lambda: _Output(reader), sock=from_it.dup())
        on_failure.callback(reading.close)
        process = subprocess.Popen(  # noqa: ASYNC220, S603 - as asyncio does
            command, stdin=its_input.fileno(), stdout=its_output.fileno(), env=environment, start_new_session=True
        )
        on_failure.pop_all()
    return _OnSockets(process, writing, reader)
