"""Installs the middleware on agents that are already built, and on all that they delegate to."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from agent_framework import (
    AgentExecutor,
    AgentMiddlewareLayer,
    Executor,
    FunctionInvocationContext,
    FunctionMiddleware,
    RawAgent,
    Workflow,
    WorkflowAgent,
    WorkflowExecutor,
)

from spanseal.adapters.agent_framework import failures, internals
from spanseal.adapters.agent_framework.calls import CallMiddleware
from spanseal.adapters.agent_framework.models import ModelMiddleware
from spanseal.adapters.agent_framework.runs import RunMiddleware, runs_its_own_tools
from spanseal.adapters.agent_framework.workflows import join_runs
from spanseal.client.client import Client
from spanseal.errors import BadInput


def middleware_for(client: Client) -> tuple[Any, ...]:
    return RunMiddleware(client), ModelMiddleware(client), CallMiddleware(client)


def protect(root: object, client: Client, middleware: Sequence[Any]) -> None:
    """Changes nothing unless everything that it finds can be protected."""
    found: dict[int, Any] = {}
    pending = [root]
    while pending:
        target = pending.pop()
        if id(target) not in found:
            found[id(target)] = target
            pending += _delegates(target)
    wanted = [_LateDelegates(client, middleware), *middleware]
    for target in found.values():
        if isinstance(target, Workflow | WorkflowAgent):
            join_runs(target, client)
        else:
            present = list(target.middleware or ())
            target.middleware = [each for each in wanted if each not in present] + present


@dataclass(frozen=True)
class _LateDelegates(FunctionMiddleware):
    """Protects the sub-agents that come with one run's `tools=`, or from a context provider."""

    client: Client
    middleware: Sequence[Any] = field(compare=False)

    async def process(self, context: FunctionInvocationContext, call_next: Callable[[], Awaitable[None]]) -> None:
        for agent in internals.agents_behind(context.function):
            try:
                protect(agent, self.client, self.middleware)
            except BadInput as error:
                raise failures.PolicyError(str(error)) from None
        await call_next()


def _delegates(target: object) -> list[object]:
    if isinstance(target, WorkflowAgent):
        return [target.workflow]
    if isinstance(target, Workflow):
        return [inner for executor in target.executors.values() if (inner := _inside(executor))]
    if not isinstance(target, AgentMiddlewareLayer):
        raise BadInput(f"{type(target).__name__} takes no middleware, so spanseal cannot gate its tools.")
    if not isinstance(target, RawAgent):
        raise BadInput(runs_its_own_tools(target))
    as_tools = (agent for tool in target.default_options.get("tools") or () for agent in internals.agents_behind(tool))
    return [*as_tools, *internals.background_agents(target.context_providers)]


def _inside(executor: Executor) -> object | None:
    if isinstance(executor, WorkflowExecutor):
        return executor.workflow
    return executor.agent if isinstance(executor, AgentExecutor) else internals.managing_agent(executor)
