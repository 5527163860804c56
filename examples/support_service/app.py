"""A support desk to copy from: staff sign in and ask an agent for refunds. See docs/support-service.md."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import agent
import store
import yaml
from authlib.integrations.starlette_client import OAuth
from standardwebhooks import Webhook, WebhookVerificationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.sessions import SessionMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.templating import Jinja2Templates

URL = os.environ["SUPPORT_URL"].rstrip("/")
# Staff are named from the same claim as managers. Else nobody could tell that a manager approved their own call.
IDENTITY = yaml.safe_load((agent.HERE / "identity.yaml").read_text())["identity"]

provider = OAuth().register(
    "provider",
    client_id=os.environ["SUPPORT_CLIENT_ID"],
    client_secret=os.environ["SUPPORT_CLIENT_SECRET"],
    server_metadata_url=f"{IDENTITY['issuer'].rstrip('/')}/.well-known/openid-configuration",
    client_kwargs={"scope": "openid profile", "code_challenge_method": "S256"},
)
webhook = Webhook(os.environ["SPANSEAL_WEBHOOK_SECRET"])
templates = Jinja2Templates(agent.HERE)
store.set_up()


async def new_ticket(request: Request) -> Response:
    if "subject" not in request.session:
        return await provider.authorize_redirect(request, f"{URL}/callback")
    ticket = store.Ticket(secrets.token_hex(8), request.session["subject"])
    store.save(ticket)
    return RedirectResponse(f"/tickets/{ticket.id}", 303)


async def callback(request: Request) -> Response:
    token = await provider.userinfo(token=await provider.authorize_access_token(request))
    request.session["subject"] = IDENTITY["prefix"] + token[IDENTITY["claim"]]
    request.session["claims"] = {name: token[name] for name in ("name", "roles", "tenant") if name in token}
    return RedirectResponse("/", 303)


def own_ticket(request: Request) -> store.Ticket:
    ticket = store.load(request.path_params["id"])
    if not ticket or ticket.subject != request.session.get("subject"):
        raise HTTPException(404, "You have no such ticket. Sign in at /.")
    return ticket


def show(request: Request) -> Response:
    ticket = own_ticket(request)
    calls = [agent.bridge.approvals.get(decision_id) for decision_id in ticket.requests]
    return templates.TemplateResponse(request, "ticket.html", {"ticket": ticket, "calls": calls})


async def say(request: Request) -> Response:
    if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise HTTPException(403, "The form came from another site.")
    text = str((await request.form()).get("text", ""))
    with store.leased(own_ticket(request).id) as ticket:
        if ticket.requests:
            raise HTTPException(409, "This ticket waits for a manager.")
        await agent.say(ticket, text, request.session["claims"])
    return RedirectResponse(f"/tickets/{ticket.id}", 303)


async def on_answer(request: Request) -> Response:
    """`spanseal watch` posts here. Its later posts wait until this one has a 2xx, so the resume is only queued."""
    try:
        notice = webhook.verify(await request.body(), dict(request.headers))
    except (WebhookVerificationError, ValueError):
        raise HTTPException(401) from None
    if notice["type"].startswith("approval."):
        store.queue_resume(notice["data"]["decision_id"])
    return Response(status_code=204)


def try_later(*_: object) -> Response:
    return PlainTextResponse("The agent is still working on this ticket.", 503)


@asynccontextmanager
async def lifespan(_: Starlette) -> AsyncIterator[None]:
    stopping = asyncio.Event()
    resuming = asyncio.create_task(agent.keep_resuming(stopping))
    yield
    stopping.set()
    await resuming  # A refund that has begun is not cut off by a deployment.


cookie = {"secret_key": os.environ["SUPPORT_COOKIE_KEY"], "max_age": 3600, "https_only": URL.startswith("https:")}
app = Starlette(
    routes=[
        Route("/", new_ticket),
        Route("/callback", callback),
        Route("/tickets/{id}", show),
        Route("/tickets/{id}", say, methods=["POST"]),
        Route("/webhook", on_answer, methods=["POST"]),
    ],
    middleware=[Middleware(SessionMiddleware, **cookie)],
    exception_handlers={store.Busy: try_later},
    lifespan=lifespan,
)
