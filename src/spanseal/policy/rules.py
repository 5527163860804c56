"""A compiled policy: deny beats ask, ask beats allow, and doubt is a denial."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal

from spanseal.evidence.canonical import plain
from spanseal.evidence.payloads import Need
from spanseal.policy.conditions import Condition, Expression, Sum, Unclear, Unevaluable, variables
from spanseal.policy.facts import Fact
from spanseal.policy.patterns import Patterns
from spanseal.policy.protocol import DEFAULT_APPROVAL_TIME, Call, Charge, Effect, Limit, PolicySettings, Ruling

DEFAULT_RULE_ID = "default"

_Doubt = Literal["no subject", "no agent", "fact overflowed", "condition failed"]
Match = Literal["matched", "other tool", "other subject", "condition false"] | _Doubt | Unclear

_DOUBTS: dict[str, str] = {
    "no subject": "{} needs a subject, and the call has none.",
    "no agent": "{} needs the agent's name, and it is not known.",
    "fact overflowed": "{} reads a fact of which more was learned than can be kept. Start a new conversation.",
    "condition failed": "{} could not be evaluated: an argument is missing or has an unexpected type or value.",
    "path unclear": "{} could not be evaluated: the path can be read in more than one way. Give a plain one.",
    "URL unclear": "{} could not be evaluated: the URL is not a plain http or ws one, or a listed host is no host.",
    "line unclear": "{} could not be evaluated: the shell line cannot be read, as it has {.construct}. Rewrite that.",
}
# It names no argument: a key can be the model's own text, and a reason is recorded in the clear.
_UNREADABLE = (
    "{} could not be evaluated: one of the arguments, which need not be one that it reads, holds a NUL, half a "
    "surrogate pair, NaN, or a number that 64 bits cannot hold exactly."
)
_OTHERS = ("claim", "fact")  # What else can be missing.
_DEFAULT_REASONS: dict[Effect, str] = {
    "allow": "",
    "ask": "No rule covers this call, so a person must approve it.",
    "deny": "No rule allows this call.",
}


def joined(reasons: Iterable[str]) -> str:
    """Each rule that asks may have its own reviewers, who need to see its reason."""
    whole = ""
    for reason in map(str, reasons):
        whole = whole if reason in whole else f"{whole} {reason}".lstrip()
    return whole


def is_doubt(ruling: Ruling) -> bool:
    """Whether a rule or limit denied because one of its expressions gave no answer."""
    return ruling.reason.startswith(tuple(f"The {kind} {ruling.rule_id} could not be " for kind in ("rule", "limit")))


@dataclass(frozen=True)
class Selector:
    """Which calls a rule or a limit is about, and what all its expressions need."""

    tools: Patterns | None = None
    subjects: Patterns | None = None
    when: Condition | None = None
    needs_subject: bool = False
    reads: frozenset[str] = frozenset()  # Variables.
    facts: frozenset[str] = frozenset()

    def covers(self, tool: str) -> bool:
        return not self.tools or tool in self.tools

    def match(self, call: Call, bound: dict[str, Any]) -> Match:
        if not self.covers(call.tool):
            return "other tool"
        if call.subject is None:
            if self.needs_subject:
                return "no subject"
        elif self.subjects and call.subject not in self.subjects:
            return "other subject"
        if not call.agent and "agent" in self.reads:
            return "no agent"
        if any(call.facts.get(fact, ()) is None for fact in self.facts):
            return "fact overflowed"
        try:
            return "matched" if self.when is None or self.when.holds(bound) else "condition false"
        except Unevaluable as error:
            return error.unclear or "condition failed"


@dataclass(frozen=True)
class Rule:
    id: str
    effect: Effect
    selector: Selector
    reason: str = ""
    need: Need = field(default_factory=Need)
    expires: timedelta = DEFAULT_APPROVAL_TIME


@dataclass(frozen=True)
class CallLimit:
    """A limit on the count of calls, or on a sum over their arguments."""

    limit: Limit
    selector: Selector
    sum: Sum | None = None
    by: Expression | None = None
    max: Sum | None = None

    def charge(self, bound: dict[str, Any]) -> Charge:
        limit = replace(self.limit, by=_as_text(self.by.value(bound))) if self.by else self.limit
        limit = replace(limit, max=self.max.amount(bound)) if self.max else limit
        return Charge(limit, self.sum.amount(bound) if self.sum else Decimal(1))


def _as_text(value: object) -> str:
    """42, 42.0 and "42" give the same, so that a model cannot get a new total by spelling an id anew."""
    if isinstance(value, list):
        return json.dumps([_as_text(item) for item in value])
    if not isinstance(value, str | int | float | datetime):
        raise Unevaluable
    return str(plain(value))


@dataclass(frozen=True)
class PolicyFile:
    id: str
    version: str
    sha256: str
    default: Effect
    rules: Sequence[Rule]  # Sorted by id, so that the file's order cannot matter.
    limits: Sequence[CallLimit] = ()
    settings: PolicySettings = field(default_factory=PolicySettings)
    facts: Sequence[Fact] = ()
    text: bytes = field(default=b"", repr=False)

    @cached_property
    def selectors(self) -> list[Selector]:
        return [*(rule.selector for rule in self.rules), *(limit.selector for limit in self.limits)]

    @cached_property
    def reads(self) -> frozenset[str]:
        return frozenset(name for selector in self.selectors for name in selector.reads)

    def variables(self, call: Call) -> dict[str, Any]:
        return variables(call, self.reads, facts={fact.id: {} for fact in self.facts} | dict(call.facts))

    def decide(self, call: Call) -> Ruling:
        bound = self.variables(call)
        matches = [(rule, rule.selector.match(call, bound)) for rule in self.rules]
        matched = [rule for rule, match in matches if match == "matched"]
        for rule in matched:
            if rule.effect == "deny":
                reason = rule.reason or f"The rule {rule.id} denies this call."
                unlearned = rule.selector.facts and self._matches_unlearned(rule, call)
                return self._ruling("deny", rule.id, reason + self._suppliers(unlearned and rule.selector.facts))
        for rule, match in matches:
            if match in _DOUBTS:
                return self._doubt("rule", rule.id, rule.selector, match, bound)
        if not matched and self.default == "deny":
            unmet = [rule for rule, match in matches if match == "condition false" and rule.effect != "deny"]
            facts = {fact for rule in unmet for fact in rule.selector.facts}
            return self._ruling("deny", DEFAULT_RULE_ID, _DEFAULT_REASONS["deny"] + self._suppliers(facts))
        charges = self._charges(call, bound)
        if isinstance(charges, Ruling):
            return charges
        if asking := [rule for rule in matched if rule.effect == "ask"]:
            return self._ruling(
                "ask",
                asking[0].id,
                joined(rule.reason for rule in asking),
                reviewers=tuple(rule.need.reviewers for rule in asking if rule.need.reviewers),
                issuer=next((rule.need.issuer for rule in asking if rule.need.issuer), None),
                expires=min(rule.expires for rule in asking),
                charges=charges,
                needs=tuple(rule.need for rule in asking),
            )
        if matched:
            return self._ruling("allow", matched[0].id, matched[0].reason, charges=charges)
        return self._ruling(self.default, DEFAULT_RULE_ID, _DEFAULT_REASONS[self.default], charges=charges)

    def _charges(self, call: Call, bound: dict[str, Any]) -> tuple[Charge, ...] | Ruling:
        """What the call would take from each limit, or a denial if that cannot be told."""
        charges = []
        for each in self.limits:
            if (match := each.selector.match(call, bound)) == "matched":
                try:
                    charges.append(each.charge(bound))
                except Unevaluable:
                    match = "condition failed"
            if match in _DOUBTS:
                return self._doubt("limit", each.limit.id, each.selector, match, bound)
            if match == "matched" and charges[-1].amount < 0:
                return self._ruling("deny", each.limit.id, f"The limit {each.limit.id} takes no negative amount.")
        return tuple(charges)

    def _doubt(self, kind: str, name: str, selector: Selector, match: Match, bound: dict[str, Any]) -> Ruling:
        if match == "condition failed" and "args" in selector.reads and "args" not in bound:
            return self._ruling("deny", name, _UNREADABLE.format(f"The {kind} {name}"))
        reason = _DOUBTS[match].format(f"The {kind} {name}", match)
        if match == "condition failed" and (others := [each for each in _OTHERS if f"{each}s" in selector.reads]):
            reason = reason.replace("an argument", f"an argument or a {' or a '.join(others)}")
        return self._ruling("deny", name, reason + self._suppliers(match == "condition failed" and selector.facts))

    def _matches_unlearned(self, rule: Rule, call: Call) -> bool:
        """Whether the rule also matches when nothing has been learned, so that a missing fact can be the cause."""
        unlearned = replace(call, facts={})
        return rule.selector.match(unlearned, self.variables(unlearned)) == "matched"

    def _suppliers(self, ids: Collection[str] | Literal[False]) -> str:
        facts = (fact for fact in self.facts if ids and fact.id in ids)
        return "".join(f" The fact {fact.id} comes from a call of {' or '.join(fact.suppliers)}." for fact in facts)

    def _ruling(self, effect: Effect, rule_id: str, reason: str, **more: Any) -> Ruling:
        return Ruling(effect, rule_id, reason, self.id, self.version, self.sha256, **more)
