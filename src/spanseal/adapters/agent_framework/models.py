"""Chat middleware: commits to each prompt and reply, applies meters, and notices calls that others run."""

import weakref
from collections.abc import Awaitable, Callable
from operator import attrgetter
from typing import Any

from agent_framework import ChatContext, ChatMiddleware, ChatResponse, Content, FunctionTool, ResponseStream

from spanseal.adapters.agent_framework.batches import mend_prompt, reunite
from spanseal.adapters.agent_framework.failures import stopping_the_run
from spanseal.adapters.agent_framework.marks import INVENTED
from spanseal.adapters.agent_framework.state import AgentRun
from spanseal.adapters.agent_framework.streams import follow
from spanseal.adapters.agent_framework.tools import describe
from spanseal.adapters.agent_framework.values import messages_value
from spanseal.adapters.arguments import cut_short
from spanseal.client.client import Client
from spanseal.client.runs import ModelCall, Reply
from spanseal.client.ungoverned import UngovernedCall
from spanseal.context import trace_of_span

_IS_ONLY_DECLARED = attrgetter("declaration_only")


class ModelMiddleware(ChatMiddleware):
    def __init__(self, client: Client) -> None:
        self._client = client
        self._key = f"spanseal.model_call.{id(client)}"

    async def process(self, context: ChatContext, call_next: Callable[[], Awaitable[None]]) -> None:
        client, scope = self._client, self._client.scopes.get()
        if isinstance(scope.step, ModelCall) and context.metadata.get(self._key) is scope.step:  # Installed twice.
            await call_next()
            return
        # On a bare chat client there is no agent middleware, so the call gets a run to itself.
        alone = not isinstance(scope.run, AgentRun) or scope.run.closed
        run = scope.run if isinstance(scope.run, AgentRun) and not alone else AgentRun(client, None, scope)
        batch_sent = mend_prompt(context)
        reunite(context)

        def end(call: ModelCall | None, response: object, error_type: str | None) -> None:
            if call and isinstance(response, ChatResponse):
                _complete(call, run, response)
                if batch_sent:
                    batch_sent()
            elif call:
                call.abandon(error_type)
            if alone:
                run.close(error_type)

        call = None
        try:
            with stopping_the_run:
                call = context.metadata[self._key] = await self._begin(context, run)
            with client.scopes.changed(step=call):
                await call_next()
        except BaseException as error:
            end(call, None, type(error).__name__)
            raise
        if not isinstance(context.result, ResponseStream):
            end(call, context.result, None)
            return
        stream = weakref.ref(context.result)

        async def ended(drained: bool, error_type: str | None) -> None:
            whole = stream() if drained else None
            end(call, await whole.get_final_response() if whole else None, error_type)

        follow(context.result, None, ended)

    async def _begin(self, context: ChatContext, run: AgentRun) -> ModelCall:
        client, options = self._client, context.options or {}
        offered = options.get("tools") or ()
        run.offered_tools = offered if isinstance(offered, list | tuple) else [offered]
        run.runtime_arguments = context.function_invocation_kwargs
        functions = [tool for tool in run.offered_tools if isinstance(tool, FunctionTool)]
        handed_over = getattr(context.client, "function_invocation_configuration", {}).get("additional_tools") or ()
        run.host_tools = {tool.name for tool in (*handed_over, *filter(_IS_ONLY_DECLARED, functions))}
        out_of_reach = bool(run.host_tools) or len(functions) < len(run.offered_tools)
        client.notice(map(describe, functions))
        return await run.begin_model_call(
            options.get("model") or getattr(context.client, "model", None),
            messages_value(context.messages, options.get("instructions")),
            offers_hosted_tools=out_of_reach,
        )


def _complete(call: ModelCall, run: AgentRun, response: ChatResponse[Any]) -> None:
    usage = response.usage_details or {}
    run.reply_messages = response.messages
    call.complete(
        Reply(
            value=messages_value(response.messages),
            model=response.model,
            input_tokens=usage.get("input_token_count"),
            output_tokens=usage.get("output_token_count"),
        )
    )
    contents = [item for message in response.messages for item in message.contents]
    if calls := [item for item in contents if item.type == "function_call"]:
        _prepare(run, calls)
    for item in contents:
        by_provider = _is_hosted_call(item)
        if not by_provider and not (item.type == "function_call" and item.name in run.host_tools):
            continue
        name = item.tool_name or item.name or item.type.removesuffix("_tool_call")
        arguments = item.parse_arguments() or item.inputs or item.commands or item.actions
        trace = trace_of_span(call.span or run.span)
        hosted = UngovernedCall(run.client, "provider" if by_provider else "host", name, trace, run, arguments)
        answered = any(other.type.endswith("_result") and other.call_id == item.call_id for other in contents)
        hosted.ended("executed" if answered else "unknown")


def _prepare(run: AgentRun, calls: list[Content]) -> None:
    """Readies a reply's calls, before the framework turns to them."""
    known = {tool.name for tool in run.offered_tools if isinstance(tool, FunctionTool)}.union(run.host_tools)
    for call in calls:
        # The framework runs out of stack on very deep arguments, before the gate could deny them.
        call.arguments = cut_short(call.arguments)
        if call.name not in known and not _is_hosted_call(call):
            call.additional_properties = {**call.additional_properties, INVENTED: True}
    if run.auto_approval:
        run.auto_approval.proposed += calls


def _is_hosted_call(item: Content) -> bool:
    if item.type == "function_call":
        return bool(item.informational_only or item.hosted)
    return item.type.endswith("_tool_call")
