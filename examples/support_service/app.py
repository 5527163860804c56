"""A support desk to copy from: staff sign in and ask an agent for refunds. See docs/approvals.md."""

import asyncio
import logging
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import agent
import httpx2
import store
import worker
import yaml
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.starlette_client import OAuth
from standardwebhooks import Webhook, WebhookVerificationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.sessions import SessionMiddleware
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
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


async def sign_in(request: Request) -> Response:
    request.session["back_to"] = request.url.path
    return await provider.authorize_redirect(request, f"{URL}/callback")


async def callback(request: Request) -> Response:
    back_to = request.session.pop("back_to", "/")
    try:
        tokens = await provider.authorize_access_token(request)
        # A provider may give the claims of a scope only at its UserInfo endpoint.
        claims = {**await provider.userinfo(token=tokens), **tokens["userinfo"]}
        request.session["subject"] = IDENTITY["prefix"] + claims[IDENTITY["claim"]]
    except (AuthlibBaseError, httpx2.HTTPError, KeyError) as error:
        logging.warning("A sign-in failed: %r", error)
        return problem(request, 403, "Signing in failed or was cancelled.", back_to)
    request.session["claims"] = {name: claims[name] for name in ("name", "roles", "tenant") if name in claims}
    return RedirectResponse(back_to, 303)


async def new_ticket(request: Request) -> Response:
    if "subject" not in request.session:
        return await sign_in(request)
    ticket = store.Ticket(secrets.token_hex(8), request.session["subject"])
    store.create(ticket)
    return RedirectResponse(f"/tickets/{ticket.id}", 303)


def own_ticket(request: Request) -> store.Ticket:
    ticket = store.load(request.path_params["id"])
    if not ticket or ticket.subject != request.session["subject"]:
        raise HTTPException(404, "You have no such ticket.")
    return ticket


async def show(request: Request) -> Response:
    if "subject" not in request.session:  # A ticket can wait for longer than a sign-in lasts.
        return await sign_in(request)
    ticket = own_ticket(request)
    paused = ticket.turn.requests if ticket.turn else ()
    values = {
        "ticket": ticket,
        "calls": [await asyncio.to_thread(agent.bridge.approvals.get, decision_id) for decision_id in paused],
        "refunds": store.refunds_of(ticket.id),
        "others": [each for each in store.tickets_of(ticket.subject) if each.id != ticket.id],
    }
    return templates.TemplateResponse(request, "ticket.html", values, headers={"Cache-Control": "no-store"})


async def say(request: Request) -> Response:
    """It only stores the message. A worker runs the agent, so closing or reloading the page changes nothing."""
    if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise HTTPException(403, "The form came from another site.")
    form, path = await request.form(), request.url.path
    text = str(form.get("text", "")).strip()
    if "subject" not in request.session:
        return problem(request, 403, "Your sign-in had ended, so your message was not sent.", path, text)
    try:
        if text:
            store.add_message(own_ticket(request).id, str(form.get("form")), text, request.session["claims"])
    except store.Busy:
        return problem(request, 409, "The last message is still being worked on, so this one was not sent.", path, text)
    return RedirectResponse(path, 303)


def problem(request: Request, status: int, sentence: str, back_to: str, typed: str = "") -> Response:
    values = {"problem": sentence, "back_to": back_to, "typed": typed}
    return templates.TemplateResponse(request, "ticket.html", values, status)


async def on_answer(request: Request) -> Response:
    """`spanseal watch` posts here. Its later posts wait until this one has a 2xx, so the ticket is only woken."""
    try:
        notice = webhook.verify(await request.body(), dict(request.headers))
    except (WebhookVerificationError, ValueError):
        raise HTTPException(401) from None
    if notice["type"].startswith("approval."):
        store.wake(notice["data"]["decision_id"])
    return Response(status_code=204)


@asynccontextmanager
async def lifespan(_: Starlette) -> AsyncIterator[None]:
    stopping = asyncio.Event()
    working = asyncio.create_task(worker.keep_working(stopping))
    yield
    stopping.set()
    await working  # A refund that has begun is not cut off by a deployment.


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
    lifespan=lifespan,
)
