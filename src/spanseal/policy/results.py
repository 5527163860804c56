"""The rules on results. They are asked when a call is admitted, and again when its result is there."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from msgspec import Struct

from spanseal.policy.conditions import OF_A_FACT, Unevaluable, variables
from spanseal.policy.facts import agreed
from spanseal.policy.protocol import Call

if TYPE_CHECKING:
    from spanseal.policy.rules import Selector

_BEFORE_THE_RESULT = OF_A_FACT - {"result"}
UNREADABLE = object()  # In place of a result that has no plain form, or is too large to send.


@dataclass(frozen=True)
class ResultRule:
    id: str
    policy_id: str
    selector: "Selector"
    mask: Callable[[Any], Any] | None = None
    withhold: bool = False
    mark: str | None = None
    reason: str = ""


class Due(Struct, frozen=True):
    """A rule that covers an admitted call."""

    policy_id: str
    rule_id: str
    state: Literal["matched", "reads result", "failed"]
    mark: str | None
    screens: bool  # Whether the result must be seen before the model gets it.


class Applied(Struct, frozen=True):
    """As it is signed. A rule that `failed` could not be evaluated, which withholds."""

    policy_id: str
    rule_id: str
    effect: Literal["mask", "withhold", "mark", "failed"]


class Screened(NamedTuple):
    applied: list[Applied]
    marks: set[str]
    value: Any = None  # What is left of the result.
    withheld: tuple[str, str] | None = None  # The rule, and its reason.


def due(rules: Iterable[ResultRule], call: Call) -> tuple[Due, ...]:
    if not (covering := [rule for rule in rules if rule.selector.covers(call.tool)]):
        return ()
    bound, found = variables(call, _BEFORE_THE_RESULT), []
    for rule in covering:
        if (match := rule.selector.match(call, bound)) not in ("other subject", "condition false"):
            waits = match == "condition failed" and rule.selector.when and "result" in rule.selector.when.reads
            state: Any = "matched" if match == "matched" else "reads result" if waits else "failed"
            screens = state != "matched" or rule.withhold or rule.mask is not None
            found.append(Due(rule.policy_id, rule.id, state, rule.mark, screens))
    return tuple(found)


def unseen(dues: Iterable[Due]) -> Screened:
    """For a result that the gate was not shown. Every mark that it could have earned stays."""
    marking = [each for each in dues if each.mark]
    return Screened([Applied(e.policy_id, e.rule_id, "mark") for e in marking], {str(e.mark) for e in marking})


def screen(
    rules: Iterable[ResultRule], dues: Iterable[Due], call: Call, readings: Sequence[Sequence[object]], value: object
) -> Screened:
    """`readings` are as `protocol.readings` gives them, and `value` is the plain form of what the model would get."""
    by_id = {(rule.policy_id, rule.id): rule for rule in rules}
    applied, marks, withheld = list[Applied](), set[str](), None
    readings = [*readings, [value]]  # No condition reads what an earlier rule has masked.
    for each in dues:
        rule = by_id.get((each.policy_id, each.rule_id))  # A reload may have taken it away.
        holds = None if rule is None else _holds(rule, each, call, readings)
        if holds is False:
            continue
        marks.update(filter(None, [each.mark]))
        effects: list[Any] = ["mark"] if each.mark else []
        if rule is None or holds is None or (rule.mask and (masked := _masked(rule.mask, value)) is UNREADABLE):
            effects, withheld = [*effects, "failed"], withheld or (each.rule_id, "The rule could not be evaluated.")
        elif rule.withhold:
            effects, withheld = [*effects, "withhold"], withheld or (rule.id, rule.reason)
        elif rule.mask and masked != value:
            effects, value = [*effects, "mask"], masked
        applied += (Applied(each.policy_id, each.rule_id, effect) for effect in effects)
    return Screened(applied, marks, None if withheld else value, withheld)


def _holds(rule: ResultRule, each: Due, call: Call, readings: Iterable[Sequence[object]]) -> bool | None:
    """By the first reading on which the condition can be evaluated. None if there is none."""
    if each.state == "matched":
        return True
    for views in readings if each.state == "reads result" and rule.selector.when else ():
        with suppress(Unevaluable):
            bound = [variables(call, OF_A_FACT, result=None if view is UNREADABLE else view) for view in views]
            if rule.selector.when and isinstance(holds := agreed(rule.selector.when, bound), bool):
                return holds
    return None


def _masked(mask: Callable[[Any], Any], value: object) -> object:
    try:
        return value if value is UNREADABLE else mask(value)
    except (RecursionError, UnicodeError):
        return UNREADABLE
