"""From the values that an argument had to a CEL condition that holds for such values.

Each condition checks a value's type first. So an unusual value makes it false, and the call asks instead of failing.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from decimal import ROUND_UP, Context, Decimal
from typing import Any, NamedTuple

from spanseal.policy.allowlists import shell, urls
from spanseal.policy.allowlists.wrappers import Unreadable
from spanseal.replay.drafting import privacy

MAX_LEVELS = 5  # Of lists and objects. Whatever lies deeper asks.
MAX_LISTED = 40  # Keys, hosts, folders or programs. The most common ones are kept.
MAX_CHOICES = 8
MIN_USES_PER_CHOICE = 3  # On average, and each in a run of its own.
MIN_RUNS_PER_KEY = 3  # A rarer key of a nested object could be somebody's name.
MIN_UNREADABLE = 3  # Fewer texts than this that no shell reads may be a shell tool's mistakes.

_TWO_DIGITS = Context(prec=2, rounding=ROUND_UP)
_NUMERAL = r"^-?[0-9]{1,15}([.][0-9]{1,15})?$"
_URL = r"(?i)^(http|ws)s?://"
_PATH = re.compile(r"\.{0,2}/\S*")
_ESCAPED = re.compile(
    r"""[^\w -~] | ['"\\]
    | [\u115f\u1160\u3164\uffa0]  # Letters that show nothing.
    | (?<=[A-Za-z])[\u0370-\u052f] | [\u0370-\u052f](?=[A-Za-z])  # Greek or Cyrillic that could pass for Latin.
    """,
    re.VERBOSE,
)
_FILES = ("path", "paths", "file", "files", "filename", "filepath")
_FOLDERS = ("dir", "directory", "folder", "cwd", "workdir")
_LINES = ("command", "commands", "cmd", "script")
_RESERVED = frozenset(
    """as break const continue else false for function if import in let loop namespace null package return true var
    void while""".split()  # noqa: SIM905
)


class Seen(NamedTuple):
    value: Any
    run: object


class Bound(NamedTuple):
    condition: str
    kinds: tuple[str, ...]  # What it checks beside the type, in our own words.
    unchecked: tuple[str, ...] = ()  # The fields within it whose values it leaves free, such as `.address.city`.

    def free(self, name: str) -> tuple[str, ...]:
        """What it does not check of a value with this name: some of its fields, or else all of it."""
        return tuple(name + field for field in self.unchecked) if self.kinds else (name,)


def quoted(text: str) -> str:
    """A CEL string that a person can read, whatever the text holds. Letters of any alphabet stay as they are."""
    return "'" + _ESCAPED.sub(lambda match: f"\\U{ord(match[0]):08x}", text) + "'"


def listed(texts: Iterable[str]) -> str:
    return f"[{', '.join(map(quoted, sorted(texts)))}]"


def member(holder: str, key: str) -> str:
    is_word = re.fullmatch(r"[A-Za-z_]\w*", key, re.ASCII) and key not in _RESERVED
    return f"{holder}.{key}" if is_word else f"{holder}[{quoted(key)}]"


def by_key(objects: Iterable[Seen]) -> dict[str, list[Seen]]:
    found = defaultdict[str, list[Seen]](list)
    for each, run in objects:
        for key, value in each.items():
            found[key].append(Seen(value, run))
    return dict(sorted(found.items(), key=lambda pair: (-len(pair[1]), pair[0])))


class Bounds:
    def __init__(self, private: Collection[str]) -> None:
        """`private` are texts, in lower case, that were seen under a private name. They are not copied from any."""
        self._private = private

    def of(self, at: str, name: str, seen: Sequence[Seen], level: int = 0) -> Bound:
        """`at` is the CEL for the value, and `name` its nearest key."""
        kinds = defaultdict[type, list[Seen]](list)
        for each in seen:
            kinds[float if type(each.value) is int else type(each.value)].append(each)
        options, found, unchecked = list[str](), list[str](), list[str]()
        for kind, some in sorted(kinds.items(), key=lambda pair: pair[0].__name__):
            is_kind, bound = self._of_one_kind(kind, at, name, some, level)
            if kind in (str, float) and not bound:
                if "range" in found and privacy.is_amount(name):  # A tool may read "9999" as a number.
                    continue
                unchecked.append("")
            options.append(" && ".join(filter(None, (is_kind, bound and bound.condition))))
            found += bound.kinds if bound else ()
            unchecked += bound.unchecked if bound else ()
        either = options[0] if len(options) == 1 else f"({' || '.join(options)})"
        checked = ("values",) if set(kinds) == {type(None)} else tuple(dict.fromkeys(found))
        return Bound(either, checked, tuple(dict.fromkeys(unchecked)))

    def of_others(self, at: str, name: str, named: Collection[str], seen: Sequence[Seen], level: int) -> Bound:
        """For the members of an object whose keys are not `named`. Their text could be anybody's, and forms no set."""
        key = f"k{level or ''}"
        if not seen:
            return Bound(f"{at}.all({key}, {key} in {listed(named)})", ("names",))
        bound = self.of(f"{at}[{key}]", name, [Seen(each.value, None) for each in seen], level + 1)
        is_named = f"{key} in {listed(named)} || " if named else ""
        return Bound(f"{at}.all({key}, {is_named}{bound.condition})", bound.kinds or ("types",), bound.free(".*"))

    def can_name(self, text: str) -> bool:
        return privacy.is_plain_name(text) and text.lower() not in self._private

    def _of_one_kind(self, kind: type, at: str, name: str, seen: list[Seen], level: int) -> tuple[str, Bound | None]:
        values = [each.value for each in seen]
        if kind is type(None):
            return f"{at} == null", None
        if kind is bool:
            is_fixed = len(set(values)) == 1
            return (
                ("", Bound(f"{at} == {str(values[0]).lower()}", ("values",)))
                if is_fixed
                else (f"type({at}) == bool", None)
            )
        if kind is float:
            return f"type({at}) in [int, double]", _range(at, values) if privacy.is_quantity(name) else None
        if kind is str:
            return f"type({at}) == string", self._of_text(at, name, seen)
        if kind not in (list, dict) or level >= MAX_LEVELS:
            return "", Bound("false", ("values",))
        if kind is dict:
            return f"type({at}) == map", self._of_objects(at, name, seen, level)
        if _last_word(name) in _LINES and name != "commands" and all(type(w) is str for each in values for w in each):
            return f"type({at}) == list", self._programs(at, values)
        if not (items := [Seen(item, run) for value, run in seen for item in value]):
            return f"type({at}) == list", Bound(f"size({at}) == 0", ("values",))
        bound = self.of(item := f"x{level or ''}", name, items, level + 1)
        return f"type({at}) == list", bound._replace(condition=f"{at}.all({item}, {bound.condition})")

    def _of_objects(self, at: str, name: str, seen: list[Seen], level: int) -> Bound:
        members = by_key(seen)
        named = [key for key, some in members.items() if self._is_field(key, some, len(seen))][:MAX_LISTED]
        bounds, unchecked = list[Bound](), list[str]()
        for key in named:
            if (bound := self.of(member(at, key), privacy.name_under(name, key), members[key], level + 1)).kinds:
                bounds.append(Bound(f"(!({quoted(key)} in {at}) || {bound.condition})", bound.kinds))
            unchecked += bound.free(f".{key}")
        rest = [each for key, some in members.items() if key not in named for each in some]
        bounds.append(self.of_others(at, privacy.name_under(name, "value"), named, rest, level))
        kinds = tuple(kind for bound in bounds for kind in bound.kinds)
        return Bound(" && ".join(bound.condition for bound in bounds), kinds, (*unchecked, *bounds[-1].unchecked))

    def _is_field(self, key: str, uses: Sequence[Seen], objects: int) -> bool:
        """Whether a key is part of the object's shape, as `product_id` is, and not of its data."""
        is_common = len({each.run for each in uses}) >= MIN_RUNS_PER_KEY and 2 * len(uses) >= objects
        return self.can_name(key) and (is_common or privacy.is_private(key) or key in privacy.AMOUNTS)

    def _of_text(self, at: str, name: str, seen: list[Seen]) -> Bound | None:
        values, last = [each.value for each in seen], _last_word(name)
        numerals = [value for value in values if re.match(_NUMERAL, value)]
        if (privacy.is_amount(name) or not privacy.is_about_somebody(name)) and 2 * len(numerals) > len(values):
            within = _range(f"double({at})", numerals)
            return Bound(f"{at}.matches({quoted(_NUMERAL)}) && {within.condition}", within.kinds)
        if privacy.is_secret(name) and last not in (*_FILES, "url"):
            return None
        if last in _LINES and not _is_other_code(values):
            return self._programs(at, values)
        if 2 * sum(bool(re.match(_URL, value)) and " " not in value for value in values) > len(values):
            return _hosts(at, values)
        if last in (*_FILES, *_FOLDERS) or (not privacy.is_free_text(name) and all(map(_PATH.fullmatch, values))):
            return self._folders(at, values, are_folders=last in _FOLDERS)
        uses = Counter(value for value, _ in set(seen))
        is_small = len(uses) <= MAX_CHOICES and uses.total() >= MIN_USES_PER_CHOICE * len(uses)
        if is_small and not privacy.is_private(name) and all(privacy.is_choice(v) and self.can_name(v) for v in uses):
            return Bound(f"{at} in {listed(uses)}", ("values",))
        return None

    def _programs(self, at: str, lines: Iterable[str | list[str]]) -> Bound:
        found = Counter[str]()
        for line in lines:
            found.update(_programs_in(line) or ())
        plain = (each for each, _ in found.most_common() if each in ("<", ">", "[", ":") or self._is_program(each))
        return Bound(f"programs({at}).all(p, p in {listed([*plain][:MAX_LISTED])})", ("programs",))

    def _is_program(self, text: str) -> bool:
        """A capital letter or another alphabet suggests a sentence. The digits of `python3.12` are no id."""
        parts = filter(None, re.sub(r"=$|\d\.\d+$|\d+sum$", "", text).split("/"))
        return text.isascii() and " " not in text and not text.istitle() and all(map(self.can_name, parts))

    def _folders(self, at: str, paths: Iterable[str], *, are_folders: bool) -> Bound:
        """A folder that is named for an id or a person gives way to its parent, unless that is at the top."""
        plain = (posixpath.normpath(each) for each in paths if each and not re.match(r"~|\w+:|.*\\", each))
        folders = Counter(tuple((each if are_folders else posixpath.dirname(each)).split("/")) for each in plain)
        children, found = defaultdict[tuple[str, ...], set[str]](set), Counter[str]()
        for parts in folders:
            for n, part in enumerate(parts):
                children[parts[:n]].add(part)
        for parts, calls in folders.items():
            # A folder on the way to all the others is part of the installation, even with digits in its name.
            is_fixed = (n + 1 < len(parts) and len(children[parts[:n]]) == 1 for n in range(len(parts)))
            shown = (re.sub(r"\d", "", part) if fixed else part for part, fixed in zip(parts, is_fixed, strict=True))
            private = (n for n, (part, look) in enumerate(zip(parts, shown, strict=True)) if self._hides(part, look))
            kept = parts[: next(private, len(parts))]
            is_too_wide = parts[0] == "" and len(parts) > 1 and (not any(kept) or len(kept) == 2 < len(parts))
            if ".." not in parts and not is_too_wide:
                found["/".join(kept) or "."] += calls
        outermost = [each for each, _ in found.most_common() if not any(_is_below(each, other) for other in found)]
        tests = [f"path_inside({at}, {quoted(folder)})" for folder in sorted(outermost[:MAX_LISTED])] or ["false"]
        return Bound(tests[0] if len(tests) == 1 else f"({' || '.join(tests)})", ("folders",))

    def _hides(self, folder: str, look: str) -> bool:
        return folder.lower() in self._private or (look != "" and not privacy.is_plain_name(look))


def _programs_in(line: str | list[str]) -> list[str] | None:
    try:
        return shell.programs(line)
    except Unreadable:
        return None


def _is_other_code(texts: Iterable[str]) -> bool:
    """A `script` can be Python and a `command` a patch. Checking those as shell lines would deny every call."""
    readable = Counter(_programs_in(text) is not None for text in set(texts))
    return readable[False] >= MIN_UNREADABLE and readable[False] > readable[True]


def _last_word(name: str) -> str:
    return "".join(privacy.words(name)[-1:])


def _is_below(folder: str, other: str) -> bool:
    return folder.startswith(f"{other}/") or (other == "." and folder != "." and folder[0] != "/")


def _range(at: str, values: Iterable[object]) -> Bound:
    """It takes in zero, and is rounded outwards to two digits."""
    numbers = [Decimal(0), *(Decimal(str(value)) for value in values)]
    low, high = (float(_TWO_DIGITS.plus(end)) for end in (min(numbers), max(numbers)))
    return Bound(f"{at} >= {low!r} && {at} <= {high!r}", ("range",))


def _hosts(at: str, values: Iterable[str]) -> Bound:
    found = Counter[str]()
    for value in values:
        with suppress(ValueError):
            host, port = urls.address(value)
            found[f"[{host}]:{port}" if ":" in host else f"{host}:{port}"] += 1
    plain = [host for host, _ in found.most_common() if not re.search(r"[a-z0-9]{25}", host)][:MAX_LISTED]
    return Bound(f"{at}.matches({quoted(_URL)}) && host_in({at}, {listed(plain)})", ("hosts",))
