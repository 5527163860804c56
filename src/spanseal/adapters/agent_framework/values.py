"""The values that get committed to for a prompt, a reply and a result. docs/evidence-format.md lists them."""

from collections.abc import Iterable
from typing import Any

from agent_framework import Content, Message

from spanseal.evidence.canonical import Json, OnlyText

# What the framework adds for its own bookkeeping, and what differs between a streamed and a plain reply.
_INCIDENTAL = {"id", "additional_properties", "annotations", "merge_mode"}


def messages_value(messages: Iterable[Message], instructions: object = None) -> list[Json]:
    values = list(map(_message_value, messages))
    return (
        [{"role": "system", "contents": [{"type": "text", "text": instructions}]}, *values] if instructions else values
    )


def result_value(result: Any) -> object:
    """A result that is one piece of text is that text."""
    items = [result] if isinstance(result, Content) else result
    if not isinstance(items, list) or not all(isinstance(item, Content) for item in items):
        return result
    return items[0].text if len(items) == 1 and items[0].type == "text" else [_content_value(item) for item in items]


def _message_value(message: Message) -> Json:
    role, contents = message.role, message.contents
    if len(contents) == 1 and contents[0].type == "text" and type(text := contents[0].text) is type(role) is str:
        return OnlyText(role=role, contents=[{"type": "text", "text": text}])  # Most of a long prompt.
    return {"role": role, "contents": [_content_value(item) for item in contents if item.type != "usage"]}


def _content_value(content: Content) -> Json:
    match content.type:
        case "text":
            return {"type": "text", "text": content.text}
        case "function_call":
            return {
                "type": content.type,
                "call_id": content.call_id,
                "name": content.name,
                "arguments": content.arguments,
            }
        case "function_result":
            return {
                "type": content.type,
                "call_id": content.call_id,
                "result": result_value(content.items or content.result),
            }
    return content.to_dict(exclude=_INCIDENTAL)
