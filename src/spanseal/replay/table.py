"""A team's own tests of a policy: a YAML table of calls and the effects that they should get."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from spanseal.evidence.canonical import plain
from spanseal.evidence.times import moment
from spanseal.policy.combined import Policies
from spanseal.policy.document import Document, Place, Unquoted, likely
from spanseal.policy.protocol import Call, Effect, Facts, Ruling
from spanseal.policy.schema import Section, Text, not_null
from spanseal.policy.typos import Typos
from spanseal.replay.rehearsal import Rehearsal

INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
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


class _Call(Section):
    tool: _Tool
    server: Annotated[str, BeforeValidator(not_null)] = ""
    args: dict[str, Any] = Field(default_factory=dict)


class _Earlier(_Call):
    result: Any = None


class _Setting(Section):
    subject: _Name | None = None
    agent: _Name = "agent"
    client: _Name = ""
    server: Annotated[str, BeforeValidator(not_null)] = ""
    history: list[_Tool] = Field(default_factory=list)
    claims: dict[str, Any] = Field(default_factory=dict)
    now: Annotated[datetime, BeforeValidator(moment)] | None = None
    facts: dict[str, Any] = Field(default_factory=dict)
    marks: list[_Name] = Field(default_factory=list)
    request: str = ""
    vouched: list[Text] = Field(default_factory=list)
    after: list[_Earlier] = Field(default_factory=list)


class _Row(_Earlier, _Setting):
    name: Text | None = None
    expect: Effect
    rule: Text | None = None
    shown: Any = None  # What the model should get of `result`.
    withheld: bool = False


class _Table(Section):
    given: _Setting = _Setting()
    tests: Annotated[list[_Row], Field(min_length=1)]


class Trial(NamedTuple):
    line: int
    name: str
    expected: str
    ruling: Ruling
    passed: bool
    typo: str = ""  # Why the rule that denied seems to be broken, or what else went wrong.


def run_table(policy: Policies, path: Path) -> Iterator[Trial]:
    document = Document(path)
    table = document.validate(_Table)
    tried = [_try(policy, document, table.given, row, ("tests", n)) for n, row in enumerate(table.tests)]
    typos = Typos(policy, [call for _, calls in tried for call in calls])
    for trial, calls in tried:
        typo = trial.typo or typos.behind(trial.ruling, calls[-1])
        yield trial._replace(passed=trial.passed and not typo, typo=typo)


def _try(policy: Policies, document: Document, given: _Setting, row: _Row, place: Place) -> tuple[Trial, list[Call]]:
    def at(key: str) -> Place:
        return (*place, key) if key in row.model_fields_set else ("given", key)

    def typed(value: object, *where: str | int) -> Any:
        return plain(_typed(value, document, where))

    row = row.model_copy(update={key: getattr(given, key) for key in given.model_fields_set - row.model_fields_set})
    timed = [selector for file in policy.files for selector in file.selectors if "now" in selector.reads]
    if not row.now and any(selector.covers(call.tool) for selector in timed for call in (row, *row.after)):
        document.fail(place, "the policy reads `now` for this call. Give `now`, such as 2026-03-01T14:30+01:00.")
    claims, facts = typed(row.claims, *at("claims")), _facts(row.facts, policy, document, at("facts"))
    setting = Call(
        "", {}, row.subject, row.agent, tuple(row.history), claims, row.now or datetime.now(UTC), facts, row.client
    )
    rehearsal = Rehearsal(policy, replace(setting, marks=tuple(row.marks)), row.request, row.vouched)
    name = row.name or row.tool
    if "result" not in row.model_fields_set and row.model_fields_set & {"shown", "withheld"}:
        document.fail(place, "`shown` and `withheld` need a `result`.")
    for n, call in enumerate(row.after):
        where = (*at("after"), n)
        result = [typed(call.result, *where, "result")] if "result" in call.model_fields_set else []
        server = call.server if "server" in call.model_fields_set else given.server
        ruling = rehearsal.run(call.tool, typed(call.args, *where, "args"), *result, server=server)
        if ruling.effect == "deny":
            return Trial(document.line(where), name, f"the earlier {call.tool} to run", ruling, False), rehearsal.calls
    ruling = rehearsal.decide(row.tool, typed(row.args, *place, "args"), row.server)
    passed = ruling.effect == row.expect and row.rule in (None, ruling.rule_id)
    expected = f"{row.expect} by {row.rule}" if row.rule else row.expect
    wrong = ""
    if "result" in row.model_fields_set and ruling.effect != "deny":
        result = typed(row.result, *place, "result")
        screened = rehearsal.screen(row.tool, typed(row.args, *place, "args"), result, server=row.server)
        wanted = typed(row.shown, *place, "shown") if "shown" in row.model_fields_set else result
        if screened.withheld:
            wrong = "" if row.withheld else f"Its result is withheld by {screened.withheld[0]}."
        elif row.withheld or screened.value != wanted:
            wrong = f"The model would get {json.dumps(screened.value, ensure_ascii=False)}."
    return Trial(document.line(place), name, expected, ruling, passed, wrong), rehearsal.calls


def _facts(given: dict[str, Any], policy: Policies, document: Document, place: Place) -> Facts:
    """Unlike in `args`, an unquoted key can be a number, as a fact's key can."""
    declared, facts = [fact.id for fact in policy.facts], {}
    for fact, known in given.items():
        if fact not in declared:
            document.fail((*place, fact), f"the policy declares no fact `{fact}`.{likely(fact, declared)}")
        if not isinstance(known, dict):
            document.fail((*place, fact), f"`{fact}` must be made of `key: value` pairs.")
        values = plain(_typed(known, document, (*place, fact)))
        facts[fact] = {int(k) if isinstance(k, Unquoted) and INTEGER.fullmatch(k) else str(k): values[k] for k in known}
    return facts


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
