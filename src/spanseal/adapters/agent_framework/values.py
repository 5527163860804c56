"""The values that get committed to for a prompt, a reply and a result. docs/evidence-format.md lists them."""

from collections.abc import Iterable
from typing import Any

from agent_framework import SUMMARY_OF_MESSAGE_IDS_KEY, Content, Message

from spanseal.evidence.canonical import Json, OnlyText

# What the framework adds for its own bookkeeping, and what differs between a streamed and a plain reply.
_INCIDENTAL = {"id", "additional_properties", "annotations", "merge_mode"}
_ADDED_LATER = {"_attribution", SUMMARY_OF_MESSAGE_IDS_KEY}


# Most of a long prompt is made of these. Each is encoded as the object that `_content_value` would give.
class _Text(OnlyText):
    text: str
    type: str = "text"


class _Call(OnlyText):
    arguments: str
    call_id: str
    name: str
    type: str = "function_call"


class _Result(OnlyText):
    call_id: str
    result: str
    type: str = "function_result"


class _Message(OnlyText):
    contents: list[OnlyText]
    role: str


def messages_value(messages: Iterable[Message], instructions: object = None) -> list[object]:
    values = list(map(_message_value, messages))
    return (
        [{"role": "system", "contents": [{"type": "text", "text": instructions}]}, *values] if instructions else values
    )


def users_words(given: object) -> str:
    """Of a run's input. What a context provider or a summary adds has a note of where it came from."""
    if isinstance(given, list | tuple):
        return "\n".join(map(users_words, given))
    if isinstance(given, Message):
        is_users = given.role == "user" and _ADDED_LATER.isdisjoint(given.additional_properties or ())
        return users_words(given.contents) if is_users else ""
    if isinstance(given, Content):
        return (given.text or "") if given.type == "text" else ""
    return given if isinstance(given, str) else ""


def result_value(result: Any) -> object:
    """A result that is one piece of text is that text."""
    items = [result] if isinstance(result, Content) else result
    if not isinstance(items, list):
        return result
    if len(items) == 1 and isinstance(items[0], Content) and items[0].type == "text":
        return items[0].text
    return list(map(_content_value, items)) if all(isinstance(item, Content) for item in items) else result


def _message_value(message: Message) -> object:
    texts: list[OnlyText] = []
    for item in message.contents:
        kind = item.type
        if kind == "text" and type(item.text) is str:
            texts.append(_Text(item.text))
        elif kind == "function_call" and type(item.arguments) is type(item.call_id) is type(item.name) is str:
            texts.append(_Call(item.arguments, item.call_id, item.name))
        elif (
            kind == "function_result"
            and type(told := result_value(item.items or item.result)) is type(item.call_id) is str
        ):
            texts.append(_Result(item.call_id, told))
    if len(texts) == len(message.contents) and type(message.role) is str:
        return _Message(texts, message.role)
    return {
        "role": message.role,
        "contents": [_content_value(item) for item in message.contents if item.type != "usage"],
    }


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
