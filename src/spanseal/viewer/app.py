"""The viewer's routes, behind the checks that every request must pass."""

import base64
import hmac
from collections.abc import Sequence
from urllib.parse import quote, unquote, urlsplit

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from spanseal.errors import SpansealError
from spanseal.viewer.inbox.pages import Inbox
from spanseal.viewer.pages import Site

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_HEADERS = {
    # No script at all, and nothing from another origin.
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",  # A stored "verified" would outlive an alteration.
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
_CLOSED = "The other pages are closed, since the viewer was started without SPANSEAL_VIEWER_TOKEN."


def create_app(
    site: Site, hosts: Sequence[str] = (), token: str | None = None, inbox: Inbox | None = None
) -> Starlette:
    """`hosts` are the names that a request may use besides those of loopback."""
    allowed = {_host_name(name) for name in (*_LOOPBACK_NAMES, *hosts)} - {""}
    public_url = inbox.door.public_url if inbox else ""
    prefix = unquote(urlsplit(public_url).path)
    inbox_is_at = f"The calls that wait for you are at {public_url}/approvals"

    def inbox_for(request: Request) -> Inbox | None:
        return inbox if request.scope["path"].split("/")[1:2] == ["approvals"] else None

    def error(request: Request, error: Exception) -> Response:
        return (inbox_for(request) or site).error(request, error)

    async def guard(request: Request, proceed: RequestResponseEndpoint) -> Response:
        if request.scope["path"].startswith(f"{prefix}/"):  # Some proxies take it off, and some do not.
            request.scope["path"] = request.scope["path"].removeprefix(prefix)
        if request.scope["path"] == "/healthz":  # It answers with one word, to probes that know no name or token.
            response = await proceed(request)
        # Without this, any web page could read the ledger by pointing its own name at this address.
        elif _host_name(request.headers.get("host", "")) not in allowed:
            response = PlainTextResponse("Unknown host name. Start the viewer with --allow-host NAME.", 400)
        elif inbox_for(request):  # It knows who is asking. That grants nothing on the other pages, nor the token here.
            response = await proceed(request)
        elif inbox and inbox.door.sign_in_url and not token:
            response = PlainTextResponse(f"{inbox_is_at}\n{_CLOSED}", 403)
        elif token and not hmac.compare_digest(_presented(request), token.encode()):
            challenge = {"WWW-Authenticate": 'Basic realm="spanseal", charset="UTF-8"'}
            advice = "Give the viewer's token as the password, with any user name."
            response = PlainTextResponse(f"{advice} {inbox_is_at}" if inbox else advice, 401, challenge)
        else:
            response = await proceed(request)
        response.headers.update(_HEADERS)
        return response

    app = Starlette(
        routes=[
            Route("/", site.index),
            Route("/find", site.find),
            Route("/overview", site.overview),
            Route("/healthz", site.health),
            Route("/style.css", site.style),
            Route("/decisions/{decision_id}", site.decision),
            Route("/decisions/{decision_id}/bundle.zip", site.bundle),
            Route("/traces/{trace_id}", site.trace),
            *(inbox.routes if inbox else ()),
            Route("/{path:path}/", _without_the_slash),
        ],
        middleware=[Middleware(BaseHTTPMiddleware, dispatch=guard), *(inbox.door.middleware if inbox else ())],
        exception_handlers={SpansealError: error, HTTPException: error},
    )
    app.router.redirect_slashes = False
    app.state.has_inbox = inbox is not None
    return app


def _without_the_slash(request: Request) -> Response:
    """Starlette's own redirect is absolute, and so loses a proxy's scheme, name and prefix."""
    last, query = request.path_params["path"].rpartition("/")[2], request.scope["query_string"].decode("latin-1")
    return RedirectResponse(f"../{quote(last)}{'?' * bool(query)}{query}")


def _host_name(host: str) -> str:
    """Without its port. An IPv6 address has brackets in a header, and none on the command line."""
    if host.startswith("["):
        return host[1:].partition("]")[0].lower()
    return (host.partition(":")[0] if host.count(":") == 1 else host).lower()


def _presented(request: Request) -> bytes:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    try:
        if scheme.lower() == "basic":
            return base64.b64decode(credentials).partition(b":")[2]
    except ValueError:
        return b""
    return credentials.encode("latin-1") if scheme.lower() == "bearer" else b""
