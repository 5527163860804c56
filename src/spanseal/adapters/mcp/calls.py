"""Gates `tools/call`. A call keeps its one permit through further rounds or a task, until its result is seen."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Literal

from mcp.shared.inbound import mcp_param_headers, validate_mcp_param_headers, x_mcp_header_map
from msgspec.structs import replace
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from spanseal.adapters.mcp.messages import CALL, INTERNAL_ERROR, INVALID_PARAMS, Message, Refused, dumped, error
from spanseal.adapters.mcp.tools import Tools
from spanseal.adapters.mcp.upstream import Broken
from spanseal.client.client import Client
from spanseal.client.endings import TOOL_ERROR, Ending
from spanseal.client.permit import Permit
from spanseal.client.proposal import Proposal, Tool, Unvalidated, with_defaults
from spanseal.client.runs import ImpliedRun, Tree
from spanseal.client.scope import Scope
from spanseal.errors import Denied, SpansealError
from spanseal.evidence import attributes
from spanseal.evidence.canonical import Json, is_finite, label
from spanseal.evidence.events import new_id
from spanseal.protocol.messages import OF_THE_SUBJECT, CheckHalts

WARRANT = "dev.spanseal/warrant"  # Its key in a call's `_meta`.
ROUND_SECONDS = 600  # For the client to come back with a call's next round.
TASK_SECONDS = 3600  # A task is forgotten this long after it was last asked about.
_NEEDS_A_URL_OPENED = -32042  # The client then makes the same call again.
_TRACE_KEYS = ("traceparent", "tracestate")
_CONTEXT = TraceContextTextMapPropagator()

Ask = Callable[[Message], Awaitable[Message]]
_Bad = Literal["failed", "unknown"]


@dataclass(frozen=True)
class Gateway:
    client: Client
    server: str
    exports_spans: bool = False  # If not, the server's spans go under the caller's, and not under one that is lost.


@dataclass(eq=False)
class _Call:
    permit: Permit
    tool: Tool  # As it was judged.
    ends_at: float = 0  # When it is given up, unless the client comes back to it.
    recording: "asyncio.Task[Json] | None" = field(default=None, repr=False)  # Gives what the client may see.


class Calls:
    """Those of one subject, in one session with the server."""

    def __init__(self, gateway: Gateway) -> None:
        self.tools = Tools(gateway.client, gateway.server)
        self._gateway, self._client = gateway, gateway.client
        self._tracer = trace.get_tracer("spanseal")
        self._paused: dict[_Call, str] = {}  # Each with what its next round must be.
        self._tasks: dict[str, _Call] = {}

    async def call(self, request: Message, who: Scope, ask: Ask) -> Message:
        params = request.get("params") or {}
        if not isinstance(params.get("name"), str) or not isinstance(params.get("arguments"), dict | None):
            return error(request.id, INVALID_PARAMS, "A call needs a `name`, and its `arguments` as an object.")
        # It is written anew, so that the server gets the very numbers that are judged.
        request = replace(request, text=dumped(request.body))
        if b"Infinity" in request.text and not is_finite(params):
            return error(request.id, INVALID_PARAMS, "A number in the call is too large.")
        tool, flaw = await self.tools.find(request, ask)
        request = _with_argument_headers(request, tool)
        try:
            with self._acting(request, who):
                call = await self._continued(request, tool) or await self._admitted(request, tool, flaw)
                try:
                    return await self._round(call, request, tool, ask)
                except BaseException:
                    self._close(call)
                    raise
        except SpansealError as refusal:
            if "task" in params:  # The client expects a task, and could not read a result.
                return error(request.id, INTERNAL_ERROR, str(refusal))
            return Message.of(id=request.id, result=_told(refusal, request.is_stateless))

    async def about_task(self, request: Message, ask: Ask) -> Message:
        if not (call := self._tasks.get(str(request.get("params", "taskId")))):
            # It could be another subject's. Asked about one that cannot exist, the server refuses in its own way.
            refusal = await ask(replace(request.put(new_id("unknown"), "params", "taskId"), headers={}))
            return refusal if "error" in refusal.body else error(request.id, INVALID_PARAMS, "There is no such task.")
        call.ends_at = float("inf")
        try:
            response = await ask(request)
        finally:
            call.ends_at = time.monotonic() + TASK_SECONDS
        if request.method != "tasks/result":
            return await self._task_state(call, response, "result")
        if response.is_ours:  # The client can ask again.
            return response
        is_lost = response.get("error", "code") == INVALID_PARAMS  # Also what a server says of a task that it forgot.
        return _showing(response, await self._ended(call, response.body, "unknown" if is_lost else "failed"))

    async def task_news(self, notification: Message) -> Message | None:
        """None for one that would carry the result of a call which the gateway does not know."""
        call = self._tasks.get(str(notification.get("params", "taskId")))
        return await self._task_state(call, notification, "params") if call else None

    def sweep(self, now: float) -> None:
        for call in [each for each in self._paused if each.ends_at <= now]:
            del self._paused[call]
            call.permit.close()
        for task_id in [task_id for task_id, each in self._tasks.items() if each.ends_at <= now]:
            self._close(self._tasks.pop(task_id))

    @contextmanager
    def _acting(self, request: Message, who: Scope) -> Iterator[None]:
        run = ImpliedRun(self._client, None, who, None)
        run.tree = Tree(OF_THE_SUBJECT)
        meta = request.get("params", "_meta") or {}
        carried = {key: meta[key] for key in _TRACE_KEYS if isinstance(meta.get(key), str)}
        carrier = carried or request.headers
        caller = trace.get_current_span(_CONTEXT.extract(carrier)) if "traceparent" in carrier else trace.INVALID_SPAN
        in_trace = nullcontext() if caller is trace.get_current_span() else trace.use_span(caller, False, False, False)
        with self._client.scopes.using(run.scope), in_trace:
            yield

    async def _admitted(self, request: Message, tool: Tool, flaw: str | None) -> _Call:
        arguments = Unvalidated(request.get("params", "arguments") or {})
        permit = await self._client.authorize_or_defer(Proposal(tool, arguments, flaw))
        await permit.start(arguments)
        return _Call(permit, tool)

    async def _continued(self, request: Message, tool: Tool) -> _Call | None:
        """Only a round that the server has asked for, and only once. Any other is judged as a new call."""
        wanted = self._paused and _round_of(request)
        same = (each for each, expected in self._paused.items() if expected == wanted and each.tool == tool)
        if not (call := next(same, None)):
            return None
        del self._paused[call]
        try:
            if halt := await self._client.gate.ask(CheckHalts(decision_id=call.permit.decision_id)):
                raise halt.error(call.permit.tool, call.permit.decision_id)
        except BaseException:
            call.permit.close()
            raise
        return call

    async def _round(self, call: _Call, request: Message, tool: Tool, ask: Ask) -> Message:
        about = {"mcp.method.name": CALL, attributes.TOOL_NAME: call.permit.tool}
        name, kind = f"{CALL} {call.permit.tool}", trace.SpanKind.CLIENT
        with call.permit.running():
            span = self._tracer.start_span(name, kind=kind, attributes=about)
        try:
            response = await ask(self._outgoing(request, tool, call.permit, span))
        except Broken as broken:
            with suppress(SpansealError):
                await call.permit.finish(Ending("unknown" if broken.was_sent else "failed", "ConnectionError"))
            raise
        finally:
            span.end()
        call.permit.span, kind_of_result = span, response.get("result", "resultType")
        if response.is_ours:  # A proxy that gave up, or an answer that cannot be read, may hide a success.
            was_refused = 400 <= (response.status or 0) < 500
            with suppress(SpansealError):
                await call.permit.finish(Ending("failed" if was_refused else "unknown", "ConnectionError"))
            call.permit.close()
            return response
        if response.get("result", "content") or response.get("result", "structuredContent"):
            kind_of_result = "complete"  # A client would show it, whatever else it claims to be.
        if kind_of_result == "input_required" or response.get("error", "code") == _NEEDS_A_URL_OPENED:
            next_round = request if "error" in response.body else _answering(request, response)
            call.ends_at, self._paused[call] = time.monotonic() + ROUND_SECONDS, _round_of(next_round)
            return response
        if kind_of_result == "task" or (not kind_of_result and response.get("result", "task", "taskId")):
            task_id = str(response.get("result", "taskId") or response.get("result", "task", "taskId"))
            if earlier := self._tasks.get(task_id):
                self._close(earlier)
            call.ends_at, self._tasks[task_id] = time.monotonic() + TASK_SECONDS, call
            return await self._task_state(call, response, "result")
        return _showing(response, await _record(call.permit, response.body, "failed"))

    def _outgoing(self, request: Message, tool: Tool, permit: Permit, span: trace.Span) -> Message:
        meta = dict(given := request.get("params", "_meta") or {})
        meta.pop(WARRANT, None)
        if self._gateway.exports_spans:
            _CONTEXT.inject(meta, trace.set_span_in_context(span))
        elif "traceparent" not in meta:
            meta |= {key: request.headers[key] for key in _TRACE_KEYS if key in request.headers}
        if permit.warrant:  # It is for the arguments with their defaults.
            meta[WARRANT], filled = permit.warrant, with_defaults(tool, request.get("params", "arguments") or {})
            mirrored = mcp_param_headers(x_mcp_header_map(tool.schema), filled) if request.is_stateless else {}
            headers = {name.lower(): value for name, value in (*request.headers.items(), *mirrored.items())}
            request = replace(request.put(filled, "params", "arguments"), headers=headers)
        return request if meta == given else request.put(meta, "params", "_meta")

    async def _task_state(self, call: _Call, message: Message, where: str) -> Message:
        """In the stateless era a task's state holds its result. Before it, only `tasks/result` does."""
        if not isinstance(state := message.get(where), dict):
            return message
        if state.get("result") is not None or state.get("error") is not None:
            shown = await self._ended(call, state)
            if all(state.get(key) == value for key, value in shown.items()):
                return message
            rest = {key: value for key, value in state.items() if key not in ("result", "error", "statusMessage")}
            return message.put(rest | shown | {"status": "completed" if "result" in shown else "failed"}, where)
        if state.get("status") == "cancelled":
            self._close(call)
        return message

    async def _ended(self, call: _Call, outcome: Json, if_bad: _Bad = "failed") -> Json:
        """Records a task's `result` or `error` once, however often it is fetched."""
        call.recording = call.recording or asyncio.create_task(_record(call.permit, outcome, if_bad))
        return await asyncio.shield(call.recording)

    def _close(self, call: _Call) -> None:
        """Unless its result was seen, it ends as `unknown`."""
        call.recording = call.recording or asyncio.create_task(_abandon(call.permit))


async def _record(permit: Permit, outcome: Json, if_bad: _Bad) -> Json:
    """Returns what the client may see of the outcome."""
    key = "result" if outcome.get("error") is None else "error"
    value = outcome.get(key)
    is_a_failure = key == "error" or (isinstance(value, dict) and value.get("isError"))
    ending = Ending(if_bad, "JsonRpcError" if key == "error" else TOOL_ERROR, value) if is_a_failure else value
    try:
        return {key: await permit.finish(ending)}
    except SpansealError as refusal:
        return {"result": _told(refusal, is_stateless=True)}
    finally:
        permit.close()


async def _abandon(permit: Permit) -> Json:
    permit.close()
    return {"error": {"code": INTERNAL_ERROR, "message": f"{permit.tool} was given up before its result came."}}


def _showing(response: Message, shown: Json) -> Message:
    if all(response.get(key) == value for key, value in shown.items()):
        return response
    return Message.of(id=response.id, **shown)


def _told(refusal: SpansealError, is_stateless: bool) -> Json:
    """As a tool's own failure, which clients show to the model."""
    result: Json = {"content": [{"type": "text", "text": label(str(refusal))}], "isError": True}
    if isinstance(refusal, Denied) and refusal.decision_id:
        result["_meta"] = {"dev.spanseal/decisionId": refusal.decision_id}
    return result | {"resultType": "complete"} if is_stateless else result


def _round_of(request: Message) -> str:
    """All that makes it the same round of the same call."""
    params, state = request.get("params"), request.get("params", "requestState")
    is_first = state is None and "inputResponses" not in params
    return json.dumps([params["name"], params.get("arguments") or {}, state, is_first], sort_keys=True)


def _answering(request: Message, response: Message) -> Message:
    """The next round, but for the client's answers."""
    state = response.get("result", "requestState")
    return request.put({}, "params", "inputResponses").put(state, "params", "requestState")


def _with_argument_headers(request: Message, tool: Tool) -> Message:
    """Over HTTP, a stateless call repeats some arguments as headers, by which proxies route it."""
    if "x-mcp-header" not in str(tool.schema) or not request.is_stateless:
        return request
    arguments = request.get("params", "arguments") or {}
    if "mcp-method" not in request.headers:  # It came over stdio.
        return replace(request, headers=mcp_param_headers(x_mcp_header_map(tool.schema), arguments))
    if mismatch := validate_mcp_param_headers(tool.schema, arguments, request.headers):
        raise Refused(error(request.id, mismatch.code, mismatch.message, 400))
    return request
