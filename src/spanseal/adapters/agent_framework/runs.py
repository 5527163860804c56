"""Agent middleware: one decision per run, and the subject that it acts for."""

import weakref
from collections.abc import Awaitable, Callable
from typing import Any

from agent_framework import (
    AgentContext,
    AgentMiddleware,
    AgentResponse,
    AgentResponseUpdate,
    Message,
    MiddlewareTermination,
    RawAgent,
    ResponseStream,
)

from spanseal.adapters.agent_framework import failures, fides, internals
from spanseal.adapters.agent_framework.approvals import record_requests, take_responses
from spanseal.adapters.agent_framework.auto_approval import AutoApproval
from spanseal.adapters.agent_framework.batches import Batch
from spanseal.adapters.agent_framework.state import AgentRun
from spanseal.adapters.agent_framework.streams import follow
from spanseal.adapters.agent_framework.values import users_words
from spanseal.client.client import Client
from spanseal.client.runs import Run
from spanseal.client.scope import ActingFor, Scopes
from spanseal.evidence.attributes import INVOKE_AGENT
from spanseal.evidence.canonical import label

_ABANDONED = "StreamAbandoned"


class RunMiddleware(AgentMiddleware):
    def __init__(self, client: Client) -> None:
        self._client = client

    async def process(self, context: AgentContext, call_next: Callable[[], Awaitable[None]]) -> None:
        client = self._client
        earlier = context.metadata.get(_run_key(client.scopes))
        if earlier and not earlier.closed:  # Installed twice.
            await call_next()
            return
        run = context.metadata[_run_key(client.scopes)] = self._begin(context, earlier)
        batch = Batch(context.session)

        async def read(message: Message | AgentResponseUpdate) -> None:
            batch.read(message)
            await record_requests(client, run, message)

        try:
            with client.scopes.using(run.scope):
                await take_responses(client, run, context.messages)
                await call_next()
            if isinstance(context.result, AgentResponse):
                for message in context.result.messages:
                    await read(message)
        except BaseException as error:
            run.close(None if isinstance(error, MiddlewareTermination) else type(error).__name__)
            raise
        if isinstance(context.result, ResponseStream):
            context.result.with_update_transform(read)
            follow_run(lambda: run, context.result)
        else:
            run.close()

    def _begin(self, context: AgentContext, earlier: AgentRun | None) -> AgentRun:
        """Middleware further out may start the agent again, for a retry or an approval. That renews no budget."""
        client, agent, session = self._client, context.agent, context.session
        if not isinstance(agent, RawAgent) and client.enforces():
            raise failures.PolicyError(runs_its_own_tools(agent))
        name = agent.name or client.settings.agent_id or agent.id
        run = AgentRun(client, name, client.scopes.get(), session.session_id if session else None)
        run.span_name = f"{INVOKE_AGENT} {agent.name or agent.id}"
        run.model = _model_of(context)
        run.loses_requests = internals.loses_requests_on_error(session)
        run.started_by(earlier.starter if earlier else internals.starter())
        run.fides = fides.set_up_on(agent)
        run.has_session = session is not None
        run.auto_approval = earlier.auto_approval if earlier else AutoApproval(context)
        if earlier:
            run.tree = earlier.tree
        elif client.gate.outline.vouches_for_user and internals.is_started_by_a_user(session):
            run.request = users_words(context.messages)
        return run


def runs_its_own_tools(agent: object) -> str:
    """Only a chat client's loop calls function middleware."""
    return f"{type(agent).__name__} is not built on a chat client, so spanseal cannot gate its tools."


def follow_run(run: Callable[[], Run], stream: ResponseStream[Any, Any]) -> None:
    """Keeps a streamed run's scope, whoever reads it, and closes the run when the stream ends."""

    async def ended(drained: bool, error_type: str | None) -> None:
        run().close(None if drained else error_type or _ABANDONED)

    follow(stream, lambda: run().client.scopes.using(run().scope), ended)
    # After a bare `break` no hook runs.
    weakref.finalize(stream, lambda: run().close(_ABANDONED)).atexit = False


class ActingForMiddleware(ActingFor, AgentMiddleware):
    """Also names the subject as run middleware, for a stream that is read elsewhere."""

    async def process(self, context: AgentContext, call_next: Callable[[], Awaitable[None]]) -> None:
        if run := context.metadata.get(_run_key(self._scopes)):
            run.subject, run.claims = self.subject, self.claims
        with self:
            await call_next()


def _model_of(context: AgentContext) -> str | None:
    options = {**getattr(context.agent, "default_options", {}), **(context.options or {})}
    model = options.get("model") or getattr(getattr(context.agent, "client", None), "model", None)
    return label(model) if model else None


def _run_key(scopes: Scopes) -> str:
    return f"spanseal.run.{id(scopes)}"
