"""Compiles a policy file."""

import os
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from spanseal.errors import BadInput
from spanseal.evidence.names import is_confidential
from spanseal.evidence.payloads import Need
from spanseal.extras import needs_extra
from spanseal.policy.conditions import OF_A_FACT, OF_A_REVIEWER, OF_A_RULE, Condition, Expression, Sum
from spanseal.policy.document import Document, Place, likely
from spanseal.policy.facts import Fact, Voucher
from spanseal.policy.patterns import Patterns
from spanseal.policy.protocol import DEFAULT_APPROVAL_TIME, Identity, Limit, PolicySettings, Price
from spanseal.policy.results import ResultRule
from spanseal.policy.rules import DEFAULT_RULE_ID, CallLimit, PolicyFile, Rule, Selector
from spanseal.policy.schema import (
    FactSection,
    LimitSection,
    PolicySection,
    ResultSection,
    RuleSection,
    RuleSetSection,
    Section,
    Selection,
    VouchSection,
)

E = TypeVar("E", bound=Expression)
_GROUP = "group:"


def load_policy(path: str | os.PathLike[str], source: bytes | None = None) -> PolicyFile:
    """Raises `PolicyError` with the file, the line and the cause. With a `source`, the file is not read."""
    return _Compiler(Document(Path(path).expanduser(), source)).compile()


def _rule_set(section: RuleSetSection, number: int) -> list[RuleSection]:
    """A shipped set's rules, aimed at the policy's own tools and argument."""
    shipped = Document(Path(__file__).with_name("rule_sets") / f"{section.use}.yaml").validate(PolicySection)
    prefix = f"{section.use}-{number + 1}" if number else section.use
    return [
        rule.model_copy(
            update={
                "id": f"{prefix}/{rule.id}",
                "tools": section.tools,
                "effect": section.effect,
                "when": str(rule.when).replace("args.command", f"args['{section.argument}']"),
            }
        )
        for rule in shipped.rules
        if rule.id not in section.without
    ]


def _with_groups(policy: PolicySection, document: Document) -> PolicySection:
    """With each `group:NAME` replaced by the group's tools, in every section that has `tools`."""
    for name, tools in policy.groups.items():
        if any(tool.startswith(_GROUP) for tool in tools):
            document.fail(("groups", name), "a group cannot hold another group. List its tools.")

    def expanded(section: Any, place: Place) -> Any:
        tools = list[str]()
        for tool in getattr(section, "tools", None) or ():
            if (name := tool.removeprefix(_GROUP)) != tool and name not in policy.groups:
                document.fail((*place, "tools"), f"`groups` has no group `{name}`.{likely(name, policy.groups)}")
            tools += [tool] if name == tool else policy.groups[name]
        return section.model_copy(update={"tools": tools}) if tools and tools != section.tools else section

    lists = {key: value for key, value in policy if isinstance(value, list)}
    return policy.model_copy(
        update={key: [expanded(each, (key, n)) for n, each in enumerate(value)] for key, value in lists.items()}
    )


class _Compiler:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._policy = _with_groups(document.validate(PolicySection), document)
        self._ids = {DEFAULT_RULE_ID}
        self._facts: dict[str, Fact] = {}

    def compile(self) -> PolicyFile:
        policy, document = self._policy, self._document
        for n, fact in enumerate(policy.facts):
            self._declare(fact, ("facts", n))
        rules = [self._rule(section, ("rules", n)) for n, section in enumerate(policy.rules)]
        for n, section in enumerate(policy.rule_sets):
            rules += [self._rule(rule, ("rule_sets", n)) for rule in _rule_set(section, n)]
        limits = [self._limit(section, ("limits", n)) for n, section in enumerate(policy.limits)]
        limits.sort(key=lambda each: each.limit.id)
        on_calls = [each for each in limits if each.limit.measure in ("calls", "sum")]
        settings = PolicySettings(
            meters=tuple(each.limit for each in limits if each.limit.measure not in ("calls", "sum")),
            prices={model: Price(price.input, price.output) for model, price in policy.prices.items()},
            pins=policy.pins,
            hosted_tools=policy.hosted_tools,
            identity=self._identity("identity"),
            subject_identity=self._identity("subject_identity"),
            reviewers=(tuple(policy.reviewers),) if policy.reviewers else (),
            retain=tuple((Patterns(each.tools), each.lifetime) for each in policy.retain),
            warrants=tuple((Patterns(each.tools), each.audience) for each in policy.warrants),
        )
        rules.sort(key=lambda rule: rule.id)
        about = (policy.id, policy.version, document.sha256, policy.default)
        facts = list(self._facts.values())
        vouchers = [self._voucher(section, ("vouch", n)) for n, section in enumerate(policy.vouch)]
        results = [self._result_rule(section, ("results", n)) for n, section in enumerate(policy.results)]
        results.sort(key=lambda rule: rule.id)
        path = document.path.absolute()
        return PolicyFile(*about, rules, on_calls, settings, facts, document.source, path, vouchers, results)

    def _voucher(self, section: VouchSection, place: Place) -> Voucher:
        values = self._compiled(Expression, section, (*place, "values"), OF_A_FACT) if section.values else None
        return Voucher(Patterns(section.tools or ()), values, section.expires)

    def _result_rule(self, section: ResultSection, place: Place) -> ResultRule:
        selector, mask = self._selector(section, place, [], names=OF_A_FACT), None
        if section.mask:
            try:
                from spanseal.policy.masking import Mask

                mask = Mask(section.mask)
            except ImportError:
                self._document.fail((*place, "mask"), needs_extra("`mask`", "mask"))
            except BadInput as error:
                self._document.fail((*place, "mask"), f"`mask`: {error}")
        about = section.id, self._policy.id, selector
        return ResultRule(*about, mask, section.withhold, section.mark, section.reason or "")

    def _declare(self, section: FactSection, place: Place) -> None:
        if section.id in self._facts:
            self._document.fail((*place, "id"), f"the id `{section.id}` is already taken.")
        key, value = (self._compiled(Expression, section, (*place, name), OF_A_FACT) for name in ("key", "value"))
        self._facts[section.id] = Fact(section.id, tuple(section.tools), key, value, section.expires)

    def _rule(self, section: RuleSection, place: Place) -> Rule:
        identity, condition = self._policy.identity, None
        if section.assurance == "verified" and not identity:
            self._document.fail((*place, "assurance"), "`assurance: verified` needs an `identity` section.")
        if section.reviewer_when:
            if not identity:
                self._document.fail((*place, "reviewer_when"), "`reviewer_when` needs an `identity` section.")
            condition = self._compiled(Condition, section, (*place, "reviewer_when"), OF_A_REVIEWER)
        reviewers = section.reviewers or (None if condition else self._policy.reviewers)
        need = Need(
            tuple(reviewers) if reviewers else None,
            identity.issuer if identity and (condition or section.assurance == "verified") else None,
            section.reviewer_when,
            section.approvals,
        )
        selector = self._selector(section, place, [], later=condition)
        return Rule(
            section.id, section.effect, selector, section.reason or "", need, section.expires or DEFAULT_APPROVAL_TIME
        )

    def _limit(self, section: LimitSection, place: Place) -> CallLimit:
        if section.measure == "cost" and not self._policy.prices:
            self._document.fail((*place, "measure"), "a limit on cost needs a `prices` section.")
        total = self._compiled(Sum, section, (*place, "sum")) if section.sum else None
        by = self._compiled(Expression, section, (*place, "by")) if section.by else None
        most = None if isinstance(section.max, Decimal) else self._compiled(Sum, section, (*place, "max"))
        selector = self._selector(section, place, [total, by, most], section.per == "subject")
        limit = Limit(
            section.id,
            section.per,
            Decimal(0) if most else section.max,
            "sum" if total else section.measure or "calls",
            section.window,
            selector.subjects,
            section.reason or "",
            self._policy.id,
        )
        return CallLimit(limit, selector, total, by, most)

    def _selector(
        self,
        section: Selection,
        place: Place,
        others: list[Expression | None],
        needs_subject: bool = False,
        later: Expression | None = None,
        names: frozenset[str] = OF_A_RULE,
    ) -> Selector:
        """`later` is evaluated at a review, so nobody can tell beforehand which keys of a fact it will need."""
        if section.id in self._ids:
            self._document.fail((*place, "id"), f"the id `{section.id}` is already taken.")
        self._ids.add(section.id)
        when = self._compiled(Condition, section, (*place, "when"), names) if section.when else None
        expressions = [each for each in (when, *others, later) if each]
        reads = OF_A_RULE & {name for each in expressions for name in each.reads}
        return Selector(
            Patterns(section.tools) if section.tools else None,
            Patterns(section.subjects) if section.subjects else None,
            when,
            needs_subject or bool(section.subjects) or "subject" in reads,
            reads,
            frozenset(fact for each in expressions for fact in (self._facts if each.facts is None else each.facts)),
            frozenset(fact for each in expressions for fact in self._read_whole(each, each is later)),
            [each for each in expressions if each is not later],
        )

    def _read_whole(self, expression: Expression, is_later: bool) -> Iterable[str]:
        return self._facts if expression.facts is None else expression.facts if is_later else expression.whole_facts

    def _compiled(self, kind: type[E], section: Section, place: Place, names: frozenset[str] = OF_A_RULE) -> E:
        key = str(place[-1])
        try:
            expression = kind(getattr(section, key), names)
        except BadInput as error:
            self._document.fail(place, f"`{key}`{' is not a number, nor an expression' * (key == 'max')}: {error}")
        for fact in sorted((expression.facts or set()) - self._facts.keys()):
            self._document.fail(place, f"`{key}`: `facts` declares no fact `{fact}`.{likely(fact, self._facts)}")
        return expression

    def _identity(self, name: str) -> Identity | None:
        section = getattr(self._policy, name)
        if section is None:
            return None
        jwks = section.jwks
        if "://" not in jwks:
            jwks = str(self._document.path.absolute().parent / jwks)
        elif not is_confidential(jwks):
            self._document.fail((name, "jwks"), "`jwks` must be a file or an https:// URL, or http:// on loopback.")
        return Identity(
            section.issuer, section.audience, jwks, section.claim, section.prefix, tuple(getattr(section, "scopes", ()))
        )
