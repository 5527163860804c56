"""The gate for AutoGen's Core runtime.

The runtime calls intervention handlers from its one dispatch loop, and a verdict given there goes wrong in four
ways: a wait for approval stalls every conversation, a later handler can change the call, a tool's failure is
never reported back, and a blocked message stays unfinished, so that `stop_when_idle` hangs. So the handler
only installs the gate, and the gate acts as each agent receives a `FunctionCall`.
"""

import asyncio
import copy
import weakref
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from autogen_core import (
    Agent,
    AgentId,
    CancellationToken,
    DefaultInterventionHandler,
    FunctionCall,
    MessageContext,
    SingleThreadedAgentRuntime,
)
from autogen_core.exceptions import MessageDroppedException
from autogen_core.models import FunctionExecutionResult
from autogen_core.tool_agent import ToolAgent, ToolException, ToolNotFoundException

from spanseal.adapters.arguments import parsed
from spanseal.adapters.autogen import internals
from spanseal.adapters.autogen.calls import Calls, ClaimsOption, Target, checked_option, claims_from, name_from
from spanseal.bridge import Bridge
from spanseal.client.endings import TOOL_ERROR, Ending
from spanseal.client.permit import Permit
from spanseal.client.runs import ImpliedRun, Run
from spanseal.client.scope import Scope
from spanseal.client.waiting import AskCallback
from spanseal.errors import Denied, PolicyError
from spanseal.evidence.events import new_id
from spanseal.protocol.messages import THE_CONVERSATION

Naming = str | Callable[[AgentId | None, AgentId], str | None] | None
Deliver = Callable[[Any, MessageContext], Awaitable[Any]]


class GateHandler(DefaultInterventionHandler):
    """Gates every `FunctionCall` in a `SingleThreadedAgentRuntime`. Pass it among `intervention_handlers`.

    `subject`, `claims`, `agent` and `conversation` are values, or functions of the call's sender and recipient.
    """

    def __init__(
        self,
        bridge: Bridge,
        subject: Naming = None,
        drop_instead_of_raise: bool = False,
        *,
        claims: ClaimsOption = None,
        agent: Naming = None,
        conversation: Naming = None,
        ask: AskCallback | None = None,
        ask_timeout: float | None = None,
    ) -> None:
        self._calls = Calls(bridge, ask, ask_timeout)
        self._subject = checked_option("subject", subject)
        self._claims = claims
        self._agent = checked_option("agent", agent)
        self._conversation = checked_option("conversation", conversation)
        self._drop = drop_instead_of_raise
        self._runtimes: weakref.WeakSet[SingleThreadedAgentRuntime] = weakref.WeakSet()

    async def on_send(self, message: Any, *, message_context: MessageContext, recipient: AgentId) -> Any:
        self._install()
        return message

    async def on_publish(self, message: Any, *, message_context: MessageContext) -> Any:
        self._install()
        return message

    def _install(self) -> None:
        runtime = internals.calling_runtime()
        if runtime is None:
            raise PolicyError("GateHandler works only as an intervention handler of a SingleThreadedAgentRuntime.")
        if runtime in self._runtimes:
            return
        runtime_id, gated = new_id("runtime"), set[AgentId]()

        def gate(agent: Agent) -> None:
            if agent.id not in gated:
                agent.on_message = partial(self._receive, runtime_id, agent, agent.on_message)  # type: ignore[method-assign]
                gated.add(agent.id)

        internals.before_each_delivery(runtime, gate)
        self._runtimes.add(runtime)

    async def _receive(self, runtime_id: str, agent: Agent, deliver: Deliver, message: Any, ctx: MessageContext) -> Any:
        if not isinstance(message, FunctionCall):
            return await deliver(message, ctx)
        reply, given_up = internals.awaited_reply(), CancellationToken()
        ctx.cancellation_token.add_callback(given_up.cancel)
        if reply:
            reply.add_done_callback(lambda _: given_up.cancel())
        try:
            return await self._call(runtime_id, agent, deliver, copy.copy(message), ctx, given_up)
        except (Exception, ToolException):
            # The sender is gone. Given any other error for it, the runtime never finishes the message.
            if reply and reply.cancelled():
                raise asyncio.CancelledError from None
            raise

    async def _call(
        self,
        runtime_id: str,
        agent: Agent,
        deliver: Deliver,
        call: FunctionCall,
        ctx: MessageContext,
        given_up: CancellationToken,
    ) -> Any:
        async def find() -> Target:
            if not isinstance(agent, ToolAgent):
                return Target({"name": call.name})
            if tool := next((tool for tool in agent.tools if tool.name == call.name), None):
                return Target(tool.schema, tool)
            raise _NotFound(call.id, f"Tool not found: {call.name}", call.name)

        async def invoke() -> Any:
            try:
                return await deliver(call, ctx)
            except ToolException as error:  # It is no `Exception`, and would pass for a cancellation.
                return error

        run, calls = self._run(runtime_id, ctx.sender, agent.id), self._calls
        try:
            reply = await calls.run(run, find, lambda: parsed(call.arguments), invoke, _value, given_up)
        except Denied as denial:
            with calls.client.scopes.using(run.scope):
                if calls.client.stops_run(denial) and not self._drop:
                    raise
            if ctx.topic_id:  # Nobody waits for a published call, and an unhandled error can stop the runtime.
                return None
            if self._drop:
                raise MessageDroppedException from denial
            raise _Denied(call.id, str(denial), call.name) from denial
        if isinstance(reply, ToolException):
            raise reply
        return reply

    def _run(self, runtime_id: str, sender: AgentId | None, recipient: AgentId) -> Run:
        """The current scope is left out: it is that of whoever started the runtime, not the sender's."""
        subject = name_from("subject", self._subject, sender, recipient)
        named = name_from("conversation", self._conversation, sender, recipient)
        conversation = named or repr((runtime_id, recipient.key, subject))
        agent = name_from("agent", self._agent, sender, recipient) or (sender.type if sender else None)
        scope = Scope(subject, claims=claims_from(self._claims, sender, recipient))
        run = ImpliedRun(self._calls.client, agent, scope, conversation)
        run.tree.id = THE_CONVERSATION
        return run


def _value(reply: object, _: Permit) -> object:
    if isinstance(reply, ToolException):
        return Ending("failed", type(reply.__cause__ or reply).__name__, reply)
    if isinstance(reply, FunctionExecutionResult):
        return Ending("failed", TOOL_ERROR, reply.content) if reply.is_error else reply.content
    return reply


class _Denied(ToolException):
    def __str__(self) -> str:
        return self.content  # What `tool_agent_caller_loop` tells the model.


class _NotFound(ToolNotFoundException):
    def __str__(self) -> str:
        return self.content
