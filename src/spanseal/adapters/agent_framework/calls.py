"""Function middleware: every tool call goes through the gate."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from agent_framework import FunctionInvocationContext, FunctionMiddleware, MiddlewareTermination
from msgspec.structs import replace

from spanseal.adapters import results
from spanseal.adapters.agent_framework import fides, internals
from spanseal.adapters.agent_framework.approvals import approval_request
from spanseal.adapters.agent_framework.failures import as_failure, stopping_the_run
from spanseal.adapters.agent_framework.guard import Authorize, guard, is_ticketed, ticketed
from spanseal.adapters.agent_framework.marks import UNDECIDED, claimed_decision
from spanseal.adapters.agent_framework.state import AgentRun
from spanseal.adapters.agent_framework.tools import Arguments, describe, effective_arguments
from spanseal.adapters.agent_framework.values import result_value
from spanseal.client.client import Client
from spanseal.client.permit import Permit
from spanseal.client.proposal import Proposal, Waiting
from spanseal.client.waiting import Waiter
from spanseal.errors import Denied, NotYet, Pending, SpansealError


class CallMiddleware(FunctionMiddleware):
    def __init__(self, client: Client) -> None:
        self._client = client

    async def process(self, context: FunctionInvocationContext, call_next: Callable[[], Awaitable[None]]) -> None:
        client = self._client
        if is_ticketed(context, client):
            await call_next()
            return
        run = client.scopes.get().run
        run = run if isinstance(run, AgentRun) else None
        try:
            guard(context.function)
            permit: Permit | Authorize = partial(self._authorize, context, run)
            if (not (run and run.fides) and fides.labels(context) is None) or internals.is_handoff(context.function):
                permit = await self._authorize(context, run, _arguments(context, context.arguments))
        except SpansealError as error:
            await self._report(context, run, error)
            return
        with ticketed(context, client, permit) as ticket:
            try:
                await call_next()
            except Exception as error:
                if ticket.error is None:
                    if isinstance(error, MiddlewareTermination) and not ticket.is_judged:
                        await self._cut_off(context, run, permit, error)
                    raise
        if ticket.error:
            await self._report(context, run, ticket.error)

    async def _authorize(self, context: FunctionInvocationContext, run: AgentRun | None, given: Arguments) -> Permit:
        client, proposal = self._client, await _proposal(context, run, given)
        in_place = run and run.waits_in_place and not proposal.resumed
        outcome = await (Waiter(client).authorize(proposal) if in_place else client.authorize(proposal))
        if isinstance(outcome, Waiting):
            raise Pending("The call waits for a person.", outcome.decision_id)
        return outcome

    async def _cut_off(
        self, context: FunctionInvocationContext, run: AgentRun | None, permit: Permit | Authorize, ending: Exception
    ) -> None:
        """Middleware further in has ended the run. That is how a handoff takes place, and how FIDES stops a call."""
        if isinstance(permit, Permit):
            if internals.is_handoff(context.function) and internals.has_handed_off(ending):
                await self._handed_off(context, run, permit)
        elif run and run.fides:
            await self._stopped(context, run)

    async def _handed_off(self, context: FunctionInvocationContext, run: AgentRun | None, permit: Permit) -> None:
        """It has taken place, so it counts for limits, marks and `history`."""

        async def result() -> Any:
            return context.result

        try:
            context.result = await permit.run(_arguments(context, context.arguments).values, result, result_value)
        except SpansealError as error:
            await self._report(context, run, error)

    async def _stopped(self, context: FunctionInvocationContext, run: AgentRun) -> None:
        """If it was FIDES that stopped a call, that gets a decision too."""
        if not (fides.has_asked(context) or fides.has_blocked(context)):
            return
        proposal = await _proposal(context, run, _arguments(context, internals.expanded(run.fides, context)))
        if fides.has_blocked(context):
            with stopping_the_run, suppress(Denied):
                if isinstance(observed := await self._client.authorize(replace(proposal, blocked_by="fides")), Permit):
                    observed.close()
        elif proposal.resumed:  # Its decision has had its answer, and is still checked when the call comes back.
            context.result.additional_properties[UNDECIDED] = True
        else:
            run.asked_by_fides = {**run.asked_by_fides, proposal.occurrence_id: replace(proposal, always_ask=True)}

    async def _report(self, context: FunctionInvocationContext, run: AgentRun | None, error: SpansealError) -> None:
        response = context.metadata.get("approval_response")
        if isinstance(error, Pending):
            context.result = approval_request(context, run, str(error.decision_id), again=False)
        elif isinstance(error, NotYet) and run and response and error.decision_id and await run.asks_again(response):
            context.result = approval_request(context, run, error.decision_id, again=True)
        elif isinstance(error, Denied) and not self._client.stops_run(error):
            context.result = str(error)
        else:
            raise as_failure(error) from None


def _arguments(context: FunctionInvocationContext, given: object) -> Arguments:
    return effective_arguments(context.function, given, context.kwargs, context if given is context.arguments else None)


async def _proposal(context: FunctionInvocationContext, run: AgentRun | None, arguments: Arguments) -> Proposal:
    # Only the presence of a response counts. Its `approved` flag is also set on calls that nobody looked at.
    function, response = context.function, context.metadata.get("approval_response")
    always_ask, auto = function.approval_mode == "always_require", run.auto_approval if run else None
    by_application = bool(always_ask and response and auto and await auto.gave(response))
    return Proposal(
        describe(function),
        *arguments,
        always_ask=always_ask,
        occurrence_id=context.metadata.get("function_call_occurrence_id"),
        resumed=response is not None,
        call_id=context.metadata.get("call_id"),
        approved_by_application=by_application,
        decision_id=claimed_decision(response),
        labels=fides.labels(context, run.fides if run else None) or (),
        parse_result=results.behind,
    )
