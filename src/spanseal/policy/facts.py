"""What a policy learns from the result of a call."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import msgspec

from spanseal.evidence.canonical import Unencodable, plain
from spanseal.policy.conditions import OF_A_FACT, Expression, Unevaluable, variables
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
    facts: Iterable[Fact], call: Call, result: object, parse: Callable[[str], object] = json.loads
) -> list[Lesson]:
    """A key that cannot be evaluated teaches nothing. A value that cannot be removes what was known."""
    if not (taught := [fact for fact in facts if fact.comes_from(call.tool)]):
        return []
    bound, found = variables(call, OF_A_FACT, result=_parsed(result, parse)), []
    for fact in taught:
        with suppress(Unevaluable, Unencodable):
            if type(key := plain(fact.key.value(bound))) in (str, int):
                found.append(Lesson(fact.id, key, _packed(fact.value, bound), fact.expires))
    return found


def _parsed(result: object, parse: Callable[[str], object]) -> object:
    if isinstance(result, str):
        with suppress(ValueError, RecursionError):
            result = parse(result)
    try:
        return plain(result)
    except Unencodable:
        return None


def _packed(value: Expression, bound: dict[str, Any]) -> bytes | None:
    try:
        return msgspec.msgpack.encode(value.value(bound))
    except (Unevaluable, TypeError):
        return None
