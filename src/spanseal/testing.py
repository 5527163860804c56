"""A scripted model, for testing a policy against a real agent without a provider.

client = ScriptedClient([call("refund", order=42, amount=25), "Done."])
agent = Agent(client=client, tools=[refund], middleware=bridge.middleware)
"""

import json
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any

from agent_framework import (
    BaseChatClient,
    ChatMiddlewareLayer,
    ChatResponse,
    ChatResponseUpdate,
    Content,
    FunctionInvocationLayer,
    Message,
    ResponseStream,
)
from agent_framework.observability import ChatTelemetryLayer

__all__ = ["ScriptedClient", "call"]

Turn = str | Content | Sequence[str | Content] | Exception


def call(tool: str, /, **arguments: Any) -> Content:
    """A tool call for a script."""
    return Content.from_function_call(f"call_{secrets.token_hex(6)}", tool, arguments=json.dumps(arguments))


class ScriptedClient(
    FunctionInvocationLayer[Any], ChatMiddlewareLayer[Any], ChatTelemetryLayer[Any], BaseChatClient[Any]
):
    """A chat client with the same layers as a provider's, plain or streamed.

    `script` is a list of turns, or a function from the conversation so far to the next turn. A turn is text,
    a `Content` such as `call(...)`, a list of those for one reply, or an exception to raise. A `usage` content
    sets the reply's token counts. `last_prompt` holds the messages that the model was last sent.
    """

    OTEL_PROVIDER_NAME = "scripted"

    def __init__(
        self, script: Iterable[Turn] | Callable[[Sequence[Message]], Turn], *, model: str = "scripted", **options: Any
    ) -> None:
        super().__init__(**options)
        self.model = model
        self.last_prompt: Sequence[Message] = ()
        self._script = script if callable(script) else iter(script)

    def _inner_get_response(
        self, *, messages: Sequence[Message], stream: bool, options: Mapping[str, Any], **_: Any
    ) -> Awaitable[ChatResponse[Any]] | ResponseStream[ChatResponseUpdate, ChatResponse[Any]]:
        self.last_prompt = list(messages)
        if stream:
            return ResponseStream(self._stream(messages), finalizer=ChatResponse.from_updates)
        return self._reply(messages)

    async def _reply(self, messages: Sequence[Message]) -> ChatResponse[Any]:
        contents = self._next(messages)
        return ChatResponse(
            messages=Message("assistant", [item for item in contents if item.type != "usage"]),
            model=self.model,
            finish_reason=_finish_reason(contents),
            usage_details=next((item.usage_details for item in contents if item.type == "usage"), None),
        )

    async def _stream(self, messages: Sequence[Message]) -> AsyncIterator[ChatResponseUpdate]:
        contents = self._next(messages)
        for item in contents:
            words = re.findall(r"\S+\s*|\s+", item.text or "") if item.type == "text" else None
            for piece in [item] if words is None else map(Content.from_text, words):
                yield ChatResponseUpdate(role="assistant", contents=[piece], model=self.model)
        yield ChatResponseUpdate(role="assistant", model=self.model, finish_reason=_finish_reason(contents))

    def _next(self, messages: Sequence[Message]) -> list[Content]:
        script = self._script
        turn = next(script, None) if isinstance(script, Iterator) else script(messages)
        if turn is None:
            raise AssertionError("The model was called after its script had ended.")
        if isinstance(turn, Exception):
            raise turn
        items = [turn] if isinstance(turn, str | Content) else turn
        # Copies, since the framework writes an id into each call.
        return [Content.from_text(item) if isinstance(item, str) else copy(item) for item in items]


def _finish_reason(contents: Sequence[Content]) -> Any:
    return "tool_calls" if any(item.type == "function_call" for item in contents) else "stop"
