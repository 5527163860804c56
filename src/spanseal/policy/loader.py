"""Compiles a policy file."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from spanseal.errors import BadInput
from spanseal.policy.conditions import Condition, Sum
from spanseal.policy.document import Document, Place
from spanseal.policy.patterns import Patterns
from spanseal.policy.protocol import DEFAULT_APPROVAL_TIME, Identity, Limit, PolicySettings, Price
from spanseal.policy.rules import DEFAULT_RULE_ID, CallLimit, PolicyFile, Rule, Selector
from spanseal.policy.schema import LimitSection, PolicySection, RuleSection, RuleSetSection, Selection

E = TypeVar("E")


def load_policy(path: str | os.PathLike[str]) -> PolicyFile:
    """Raises `PolicyError` with the file, the line and the cause."""
    return _Compiler(Document(Path(path).expanduser())).compile()


def _rule_set(section: RuleSetSection, number: int) -> list[RuleSection]:
    """A shipped set's rules, aimed at the policy's own tools and argument."""
    shipped = Document(Path(__file__).with_name("rule_sets") / f"{section.use}.yaml").validate(PolicySection)
    prefix = f"{section.use}-{number + 1}" if number else section.use
    return [
        rule.model_copy(
            update={
                "id": f"{prefix}/{rule.id}",
                "tools": section.tools,
                "when": str(rule.when).replace("args.command", f"args['{section.argument}']"),
            }
        )
        for rule in shipped.rules
    ]


class _Compiler:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._policy = document.validate(PolicySection)
        self._ids = {DEFAULT_RULE_ID}

    def compile(self) -> PolicyFile:
        policy = self._policy
        rules = [self._rule(section, ("rules", n)) for n, section in enumerate(policy.rules)]
        for n, section in enumerate(policy.rule_sets):
            rules += [self._rule(rule, ("rule_sets", n)) for rule in _rule_set(section, n)]
        limits = [self._limit(section, ("limits", n)) for n, section in enumerate(policy.limits)]
        limits.sort(key=lambda each: each.limit.id)
        on_calls = [each for each in limits if each.limit.measure in ("calls", "sum")]
        expressions = [*(each.selector.when for each in rules), *(each.selector.when for each in limits)]
        settings = PolicySettings(
            meters=tuple(each.limit for each in limits if each not in on_calls),
            prices={model: Price(price.input, price.output) for model, price in policy.prices.items()},
            pins=policy.pins,
            hosted_tools=policy.hosted_tools,
            identity=self._identity(),
            reads_history=any(e and e.reads("history") for e in (*expressions, *(each.sum for each in limits))),
        )
        rules.sort(key=lambda rule: rule.id)
        return PolicyFile(policy.id, policy.version, self._document.sha256, policy.default, rules, on_calls, settings)

    def _rule(self, section: RuleSection, place: Place) -> Rule:
        identity = self._policy.identity if section.assurance == "verified" else None
        if section.assurance == "verified" and not identity:
            self._document.fail((*place, "assurance"), "`assurance: verified` needs an `identity` section.")
        return Rule(
            section.id,
            section.effect,
            self._selector(section, place),
            section.reason or "",
            tuple(section.reviewers or ()),
            identity.issuer if identity else None,
            section.expires or DEFAULT_APPROVAL_TIME,
        )

    def _limit(self, section: LimitSection, place: Place) -> CallLimit:
        if section.measure == "cost" and not self._policy.prices:
            self._document.fail((*place, "measure"), "a limit on cost needs a `prices` section.")
        total = self._expression(Sum, section.sum, (*place, "sum"))
        needs_subject = section.per == "subject" or bool(total and total.reads("subject"))
        selector = self._selector(section, place, needs_subject)
        limit = Limit(
            section.id,
            section.per,
            section.max,
            "sum" if total else section.measure or "calls",
            section.window,
            selector.subjects,
            section.reason or "",
            self._policy.id,
        )
        return CallLimit(limit, selector, total)

    def _selector(self, section: Selection, place: Place, needs_subject: bool = False) -> Selector:
        if section.id in self._ids:
            self._document.fail((*place, "id"), f"the id `{section.id}` is already taken.")
        self._ids.add(section.id)
        when = self._expression(Condition, section.when, (*place, "when"))
        return Selector(
            Patterns(section.tools) if section.tools else None,
            Patterns(section.subjects) if section.subjects else None,
            when,
            needs_subject or bool(section.subjects or (when and when.reads("subject"))),
        )

    def _expression(self, kind: Callable[[str], E], source: str | None, place: Place) -> E | None:
        try:
            return kind(source) if source else None
        except BadInput as error:
            self._document.fail(place, f"`{place[-1]}`: {error}")

    def _identity(self) -> Identity | None:
        section = self._policy.identity
        if section is None:
            return None
        jwks = section.jwks
        if "://" not in jwks:
            jwks = str(self._document.path.absolute().parent / jwks)
        elif not jwks.startswith("https://"):
            self._document.fail(("identity", "jwks"), "`jwks` must be a file or an https:// URL.")
        return Identity(section.issuer, section.audience, jwks, section.claim, section.prefix)
