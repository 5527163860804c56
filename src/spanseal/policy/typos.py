"""Tells a rule that denies a test's bad input from one that denies because it is broken."""

import re
from collections.abc import Iterator, Mapping, Sequence

from spanseal.policy.combined import Policies
from spanseal.policy.document import likely
from spanseal.policy.protocol import Call, Ruling
from spanseal.policy.rules import PolicyFile
from spanseal.policy.sources import Source

_MISSING = re.compile(r'Key not found in map : "?(.*?)"?\.$')


class Typos:
    def __init__(self, policies: Policies, calls: Sequence[Call]) -> None:
        """`calls` are all that a table makes."""
        self._files = policies.files
        self._names = {name for call in calls for name in _names_in([call.args, call.claims, call.facts])}
        self._sound = {
            (file.sha256, name)
            for file in self._files
            for call in calls
            for name, complaints in file.complaints(call).items()
            if not complaints
        }

    def behind(self, ruling: Ruling, call: Call) -> str:
        """Why the rule that gave this denial seems to be broken, or nothing."""
        name, file = ruling.rule_id, next(file for file in self._files if file.sha256 == ruling.policy_sha256)
        if ruling.effect != "deny" or "args" in file.for_tool(call.tool).reads - file.variables(call).keys():
            return ""
        for complaint in file.complaints(call).get(name, ()):
            if missing := _MISSING.match(complaint):
                if missing[1] not in self._names and missing[1] in _fields(file):
                    return f"{name} reads `{missing[1]}`, which no test gives.{likely(missing[1], self._names)}"
            elif (file.sha256, name) not in self._sound:
                return f"{name} could be evaluated in no test: {complaint} Mend it, or add a test in which it can be."
        return ""


def _fields(file: PolicyFile) -> set[str]:
    """The names that the file spells out. Any other missing key came from the call, as an order's id does."""
    return {
        name for selector in file.selectors for each in selector.expressions for name in Source(each.source).fields()
    }


def _names_in(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        yield from map(str, value)
        value = list(value.values())
    for member in value if isinstance(value, list) else ():
        yield from _names_in(member)
