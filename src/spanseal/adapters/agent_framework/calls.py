"""Function middleware: every tool call goes through the gate."""

from collections.abc import Awaitable, Callable

from agent_framework import FunctionInvocationContext, FunctionMiddleware

from spanseal.adapters import results
from spanseal.adapters.agent_framework.approvals import approval_request
from spanseal.adapters.agent_framework.failures import as_failure
from spanseal.adapters.agent_framework.guard import guard, is_ticketed, ticketed
from spanseal.adapters.agent_framework.marks import claimed_decision
from spanseal.adapters.agent_framework.state import AgentRun
from spanseal.adapters.agent_framework.tools import describe, effective_arguments
from spanseal.client.client import Client
from spanseal.client.proposal import Proposal, Waiting
from spanseal.client.waiting import Waiter
from spanseal.errors import Denied, NotYet, SpansealError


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
            proposal = await _proposal(context, run)
            in_place = run and run.waits_in_place and not proposal.resumed
            outcome = await (Waiter(client).authorize(proposal) if in_place else client.authorize(proposal))
        except NotYet as denial:
            response = context.metadata.get("approval_response")
            if not (run and response and denial.decision_id and await run.asks_again(response)):
                raise as_failure(denial) from None
            context.result = approval_request(context, run, denial.decision_id, again=True)
            return
        except SpansealError as error:
            self._report(context, error)
            return
        if isinstance(outcome, Waiting):
            context.result = approval_request(context, run, outcome.decision_id, again=False)
            return
        with ticketed(context, client, outcome) as ticket:
            try:
                await call_next()
            except Exception:
                if ticket.error is None:
                    raise
        if ticket.error:
            self._report(context, ticket.error)

    def _report(self, context: FunctionInvocationContext, error: SpansealError) -> None:
        if not isinstance(error, Denied) or self._client.stops_run(error):
            raise as_failure(error) from None
        context.result = str(error)


async def _proposal(context: FunctionInvocationContext, run: AgentRun | None) -> Proposal:
    # Only the presence of a response counts. Its `approved` flag is also set on calls that nobody looked at.
    function, response = context.function, context.metadata.get("approval_response")
    always_ask, auto = function.approval_mode == "always_require", run.auto_approval if run else None
    by_application = bool(always_ask and response and auto and await auto.gave(response))
    return Proposal(
        describe(function),
        *effective_arguments(function, context.arguments, context.kwargs, context),
        always_ask=always_ask,
        occurrence_id=context.metadata.get("function_call_occurrence_id"),
        resumed=response is not None,
        call_id=context.metadata.get("call_id"),
        approved_by_application=by_application,
        decision_id=claimed_decision(response),
        parse_result=results.behind,
    )
