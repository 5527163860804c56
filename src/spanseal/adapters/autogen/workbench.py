"""The gate for AgentChat, whose tool calls go to a workbench and never pass an intervention handler."""

import asyncio
import copy
import inspect
import logging
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any, NoReturn

from autogen_core import AgentId, CancellationToken
from autogen_core.tools import (
    StaticStreamWorkbench,
    StaticWorkbench,
    TextResultContent,
    ToolResult,
    ToolSchema,
    Workbench,
)

from spanseal.adapters.arguments import as_object
from spanseal.adapters.autogen import internals
from spanseal.adapters.autogen.calls import Calls, ClaimsOption, Target, checked_option, claims_from, name_from
from spanseal.bridge import Bridge
from spanseal.client.client import Client
from spanseal.client.endings import TOOL_ERROR, Ending
from spanseal.client.permit import Permit, Withheld
from spanseal.client.runs import ImpliedRun, Run, Tree
from spanseal.client.scope import Scope
from spanseal.client.waiting import AskCallback
from spanseal.errors import BadInput, Denied, NotRecorded, PolicyError, SpansealError
from spanseal.evidence.attributes import ERROR_TYPE
from spanseal.evidence.canonical import label
from spanseal.evidence.events import new_id
from spanseal.evidence.names import checked_name

Naming = str | Callable[[], str | None] | None
Emit = Callable[[object], Awaitable[None]]

# AgentChat hands one token to all the calls of a run, through a team and into sub-agents.
_RUNS: weakref.WeakKeyDictionary[CancellationToken, dict[tuple[Client, str | None], Tree]] = weakref.WeakKeyDictionary()
_MAX_CHECKED_SCOPES = 256

log = logging.getLogger("spanseal")


class _UnknownTool(Exception):
    pass


# `AssistantAgent` streams a tool's events only from this very class, though none of its code is used here.
class GatedWorkbench(StaticStreamWorkbench):
    """Gates the calls to any workbench. Pass it as `AssistantAgent(workbench=...)`.

    An exception from a workbench hangs the agent, so every problem becomes an error result. Those that would
    stop an Agent Framework run are also logged, and passed to `on_error`.
    """

    def __init__(
        self,
        bridge: Bridge,
        workbench: Workbench,
        subject: Naming = None,
        *,
        claims: ClaimsOption = None,
        agent: Naming = None,
        conversation: Naming = None,
        server: str | None = None,
        ask: AskCallback | None = None,
        ask_timeout: float | None = None,
        on_error: Callable[[SpansealError], object] | None = None,
    ) -> None:
        super().__init__([])
        if not isinstance(workbench, Workbench):
            raise BadInput("workbench must be one Workbench. For a list of tools, use StaticStreamWorkbench(tools).")
        self._calls = Calls(bridge, ask, ask_timeout)
        self._inner = self._innermost = workbench
        while isinstance(self._innermost, GatedWorkbench):
            if self._innermost._calls.client is self._calls.client:
                raise BadInput("This workbench is already gated by this bridge.")
            self._innermost = self._innermost._inner
        self._subject = checked_option("subject", subject)
        self._claims = claims
        self._agent = checked_option("agent", agent)
        self._conversation = checked_option("conversation", conversation)
        # Nobody can tell what is behind any other workbench, so it is pinned like an MCP server.
        unnamed = None if isinstance(self._innermost, StaticWorkbench) else type(self._innermost).__name__
        self._server = unnamed if server is None else checked_name("server", server)
        self._on_error = on_error
        self._checked: dict[tuple[AgentId, int], Scope] = {}  # By identity, which the value keeps from reuse.
        self._id = new_id("workbench")

    async def list_tools(self) -> list[ToolSchema]:
        schemas = await self._inner.list_tools()
        self._calls.client.notice(self._target(schema).tool for schema in schemas)
        return schemas

    async def call_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        cancellation_token: CancellationToken | None = None,
        call_id: str | None = None,
    ) -> ToolResult:
        return await self._answer(name, arguments, cancellation_token, call_id, internals.calling_agent(), None)

    async def call_tool_stream(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        cancellation_token: CancellationToken | None = None,
        call_id: str | None = None,
    ) -> AsyncGenerator[Any | ToolResult, None]:
        # The call has a task of its own, so that its scope and spans never leak to the reader between events.
        events: asyncio.Queue[object] = asyncio.Queue()

        async def emit(event: object) -> None:
            events.put_nowait(event)
            await events.join()

        agent = internals.calling_agent()
        call = asyncio.create_task(self._answer(name, arguments, cancellation_token, call_id, agent, emit))
        call.add_done_callback(events.put_nowait)
        try:
            while (event := await events.get()) is not call:
                yield event
                events.task_done()
        finally:
            if call.cancel():
                await asyncio.wait([call])
        yield call.result()

    async def start(self) -> None:
        await self._inner.start()

    async def stop(self) -> None:
        await self._inner.stop()

    async def reset(self) -> None:
        await self._inner.reset()
        self._id = new_id("workbench")

    async def save_state(self) -> Mapping[str, Any]:
        return await self._inner.save_state()

    async def load_state(self, state: Mapping[str, Any]) -> None:
        await self._inner.load_state(state)

    def _to_config(self) -> NoReturn:
        raise NotImplementedError("A GatedWorkbench cannot be dumped: it would be loaded without its gate.")

    async def _answer(
        self,
        name: str,
        arguments: object,
        token: CancellationToken | None,
        call_id: str | None,
        agent: str | None,
        emit: Emit | None,
    ) -> ToolResult:
        try:
            # A copy, which the caller cannot change while the call waits.
            given = {} if arguments is None else copy.deepcopy(arguments)
            return await self._calls.run(
                self._run(agent, token),
                lambda: self._find(name),
                lambda: as_object(given),
                lambda: self._invoke(name, given, token, call_id, emit),
                _value,
                token,
            )
        except _UnknownTool:
            return _error(name, f"The workbench does not list exactly one tool named {name}.")
        except SpansealError as error:
            return _error(name, await self._report(name, error))
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return _error(name, f"{name} was cancelled.")
        except Exception as error:
            log.error("The workbench failed with %s in a call to %r.", type(error).__name__, name)
            return _error(name, f"{name} failed with {type(error).__name__}.")

    def _run(self, agent: str | None, token: CancellationToken | None) -> Run:
        client = self._calls.client
        scope = client.scopes.get()
        if scope.host or (scope.subject and self._subject is None):
            self._require_callers(scope)
        subject = scope.subject if self._subject is None else name_from("subject", self._subject)
        named = name_from("conversation", self._conversation)
        conversation = named or repr((internals.current_team() or self._id, subject))
        # The scope's claims are those of the scope's subject.
        claims = scope.claims if self._claims is None and self._subject is None else claims_from(self._claims)
        scope = Scope(subject, scope.host, scope.run, claims=claims)
        agent = name_from("agent", self._agent) or agent
        run = ImpliedRun(client, agent, scope, conversation, self._calls.enclosing_run())
        if scope.run is None:
            run.tree = _RUNS.setdefault(token, {}).setdefault((client, subject), run.tree) if token else Tree(None)
        return run

    def _require_callers(self, scope: Scope) -> None:
        """Refuses a scope that is only there because a runtime was started in it."""
        handler = internals.handling_agent()
        if handler is None or (handler, id(scope)) in self._checked:
            return
        if any(context.run(self._calls.client.scopes.get) is scope for context in internals.contexts_of_own_runtimes()):
            raise PolicyError(
                "The runtime was started inside `acting_for` or `decision_context`, which need not be this caller's. "
                "Start it outside them, and pass `subject` to the GatedWorkbench."
            )
        if len(self._checked) >= _MAX_CHECKED_SCOPES:
            self._checked.clear()
        self._checked[handler, id(scope)] = scope

    async def _find(self, name: str) -> Target:
        listed = [schema for schema in await self._inner.list_tools() if schema["name"] == name]
        if len(listed) != 1:
            raise _UnknownTool
        return self._target(listed[0])

    def _target(self, schema: ToolSchema) -> Target:
        static = self._innermost
        local = internals.static_tool(static, schema["name"]) if isinstance(static, StaticWorkbench) else None
        return Target(schema, local, self._server)

    async def _invoke(
        self, name: str, arguments: Any, token: CancellationToken | None, call_id: str | None, emit: Emit | None
    ) -> ToolResult:
        stream = getattr(self._inner, "call_tool_stream", None)
        if emit is None or stream is None:
            return await self._inner.call_tool(name, arguments, token, call_id)
        result = None
        async with aclosing(stream(name, arguments, token, call_id)) as events:
            async for event in events:
                if isinstance(event, ToolResult):
                    result = event
                else:
                    await emit(event)
        return result or _error(name, f"{name} gave no result.")

    async def _report(self, name: str, error: SpansealError) -> str:
        """Tells the host, and returns what the model may know."""
        if isinstance(error, Denied) and not self._calls.client.stops_run(error):
            return str(error)
        log.error("%s in a call to %r: %s", type(error).__name__, name, error)
        if self._on_error:
            try:
                if inspect.isawaitable(handling := self._on_error(error)):
                    await handling
            except Exception as failure:
                log.error("The `on_error` callback failed with %s.", type(failure).__name__)
        if isinstance(error, Withheld):
            return str(error)
        if isinstance(error, Denied):  # Its reason can be advice for the host.
            return f"{name} was denied, and did not run."
        if isinstance(error, NotRecorded):
            return f"{name} ran, but not recorded, so its result is withheld. Do not call it again."
        return f"{name} did not run, because it could not be authorized ({type(error).__name__})."


def _error(name: str, text: str) -> ToolResult:
    return ToolResult(name=label(name), result=[TextResultContent(content=label(text))], is_error=True)


def _value(result: ToolResult, permit: Permit) -> object:
    if result.is_error:  # A workbench keeps only the exception's text. Its type is on the span.
        on_span = getattr(permit.span, "attributes", None) or {}
        return Ending("failed", label(on_span.get(ERROR_TYPE, TOOL_ERROR)), result)
    parts = [
        {"type": "text", "text": part.content}
        if isinstance(part, TextResultContent)
        else {"type": "image", "data": part.content.to_base64()}
        for part in result.result
    ]
    return parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts
