"""What is likely a mistake in a policy that loads."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import combinations

from spanseal.errors import BadInput
from spanseal.policy.conditions import Expression, Unevaluable
from spanseal.policy.rules import PolicyFile, Rule

_ZONE = re.compile(r"""\.get[A-Z]\w+\(\s*['"]([^'"\\]*)['"]\s*\)""")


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
        if len(names) < (rule.need.count or 1) and not any(map(_is_wild, names)):
            yield f"The rule {rule.id} needs {rule.need.count} approvals, and names fewer reviewers."
    selectors = {rule.id: rule.selector for rule in policy.rules} | {on.limit.id: on.selector for on in policy.limits}
    for name, selector in selectors.items():
        for zone in dict.fromkeys(_ZONE.findall(selector.when.source) if selector.when else ()):
            if not _is_zone(zone):
                yield f"The condition of {name} names the time zone {zone}, which is not known here, so it denies."


def _exclude_each_other(one: Rule, other: Rule) -> bool:
    """Whether one call could match both, going by its tool and subject, while no reviewer could."""
    a, b = one.selector, other.selector
    pairs = ((a.tools, b.tools), (a.subjects, b.subjects))
    same_calls = all(not x or not y or _may_meet(x.texts, y.texts) for x, y in pairs)
    return same_calls and not _may_meet(one.need.reviewers or (), other.need.reviewers or ())


def _may_meet(some: tuple[str, ...], others: tuple[str, ...]) -> bool:
    """Whether a name could match a pattern of each list. Two wildcards are compared by what comes before them."""

    def meet(a: str, b: str) -> bool:
        if _is_wild(a) and _is_wild(b):
            return all(x == y for x, y in zip(*(re.split(r"[*?\[]", each)[0] for each in (a, b)), strict=False))
        return fnmatchcase(b, a) if _is_wild(a) else fnmatchcase(a, b)

    return any(meet(a, b) for a in some for b in others)


def _is_wild(pattern: str) -> bool:
    return bool(set(pattern) & set("*?["))


def _is_zone(zone: str) -> bool:
    try:
        Expression(f"timestamp(0).getHours('{zone}')").value({})
    except (Unevaluable, BadInput):
        return False
    return True
