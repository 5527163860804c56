"""Finds a tool's own value inside the content blocks that MCP, or a framework, puts round it."""

import json
from contextlib import suppress
from typing import Any

_STRUCTURED = ("structuredContent", "structured_content")
_OTHER_BLOCKS = ("image", "audio", "data", "uri", "resource", "resource_link", "file", "image_url")


class Either(tuple[object, ...]):
    """The forms in which one result came, such as the text for the model and the structured content beside it."""

    __slots__ = ()


def contents(result: Any) -> list[object]:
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
