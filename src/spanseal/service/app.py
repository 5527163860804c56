"""The routes. Each decodes a message, hands it to its client's gate, and encodes the answer."""

import asyncio
import logging
import time
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from spanseal.embedded import Embedded
from spanseal.errors import BadInput, LedgerUnavailable, SpansealError
from spanseal.gate.gate import check_health
from spanseal.ledger.state import warrant_key
from spanseal.protocol import messages as m
from spanseal.protocol import wire
from spanseal.service import faults, openapi
from spanseal.service.callers import Callers, Known
from spanseal.tracing import reporting

log = logging.getLogger("spanseal")


def create_app(embedded: Embedded, callers: Callers) -> Starlette:
    post = partial(_post, callers, embedded.writer.name)
    routes = [Route(wire.path_of(kind), partial(post, kind), methods=["POST"]) for kind in wire.REQUESTS.values()]
    routes.append(Route("/healthz", _Probe(embedded, callers).answer))
    routes.append(Route("/.well-known/jwks.json", partial(_jwks, embedded)))
    routes.append(Route("/openapi.json", lambda _: _json(200, openapi.document())))
    return Starlette(routes=routes)


async def _post(callers: Callers, ledger_name: str, kind: type[m.Request[Any]], http: Request) -> Response:
    began, client = time.perf_counter(), None
    try:
        scheme, _, credential = http.headers.get("authorization", "").partition(" ")
        client = await callers.find(credential.strip() if scheme.lower() == "bearer" else "")
        size = http.headers.get("content-length", "")
        if not size.isdecimal() or "transfer-encoding" in http.headers or int(size) > wire.MAX_BODY_BYTES:
            refusal = BadInput(f"A request needs a Content-Length of at most {wire.MAX_BODY_BYTES:,} bytes.")
            response = _json(413, wire.Failure.of(refusal), Connection="close")
        else:
            with client.room_for(int(size)):
                answer = await _answer(client, kind, wire.parse(await http.body()))
            response = _json(200, {"answer": answer, "outline": client.gate.outline})
    except SpansealError as error:
        response = _json(wire.status_of(error), faults.failure(error, ledger_name))
    except ClientDisconnect:
        response = Response(status_code=400)
    except Exception as error:  # Its text, which the server would log, could quote the arguments.
        log.error("%s failed with %s.", kind.__name__, type(error).__name__)
        response = _json(500, wire.Failure.of(LedgerUnavailable(f"The gate failed with {type(error).__name__}.")))
    reporting.served(kind.__name__, client.name if client else None, response.status_code, time.perf_counter() - began)
    return response


async def _answer(client: Known, kind: type[m.Request[Any]], body: object) -> object:
    """Any answer but a 401, 413, 429 or 5xx also says that the records which came along are in the ledger."""
    envelope = wire.convert(body, wire.Envelope)
    await client.take(envelope.records)
    is_written = not envelope.records
    try:
        answer = await client.answer(wire.convert(envelope.request, kind))
        is_decided = isinstance(answer, m.Verdict) and answer.effect != "resolve"
        is_written = is_written or is_decided or kind in (m.Finish, m.Screen, m.Flush)
        return faults.health(answer) if isinstance(answer, m.Health) else answer
    except LedgerUnavailable:
        is_written = True  # The client sends them again.
        raise
    finally:
        if not is_written:
            await client.gate.ask(m.Flush())


class _Probe:
    """Anyone may ask, so those who come at once share one write, and the cause of a failure goes only to the log."""

    def __init__(self, embedded: Embedded, callers: Callers) -> None:
        self._embedded = embedded
        self._callers = callers
        self._checking: asyncio.Task[bool] | None = None

    async def answer(self, _: Request) -> Response:
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._check())
        is_up = await asyncio.shield(self._checking) and not self._callers.stopping.is_set()
        return _json(200 if is_up else 503, {"ok": is_up})

    async def _check(self) -> bool:
        health = await check_health(self._embedded.writer, self._embedded.policies, m.CheckHealth().timeout)
        for problem in health.problems:
            log.error("The gate is not healthy. %s", problem)
        return health.ok


async def _jwks(embedded: Embedded, _: Request) -> Response:
    try:
        key = await embedded.writer.read(lambda tx: warrant_key.current(tx.records, tx.keyring))
    except SpansealError as error:
        log.error("%s", error)
        return _json(503, wire.Failure.of(LedgerUnavailable("The gate has no key for warrants. Its log says why.")))
    return _json(200, {"keys": [key.jwk]})


def _json(status: int, message: object, **headers: str) -> Response:
    more = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    return Response(wire.dump(message), status, headers | more, "application/json")
