"""Puts the texts that the gate has masked back into a tool's own objects, so that a result keeps its types."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

from spanseal.evidence.canonical import MAX_DEPTH_LEVELS, is_collection

Swaps = Mapping[str | bytes, Any]


def as_told(value: object) -> object:
    """Of an exception, a model is told its text or, if it has none, the texts in its fields."""
    if not isinstance(value, BaseException):
        return value
    return str(value) or {name: text for name, text in vars(value).items() if isinstance(text, str)}


def swaps(before: Any, after: Any) -> Iterator[tuple[str | bytes, Any]]:
    """The texts in which two plain values of one shape differ."""
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before.keys() & after.keys():
            yield from swaps(before[key], after[key])
    elif isinstance(before, list) and isinstance(after, list):
        for pair in zip(before, after, strict=False):
            yield from swaps(*pair)
    elif isinstance(before, str | bytes) and before != after:
        yield before, after


def swapped(value: Any, texts: Swaps) -> Any:
    """The value itself is never changed, since the tool may have kept it. The caller must check the outcome."""
    with suppress(Exception):  # From the value's own code.
        return _swapped(value, texts, MAX_DEPTH_LEVELS, {})
    return value


def _swapped(value: Any, texts: Swaps, levels: int, seen: dict[int, Any]) -> Any:
    if isinstance(value, str | bytes):
        return texts.get(value, value)
    if levels and id(value) not in seen and not callable(value):
        seen[id(value)] = value
        members = _members(value)
        new = {key: _swapped(member, texts, levels - 1, seen) for key, member in members.items()}
        if changed := {key: member for key, member in new.items() if member is not members[key]}:
            seen[id(value)] = _copy(value, new, changed)
    return seen.get(id(value), value)


def _members(value: Any) -> dict[Any, Any]:
    if is_collection(value):
        return dict(value if isinstance(value, Mapping) else enumerate(value))
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    own = dict(getattr(value, "__dict__", {}))
    if isinstance(value, BaseException):
        return own | {"args": value.args}
    return own | {"__pydantic_extra__": extra} if (extra := getattr(value, "__pydantic_extra__", None)) else own


def _copy(value: Any, members: dict[Any, Any], changed: dict[Any, Any]) -> Any:
    kind: Any = type(value)
    if isinstance(value, tuple):
        return tuple.__new__(kind, members.values())
    if isinstance(value, BaseException):  # `copy` would call its `__init__`, with other arguments than that takes.
        made, changed = kind.__new__(kind), members
    else:
        made = copy.copy(value)
    for key, member in changed.items():
        if is_collection(value):
            made[key] = member
        else:
            object.__setattr__(made, key, member)
    return made
