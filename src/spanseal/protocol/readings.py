"""A tool's result as a policy can read it: plain values, found inside any blocks that MCP or a framework puts round."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, RootModel

from spanseal.evidence.canonical import MAX_DEPTH_LEVELS, Unencodable, is_collection, is_readable, plain

_STRUCTURED = ("structuredContent", "structured_content")
_OTHER_BLOCKS = ("image", "audio", "data", "uri", "resource", "resource_link", "file", "image_url")


class Either(tuple[object, ...]):
    """The forms in which one result came, such as the text for the model and the structured content beside it."""

    __slots__ = ()


def readings(result: object, parse: Callable[[Any], object] = json.loads) -> Iterator[list[object]]:
    """The views of each value that the result may stand for, likeliest first."""
    with suppress(Exception):  # Text that is no JSON stays text.
        result = result if isinstance(result, bytes | bytearray) else parse(result)
    for each in result if type(result) is Either else [result]:
        views = _views(each)
        insides = [_contents(view) for view in views]
        if len(insides[0]) > 1 and len(insides[0]) == len(insides[-1]):
            yield from ([view for inner in same for view in _views(inner)] for same in zip(*insides, strict=True))
        else:
            yield views


def _views(result: object) -> list[object]:
    """The result as CEL can read it. Parts that it cannot, such as NaN, are left out in one view and null in another.

    So an expression that touches one fails or gives two answers, and a stray part spoils nothing else.
    """
    unread: list[object] = []
    try:
        whole = _readable(result, MAX_DEPTH_LEVELS, unread, as_null=True)
        return [whole, _readable(result, MAX_DEPTH_LEVELS, [], as_null=False)] if unread else [whole]
    except Exception:  # Also from the result's own code. The call has run, and must be recorded all the same.
        return [None]


def _readable(value: Any, levels: int, unread: list[object], *, as_null: bool) -> object:
    if levels < 0:
        raise RecursionError
    if is_collection(value := opened(value)):
        given = value if isinstance(value, Mapping) else dict(enumerate(value))
        members = {}
        for name, member in zip(_checked(dict.fromkeys(given)), given.values(), strict=True):
            try:
                members[name] = _readable(member, levels - 1, unread, as_null=as_null)
            except Unencodable:
                unread.append(name)
                members |= {name: None} if as_null else {}
        return members if given is value else list(members.values())
    return _checked(float(value) if isinstance(value, Decimal) and value != value.to_integral_value() else value)


def opened(value: Any) -> Any:
    """An object's fields, as a framework would show them to the model."""
    if issubclass(type(value), RootModel):
        return opened(value.root)
    if issubclass(type(value), BaseModel):
        return dict(value) | {name: getattr(value, name) for name in type(value).model_computed_fields}
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value.to_dict() if hasattr(type(value), "to_dict") else value


def _checked(value: object) -> Any:
    if not is_readable(value := plain(value)):
        raise Unencodable
    return value


def _contents(result: Any) -> list[object]:
    """What a fact may take for `result`, likeliest first. The result as it came is always among them."""
    if isinstance(result, dict) and _are_blocks(result.get("content")):
        structured = next((result[name] for name in _STRUCTURED if result.get(name) is not None), None)
        return [*(() if structured is None else _unwrapped(structured)), *_in_blocks(result["content"]), result]
    if result and _are_blocks(result):
        return [*_in_blocks(result), result]
    return _unwrapped(result)


def _are_blocks(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(block, dict)
        and (block.get("type") in _OTHER_BLOCKS or (block.get("type") == "text" and "text" in block))
        for block in value
    )


def _in_blocks(blocks: list[dict[str, Any]]) -> list[object]:
    """Several JSON blocks that differ are a list, as MCP servers send one. None of them stands for the whole."""
    holders = (block["resource"] if isinstance(block.get("resource"), dict) else block for block in blocks)
    values = [value for holder in holders if (value := _parsed(holder.get("text"))) is not None]
    if not values:
        return []
    # The last can be the structured content, which repeats the others.
    *others, last = values
    inside = _unwrapped(last)
    return inside if all(other in inside for other in others) or others in inside else [values]


def _unwrapped(value: Any) -> list[object]:
    """Structured content must be an object, so MCP's SDKs send anything else as `{"result": ...}`."""
    if not isinstance(value, dict) or value.keys() != {"result"}:
        return [value]
    parsed = _parsed(value["result"])
    return [value, value["result"]] if parsed is None else [parsed, value]


def _parsed(text: object) -> object:
    """A JSON object or array, or None."""
    if isinstance(text, str) and text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return None
