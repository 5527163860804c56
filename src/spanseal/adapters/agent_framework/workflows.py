"""Makes a workflow's agents one run tree, so that they share the subject, `history` and the limits per run."""

from collections.abc import Awaitable, Callable, Iterator
from functools import cache, wraps
from typing import Any

from agent_framework import AgentExecutor, ResponseStream, Workflow, WorkflowAgent, WorkflowExecutor

from spanseal.adapters.agent_framework import internals
from spanseal.adapters.agent_framework.runs import follow_run
from spanseal.adapters.agent_framework.state import WorkflowRun
from spanseal.adapters.agent_framework.values import users_words
from spanseal.client.client import Client
from spanseal.client.runs import Run
from spanseal.client.scope import Scope


class _GraphRun(WorkflowRun):
    def __init__(self, client: Client, scope: Scope, workflow: Workflow) -> None:
        super().__init__(client, workflow.name or "workflow", scope, workflow.id)
        self._workflow = workflow

    def passed_down(self) -> tuple[str, ...]:
        """Every participant's session, since only those outlive a checkpoint. Restoring one replaces them."""
        return tuple(dict.fromkeys((*self.conversations, *_session_ids(self._workflow))))


def join_runs(target: Workflow | WorkflowAgent, client: Client) -> None:
    """A workflow has no middleware, so its `run` is wrapped."""
    start: Callable[..., Any] = target.run
    if client in getattr(start, "spanseal_gates", ()):
        return

    @wraps(start)
    def run_joined(*arguments: Any, **options: Any) -> Any:
        session, called_in = options.get("session"), client.scopes.get()

        @cache
        def run() -> Run:
            """It begins where the result is awaited or read, as an agent's run does."""
            scope = called_in if client.scopes.get() == Scope() else client.scopes.get()
            if isinstance(target, Workflow):
                begun: WorkflowRun = _GraphRun(client, scope, target)
            else:
                begun = WorkflowRun(client, target.name or target.id, scope, session.session_id if session else None)
            begun.started_by(internals.starter())
            if client.gate.outline.vouches_for_user and internals.is_started_by_a_user(session):
                begun.request = users_words([*arguments[:1], options.get("message"), options.get("messages")])
            return begun

        result = start(*arguments, **options)
        if not isinstance(result, ResponseStream):
            return _finish(run, result)
        follow_run(run, result)
        return result

    run_joined.spanseal_gates = (*getattr(start, "spanseal_gates", ()), client)  # type: ignore[attr-defined]
    target.run = run_joined  # type: ignore[method-assign]


async def _finish(begin: Callable[[], Run], result: Awaitable[Any]) -> Any:
    run = begin()
    try:
        with run.client.scopes.using(run.scope):
            value = await result
    except BaseException as error:
        run.close(type(error).__name__)
        raise
    run.close()
    return value


def _session_ids(workflow: Workflow) -> Iterator[str]:
    for executor in workflow.executors.values():
        if isinstance(executor, AgentExecutor):
            yield internals.session_id(executor)
        elif isinstance(executor, WorkflowExecutor):
            yield from _session_ids(executor.workflow)
