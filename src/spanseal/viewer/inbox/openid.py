"""Sign-in by OpenID Connect's code flow with PKCE. Authlib runs the flow, and the token is then checked like any other.

Sessions live in this process. The cookie holds only a session's id, and no token is kept.
"""

import asyncio
import hashlib
import hmac
import logging
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import MismatchingStateError
from authlib.integrations.starlette_client import OAuth
from joserfc.errors import JoseError
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.sessions import SessionMiddleware
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from spanseal.approvals.identity import PAIRWISE, identified
from spanseal.audit.text import printable
from spanseal.errors import Denied, SpansealError
from spanseal.evidence.names import is_confidential
from spanseal.policy.protocol import Identity
from spanseal.protocol.messages import OidcToken
from spanseal.viewer.inbox.sessions import Session

MAX_SESSION_SECONDS = 3600
MAX_SESSIONS = 10_000
_PROVIDER_TIMEOUT_SECONDS = 10
_LONGEST_COOKIE_SECONDS = 400 * 86_400  # Browsers keep none for longer.

log = logging.getLogger("spanseal")


class OpenId:
    def __init__(self, identity: Identity, public_url: str, client_secret: str | None) -> None:
        self.public_url = public_url.rstrip("/")
        self._identity, self._inbox_url = identity, f"{self.public_url}/approvals"
        self._sessions: dict[str, Session] = {}
        scopes = ("openid", "profile", *(["email"] if identity.claim == "email" else []), *identity.scopes)
        self._client = OAuth().register(
            "provider",
            client_id=identity.audience,
            client_secret=client_secret,
            server_metadata_url=f"{identity.issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={
                "scope": " ".join(dict.fromkeys(scopes)),
                "code_challenge_method": "S256",
                "timeout": _PROVIDER_TIMEOUT_SECONDS,
            },
        )
        https = self._is_https = public_url.startswith("https://")
        cookie = "__Host-spanseal" if https else "spanseal"  # With the prefix, no sibling domain can plant one.
        # Inboxes under other paths or ports of one host share its cookies, and would sign each other's people out.
        cookie += f"-{hashlib.sha256(self.public_url.encode()).hexdigest()[:8]}"
        self._signed_out, self._form_secret = f"{cookie}-signed-out", secrets.token_bytes()
        self.middleware = [
            Middleware(SessionMiddleware, secrets.token_urlsafe(), cookie, max_age=None, https_only=https)
        ]
        self.routes = [Route("/approvals/sign-in", self._begin), Route("/approvals/callback", self._finish)]
        # Absolute, so that the flow's cookie is set for the name to which the provider sends the browser back.
        self.sign_in_url: str | None = f"{self._inbox_url}/sign-in"

    def session(self, request: Request) -> Session | None:
        session = self._sessions.get(request.session.get("id", ""))
        return session if session and session.ends_at > time.time() else None

    def sign_out(self, request: Request, response: Response) -> None:
        """The provider still knows the person, so the browser is marked until somebody has signed in anew.

        The mark is a cookie of its own and unsigned, so that it outlasts the session, this process and the window.
        """
        self._sessions.pop(request.session.get("id", ""), None)
        request.session.clear()
        response.set_cookie(self._signed_out, "1", _LONGEST_COOKIE_SECONDS, secure=self._is_https, httponly=True)

    async def _begin(self, request: Request) -> Response:
        wanted = request.query_params.get("call", "")
        # The state brings the browser back to its own call where several tabs are signing in.
        state = f"{secrets.token_urlsafe()}.{wanted if _is_an_id(wanted) else ''}"
        # Else the provider's own session would let the next person at this browser straight back in.
        anew = {"prompt": "login"} if self._signed_out in request.cookies else {}
        request.session.setdefault("browser", secrets.token_urlsafe())
        with _explained():
            provider = await self._client.load_server_metadata()
            used = ("authorization", "token", *(["userinfo"] if "userinfo_endpoint" in provider else []))
            if not all(is_confidential(str(provider.get(f"{name}_endpoint"))) for name in used):
                raise Denied("The provider's endpoints must be https:// URLs.")
            if self._identity.claim == "sub" and provider.get("subject_types_supported") == ["pairwise"]:
                raise Denied(PAIRWISE)
            callback = f"{self._inbox_url}/callback"
            redirect: Response = await self._client.authorize_redirect(request, callback, state=state, **anew)
        return redirect

    async def _finish(self, request: Request) -> Response:
        with _explained():
            tokens = await self._client.authorize_access_token(request)  # It checks the state and the nonce.
            token, user_info = OidcToken(str(tokens.get("id_token"))), await self._user_info(tokens)
            reviewer = await asyncio.to_thread(identified, token, True, "", self._identity, user_info)
        now = time.time()
        # A person's groups are only as fresh as their token, so the session ends with it.
        ends_at = min(float((reviewer.claims or {})["exp"]), now + MAX_SESSION_SECONDS)
        if ends_at <= now:  # Within the leeway. Sending the browser on would only start the flow again.
            raise HTTPException(403, "Signing in failed: the token has expired already. Check this server's clock.")
        # It stays the same when this person signs in again in another tab, so that their open forms still work.
        holder = f"{request.session.get('browser')} {reviewer.review.reviewer}"
        session = Session(reviewer, ends_at, hmac.digest(self._form_secret, holder.encode(), "sha256").hex())
        self._sessions.pop(request.session.get("id", ""), None)
        current = [(key, each) for key, each in self._sessions.items() if each.ends_at > now]
        request.session["id"] = secrets.token_urlsafe()
        self._sessions = dict(current[1 - MAX_SESSIONS :]) | {request.session["id"]: session}
        wanted = request.query_params["state"].partition(".")[2]
        response = RedirectResponse(f"{self._inbox_url}/{wanted}" if _is_an_id(wanted) else self._inbox_url, 303)
        if self._signed_out in request.cookies:
            response.delete_cookie(self._signed_out, secure=self._is_https, httponly=True)
        return response

    async def _user_info(self, tokens: dict[str, Any]) -> dict[str, Any]:
        """A provider may give the claims of a scope only here (OIDC Core 5.4). Authlib checks the `sub`."""
        if "id_token" not in tokens or "userinfo_endpoint" not in await self._client.load_server_metadata():
            return {}
        try:
            return dict(await self._client.userinfo(token=tokens))
        except httpx2.HTTPStatusError as error:
            if error.response.status_code not in (401, 403):  # An outage must not change what a rule reads.
                raise
            log.warning("The provider's UserInfo endpoint refused its token, so only the ID token's claims are read.")
            return {}


def _is_an_id(text: str) -> bool:
    return bool(re.fullmatch(r"dec_[A-Za-z0-9_-]{1,80}", text))


@contextmanager
def _explained() -> Iterator[None]:
    """Anyone can put any text in a link to the callback, so the provider's own words go only to the log."""
    try:
        yield
    except SpansealError as error:
        log.warning("A sign-in to the inbox failed. %s", error)
        raise HTTPException(403, f"Signing in failed. {error}") from None
    except MismatchingStateError:
        log.warning(
            "A sign-in to the inbox came back to a process that did not begin it, or without its cookie. "
            "If several servers share one address, the proxy must keep each browser on one of them (sticky sessions)."
        )
        cause = "It was begun too long ago, in another browser or on another server, or this browser blocks cookies."
        raise HTTPException(403, f"This server does not know that sign-in. {cause} Try again.") from None
    except (AuthlibBaseError, JoseError) as error:
        log.warning("A sign-in to the inbox failed: %s", printable(error)[:300])
        advice = "Try again. If it keeps failing, the log of `spanseal serve` has the cause."
        raise HTTPException(403, f"Signing in was refused or cancelled. {advice}") from None
    except (httpx2.HTTPError, ValueError) as error:
        log.warning("The identity provider could not be used (%s): %s", type(error).__name__, printable(error)[:300])
        raise HTTPException(502, "The sign-in service did not answer as it should. Try again in a moment.") from None
