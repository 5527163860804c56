"""Makes the tool itself check its permit, so that the order of middleware cannot matter.

Middleware that comes after ours can change the arguments, call the tool twice or answer in its place. Only
`FunctionTool.invoke` knows what really runs. So a gated tool's class is swapped for a subclass whose `invoke`
spends the permit. Outside a gated call, the tool behaves as before.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from agent_framework import Content, FunctionInvocationContext, FunctionTool

from spanseal.adapters import results
from spanseal.adapters.agent_framework.failures import as_failure
from spanseal.adapters.agent_framework.internals import NotingResults
from spanseal.adapters.agent_framework.tools import Arguments, effective_arguments
from spanseal.adapters.agent_framework.values import result_value
from spanseal.client.client import Client
from spanseal.client.endings import TOOL_ERROR, Ending
from spanseal.client.permit import Permit
from spanseal.errors import PolicyError, SpansealError
from spanseal.evidence.refusals import PERMIT_SPENT

Authorize = Callable[[Arguments], Awaitable[Permit]]

_TICKET_KEY = "spanseal.ticket"
# For middleware that calls `invoke` itself, without the context.
_TICKET: ContextVar["Ticket | None"] = ContextVar("spanseal_ticket", default=None)


@dataclass(slots=True)
class Ticket:
    """Carries a permit from our middleware to the tool, and the gate's error back past any that swallows it."""

    client: Client
    permit: Permit | Authorize  # The latter for a call that can be judged only once it reaches the tool.
    function: FunctionTool
    outer: "Ticket | None"  # Another bridge's ticket for the same call.
    live: bool = True
    is_judged: bool = False
    error: SpansealError | None = None

    async def run(self, arguments: Arguments, invoke: Callable[[], Awaitable[Any]]) -> Any:
        if self.outer:
            invoke = partial(self.outer.run, arguments, invoke)
        if not isinstance(self.permit, Permit):
            with self:
                if self.is_judged or not self.live:
                    raise PERMIT_SPENT.error(self.function.name, None)
                self.is_judged = True
                self.permit = await self.permit(arguments)
        return await self.permit.run(arguments.values, invoke, _value, around_gate=self)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, SpansealError):
            self.error = self.error or error
            raise as_failure(error) from None


def _value(result: Any) -> object:
    value, items = result_value(result), result if isinstance(result, list) else [result]
    if any(isinstance(item, Content) and item.type == "error" for item in items):
        return Ending("failed", TOOL_ERROR, value)
    return results.ending(value)


def is_ticketed(context: FunctionInvocationContext, client: Client) -> bool:
    """Whether this gate's middleware is already further out, because it was installed twice."""
    ticket = _live_ticket(context)
    while ticket and ticket.client is not client:
        ticket = ticket.outer
    return ticket is not None


@contextmanager
def ticketed(context: FunctionInvocationContext, client: Client, permit: Permit | Authorize) -> Iterator[Ticket]:
    ticket = context.metadata[_TICKET_KEY] = Ticket(client, permit, context.function, _live_ticket(context))
    token = _TICKET.set(ticket)
    try:
        yield ticket
    finally:
        ticket.live = False  # It stays in the context, so that a late attempt is refused.
        if isinstance(ticket.permit, Permit):
            ticket.permit.close()
        _TICKET.reset(token)
        if ticket.outer:
            context.metadata[_TICKET_KEY] = ticket.outer


def guard(function: FunctionTool) -> None:
    if not isinstance(function, _Guarded):
        if "invoke" in vars(function):
            raise PolicyError(f"Something has replaced {function.name}.invoke, so its calls cannot be checked.")
        original: type = type(function)
        function.__class__ = _guarded_class(original)


def _live_ticket(context: FunctionInvocationContext) -> Ticket | None:
    ticket: Ticket | None = context.metadata.get(_TICKET_KEY)
    return ticket if ticket and ticket.live else None


class _Guarded(NotingResults):
    async def invoke(self, **options: Any) -> Any:
        context = options.get("context")
        ticket = (context and context.metadata.get(_TICKET_KEY)) or _TICKET.get()
        invoke = partial(super().invoke, **options)
        if ticket is None or ticket.function is not self:
            return await invoke()
        arguments = options.get("arguments")
        if arguments is None:
            direct = {name: value for name, value in options.items() if name in self.parameters().get("properties", {})}
            arguments = direct or (context.arguments if context else None)
        effective = effective_arguments(self, arguments, context.kwargs if context else {}, context)
        # What the tool itself goes on to call, such as a sub-agent's tools, is not under this ticket.
        token = _TICKET.set(None)
        results.note(None)
        try:
            return await ticket.run(effective, invoke)
        finally:
            _TICKET.reset(token)


@cache
def _guarded_class(original: type) -> type[FunctionTool]:
    # The framework serializes a tool under its class's name.
    return type(original.__name__, (_Guarded, original), {"__module__": original.__module__})
