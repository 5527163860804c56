"""The framework's approval requests and responses, tied to decisions. Nothing in them is trusted."""

from collections.abc import Iterable
from contextlib import nullcontext

from agent_framework import AgentResponseUpdate, Content, FunctionInvocationContext, FunctionTool, Message
from opentelemetry.trace import NonRecordingSpan, use_span

from spanseal.adapters.agent_framework import internals
from spanseal.adapters.agent_framework.failures import stopping_the_run
from spanseal.adapters.agent_framework.marks import FOR_A_PERSON, INVENTED, UNDECIDED, claimed_decision
from spanseal.adapters.agent_framework.state import AgentRun
from spanseal.adapters.agent_framework.tools import describe, effective_arguments
from spanseal.client.client import Client
from spanseal.client.proposal import Proposal
from spanseal.context import current_trace
from spanseal.errors import BadInput, Denied
from spanseal.evidence.attributes import DECISION_ID
from spanseal.evidence.canonical import plain
from spanseal.evidence.refusals import CANNOT_PAUSE
from spanseal.protocol.messages import Note, OidcToken, Review


def approval_request(
    context: FunctionInvocationContext, run: AgentRun | None, decision_id: str, *, again: bool
) -> Content:
    """Pauses the run. The request holds the model's own arguments, so that resuming validates them as before."""
    marks = {DECISION_ID: decision_id, FOR_A_PERSON: True}
    if resumed := context.metadata.get("approval_response"):
        if again and run and run.loses_requests:
            return internals.second_request(resumed.function_call, marks)
        return Content.from_function_approval_request(resumed.id, resumed.function_call, additional_properties=marks)
    occurrence_id = context.metadata.get("function_call_occurrence_id")
    call = run.proposed_call(occurrence_id) if run else None
    call = call or Content.from_function_call(
        context.metadata["call_id"], context.function.name, arguments=plain(context.arguments), id=occurrence_id
    )
    return Content.from_function_approval_request(
        call.id or context.metadata["call_id"], call, additional_properties=marks
    )


async def record_requests(client: Client, run: AgentRun, message: Message | AgentResponseUpdate) -> None:
    """Gives a decision to each request that the framework raised itself, before any function middleware ran."""
    requests = [item for item in message.contents if item.type == "function_approval_request"]
    if requests and run.auto_approval:
        requests += run.auto_approval.held_back()  # The run that shows one of these will not know its tool.
    for request in requests:
        call = request.function_call
        if call is None or call.hosted or claimed_decision(request) or UNDECIDED in request.additional_properties:
            continue
        if not run.host and run.auto_approval and await run.auto_approval.would_give(request):
            request.additional_properties[UNDECIDED] = True  # Nobody is going to be asked.
            continue
        parent = use_span(NonRecordingSpan(run.span.get_span_context())) if run.span else nullcontext()
        with client.scopes.using(run.scope), parent, stopping_the_run:
            decision_id = run.host or await _ask(client, run, call)
        if decision_id:
            request.additional_properties[DECISION_ID] = decision_id


async def _ask(client: Client, run: AgentRun, call: Content) -> str | None:
    if not client.enforces():
        return None
    if earlier := await client.find_asked(call.id, None):  # A half-answered batch is shown again.
        return earlier.decision_id
    functions = (tool for tool in run.offered_tools if isinstance(tool, FunctionTool) and tool.name == call.name)
    if (function := next(functions, None)) is None:
        return None
    arguments = effective_arguments(function, call.parse_arguments() or {}, run.runtime_arguments or {}, None)
    proposal = Proposal(describe(function), *arguments, always_ask=True, occurrence_id=call.id, call_id=call.call_id)
    try:
        waiting = await client.authorize(run.asked_by_fides.get(call.id, proposal))
        if run.cannot_pause:
            await client.gate.ask(Note(decision_id=waiting.decision_id, refusal=CANNOT_PAUSE, ends=True))
    except Denied as denial:
        if client.stops_run(denial):
            raise
        return denial.decision_id
    return waiting.decision_id


async def take_responses(client: Client, run: AgentRun, messages: Iterable[Message]) -> None:
    """A rejection never reaches function middleware, and an approval only after the session has forgotten it."""
    responses = (item for message in messages for item in message.contents if item.type == "function_approval_response")
    for response in responses:
        occurrence_id = (response.function_call and response.function_call.id) or response.id
        if response.approved is not True:
            with stopping_the_run:
                await client.withdraw(occurrence_id, claimed_decision(response))
        elif not await run.asks_again(response):
            with stopping_the_run:
                await client.refuse_if_early(occurrence_id, claimed_decision(response))


async def review(client: Client, request: Content, approved: bool, reviewer: str | OidcToken, reason: str) -> Content:
    if getattr(request, "type", None) != "function_approval_request":
        raise BadInput("review takes one of the run's `user_input_requests`.")
    if decision_id := claimed_decision(request):
        answer = Review(
            decision_id=decision_id,
            reviewer=reviewer,
            approved=approved,
            reason=reason,
            optional=True,
            trace=current_trace(),
        )
        await client.gate.ask(answer)
    elif request.function_call and INVENTED in request.function_call.additional_properties:
        approved = False  # Nothing can run. Once approved, the call would go back to the model without a result.
    elif client.enforces() and UNDECIDED not in request.additional_properties:
        raise BadInput(
            "This request has no decision to record a review in: it did not come from a run of this bridge, or "
            "it is about a tool that the provider runs. Answer it with `to_function_approval_response`."
        )
    return request.to_function_approval_response(approved)
