"""A team's own tests of a policy: a YAML table of calls and the effects that they should get."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from spanseal.evidence import refusals
from spanseal.evidence.canonical import is_finite, plain
from spanseal.policy.document import Document, Place, Unquoted
from spanseal.policy.protocol import Call, Effect, Ruling
from spanseal.policy.rules import PolicyFile
from spanseal.policy.schema import Section, Text, not_null

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_NUMBER_OUTSIDE_JSON = re.compile(r"-?(\.[0-9]+|[0-9]+\.|[0-9]{1,3}([_,][0-9]{3})+(\.[0-9]+)?)")
_WORDS = {
    "true": True,
    "false": False,
    "null": None,
    "~": None,
    "": None,
    ".nan": float("nan"),
    ".inf": float("inf"),
    "-.inf": float("-inf"),
}


def one_tool(name: str) -> str:
    """No rule could name it otherwise, so the call would quietly get the policy's default."""
    if not re.fullmatch(r"[^\s,]+", name):
        raise ValueError("give the name of one tool, with no comma or space.")
    return name


_Name = Annotated[Text, BeforeValidator(not_null)]
_Tool = Annotated[_Name, AfterValidator(one_tool)]


class _Row(Section):
    name: Text | None = None
    tool: _Tool
    args: dict[str, Any] = Field(default_factory=dict)
    subject: _Name | None = None
    agent: _Name = "agent"
    history: list[_Tool] = Field(default_factory=list)
    expect: Effect
    rule: Text | None = None


class _Table(Section):
    tests: Annotated[list[_Row], Field(min_length=1)]


class Trial(NamedTuple):
    line: int
    name: str
    expected: str
    ruling: Ruling
    passed: bool


def run_table(policy: PolicyFile, path: Path) -> Iterator[Trial]:
    document = Document(path)
    for n, row in enumerate(document.validate(_Table).tests):
        call = Call(
            row.tool,
            plain(_typed(row.args, document, ("tests", n, "args"))),
            row.subject,
            row.agent,
            tuple(row.history),
        )
        ruling = decide_alone(policy, call)
        passed = ruling.effect == row.expect and row.rule in (None, ruling.rule_id)
        expected = f"{row.expect} by {row.rule}" if row.rule else row.expect
        yield Trial(document.line(("tests", n)), row.name or row.tool, expected, ruling, passed)


def decide_alone(policy: PolicyFile, call: Call) -> Ruling:
    """The ruling that the gate would give if this were the first call that its limits had seen."""
    ruling = policy.decide(call)
    if ruling.effect != "deny" and not is_finite(call.args):
        refusal = refusals.NOT_A_NUMBER
    elif over := [charge.limit for charge in ruling.charges if charge.amount > charge.limit.max]:
        refusal = refusals.limit_reached(over[0].id, over[0].reason)
    else:
        return ruling
    return replace(ruling, effect="deny", rule_id=str(refusal.rule_id), reason=refusal.reason)


def _typed(value: Any, document: Document, place: Place) -> Any:
    """Unquoted values get JSON's types, as a model's arguments have. So `no` and `2026-03-01` stay text."""
    if isinstance(value, dict):
        _check_keys(value, document, place)
        return {key: _typed(item, document, (*place, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item, document, (*place, n)) for n, item in enumerate(value)]
    if not isinstance(value, Unquoted):
        return value
    if _NUMBER_OUTSIDE_JSON.fullmatch(value):
        document.fail(place, f"if `{value}` is a number, write it like 1000 or 0.5. If it is text, put it in quotes.")
    return json.loads(value) if _NUMBER.fullmatch(value) else _WORDS.get(value.lower(), str(value))


def _check_keys(mapping: dict[str, Any], document: Document, place: Place) -> None:
    """YAML reads `{amount: 1,000}` as two keys, and `{amount:5}` as one, each time leaving a key without a value."""
    lines = Counter(document.line(at) for at in (place, *((*place, key) for key in mapping)))
    for key, value in mapping.items():
        at = (*place, key)
        if key == "<<":
            document.fail(at, "merging with `<<` is not supported. Write the keys out.")
        if isinstance(value, Unquoted) and not value and (":" in key or lines[document.line(at)] > 1):
            advice = "Put a space after each colon, and quotes round text with a comma. For no value, write null."
            document.fail(at, f"`{key}` has no value. {advice}")
