"""What a policy learns from the result of a call."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from datetime import timedelta
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import msgspec
from pydantic import BaseModel, RootModel

from spanseal.evidence.canonical import MAX_DEPTH_LEVELS, Unencodable, is_collection, plain
from spanseal.policy.conditions import OF_A_FACT, Bound, Expression, Unevaluable, is_readable, variables
from spanseal.policy.envelopes import Either, contents
from spanseal.policy.protocol import Call


@dataclass(frozen=True)
class Fact:
    id: str
    suppliers: tuple[str, ...]  # Patterns for the tools.
    key: Expression
    value: Expression
    expires: timedelta

    def comes_from(self, tool: str) -> bool:
        return any(fnmatchcase(tool, pattern) for pattern in self.suppliers)


class Lesson(NamedTuple):
    fact: str
    key: str | int
    value: bytes | None  # In MessagePack, which keeps a number's or a time's type. None removes the older value.
    expires: timedelta


def lessons(
    facts: Iterable[Fact], call: Call, result: object, parse: Callable[[Any], object] = json.loads
) -> list[Lesson]:
    """A key that cannot be evaluated teaches nothing. A value that cannot be removes what was known."""
    if not (taught := [fact for fact in facts if fact.comes_from(call.tool)]):
        return []
    readings = [[variables(call, OF_A_FACT, result=view) for view in views] for views in _readings(result, parse)]
    found = []
    for fact in taught:
        options = [lesson for views in readings if (lesson := _lesson(fact, views))]
        found += [lesson for lesson in options if lesson.value is not None][:1] or options[:1]
    return found


def _lesson(fact: Fact, views: list[Bound]) -> Lesson | None:
    with suppress(Unevaluable, Unencodable):
        if type(key := plain(_agreed(fact.key, views))) in (str, int):
            return Lesson(fact.id, key, _packed(fact.value, views), fact.expires)
    return None


def _readings(result: object, parse: Callable[[Any], object]) -> Iterator[list[object]]:
    """The views of each value that the result may stand for, likeliest first."""
    with suppress(Exception):  # Text that is no JSON stays text.
        result = result if isinstance(result, bytes | bytearray) else parse(result)
    for each in result if type(result) is Either else [result]:
        views = _views(each)
        insides = [contents(view) for view in views]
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


def _agreed(expression: Expression, views: list[Bound]) -> object:
    first, *others = (expression.value(view) for view in views)
    if any(other != first for other in others):
        raise Unevaluable
    return first


def _packed(value: Expression, views: list[Bound]) -> bytes | None:
    try:
        return msgspec.msgpack.encode(_agreed(value, views))
    except (Unevaluable, TypeError):
        return None
