"""A compiled policy: deny beats ask, ask beats allow, and doubt is a denial."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from spanseal.evidence.canonical import plain
from spanseal.evidence.payloads import Need
from spanseal.policy.conditions import Bound, Condition, Expression, Sum, Unclear, Unevaluable, variables
from spanseal.policy.facts import Fact, Voucher
from spanseal.policy.patterns import Patterns, is_wild
from spanseal.policy.protocol import DEFAULT_APPROVAL_TIME, Call, Charge, Effect, Limit, PolicySettings, Ruling
from spanseal.policy.results import ResultRule
from spanseal.policy.sources import Source
from spanseal.policy.vouching import Vouched, form, forms, links

DEFAULT_RULE_ID = "default"
MAX_REMEMBERED_TOOLS = 1024

_Doubt = Literal["no subject", "no agent", "fact overflowed", "condition failed"]
Match = Literal["matched", "other tool", "other subject", "condition false"] | _Doubt | Unclear

_DOUBTS: dict[str, str] = {
    "no subject": "{} needs a subject, and the call has none.",
    "no agent": "{} needs the agent's name, and it is not known.",
    "fact overflowed": "{} reads a fact that is unknown: a result is not recorded yet, a backup was restored, or "
    "more was learned than can be kept. Look it up again, or start a new conversation.",
    "condition failed": "{} could not be evaluated: an argument is missing or has an unexpected type or value.",
    "path unclear": "{} could not be evaluated: the path can be read in more than one way. Give a plain one.",
    "URL unclear": "{} could not be evaluated: the URL is not a plain http or ws one, or a listed host is no host.",
    "too many steps": "{} could not be evaluated: it would go through more than 10,000 items. Split the call up.",
    "amount unclear": "{} could not be evaluated: an amount has more decimal places than it may, or is too large.",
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
    for reason in dict.fromkeys(map(str, reasons)):
        whole = whole if reason in whole else f"{whole} {reason}".lstrip()
    return whole


@dataclass(frozen=True)
class Selector:
    """Which calls a rule or a limit is about, and what all its expressions need."""

    tools: Patterns | None = None
    subjects: Patterns | None = None
    when: Condition | None = None
    needs_subject: bool = False
    reads: frozenset[str] = frozenset()  # Variables.
    facts: frozenset[str] = frozenset()
    whole_facts: frozenset[str] = frozenset()  # Those of which single keys are not enough.
    expressions: Sequence[Expression] = ()  # All that are evaluated when a call is judged.

    def covers(self, tool: str) -> bool:
        return not self.tools or tool in self.tools

    def match(self, call: Call, bound: Bound) -> Match:
        if not self.covers(call.tool):
            return "other tool"
        if call.subject is None:
            if self.needs_subject:
                return "no subject"
        elif self.subjects and call.subject not in self.subjects:
            return "other subject"
        if not call.agent and "agent" in self.reads:
            return "no agent"
        if self.facts and any(call.facts.get(fact, ()) is None for fact in self.facts):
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

    def charge(self, bound: Bound) -> Charge:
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


def _in(value: object) -> set[str | None]:
    """The forms of all that a condition could have asked about."""
    if isinstance(value, dict | list):
        return {each for member in (value.values() if isinstance(value, dict) else value) for each in _in(member)}
    return {form(value), *forms(links(value))}


Part = TypeVar("Part", Rule, CallLimit)


class _ByTool(Generic[Part]):
    """Finds a tool's rules without a look at those that name other tools."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts: Sequence[Part] = parts
        self._named = defaultdict[str | None, set[int]](set)  # Under None, those that could be for any tool.
        for n, part in enumerate(parts):
            for name in part.selector.tools.texts if part.selector.tools else ["*"]:
                self._named[None if is_wild(name) else name].add(n)

    def covering(self, tool: str) -> list[Part]:
        places = sorted({*self._named.get(tool, ()), *self._named.get(None, ())})
        return [self._parts[n] for n in places if self._parts[n].selector.covers(tool)]


class ForTool(NamedTuple):
    """The rules and limits that cover one tool, and all that they read."""

    rules: Sequence[Rule]
    limits: Sequence[CallLimit]
    reads: frozenset[str]
    facts: frozenset[str]
    whole_facts: frozenset[str]
    shell_arguments: frozenset[str]

    @classmethod
    def of(cls, rules: Sequence[Rule], limits: Sequence[CallLimit]) -> "ForTool":
        selectors = [*(rule.selector for rule in rules), *(limit.selector for limit in limits)]
        return cls(
            rules,
            limits,
            frozenset(name for each in selectors for name in each.reads),
            frozenset(fact for each in selectors for fact in each.facts),
            frozenset(fact for each in selectors for fact in each.whole_facts),
            frozenset(name for each in selectors for one in each.expressions for name in one.shell_arguments),
        )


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
    path: Path | None = field(default=None, compare=False)  # Absolute.
    vouchers: Sequence[Voucher] = ()
    results: Sequence[ResultRule] = ()

    @cached_property
    def selectors(self) -> list[Selector]:
        return [*(rule.selector for rule in self.rules), *(limit.selector for limit in self.limits)]

    @cached_property
    def reads(self) -> frozenset[str]:
        return frozenset(name for selector in self.selectors for name in selector.reads)

    @cached_property
    def for_tool(self) -> Callable[[str], ForTool]:
        rules, limits = _ByTool(self.rules), _ByTool(self.limits)
        return lru_cache(MAX_REMEMBERED_TOOLS)(lambda tool: ForTool.of(rules.covering(tool), limits.covering(tool)))

    def variables(self, call: Call) -> Bound:
        if "facts" not in (reads := self.for_tool(call.tool).reads):
            return variables(call, reads)
        return variables(call, reads, facts={fact.id: {} for fact in self.facts} | dict(call.facts))

    def complaints(self, call: Call) -> dict[str, list[str]]:
        """For each rule and limit that the call reaches, CEL's own words for what failed. They can quote values."""
        own, bound, found = self.for_tool(call.tool), self.variables(call), {}
        for name, selector in (
            *((r.id, r.selector) for r in own.rules),
            *((on.limit.id, on.selector) for on in own.limits),
        ):
            if (match := selector.match(call, bound)) == "condition false":
                found[name] = list[str]()
            elif match in ("matched", "condition failed"):
                found[name] = [text for each in selector.expressions if (text := each.complaint(bound))]
        return found

    def look_up_facts(self, call: Call) -> None:
        """Evaluates what reads facts, only so that `noting_keys` learns which keys it needs."""
        own, bound = self.for_tool(call.tool), self.variables(call)
        for selector in (*(rule.selector for rule in own.rules), *(limit.selector for limit in own.limits)):
            for expression in selector.expressions if selector.facts else ():
                with suppress(Unevaluable):
                    expression.value(bound)

    def decide(self, call: Call) -> Ruling:
        ruling = self._decide(call)
        if ruling.effect == "allow" or "vouched" not in self.for_tool(call.tool).reads:
            return ruling
        if not (names := self._unvouched(call, ruling)):
            return ruling
        reason = f"{ruling.reason} Not vouched for by the user or a trusted tool: {', '.join(names)}.".lstrip()
        return replace(ruling, reason=reason, unvouched=names)

    def _unvouched(self, call: Call, ruling: Ruling) -> tuple[str, ...]:
        """Only names that a rule spells out, since any other key can be the model's own text."""
        missed, spelt = set[str](), set[str]()

        def noting(value: str) -> bool:
            missed.update(() if call.vouched.knows(value) else [value])
            return True  # So that the condition goes on to its other values.

        bound, probe = self.variables(call), self.variables(replace(call, vouched=Vouched(noting)))
        for rule in self.for_tool(call.tool).rules:
            if (when := rule.selector.when) and "vouched" in when.reads:
                is_cause = ruling.effect == rule.effect or ruling.rule_id == DEFAULT_RULE_ID
                stops = "condition false" if rule.effect == "allow" else "matched"
                if is_cause and rule.selector.match(call, bound) == stops:
                    rule.selector.match(call, probe)
                    spelt |= Source(when.source).fields()
        return tuple(name for name in sorted(spelt & call.args.keys()) if not missed.isdisjoint(_in(call.args[name])))

    def _decide(self, call: Call) -> Ruling:
        bound = self.variables(call)
        matches = [(rule, rule.selector.match(call, bound)) for rule in self.for_tool(call.tool).rules]
        matched = [rule for rule, match in matches if match == "matched"]
        ruling = self._weigh(call, bound, matches, matched)
        if not matched or (len(matched) == 1 and matched[0].id == ruling.rule_id):
            return ruling
        return replace(ruling, also_matched=tuple(rule.id for rule in matched if rule.id != ruling.rule_id))

    def _weigh(self, call: Call, bound: Bound, matches: list[tuple[Rule, Match]], matched: list[Rule]) -> Ruling:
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
        reason, reviewers = _DEFAULT_REASONS[self.default], self.settings.reviewers if self.default == "ask" else ()
        return self._ruling(self.default, DEFAULT_RULE_ID, reason, charges=charges, reviewers=reviewers)

    def _charges(self, call: Call, bound: Bound) -> tuple[Charge, ...] | Ruling:
        """What the call would take from each limit, or a denial if that cannot be told."""
        charges = []
        for each in self.for_tool(call.tool).limits:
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

    def _doubt(self, kind: str, name: str, selector: Selector, match: Match, bound: Bound) -> Ruling:
        if match == "condition failed" and "args" in selector.reads and "args" not in bound:
            return self._ruling("deny", name, _UNREADABLE.format(f"The {kind} {name}"))
        reason = _DOUBTS[match].format(f"The {kind} {name}", match)
        if match == "condition failed" and (others := [each for each in _OTHERS if f"{each}s" in selector.reads]):
            reason = reason.replace("an argument", f"an argument or a {' or a '.join(others)}")
        lacks = match in ("condition failed", "fact overflowed")
        return self._ruling("deny", name, reason + self._suppliers(lacks and selector.facts))

    def _matches_unlearned(self, rule: Rule, call: Call) -> bool:
        """Whether the rule also matches when nothing has been learned, so that a missing fact can be the cause."""
        unlearned = replace(call, facts={})
        return rule.selector.match(unlearned, self.variables(unlearned)) == "matched"

    def _suppliers(self, ids: Collection[str] | Literal[False]) -> str:
        facts = (fact for fact in self.facts if ids and fact.id in ids)
        return "".join(f" The fact {fact.id} comes from a call of {' or '.join(fact.suppliers)}." for fact in facts)

    @cached_property
    def _plain_ruling(self) -> Callable[..., Ruling]:
        return lru_cache(MAX_REMEMBERED_TOOLS)(Ruling)

    def _ruling(self, effect: Effect, rule_id: str, reason: str, **more: Any) -> Ruling:
        make = Ruling if any(more.values()) else self._plain_ruling
        return make(effect, rule_id, reason, self.id, self.version, self.sha256, **more)
