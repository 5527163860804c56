"""The two ways to reach a server. Each is one session with it, and each request in it has a number as its id."""

import asyncio
import logging
import os
import re
import signal
import ssl
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Protocol

import httpx
from mcp.shared.inbound import NAME_BEARING_METHODS, encode_header_value
from msgspec.structs import replace

from spanseal.adapters.mcp import child
from spanseal.adapters.mcp.messages import (
    CANCELLED,
    INTERNAL_ERROR,
    MAX_MESSAGE_BYTES,
    PROGRESS_TOKEN,
    SUBSCRIPTION,
    VERSION,
    Message,
    Refused,
    Sink,
    error,
    parse,
)

GRACE_SECONDS = 2  # For a server to end by itself, and again once it has been told to.
RECONNECT_SECONDS = 1
_SESSION = "mcp-session-id"
_ACCEPT = {"accept": "application/json, text/event-stream", "content-type": "application/json"}
# What a server prints may have an `id` too, and must not end the request that has the same one.
_LIKE_A_MESSAGE = re.compile(rb'"(?:jsonrpc|result|error)"')
_tls = cache(ssl.create_default_context)

log = logging.getLogger("spanseal")


class Broken(Exception):
    """No answer will come. Its text holds nothing of any message."""

    def __init__(self, cause: str, *, was_sent: bool = True) -> None:
        super().__init__(f"The MCP server {cause}.")
        self.was_sent = was_sent


class Upstream(Protocol):
    ended: asyncio.Event  # Set once it is of no more use.

    async def ask(self, request: Message, meanwhile: Sink) -> Message:
        """Returns the response, or raises `Broken`. `meanwhile` gets what the server sends about this request."""

    async def tell(self, message: Message) -> None: ...

    async def close(self) -> None: ...


Connect = Callable[[Sink], Upstream]  # The sink gets what the server sends about no request.


class Program:
    """A child process, over its standard input and output."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], unasked: Sink) -> None:
        self.ended = asyncio.Event()
        self._unasked = unasked
        self._waiting: dict[object, tuple[Message, Sink, asyncio.Future[Message]]] = {}
        self._started = asyncio.Event()
        self._process: child.Child | None = None
        self._cause = "has ended"
        self._running = asyncio.create_task(self._run(command, environment))

    async def ask(self, request: Message, meanwhile: Sink) -> Message:
        await self._started.wait()
        if self.ended.is_set():
            raise Broken(self._cause, was_sent=False)
        response = asyncio.Future[Message]()
        self._waiting[request.id] = request, meanwhile, response
        self._write(request)
        try:
            return await response
        except asyncio.CancelledError as cancelled:
            self._write(_cancellation(request, cancelled))
            raise
        finally:
            del self._waiting[request.id]

    async def tell(self, message: Message) -> None:
        await self._started.wait()
        self._write(message)

    async def close(self) -> None:
        await self._started.wait()
        if not (process := self._process) or not process.stdin:
            return
        process.stdin.close()
        for next_step in (signal.SIGTERM, getattr(signal, "SIGKILL", signal.SIGTERM)):
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), GRACE_SECONDS)
                break
            with suppress(ProcessLookupError):  # A launcher such as npx has the real server as its child.
                os.killpg(process.pid, next_step) if os.name == "posix" else process.kill()
        self._running.cancel()

    def _write(self, message: Message) -> None:
        if self._process and self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(message.text + b"\n")

    async def _run(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        try:
            self._process = await child.start(command, environment)
            self._started.set()
            while self._process.stdout and (line := await self._process.stdout.readline()):
                if line.strip() and not _LIKE_A_MESSAGE.search(line):
                    log.warning("Skipped a line of the server's output that is not an MCP message. Logs go to stderr.")
                elif message := _read(line):
                    self._deliver(message)
                    await asyncio.sleep(0)  # A response gets out before the message that follows it.
        except OSError as failure:
            self._cause = f"could not be started: {failure.strerror}"
        except ValueError:
            self._cause = f"sent a message of more than {MAX_MESSAGE_BYTES:,} bytes"
        finally:
            self._started.set()
            self.ended.set()
            for _, _, response in self._waiting.values():
                if not response.done():
                    response.set_exception(Broken(self._cause))

    def _deliver(self, message: Message) -> None:
        if message.method:
            self._sink_for(message)(message)
        elif type(message.id) is int and (found := self._waiting.get(message.id)) and not found[2].done():
            found[2].set_result(message)

    def _sink_for(self, message: Message) -> Sink:
        """A pipe does not say which request a message is about, and a client over HTTP gets it on that one's stream."""
        waiting = [(request, sink) for request, sink, response in self._waiting.values() if not response.done()]
        if (token := message.get("params", "progressToken")) is not None:
            about = [sink for request, sink in waiting if request.get(*PROGRESS_TOKEN) == token]
        elif (subscription := message.get("params", *SUBSCRIPTION)) is not None:
            about = [sink for request, sink in waiting if request.id == subscription]
        elif message.is_request or message.method == "notifications/message":
            about = [sink for request, sink in waiting if request.method != "subscriptions/listen"]
        else:
            about = []
        return about[-1] if about else self._unasked


class Remote:
    """Streamable HTTP. When the server has forgotten the session, as after a restart, a new one is opened."""

    def __init__(self, url: str, headers: Mapping[str, str], unasked: Sink) -> None:
        self.ended = asyncio.Event()
        self._url, self._unasked = url, unasked
        # A client of its own, so that no cookie passes from one subject to another. It heeds no proxy setting.
        self._http = httpx.AsyncClient(
            headers=headers,
            verify=_tls() if url.startswith("https") else False,
            trust_env=False,
            timeout=httpx.Timeout(None, connect=10),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=4),
        )
        self._session: dict[str, str] = {}  # The headers that each of its requests has.
        self._handshake: list[Message] = []
        self._shaking_hands = asyncio.Lock()
        self._listening: asyncio.Task[None] | None = None

    async def ask(self, request: Message, meanwhile: Sink) -> Message:
        async with self._shaking_hands:
            if request.method == "initialize":
                return await self._initialize(request, meanwhile)
            session = self._session
        try:
            response = await self._exchange(request, meanwhile)
            if response.status == 404 and _SESSION in session:
                await self._reopen(session)
                response = await self._exchange(request, meanwhile)
        except asyncio.CancelledError as cancelled:
            if not request.is_stateless:  # There, closing the stream says so.
                await self._post(_cancellation(request, cancelled))
            raise
        return response

    async def tell(self, message: Message) -> None:
        if message.method:  # A response may be what the handshake waits for.
            async with self._shaking_hands:
                pass
        await self._post(message)
        if message.method == "notifications/initialized" and not self._listening:
            self._handshake.append(message)
            self._listening = asyncio.create_task(self._listen())

    async def close(self) -> None:
        self.ended.set()
        if self._listening:
            self._listening.cancel()
        if _SESSION in self._session:
            with suppress(httpx.HTTPError):
                await self._http.delete(self._url, headers=self._session, timeout=GRACE_SECONDS)
        await self._http.aclose()

    async def _initialize(self, request: Message, meanwhile: Sink) -> Message:
        response = await self._exchange(request, meanwhile, session := dict[str, str]())
        if isinstance(version := response.get("result", "protocolVersion"), str):
            self._session = session | {"mcp-protocol-version": encode_header_value(version)}
            self._handshake[:1] = [request]
        return response

    async def _reopen(self, forgotten: dict[str, str]) -> None:
        async with self._shaking_hands:
            if self._session is forgotten and "result" in (await self._initialize(self._handshake[0], _drop)).body:
                for message in self._handshake[1:]:
                    await self._post(message)

    async def _exchange(self, request: Message, meanwhile: Sink, new_session: dict[str, str] | None = None) -> Message:
        events, method = _Events(), "POST"
        headers = self._headers(request) if new_session is None else _ACCEPT | dict(request.headers)
        try:
            while True:
                content = request.text if method == "POST" else None
                async with self._http.stream(method, self._url, content=content, headers=headers) as reply:
                    if method == "GET" and reply.status_code != 200:  # It has the request, which must not go again.
                        raise Broken("gave no answer")
                    if new_session is not None and _SESSION in reply.headers:
                        new_session[_SESSION] = headers[_SESSION] = reply.headers[_SESSION]
                    async for message in events.of(reply):
                        if not message.method:
                            return replace(message, status=reply.status_code)
                        meanwhile(message)
                if reply.status_code != 200:
                    status = reply.status_code if reply.status_code in (400, 404, 405, 413, 429) else 502
                    return error(request.id, INTERNAL_ERROR, f"The MCP server answered {reply.status_code}.", status)
                if not events.last_id or not _is_a_stream(reply):
                    raise Broken("gave no answer")
                await asyncio.sleep(events.retry_seconds)
                method, headers = "GET", headers | {"last-event-id": events.last_id}
        except httpx.HTTPError as failure:
            was_sent = method == "GET" or not isinstance(failure, httpx.ConnectError | httpx.ConnectTimeout)
            raise Broken(f"did not answer: {type(failure).__name__}", was_sent=was_sent) from None

    async def _post(self, message: Message) -> None:
        try:
            await self._http.post(self._url, content=message.text, headers=self._headers(message), timeout=10)
        except httpx.HTTPError as failure:
            log.warning("The MCP server did not take a message: %s.", type(failure).__name__)

    async def _listen(self) -> None:
        events = _Events()
        while True:
            headers = _ACCEPT | self._session | ({"last-event-id": events.last_id} if events.last_id else {})
            with suppress(httpx.HTTPError, Broken):
                async with self._http.stream("GET", self._url, headers=headers) as reply:
                    if reply.status_code == 405:
                        return
                    if not _is_a_stream(reply):
                        events = _Events(retry_seconds=5 * RECONNECT_SECONDS)
                    async for message in events.of(reply):
                        if message.method:
                            self._unasked(message)
            await asyncio.sleep(events.retry_seconds)

    def _headers(self, message: Message) -> dict[str, str]:
        if not message.is_stateless:
            return _ACCEPT | dict(message.headers) | self._session
        named = message.get("params", NAME_BEARING_METHODS.get(str(message.method), "taskId"))
        routing = {"mcp-protocol-version": message.get(*VERSION), "mcp-method": message.method, "mcp-name": named}
        routing = {name: encode_header_value(value) for name, value in routing.items() if isinstance(value, str)}
        return _ACCEPT | routing | dict(message.headers)


class _Events:
    """Reads the messages in HTTP responses, and remembers where a stream can be resumed."""

    def __init__(self, retry_seconds: float = RECONNECT_SECONDS) -> None:
        self.last_id = ""
        self.retry_seconds = retry_seconds

    async def of(self, reply: httpx.Response) -> AsyncIterator[Message]:
        held, data, is_a_stream = bytearray(), list[bytes](), _is_a_stream(reply)
        async for chunk in reply.aiter_bytes():
            held += chunk
            if len(held) + sum(map(len, data)) > MAX_MESSAGE_BYTES:
                raise Broken(f"sent a message of more than {MAX_MESSAGE_BYTES:,} bytes")
            if not is_a_stream or b"\n" not in chunk:
                continue
            *lines, held = held.split(b"\n")
            for line in lines:
                name, _, value = bytes(line).rstrip(b"\r").partition(b":")
                if name == b"data":
                    data.append(value)
                elif name == b"id" and re.fullmatch(rb"[ -~]*", value):
                    self.last_id = value.strip().decode()
                elif name == b"retry" and re.fullmatch(rb" ?[0-9]{1,6}", value):
                    self.retry_seconds = max(int(value) / 1000, 0.05)
                elif not line.strip():
                    message, data = _read(b"\n".join(data)), []
                    if message:
                        yield message
        # What the server says of the gateway's own credential is not for the client.
        if not is_a_stream and reply.status_code not in (401, 403) and (message := _read(bytes(held), quietly=True)):
            yield message


def _is_a_stream(reply: httpx.Response) -> bool:
    return reply.status_code == 200 and reply.headers.get("content-type", "").startswith("text/event-stream")


def _read(text: bytes, *, quietly: bool = False) -> Message | None:
    """A response that is refused becomes an error, so that its request does not wait for ever."""
    try:
        return parse(text) if text.strip() else None
    except Refused as refusal:
        if not quietly:
            log.warning("From the MCP server: %s", refusal.answer.get("error", "message"))
        if refusal.answer.id is None or (b'"method"' in text and b'"result"' not in text):
            return None
        return error(refusal.answer.id, INTERNAL_ERROR, f"From the server: {refusal.answer.get('error', 'message')}")


def _cancellation(request: Message, cancelled: asyncio.CancelledError) -> Message:
    """A task that its client cancelled has that notification as its reason."""
    given = next((each for each in cancelled.args if isinstance(each, Message)), Message.of(method=CANCELLED))
    return given.put(request.id, "params", "requestId")


def _drop(_: Message) -> None:
    pass
