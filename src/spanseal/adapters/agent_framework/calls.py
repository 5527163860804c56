"""Function middleware: every tool call goes through the gate."""

from collections.abc import Awaitable, Callable

from agent_framework import FunctionInvocationContext, FunctionMiddleware

from spanseal.adapters.agent_framework.approvals import approval_request, claimed_decision
from spanseal.adapters.agent_framework.failures import as_failure
from spanseal.adapters.agent_framework.guard import guard, is_ticketed, ticketed
from spanseal.adapters.agent_framework.tools import describe, effective_arguments
from spanseal.errors import Denied, SpansealError
from spanseal.gate.case import Proposal, Waiting
from spanseal.gate.gate import Gate


class CallMiddleware(FunctionMiddleware):
    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    async def process(self, context: FunctionInvocationContext, call_next: Callable[[], Awaitable[None]]) -> None:
        gate = self._gate
        if is_ticketed(context, gate):
            await call_next()
            return
        try:
            guard(context.function)
            outcome = await gate.authorize(_proposal(context))
        except SpansealError as error:
            self._report(context, error)
            return
        if isinstance(outcome, Waiting):
            context.result = approval_request(context, gate.scopes.get().run, outcome.decision_id)
            return
        with ticketed(context, gate, outcome) as ticket:
            try:
                await call_next()
            except Exception:
                if ticket.error is None:
                    raise
        if ticket.error:
            self._report(context, ticket.error)

    def _report(self, context: FunctionInvocationContext, error: SpansealError) -> None:
        if not isinstance(error, Denied) or self._gate.stops_run(error):
            raise as_failure(error) from None
        context.result = str(error)


def _proposal(context: FunctionInvocationContext) -> Proposal:
    # Only the presence of a response counts. Its `approved` flag is also set on calls that nobody looked at.
    function, response = context.function, context.metadata.get("approval_response")
    return Proposal(
        describe(function),
        *effective_arguments(function, context.arguments, context.kwargs, context),
        always_ask=function.approval_mode == "always_require",
        request_id=context.metadata.get("function_call_occurrence_id"),
        resumed=response is not None,
        decision_id=claimed_decision(response),
    )
