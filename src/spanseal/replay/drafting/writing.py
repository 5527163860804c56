"""Writes the draft: for each tool, a rule that allows it, and rules that ask about what was not seen.

Recorded text reaches the file only as a CEL string inside a YAML one, or cut down to the characters of an id.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from spanseal.audit.text import counted
from spanseal.evidence.canonical import is_readable
from spanseal.replay.drafting import privacy
from spanseal.replay.drafting.bounds import MAX_LISTED, Bound, Bounds, Seen, by_key, listed, member, quoted
from spanseal.replay.traffic import Past

_HEADER = """\
# A draft from {calls} of {tools}. Read it before you enforce it: it allows what the agent did, right or wrong.
# A tool that is not listed is denied. Where an `ask` rule matches, it beats `allow`, and a person must approve.
id: draft
version: 1
default: deny
rules:"""
_PLAIN_TOOL = re.compile(r"[^\W\d][\w.-]{0,127}")


class _Rule(NamedTuple):
    name: str
    comment: str
    effect: str
    when: str = ""
    reason: str = ""


def draft(calls: Sequence[Past], parameters: Mapping[str, set[str]]) -> str:
    """`parameters` has their names, for each tool whose schema is known."""
    by_tool, ids = defaultdict[str, list[Past]](list), set[str]()
    for past in calls:
        by_tool[past.call.tool].append(past)
    private = {text.lower() for past in calls for text in _private_texts("", past.call.args)}
    private.update(past.call.subject.rpartition(":")[2].lower() for past in calls if past.call.subject)
    lines = [_HEADER.format(calls=counted(len(calls), "call"), tools=counted(len(by_tool), "tool"))]
    for tool, own in sorted(by_tool.items()):
        lines.append("")
        for rule in _rules(tool, own, parameters.get(tool), Bounds(private)):
            lines += _written(rule, tool, _new_id(rule.name, ids))
    return "\n".join(lines) + "\n"


def _rules(tool: str, calls: Sequence[Past], parameters: set[str] | None, bounds: Bounds) -> Iterator[_Rule]:
    readable = (past for past in calls if past.has_arguments and is_readable(dict(past.call.args)))
    seen = [Seen(past.call.args, past.run or n) for n, past in enumerate(readable)]
    arguments, asks, unchecked = by_key(seen), list[_Rule](), list[str]()
    named = [key for key in arguments if privacy.is_plain_name(key) or key in (parameters or ())][:MAX_LISTED]
    for key in sorted(named):
        if (bound := bounds.of(member("args", key), key, arguments[key])).kinds:
            is_given = f"{quoted(key)} in args"
            always = len(arguments[key]) == len(seen)
            when = f"!({is_given} && {bound.condition})" if always else f"{is_given} && !({bound.condition})"
            asks.append(_ask(f"{tool}-{key}", _id(key), bound, when, len(arguments[key])))
        unchecked += bound.free(_id(key))
    others = [each for key, some in arguments.items() if key not in named for each in some]
    if seen:
        bound = bounds.of_others("args", "value", named, others, 0)
        asks.append(_ask(f"{tool}-arguments", "An argument", bound, f"!{bound.condition}", len(seen)))
    elif parameters is not None:
        comment = f"Rests on the tool's schema, and {counted(len(calls), 'call')}."
        when = f"!args.all(k, k in {listed(name for name in parameters if is_readable(name))})"
        asks.append(_Rule(f"unusual-{tool}-arguments", comment, "ask", when, "An argument is not one of the tool's."))
    caveat = f" No rule checks the value of: {', '.join(unchecked)}." if unchecked else ""
    caveat = caveat if seen else " No arguments were kept, so their values are not checked."
    yield _Rule(f"seen-{tool}", f"Rests on {counted(len(calls), 'call')}.{caveat}", "allow")
    yield from asks


def _ask(name: str, subject: str, bound: Bound, when: str, calls: int) -> _Rule:
    caveat = " Allowing a program allows all that it can do." if "programs" in bound.kinds else ""
    reason = f"{subject} is outside the usual {' or '.join(bound.kinds)}."
    return _Rule(f"unusual-{name}", f"Rests on {counted(calls, 'call')}.{caveat}", "ask", when, reason)


def _written(rule: _Rule, tool: str, rule_id: str) -> Iterator[str]:
    """A name that could be read as a pattern, or as another name, is compared in the condition."""
    yield f"  # {rule.comment}"
    yield f"  - id: {rule_id}"
    when = rule.when
    if _PLAIN_TOOL.fullmatch(tool) and quoted(tool) == f"'{tool}'":
        yield f"    tools: [{_string(tool)}]"
    else:
        when = f"tool == {quoted(tool)}" + (f" && ({when})" if when else "")
    if when:
        yield f"    when: {_string(when)}"
    yield f"    effect: {rule.effect}"
    if rule.reason:
        yield f"    reason: {_string(rule.reason)}"


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _id(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text)[:88]


def _new_id(name: str, taken: set[str]) -> str:
    rule_id, n = _id(name), 1
    while rule_id in taken:
        rule_id = f"{_id(name)}-{(n := n + 1)}"
    taken.add(rule_id)
    return rule_id


def _private_texts(name: str, value: object) -> Iterator[str]:
    """Those under a name that marks them as identifiers, secrets or personal values."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _private_texts(privacy.name_under(name, key), item)
    elif isinstance(value, list):
        for item in value:
            yield from _private_texts(name, item)
    elif isinstance(value, str) and len(value) <= 80 and privacy.is_about_somebody(name):
        yield from (value, value.partition("@")[0])
