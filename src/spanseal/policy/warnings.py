"""What is likely a mistake in a policy that loads."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import combinations

from spanseal.errors import BadInput
from spanseal.policy.conditions import Bound, Expression, Unevaluable
from spanseal.policy.document import likely
from spanseal.policy.patterns import is_wild
from spanseal.policy.protocol import PolicySettings
from spanseal.policy.rules import PolicyFile, Rule
from spanseal.policy.sources import Source

_TEXT = r"""[rR]?(?:'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*")"""
_ONLY_ARGUMENT = rf"\(\s*({_TEXT})\s*\)"
# Text that is only parsed at a call: how to find it, an expression that tries it, and what to say.
_LITERALS = (
    (r"\.get[A-Z]\w+", "timestamp(0).getHours({})", "the time zone {}, which is not known here"),
    (r"\bduration", "duration({})", "the duration {}, which CEL cannot read. Its units are h, m, s and ms, as in 168h"),
    (r"\btimestamp", "timestamp({})", "the time {}, which CEL cannot read. Write it like 2026-03-01T14:30:00Z"),
    (r"\.matches", "''.matches({})", "the pattern {}, which RE2 cannot read. It has no look-ahead or back-reference"),
)


def warnings(policy: PolicyFile) -> Iterator[str]:
    asking = [rule for rule in policy.rules if rule.effect == "ask" and rule.need.reviewers]
    for one, other in combinations(asking, 2):
        if not (one.need.count or other.need.count) and _exclude_each_other(one, other):
            yield (
                f"Nobody could approve a call that matches both {one.id} and {other.id}, since no reviewer is in both "
                "lists. Add `approvals: 1` to one of them to take an approval from each list, or keep their "
                "conditions apart."
            )
    for rule in asking:
        names = set(rule.need.reviewers or ())
        if len(names) < (rule.need.count or 1) and not any(map(is_wild, names)):
            yield f"The rule {rule.id} needs {rule.need.count} approvals, and names fewer reviewers."
    for name, source in _expressions(policy):
        for function, trial, complaint in _LITERALS:
            for literal in dict.fromkeys(re.findall(function + _ONLY_ARGUMENT, source)):
                if not _has_a_value(trial.format(literal)):
                    yield f"{name} cannot be evaluated, as it names {complaint.format(literal.lstrip('rR')[1:-1])}."
    yield from _inexact_sums(policy)
    if "vouched" in policy.reads and not policy.vouchers:
        yield "A rule calls vouched(), and this file has no `vouch` section. Without one, no value is vouched for."
    known = {*(rule.mark for rule in policy.results if rule.mark), "untrusted", "private", "user_identity"}
    for name, source in _expressions(policy):
        for mark in sorted({found[1:-1] for found in re.findall(rf"({_TEXT})\s+in\s+marks\b", source)} - known):
            yield f"{name} looks for the mark `{mark}`, which this file never sets.{likely(mark, known)}"


def unanswerable(policy: PolicyFile, together: PolicySettings) -> Iterator[str]:
    """What nobody could answer in an inbox with sign-in. `together` are the settings of all the files."""
    if together.identity and not together.reviewers:
        asking = [f"the rule {rule.id}" for rule in policy.rules if rule.effect == "ask" and not rule.need.says_who]
        for name in [*asking, *(["`default: ask`"] if policy.default == "ask" else [])]:
            yield (
                f"Nobody who signs in to the inbox can answer for {name}, which names no reviewers. Add a top-level "
                '`reviewers`, which also covers tools that always need approval. ["*"] is everyone who can sign in.'
            )


def _inexact_sums(policy: PolicyFile) -> Iterator[str]:
    """A limit's amount and `max` shed binary noise, but a condition compares doubles as they are."""
    computed = {fact.id for fact in policy.facts if Source(fact.value.source).adds_amounts()}
    for rule in policy.rules:
        if not (when := rule.selector.when):
            continue
        if Source(when.source).adds_amounts() or (computed & rule.selector.facts and "cents" not in when.source):
            yield (
                f"The rule {rule.id} seems to compare a sum or difference of amounts, which binary fractions can "
                "leave slightly off. If they have decimals, use cents(), as in cents(a) <= cents(b) - cents(c)."
            )


def _expressions(policy: PolicyFile) -> Iterator[tuple[str, str]]:
    parts: dict[str, Iterable[Expression | None]] = {f"The fact {f.id}": (f.key, f.value) for f in policy.facts}
    parts |= {f"The limit {on.limit.id}": (on.selector.when, on.sum, on.by, on.max) for on in policy.limits}
    parts |= {f"The rule {rule.id}": [rule.selector.when] for rule in policy.rules}
    parts |= {f"The rule {rule.id}": [rule.selector.when] for rule in policy.results}
    yield from ((name, each.source) for name, expressions in parts.items() for each in expressions if each)
    yield from ((f"The rule {rule.id}", rule.need.when) for rule in policy.rules if rule.need.when)


def _exclude_each_other(one: Rule, other: Rule) -> bool:
    """Whether one call could match both, going by its tool and subject, while no reviewer could."""
    a, b = one.selector, other.selector
    pairs = ((a.tools, b.tools), (a.subjects, b.subjects))
    same_calls = all(not x or not y or _may_meet(x.texts, y.texts) for x, y in pairs)
    return same_calls and not _may_meet(one.need.reviewers or (), other.need.reviewers or ())


def _may_meet(some: tuple[str, ...], others: tuple[str, ...]) -> bool:
    """Whether a name could match a pattern of each list. Two wildcards are compared by what comes before them."""

    def meet(a: str, b: str) -> bool:
        if is_wild(a) and is_wild(b):
            return all(x == y for x, y in zip(*(re.split(r"[*?\[]", each)[0] for each in (a, b)), strict=False))
        return fnmatchcase(b, a) if is_wild(a) else fnmatchcase(a, b)

    return any(meet(a, b) for a in some for b in others)


def _has_a_value(source: str) -> bool:
    try:
        Expression(source).value(Bound())
    except (Unevaluable, BadInput):
        return False
    return True
