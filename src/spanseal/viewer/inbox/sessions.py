"""Who is at the browser."""

import secrets
from dataclasses import dataclass, field
from typing import Protocol

from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from spanseal.approvals.identity import Reviewer, identified

_SET_BY_PROXIES = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")


@dataclass(frozen=True)
class Session:
    reviewer: Reviewer
    ends_at: float = float("inf")
    # Each form carries it. Another site cannot read it, and so cannot make the browser answer a call.
    form_key: str = field(default_factory=secrets.token_urlsafe, repr=False)


class Door(Protocol):
    """A way to get a session."""

    routes: list[Route]
    middleware: list[Middleware]
    public_url: str  # With no slash at its end. Empty where no proxy may stand in front.
    sign_in_url: str | None

    def session(self, request: Request) -> Session | None: ...

    def sign_out(self, request: Request, response: Response) -> None: ...


class AsOneName:
    """Everyone who reaches the port is this person. It is for trying the inbox on one's own machine."""

    def __init__(self, name: str) -> None:
        self.routes: list[Route] = []
        self.middleware: list[Middleware] = []
        self.public_url = ""
        self.sign_in_url: str | None = None
        self._session = Session(identified(name, True, "", None))

    def session(self, request: Request) -> Session:
        if any(name in request.headers for name in _SET_BY_PROXIES):
            raise HTTPException(403, "This inbox has no sign-in, so it cannot be used through a proxy. Use --inbox.")
        return self._session

    def sign_out(self, request: Request, response: Response) -> None:
        pass
