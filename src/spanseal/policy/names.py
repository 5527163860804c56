"""Compares the tools and arguments that a policy names with those that a ledger has seen."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches

from spanseal.policy.conditions import Expression
from spanseal.policy.patterns import Patterns, is_wild
from spanseal.policy.rules import PolicyFile
from spanseal.policy.sources import Source

_Paths = set[tuple[str, ...]]


def unknown_names(policy: PolicyFile, tools: Collection[str], parameters: Mapping[str, _Paths]) -> Iterator[str]:
    """`parameters` has the paths to their innermost known fields, for those of the `tools` whose schema is known."""
    for part, patterns, expressions in _parts(policy):
        unseen = [text for text in patterns if not any(map(Patterns([text]).__contains__, tools))]
        for text in unseen:
            if (hint := _near(text, tools, 0.75)) or not is_wild(text):
                yield f"{part} names the tool `{text}`, which the ledger has not seen.{hint}"
        covered = list(filter(Patterns(patterns or ["*"]).__contains__, tools))
        if covered and not unseen and all(tool in parameters for tool in covered):
            known = {path for tool in covered for path in parameters[tool]}
            read = {path for each in expressions for path in Source(each.source).arguments()}
            whose = f"`{covered[0]}` does not take" if len(covered) == 1 else "none of its tools takes"
            for name, hint in sorted({found for path in read if (found := _first_unknown(path, known))}):
                yield f"{part} reads `args.{name}`, which {whose}.{hint}"


def _first_unknown(path: tuple[str, ...], known: _Paths) -> tuple[str, str] | None:
    """The path up to its first name that no tool has there, and what may be meant."""
    for level, name in enumerate(path):
        if path[:level] in known:
            break
        if name not in (names := {each[level] for each in known if each[:level] == path[:level]}):
            return ".".join(path[: level + 1]), _near(name, names, 0.5)
    return None


def _parts(policy: PolicyFile) -> Iterator[tuple[str, tuple[str, ...], Iterable[Expression]]]:
    parts = [(f"The rule {rule.id}", rule.selector) for rule in policy.rules]
    parts += ((f"The limit {each.limit.id}", each.selector) for each in policy.limits)
    parts += ((f"The rule {rule.id}", rule.selector) for rule in policy.results)
    for part, selector in parts:
        yield part, selector.tools.texts if selector.tools else (), selector.expressions
    yield from ((f"The fact {fact.id}", fact.suppliers, (fact.key, fact.value)) for fact in policy.facts)
    yield from (("`vouch`", each.tools.texts, [each.values]) for each in policy.vouchers if each.values)
    yield from (("`retain`", tools.texts, ()) for tools, _ in policy.settings.retain)
    yield from (("`warrants`", tools.texts, ()) for tools, _ in policy.settings.warrants)


def _near(name: str, known: Iterable[str], likeness: float) -> str:
    spellings = {each.lower(): each for each in known}
    close = get_close_matches(name.lower(), spellings, 1, likeness)
    return f" Did you mean `{spellings[close[0]]}`?" if close else ""
