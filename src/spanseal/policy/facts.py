"""What a policy learns from the result of a call."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from fnmatch import fnmatchcase
from typing import NamedTuple

import msgspec

from spanseal.evidence.canonical import Unencodable, plain
from spanseal.policy.conditions import OF_A_FACT, Bound, Expression, Unevaluable, variables
from spanseal.policy.patterns import Patterns
from spanseal.policy.protocol import Call
from spanseal.policy.vouching import forms

VOUCHED = "(vouched)"  # Vouched values are kept like a fact with this id, which no policy can declare.


@dataclass(frozen=True)
class Fact:
    id: str
    suppliers: tuple[str, ...]  # Patterns for the tools.
    key: Expression
    value: Expression
    expires: timedelta

    def comes_from(self, tool: str) -> bool:
        return any(fnmatchcase(tool, pattern) for pattern in self.suppliers)


@dataclass(frozen=True)
class Voucher:
    tools: Patterns
    values: Expression | None  # None for the user's own words.
    expires: timedelta


class Vouching(NamedTuple):
    forms: set[str]
    expires: timedelta


class Lesson(NamedTuple):
    fact: str
    key: str | int | None  # None if the result could not be read, so that the whole fact is unknown.
    value: bytes | None  # In MessagePack, which keeps a number's or a time's type. None removes the older value.
    expires: timedelta


def lessons(facts: Iterable[Fact], call: Call, result: Iterable[Iterable[object]]) -> list[Lesson]:
    """`result` is as `protocol.readings` gives it.

    A key that cannot be evaluated teaches nothing. A value that cannot be removes what was known.
    """
    if not (taught := [fact for fact in facts if fact.comes_from(call.tool)]):
        return []
    readings = [[variables(call, OF_A_FACT, result=view) for view in views] for views in result]
    found = []
    for fact in taught:
        options = [lesson for views in readings if (lesson := _lesson(fact, views))]
        found += [lesson for lesson in options if lesson.value is not None][:1] or options[:1]
    return found


def vouchings(vouchers: Iterable[Voucher], call: Call, result: Iterable[Iterable[object]]) -> list[Vouching]:
    """By the first reading of the result that gives any values."""
    if not (trusted := [voucher for voucher in vouchers if call.tool in voucher.tools]):
        return []
    readings, found = [[variables(call, OF_A_FACT, result=view) for view in views] for views in result], []
    for voucher in trusted:
        for views in readings:
            with suppress(Unevaluable):
                if voucher.values and (values := forms(agreed(voucher.values, views))):
                    found.append(Vouching(values, voucher.expires))
                    break
    return found


def _lesson(fact: Fact, views: list[Bound]) -> Lesson | None:
    with suppress(Unevaluable, Unencodable):
        if type(key := plain(agreed(fact.key, views))) in (str, int):
            return Lesson(fact.id, key, _packed(fact.value, views), fact.expires)
    return None


def agreed(expression: Expression, views: list[Bound]) -> object:
    first, *others = (expression.value(view) for view in views)
    if any(other != first for other in others):
        raise Unevaluable
    return first


def _packed(value: Expression, views: list[Bound]) -> bytes | None:
    try:
        return msgspec.msgpack.encode(agreed(value, views))
    except (Unevaluable, TypeError):
        return None
