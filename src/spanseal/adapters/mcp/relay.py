"""One session with the server, for one subject. All but tool calls and their tasks passes through as it is.

Requests are numbered anew on the way up. So stateless clients can share a session, and no late result can pass for
the answer to another request.
"""

import asyncio
import logging
import time
from collections.abc import Coroutine
from functools import partial
from itertools import count
from typing import Any

from spanseal.adapters.mcp.calls import Calls, Gateway
from spanseal.adapters.mcp.messages import (
    CALL,
    CANCELLED,
    INTERNAL_ERROR,
    PROGRESS_TOKEN,
    SUBSCRIPTION,
    Message,
    Refused,
    Sink,
    error,
)
from spanseal.adapters.mcp.upstream import Broken, Connect
from spanseal.client.scope import Scope

SWEEP_SECONDS = 15
_ABOUT_A_TASK = ("tasks/get", "tasks/result", "tasks/update", "tasks/cancel")

log = logging.getLogger("spanseal")


class Relay:
    def __init__(self, gateway: Gateway, connect: Connect, unasked: Sink) -> None:
        """`unasked` gets what the server sends about no request."""
        self._calls = Calls(gateway)
        self._upstream = connect(partial(self._pass_down, unasked, None))
        self.ended = self._upstream.ended
        self.under_way: dict[asyncio.Task[None], object] = {}  # Each with the id of the client's request, if any.
        self._numbers = count(1)
        self._sweeping = asyncio.create_task(self._sweep())

    def ask(self, request: Message, who: Scope, sink: Sink) -> asyncio.Task[None]:
        """`sink` gets the response, after all else that is about this request. Cancelling the task cancels it."""
        return self._start(self._answer(request, who, sink), request.id)

    async def tell(self, message: Message) -> None:
        """For a notification, or the response to a request of the server's."""
        if message.method != CANCELLED:
            await self._upstream.tell(message)
            return
        for task, request_id in self.under_way.items():
            if request_id is not None and request_id == message.get("params", "requestId"):
                task.cancel(message)

    async def close(self) -> None:
        for task in (self._sweeping, *self.under_way):
            task.cancel()
        await asyncio.gather(*self.under_way, return_exceptions=True)
        self._calls.sweep(float("inf"))
        await asyncio.sleep(0)
        await self._upstream.close()

    async def _answer(self, request: Message, who: Scope, sink: Sink) -> None:
        ask = partial(self._pass_up, sink)
        try:
            if request.method == CALL:
                response = await self._calls.call(request, who, ask)
            elif request.method in _ABOUT_A_TASK:
                response = await self._calls.about_task(request, ask)
            else:
                response = await ask(request)
            if request.method == "tools/list":
                self._calls.tools.shown(response)
        except Refused as refusal:
            response = refusal.answer
        except Broken as broken:
            response = error(request.id, INTERNAL_ERROR, str(broken))
        except Exception as failure:  # Its text could hold an argument.
            log.error("The gateway failed with %s.", type(failure).__name__)
            response = error(request.id, INTERNAL_ERROR, f"The gateway failed with {type(failure).__name__}.")
        sink(response.put(request.id, "id"))

    async def _pass_up(self, sink: Sink, request: Message) -> Message:
        numbered = request.put(next(self._numbers), "id")
        if request.get(*PROGRESS_TOKEN) is not None and request.is_stateless:
            numbered = numbered.put(numbered.id, *PROGRESS_TOKEN)
        response = await self._upstream.ask(numbered, partial(self._pass_down, sink, request))
        return _renamed(response, request.id, "result", *SUBSCRIPTION)

    def _pass_down(self, sink: Sink, request: Message | None, message: Message) -> None:
        if request and request.is_stateless:
            message = _renamed(message, request.get(*PROGRESS_TOKEN), "params", "progressToken")
            message = _renamed(message, request.id, "params", *SUBSCRIPTION)
        if message.method == "notifications/tools/list_changed":
            self._calls.tools.changed()
        if message.method == "notifications/tasks":
            self._start(self._pass_task_news(sink, message), None)
        else:
            sink(message)

    async def _pass_task_news(self, sink: Sink, message: Message) -> None:
        if shown := await self._calls.task_news(message):
            sink(shown)

    def _start(self, work: Coroutine[Any, Any, None], request_id: object) -> asyncio.Task[None]:
        self.under_way[task := asyncio.create_task(work)] = request_id
        task.add_done_callback(self.under_way.pop)
        return task

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            self._calls.sweep(time.monotonic())


def _renamed(message: Message, name: object, *path: str) -> Message:
    return message if message.get(*path) is None else message.put(name, *path)
