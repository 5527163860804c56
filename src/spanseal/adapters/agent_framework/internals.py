"""Every use of Agent Framework's private parts. Its tests fail when one moves."""

import inspect
import traceback
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any, Literal
from uuid import uuid4

from agent_framework import (
    AgentExecutor,
    AgentSession,
    BackgroundAgentsProvider,
    Content,
    Executor,
    FunctionInvocationContext,
    FunctionTool,
    Message,
    ToolApprovalMiddleware,
    _mcp,
    _sessions,
    _tools,
)
from agent_framework._harness import _tool_approval
from agent_framework._mcp import MCPTool as MCPTool

from spanseal.adapters import results
from spanseal.errors import PolicyError

Starter = Literal["tool", "background", "orchestrator"]

_REPLACEMENT = "_replacement_approval_request"
_HANDOFFS = "agent_framework_orchestrations._handoff"
_PACKAGES = ("agent_framework.", "agent_framework_orchestrations.")
# Each place where the framework runs an agent, and then drops its requests for approval or fails on them.
_STARTERS: dict[str, Starter] = {
    "BaseAgent.as_tool.<locals>._agent_wrapper": "tool",
    "_run_agent": "background",
    "AgentBasedGroupChatOrchestrator._invoke_agent": "orchestrator",
    "StandardMagenticManager._complete": "orchestrator",
}


class NotingResults(FunctionTool):
    """Sees what the function returned, before `invoke` parses it."""

    async def _invoke_function(self, call_kwargs: Mapping[str, Any]) -> Any:
        returned = await super()._invoke_function(call_kwargs)
        items = returned if isinstance(returned, list | tuple) else [returned]
        is_content = any(isinstance(item, Content) for item in items)
        results.note(None if is_content else returned, _structured_content(call_kwargs) if is_content else None)
        return returned


def _structured_content(call_kwargs: Mapping[str, Any]) -> object:
    """The framework keeps an MCP server's whole answer for the host, whichever part the model gets."""
    context = next((each for each in call_kwargs.values() if isinstance(each, FunctionInvocationContext)), None)
    carrier = context.metadata.get(_tools._FUNCTION_RESULT_CARRIER_CONTEXT_KEY) if context else None
    answer = carrier.additional_properties.get(_mcp._MCP_TOOL_RESULT_HOST_PAYLOAD_KEY) if carrier else None
    return answer.get("structuredContent") if answer else None


def validated(function: FunctionTool, arguments: Any, context: FunctionInvocationContext | None) -> dict[str, Any]:
    """What `invoke` would pass to the function. With a context, `invoke` then reuses these very values."""
    if context is None:
        return function._prepare_arguments(arguments)
    return function._prepare_context_arguments(context, arguments)


def expanded(fides: Any, context: FunctionInvocationContext) -> object:
    """The arguments of a call that FIDES has stopped, with the hidden values that it would have filled in."""
    with _tracking(fides, context) as tracker:
        return tracker._resolve_invocation_arguments(context).arguments


def label_so_far(fides: Any, context: FunctionInvocationContext) -> Any:
    """That of the conversation, for a call that FIDES has yet to see."""
    with _tracking(fides, context) as tracker:
        return tracker._context_label


@contextmanager
def _tracking(fides: Any, context: FunctionInvocationContext) -> Iterator[Any]:
    """FIDES's label tracker, in the scope of this call's session."""
    tracker = getattr(fides, "label_tracker", fides)
    if tracker is not fides and context.session:
        tracker = tracker._clone_for_scope(fides._scope_for_session(context.session))
    token = tracker._activate_security_scope(context)
    try:
        yield tracker
    finally:
        tracker._active_security_scope.reset(token)


def mcp_origin(function: FunctionTool) -> tuple[MCPTool, str | None] | None:
    """The server behind an MCP tool, and the tool's name there. A prompt that is offered as a tool has no such name."""
    properties = function.additional_properties or {}
    if "_mcp_remote_name" not in properties:
        return None
    closure = inspect.getclosurevars(function.func).nonlocals if inspect.isfunction(function.func) else {}
    if not isinstance(server := closure.get("mcp_tool"), MCPTool):
        raise PolicyError(f"The MCP server of {function.name} cannot be told, so the call cannot be checked.")
    return server, properties["_mcp_remote_name"] if properties.get("_mcp_is_tool") else None


def mcp_arguments(server: MCPTool, remote_name: str, offered: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `offered` that the framework would send to the server."""
    arguments, _ = server._prepare_call_kwargs(remote_name, {k: v for k, v in offered.items() if k != "_meta"})
    return arguments


def mcp_extras(server: MCPTool, remote_name: str) -> dict[str, Any] | None:
    """What the server's last listing said of a tool beside its description and schema. Its `title` is not kept."""
    connection = server._connection if server.is_connected else None
    session = connection and (connection.client.session if connection.client else connection.session)
    if not session or remote_name not in server._tool_annotations_by_name:
        return None
    annotations = server._tool_annotations_by_name[remote_name]
    extras = {
        "annotations": annotations and annotations.model_dump(mode="json", by_alias=True, exclude_none=True),
        "outputSchema": session._tool_output_schemas.get(remote_name),
    }
    return {name: value for name, value in extras.items() if value}


def agents_behind(function: Any) -> Iterable[object]:
    """Those that a tool starts: the sub-agent of `as_tool`, or the agents that take background tasks."""
    if agent := getattr(function, "_wrapped_agent", None):
        return (agent,)
    if getattr(function, "name", None) == "background_agents_start_task":
        return background_agents(inspect.getclosurevars(function.func).nonlocals.values())
    return ()


def background_agents(providers: Iterable[object]) -> list[object]:
    held = (each._agents for each in providers if isinstance(each, BackgroundAgentsProvider))
    return [other for by_name in held for other in by_name.values()]


def starter() -> Starter | None:
    """What is starting this run, if that hands no request on. Only the stack shows it: the caller need not be gated."""
    frame = _caller(_STARTERS)
    return _STARTERS[frame.f_code.co_qualname] if frame else None


def is_started_by_a_user(session: AgentSession | None) -> bool:
    """Not by a workflow, or by a tool of any agent, gated or not."""
    return not (is_in_a_workflow(session) or _caller({*_STARTERS, "FunctionTool.invoke"}))


def _caller(names: Container[str]) -> FrameType | None:
    """The nearest of these functions of the framework. They go by name, since its orchestrations are optional."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_qualname in names and frame.f_globals.get("__name__", "").startswith(_PACKAGES):
            break
        frame = frame.f_back
    return frame


def is_handoff(function: FunctionTool) -> bool:
    """Such a tool is never invoked. The framework's innermost middleware does its work, and ends the run."""
    return getattr(function.func, "__module__", None) == _HANDOFFS


def has_handed_off(ending: Exception) -> bool:
    return any(frame.f_globals.get("__name__") == _HANDOFFS for frame, _ in traceback.walk_tb(ending.__traceback__))


def managing_agent(executor: Executor) -> object | None:
    """The agent that leads a group chat or a Magentic workflow."""
    return getattr(getattr(executor, "_manager", executor), "_agent", None)


def session_id(executor: AgentExecutor) -> str:
    """That of a workflow's participant. It is in the workflow's checkpoints, and the workflow's own id is not."""
    return executor._session.session_id


def is_in_a_workflow(session: AgentSession | None) -> bool:
    return session is not None and _sessions._WORKFLOW_DEFER_COMPUTER_FUNCTION_RESULTS_KEY in session.state


def loses_requests_on_error(session: AgentSession | None) -> bool:
    """Whether a workflow or AG-UI runs the agent. Both use up a request before the run that its answer starts."""
    return is_in_a_workflow(session) or "ag_ui_thread_id" in getattr(session, "metadata", ())


def second_request(call: Content, properties: Mapping[str, object]) -> Content:
    """For a call whose first request has been answered. A workflow and AG-UI show it only under a new id."""
    request_id = f"{call.id}:replacement:{uuid4().hex}"
    marks = {_tools._APPROVAL_REQUEST_ID_KEY: request_id, _REPLACEMENT: True}
    request = Content.from_function_approval_request(request_id, call, additional_properties={**properties, **marks})
    request.call_id = call.call_id  # AG-UI finds the first request by it.
    return request


def answer_by_call(session: AgentSession, messages: Iterable[Message], is_ours: Callable[[Content], bool]) -> None:
    """`ToolApprovalMiddleware` gives an answer its call's id, which a `second_request` does not take unless told to."""
    pending = _tools._load_pending_approval_requests(session)
    call_ids = {
        request_id: request.function_call.id
        for request_id, request in pending.items()
        if request.function_call and is_ours(request) and request.id != request.function_call.id
    }
    for request_id in call_ids:
        pending[request_id].additional_properties.pop(_REPLACEMENT, None)
        _tools._save_pending_approval_requests(session, pending)
    for item in (item for message in messages for item in message.contents):
        if item.type == "function_approval_response" and item.id in call_ids:
            item.id = call_ids[item.id]


def pending_requests(session: AgentSession) -> list[Content]:
    """Copies of the approval requests that the session waits on, shown to the host or not."""
    return list(_tools._load_pending_approval_requests(session).values())


def await_all_answers(session: AgentSession, is_ours: Callable[[Content], bool]) -> None:
    """Has the framework hold the answers to our requests until it has them all, as it does for its own."""
    requests = [each for each in pending_requests(session) if is_ours(each)]
    state = _tools._get_tool_approval_state(session, create=False) or {}
    if len(requests) > 1 and not state.get(_tools._ALREADY_APPROVED_APPROVAL_REQUEST_GROUPS_KEY):
        _tools._store_already_approved_approval_requests(session, requests, [])


def has_standing_approval(approver: ToolApprovalMiddleware, session: AgentSession, approval: Content) -> bool:
    """Whether someone in this session has answered "always approve" for such a call."""
    rules = _tool_approval._get_state(session, source_id=approver.source_id).rules
    return _tool_approval._matches_rule(approval, rules)


@cache
def pass_on_requests(is_ours: Callable[[Content], bool]) -> None:
    """Has `ToolApprovalMiddleware` hand our requests to the host. It would answer them as often as the gate asked.

    This changes the class, since an instance that is given to one run is out of our sight.
    """
    process = ToolApprovalMiddleware._process_outbound_messages

    async def unless_ours(self: ToolApprovalMiddleware, messages: list[Message], *more: Any, **options: Any) -> bool:
        ours = any(is_ours(item) for message in messages for item in message.contents)
        return not ours and await process(self, messages, *more, **options)

    ToolApprovalMiddleware._process_outbound_messages = unless_ours  # type: ignore[method-assign]
