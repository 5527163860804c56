"""Serves streamable HTTP. A client with a handshake gets a session of its own. A subject's stateless ones share one."""

import asyncio
import re
import secrets
import socket
import time
from collections import deque
from pathlib import Path
from urllib.parse import urlsplit

import uvicorn
from mcp.shared.inbound import InboundLadderRejection, classify_inbound_request, find_duplicated_routing_header
from msgspec.structs import replace
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Send
from starlette.types import Scope as Connection

from spanseal.adapters.mcp.calls import TASK_SECONDS, Gateway
from spanseal.adapters.mcp.messages import (
    CANCELLED,
    INTERNAL_ERROR,
    INVALID_REQUEST,
    MAX_MESSAGE_BYTES,
    VERSION,
    Message,
    Refused,
    error,
    parse,
)
from spanseal.adapters.mcp.relay import Relay
from spanseal.adapters.mcp.upstream import Connect
from spanseal.client.scope import Scope
from spanseal.errors import Denied, SpansealError
from spanseal.protocol.messages import Identify, OidcToken
from spanseal.serving import configured

IDLE_SECONDS = TASK_SECONDS  # A session that nobody has used for this long is closed.
MAX_SESSIONS_PER_SUBJECT = 64  # Past it, the one that has been idle longest is closed.
MAX_UNREAD_MESSAGES = 1000  # On one stream. Past it, the oldest are dropped.
KEEP_ALIVE_SECONDS = 15
GRACE_SECONDS = 5  # At a stop, for the requests that are under way.
METADATA = "/.well-known/oauth-protected-resource"
_FIRST_STATELESS_VERSION, _HEADER_MISMATCH = "2026-07-28", -32020
# The errors that have an HTTP status in the stateless era. A server on stdio gives only their codes.
_STATUSES = {"-32020": 400, "-32021": 400, "-32022": 400, "-32601": 404}
_SOON_SECONDS = 0.05  # Only a request that takes longer is worth watching for its client's leaving.
_SESSION = "mcp-session-id"
LOOPBACK = re.compile(r"(https?://)?(localhost|127(\.[0-9]+){3}|\[::1\])(:[0-9]+)?", re.IGNORECASE)
_PASSED_ON = re.compile(r"mcp-(method|name|param-.*)|traceparent|tracestate|baggage")


class _Request(Request):
    """Starlette searches the list of headers anew for each."""

    def __init__(self, connection: Connection, receive: Receive, send: Send) -> None:
        super().__init__(connection, receive, send)
        self.listed = self.headers.items()
        self.named = dict(reversed(self.listed))  # Of two with one name, the first.


class _Stream:
    """What is still to be written to one HTTP response."""

    def __init__(self) -> None:
        self.unread = deque[Message](maxlen=MAX_UNREAD_MESSAGES)
        self.is_over = False
        self._news = asyncio.Event()

    def put(self, message: Message) -> None:
        self.unread.append(message)
        self._news.set()

    def end(self, *_: object) -> None:
        self.is_over = True
        self._news.set()

    async def wait(self, seconds: float) -> None:
        if not self.unread and not self.is_over:
            self._news.clear()
            alarm = asyncio.get_running_loop().call_later(seconds, self._news.set)
            try:
                await self._news.wait()
            finally:
                alarm.cancel()


class _Session:
    def __init__(self, gateway: Gateway, connect: Connect) -> None:
        self.unasked = _Stream()
        self.relay = Relay(gateway, connect, lambda message: self.unasked.put(message))
        self.used_at = time.monotonic()
        self.requests = 0  # Those that are open.


class App:
    """An ASGI application. With `user_tokens`, each request needs a bearer token, and else all act for `subject`."""

    def __init__(self, gateway: Gateway, connect: Connect, subject: str | None) -> None:
        self._gateway, self._connect, self._subject = gateway, connect, subject
        self._user_tokens = gateway.client.gate.outline.user_tokens
        self.takes_tokens = bool(self._user_tokens)  # Only then does it name its own address, which a proxy may change.
        self._sessions: dict[tuple[str | None, str | None], _Session] = {}  # By subject and id.
        self._closing: set[asyncio.Task[None]] = set()

    async def __call__(self, connection: Connection, receive: Receive, send: Send) -> None:
        request = _Request(connection, receive, send)
        try:
            response = await self._serve(request, send)
        except Refused as refusal:
            challenge = self._challenge(request) if refusal.answer.status == 401 else {}
            response = _whole(refusal.answer, challenge)
        except ClientDisconnect:
            return
        if response:
            await response(connection, receive, send)

    def sweep(self) -> None:
        for key, session in list(self._sessions.items()):
            is_idle = not session.requests and not session.relay.under_way
            if session.relay.ended.is_set() or (is_idle and time.monotonic() - session.used_at > IDLE_SECONDS):
                self._end(key)

    async def close(self) -> None:
        if under_way := [task for session in self._sessions.values() for task in session.relay.under_way]:
            await asyncio.wait(under_way, timeout=GRACE_SECONDS)
        for key in list(self._sessions):
            self._end(key)
        await asyncio.gather(*self._closing)

    async def _serve(self, request: _Request, send: Send) -> Response | None:
        path = request.scope["path"]
        if self._user_tokens and path.startswith(METADATA):
            about = {"resource": self._resource(request), "authorization_servers": [self._user_tokens[0]]}
            return JSONResponse(about | {"bearer_methods_supported": ["header"]})
        self._check_origin(request)
        if path.rstrip("/") != "/mcp":
            raise _refused(404, "The gateway is at /mcp.")
        who, session_id = await self._identify(request), request.named.get(_SESSION)
        if request.method == "POST":
            return await self._post(request, who, send)
        if request.method not in ("GET", "DELETE") or session_id is None:
            return Response(status_code=405, headers={"allow": "POST"})
        session = self._find(who, session_id)
        if request.method == "DELETE":
            self._end((who.subject, session_id))
            return Response()
        earlier, stream = session.unasked, _Stream()
        session.unasked, stream.unread, earlier.unread = stream, earlier.unread, stream.unread
        earlier.end()
        await _write(session, stream, request, send, {})
        return None

    async def _post(self, request: _Request, who: Scope, send: Send) -> Response | None:
        message, headers = await _message_in(request), dict[str, str]()
        is_stateless = message.is_stateless or request.named.get("mcp-protocol-version", "") >= _FIRST_STATELESS_VERSION
        if is_stateless:
            _check_headers(message, request)
            if message.method in (None, CANCELLED):  # An id is not unique among those who share a session.
                return Response(status_code=202)
            shared = self._sessions.get((who.subject, None))
            session = shared if shared and not shared.relay.ended.is_set() else self._open(who, None)
        elif message.method == "initialize":
            session = self._open(who, headers.setdefault(_SESSION, secrets.token_hex(16)))
        elif _SESSION in request.named:
            session = self._find(who, request.named[_SESSION])
        else:
            raise Refused(error(message.id, INVALID_REQUEST, "Begin with `initialize`, then send Mcp-Session-Id.", 400))
        if not is_stateless:  # Nothing has held these to the body, and a proxy behind us might route by them.
            message = replace(message, headers={k: v for k, v in message.headers.items() if not k.startswith("mcp-")})
        session.used_at = time.monotonic()
        if not message.is_request:
            await session.relay.tell(message)
            return Response(status_code=202)
        stream = _Stream()
        answering = session.relay.ask(message, who, stream.put)
        answering.add_done_callback(stream.end)
        try:
            prefers_events = not is_stateless and "text/event-stream" in request.named.get("accept", "")
            await _write(session, stream, request, send, headers, first=True, prefers_events=prefers_events)
        finally:
            if is_stateless:  # With a handshake, a lost connection cancels nothing.
                answering.cancel()
        return None

    def _check_origin(self, request: _Request) -> None:
        """A web page can have a browser post here, under a name of its own that resolves to this machine."""
        origin = request.named.get("origin")
        if self._user_tokens:
            is_ours = not origin or f"{self._resource(request)}/".startswith(f"{origin}/")
        else:
            is_ours = all(LOOPBACK.fullmatch(name) for name in (request.named.get("host", ""), origin or "localhost"))
        if not is_ours:
            raise _refused(403, "The request's Origin or Host is not the gateway's.")

    async def _identify(self, request: _Request) -> Scope:
        if not self._user_tokens:
            return Scope(self._subject)
        scheme, _, given = request.named.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not given.strip():
            raise _refused(401, "The gateway needs a bearer token.")
        token = OidcToken(given.strip())
        try:
            return Scope(await self._gateway.client.gate.ask(Identify(token=token)), claims=token)
        except Denied as denial:
            raise _refused(401, str(denial)) from None
        except SpansealError:
            raise Refused(error(None, INTERNAL_ERROR, "The token cannot be checked now.", 503)) from None

    def _resource(self, request: _Request) -> str:
        """What a client asks its token for (RFC 8707). Some issuers turn that into an audience which is no URL."""
        audience = self._user_tokens[1] if self._user_tokens else ""
        return audience if re.match("https?://", audience) else f"{request.base_url}mcp"

    def _challenge(self, request: _Request) -> dict[str, str]:
        parts, invalid = urlsplit(self._resource(request)), "authorization" in request.named
        where = f"{parts.scheme}://{parts.netloc}{METADATA}{parts.path.rstrip('/')}".replace('"', "%22")
        return {"www-authenticate": f'Bearer resource_metadata="{where}"' + ', error="invalid_token"' * invalid}

    def _find(self, who: Scope, session_id: str) -> _Session:
        session = self._sessions.get((who.subject, session_id))
        if not session or session.relay.ended.is_set():
            raise _refused(404, "The session has ended. Begin a new one.")
        return session

    def _open(self, who: Scope, session_id: str | None) -> _Session:
        self.sweep()
        own = {key: each for key, each in self._sessions.items() if key[0] == who.subject}
        if len(own) >= MAX_SESSIONS_PER_SUBJECT:
            if not (idle := [key for key, each in own.items() if not each.requests and not each.relay.under_way]):
                raise _refused(429, f"A subject can have {MAX_SESSIONS_PER_SUBJECT} sessions at once.")
            self._end(min(idle, key=lambda key: own[key].used_at))
        return self._sessions.setdefault((who.subject, session_id), _Session(self._gateway, self._connect))

    def _end(self, key: tuple[str | None, str | None]) -> None:
        session = self._sessions.pop(key)
        session.unasked.end()
        self._closing.add(task := asyncio.create_task(session.relay.close()))
        task.add_done_callback(self._closing.discard)


class Server(uvicorn.Server):
    """It runs on uvloop, except on Windows."""

    def __init__(self, app: App, tls: tuple[Path, Path] | None = None) -> None:
        self._app = app
        super().__init__(configured(app, tls, GRACE_SECONDS, proxy_headers=app.takes_tokens))

    async def on_tick(self, counter: int) -> bool:
        if counter % 100 == 0:  # It ticks ten times a second.
            self._app.sweep()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        await self._app.close()
        await super().shutdown(sockets)


async def _message_in(request: _Request) -> Message:
    if request.named.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise _refused(415, "Send application/json.")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_MESSAGE_BYTES:
            break
    passed_on = {name: value for name, value in request.listed if _PASSED_ON.fullmatch(name)}
    if not all(map(str.isascii, passed_on.values())):
        raise Refused(error(None, _HEADER_MISMATCH, "A header holds other characters than ASCII.", 400))
    return replace(parse(bytes(body)), headers=passed_on)


def _check_headers(message: Message, request: _Request) -> None:
    """A stateless request's headers must agree with its body. Which versions are spoken is the server's to say."""
    if len(request.named) < len(request.listed) and (name := find_duplicated_routing_header(request.listed)):
        raise Refused(error(message.id, _HEADER_MISMATCH, f"The header {name} is given twice.", 400))
    if message.is_request:
        versions = [message.get(*VERSION)]
        found = classify_inbound_request(message.body, headers=request.named, supported_modern_versions=versions)
        if isinstance(found, InboundLadderRejection):
            raise Refused(error(message.id, found.code, found.message, 400))
    if message.method == "initialize":  # It must not turn a shared session into one with a handshake.
        raise Refused(error(message.id, -32601, "This revision has no `initialize`.", 404))


async def _write(
    session: _Session,
    stream: _Stream,
    request: _Request,
    send: Send,
    headers: dict[str, str],
    *,
    first: bool = False,
    prefers_events: bool = True,
) -> None:
    """Until the stream ends or the client leaves. With `first`, the first message decides between JSON and events."""
    if first:
        await stream.wait(_SOON_SECONDS)
    is_answered = stream.unread and not stream.unread[-1].method
    leaving = asyncio.Future[None]() if is_answered else asyncio.create_task(_disconnect(request))
    leaving.add_done_callback(stream.end)
    session.requests += 1
    try:
        if first:
            await stream.wait(KEEP_ALIVE_SECONDS)
            if stream.unread and not (response := stream.unread[0]).method:
                if response.status is None and not prefers_events:
                    response = replace(response, status=_STATUSES.get(str(response.get("error", "code"))))
                if not prefers_events or response.status not in (None, 200):
                    await _whole(response, headers)(request.scope, request.receive, send)
                    return
        headers |= {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
        listed = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": listed})
        is_last = False
        while not is_last and not leaving.done():
            messages, is_last = [stream.unread.popleft() for _ in range(len(stream.unread))], stream.is_over
            events = b"".join(b"event: message\ndata: %b\n\n" % each.text for each in messages) or b":\n\n"
            is_last = is_last or any(not each.method for each in messages)
            await send({"type": "http.response.body", "body": events, "more_body": not is_last})
            if not is_last:
                await stream.wait(KEEP_ALIVE_SECONDS)
    finally:
        leaving.remove_done_callback(stream.end)
        leaving.cancel()
        session.requests -= 1
        session.used_at = time.monotonic()


async def _disconnect(request: _Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _whole(message: Message, headers: dict[str, str]) -> Response:
    return Response(message.text, message.status or 200, headers, "application/json")


def _refused(status: int, text: str) -> Refused:
    return Refused(error(None, INVALID_REQUEST, text, status))
