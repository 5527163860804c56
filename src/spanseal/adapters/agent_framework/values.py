"""The values that get committed to for a prompt, a reply and a result. docs/evidence-format.md lists them."""

from collections.abc import Iterable
from typing import Any

from agent_framework import SUMMARY_OF_MESSAGE_IDS_KEY, Content, Message

from spanseal.evidence.canonical import Json, OnlyText

# What the framework adds for its own bookkeeping, and what differs between a streamed and a plain reply.
_INCIDENTAL = {"id", "additional_properties", "annotations", "merge_mode"}
_ADDED_LATER = {"_attribution", SUMMARY_OF_MESSAGE_IDS_KEY}


def messages_value(messages: Iterable[Message], instructions: object = None) -> list[Json]:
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


def _message_value(message: Message) -> Json:
    """Most of a long prompt holds only text, which the encoder then need not walk through."""
    role, contents = message.role, []
    is_text = type(role) is str
    for item in message.contents:
        if item.type != "usage":
            contents.append(value := _content_value(item))
            is_text = is_text and type(value) is OnlyText
    return OnlyText(role=role, contents=contents) if is_text else {"role": role, "contents": contents}


def _content_value(content: Content) -> Json:
    match content.type:
        case "text":
            return (OnlyText if type(content.text) is str else dict)(type="text", text=content.text)
        case "function_call":
            call_id, name, arguments = content.call_id, content.name, content.arguments
            kind = OnlyText if type(call_id) is type(name) is type(arguments) is str else dict
            return kind(type="function_call", call_id=call_id, name=name, arguments=arguments)
        case "function_result":
            call_id, result = content.call_id, result_value(content.items or content.result)
            kind = OnlyText if type(call_id) is type(result) is str else dict
            return kind(type="function_result", call_id=call_id, result=result)
    return content.to_dict(exclude=_INCIDENTAL)
