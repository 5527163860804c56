"""Installs the middleware on agents that are already built, and on all that they delegate to."""

from collections.abc import Awaitable, Callable, Sequence
from functools import wraps
from typing import Any

from agent_framework import (
    AgentExecutor,
    AgentMiddlewareLayer,
    ResponseStream,
    Workflow,
    WorkflowAgent,
    WorkflowExecutor,
)

from spanseal.adapters.agent_framework import internals
from spanseal.adapters.agent_framework.runs import follow_run
from spanseal.errors import BadInput
from spanseal.gate.gate import Gate
from spanseal.gate.runs import Run


def protect(root: object, gate: Gate, middleware: Sequence[Any]) -> None:
    """Changes nothing unless everything that it finds can be protected."""
    found: dict[int, Any] = {}
    pending = [root]
    while pending:
        target = pending.pop()
        if id(target) not in found:
            found[id(target)] = target
            pending += _delegates(target)
    for target in found.values():
        if isinstance(target, Workflow):
            _join_runs(target, gate)
        elif not isinstance(target, WorkflowAgent):
            present = list(target.middleware or ())
            target.middleware = [each for each in middleware if each not in present] + present


def _delegates(target: object) -> list[object]:
    if isinstance(target, WorkflowAgent):
        return [target.workflow]
    if isinstance(target, Workflow):
        executors = target.executors.values()
        agents: list[object] = [each.agent for each in executors if isinstance(each, AgentExecutor)]
        return agents + [each.workflow for each in executors if isinstance(each, WorkflowExecutor)]
    if not isinstance(target, AgentMiddlewareLayer):
        raise BadInput(f"{type(target).__name__} takes no middleware, so spanseal cannot gate its tools.")
    tools = getattr(target, "default_options", {}).get("tools") or ()
    return [agent for tool in tools if (agent := internals.wrapped_agent(tool))]


def _join_runs(workflow: Workflow, gate: Gate) -> None:
    """Makes a workflow's agents one run tree, so that they share `history` and the limits per run.

    A workflow has no middleware, so its `run` is wrapped.
    """
    start: Callable[..., Any] = workflow.run
    if gate in getattr(start, "spanseal_gates", ()):
        return

    def begin() -> Run:
        return Run(gate.recorder, workflow.name or "workflow", gate.scopes.get(), workflow.id)

    async def finish(result: Awaitable[Any]) -> Any:
        run = begin()
        try:
            with gate.scopes.using(run.scope):
                value = await result
        except BaseException as error:
            run.close(type(error).__name__)
            raise
        run.close()
        return value

    @wraps(start)
    def run_workflow(*arguments: Any, **options: Any) -> Any:
        result = start(*arguments, **options)
        if not isinstance(result, ResponseStream):
            return finish(result)
        follow_run(begin(), result)
        return result

    run_workflow.spanseal_gates = (*getattr(start, "spanseal_gates", ()), gate)  # type: ignore[attr-defined]
    workflow.run = run_workflow  # type: ignore[method-assign]
