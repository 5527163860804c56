"""A team's own tests of a policy: a YAML table of calls and the effects that they should get."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from spanseal.evidence.canonical import is_finite, plain
from spanseal.policy.document import Document, Unquoted
from spanseal.policy.protocol import Call, Effect, Ruling
from spanseal.policy.rules import PolicyFile
from spanseal.policy.schema import Section, Text

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None, ".nan": float("nan"), ".inf": float("inf")}


class _Row(Section):
    name: Text | None = None
    tool: Text
    args: dict[str, Any] = Field(default_factory=dict)
    subject: Text | None = None
    agent: Text = "agent"
    history: list[Text] = Field(default_factory=list)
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
        call = Call(row.tool, plain(_typed(row.args)), row.subject, row.agent, tuple(row.history))
        ruling = decide_alone(policy, call)
        passed = ruling.effect == row.expect and row.rule in (None, ruling.rule_id)
        expected = f"{row.expect} by {row.rule}" if row.rule else row.expect
        yield Trial(document.line(("tests", n)), row.name or row.tool, expected, ruling, passed)


def decide_alone(policy: PolicyFile, call: Call) -> Ruling:
    """The ruling that the gate would give if this were the first call that its limits had seen."""
    ruling = policy.decide(call)
    if ruling.effect != "deny" and not is_finite(call.args):
        return ruling.not_a_number()
    for limit in (charge.limit for charge in ruling.charges if charge.amount > charge.limit.max):
        return replace(ruling, effect="deny", rule_id=limit.id, reason=limit.reached)
    return ruling


def _typed(value: Any) -> Any:
    """Unquoted values get JSON's types, as a model's arguments have. So `no` and `2026-03-01` stay text."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    return json.loads(value) if _NUMBER.fullmatch(value) else _WORDS.get(value.lower(), str(value))
