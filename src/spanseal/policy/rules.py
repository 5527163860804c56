"""A compiled policy: deny beats ask, ask beats allow, and doubt is a denial."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from typing import Any, Literal

from spanseal.policy.conditions import Condition, Sum, Unclear, Unevaluable, variables
from spanseal.policy.patterns import Patterns
from spanseal.policy.protocol import DEFAULT_APPROVAL_TIME, Call, Charge, Effect, Limit, PolicySettings, Ruling

DEFAULT_RULE_ID = "default"

Match = Literal["matched", "other tool", "other subject", "condition false", "no subject", "condition failed"] | Unclear

_DOUBTS: dict[str, str] = {
    "no subject": "{} needs a subject, and the call has none.",
    "condition failed": "{} could not be evaluated: an argument is missing or has an unexpected type or value.",
    "path unclear": "{} could not be evaluated: the path can be read in more than one way. Give a plain one.",
    "URL unclear": "{} could not be evaluated: the URL is not a plain http or ws one, or a listed host is no host.",
    "line unclear": "{} could not be evaluated: the shell line cannot be read, as it has {.construct}. Rewrite that.",
}
_DEFAULT_REASONS: dict[Effect, str] = {
    "allow": "",
    "ask": "No rule covers this call, so a person must approve it.",
    "deny": "No rule allows this call.",
}


@dataclass(frozen=True)
class Selector:
    """Which calls a rule or a limit is about."""

    tools: Patterns | None = None
    subjects: Patterns | None = None
    when: Condition | None = None
    needs_subject: bool = False

    def match(self, call: Call, bound: dict[str, Any]) -> Match:
        if self.tools and call.tool not in self.tools:
            return "other tool"
        if call.subject is None:
            if self.needs_subject:
                return "no subject"
        elif self.subjects and call.subject not in self.subjects:
            return "other subject"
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
    reviewers: tuple[str, ...] = ()
    issuer: str | None = None
    expires: timedelta = DEFAULT_APPROVAL_TIME


@dataclass(frozen=True)
class CallLimit:
    """A limit on the count of calls, or on a sum over their arguments."""

    limit: Limit
    selector: Selector
    sum: Sum | None = None


@dataclass(frozen=True)
class PolicyFile:
    id: str
    version: str
    sha256: str
    default: Effect
    rules: Sequence[Rule]  # Sorted by id, so that the file's order cannot matter.
    limits: Sequence[CallLimit] = ()
    settings: PolicySettings = field(default_factory=PolicySettings)

    def decide(self, call: Call) -> Ruling:
        bound = variables(call)
        matches = [(rule, rule.selector.match(call, bound)) for rule in self.rules]
        matched = [rule for rule, match in matches if match == "matched"]
        for rule in matched:
            if rule.effect == "deny":
                return self._ruling("deny", rule.id, rule.reason or f"The rule {rule.id} denies this call.")
        for rule, match in matches:
            if match in _DOUBTS:
                return self._ruling("deny", rule.id, _DOUBTS[match].format(f"The rule {rule.id}", match))
        if not matched and self.default == "deny":
            return self._ruling("deny", DEFAULT_RULE_ID, _DEFAULT_REASONS["deny"])
        charges = self._charges(call, bound)
        if isinstance(charges, Ruling):
            return charges
        if asking := [rule for rule in matched if rule.effect == "ask"]:
            return self._ruling(
                "ask",
                asking[0].id,
                asking[0].reason,
                reviewers=tuple(rule.reviewers for rule in asking if rule.reviewers),
                issuer=next((rule.issuer for rule in asking if rule.issuer), None),
                expires=min(rule.expires for rule in asking),
                charges=charges,
            )
        if matched:
            return self._ruling("allow", matched[0].id, matched[0].reason, charges=charges)
        return self._ruling(self.default, DEFAULT_RULE_ID, _DEFAULT_REASONS[self.default], charges=charges)

    def _charges(self, call: Call, bound: dict[str, Any]) -> tuple[Charge, ...] | Ruling:
        """What the call would take from each limit, or a denial if that cannot be told."""
        charges = []
        for each in self.limits:
            match, amount = each.selector.match(call, bound), Decimal(1)
            if match == "matched" and each.sum:
                try:
                    amount = each.sum.amount(bound)
                except Unevaluable:
                    match = "condition failed"
            if match in _DOUBTS:
                return self._ruling("deny", each.limit.id, _DOUBTS[match].format(f"The limit {each.limit.id}", match))
            if amount < 0:
                return self._ruling("deny", each.limit.id, f"The limit {each.limit.id} takes no negative amount.")
            if match == "matched":
                charges.append(Charge(each.limit, amount))
        return tuple(charges)

    def _ruling(self, effect: Effect, rule_id: str, reason: str, **more: Any) -> Ruling:
        return Ruling(effect, rule_id, reason, self.id, self.version, self.sha256, **more)
