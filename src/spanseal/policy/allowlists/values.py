"""The values that a line itself gives its variables, and what its words become with them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, product

from spanseal.policy.allowlists.setters import BETWEEN_ITEMS, READERS, set_by
from spanseal.policy.allowlists.wrappers import SHELLS, Command, Unreadable, Word, name_of

MAX_READINGS = 1000

_USE = re.compile(r"\$(?:(\w+|[@*])|\{(\w+)(?::?[-+]([\w./*:-]*)|(##?|%%?)([\w./*:-]*)|[\[:?][^${}]*)?\})")
_OUTPUT = re.compile(r"""\$\(([^()'"\n]*\)|.*\)|.*)|`[^`]*`?""", re.DOTALL)
_DECLARERS = ("env", "sudo", "export", "declare", "typeset", "local", "readonly")
_BLANKS = r"\s+"
_COMPUTED = re.compile(r"[$`*?\[{]")


class Values:
    """Any of a variable's values may hold at any place, since loops and conditions are not followed."""

    def __init__(self, spend: Callable[[int], None]) -> None:
        self._spend = spend
        self._known = defaultdict[str, list[str]](list)
        self._readings = 0
        self.blanks = _BLANKS  # Matches what divides fields, as `IFS` says.
        self._is_column = dict[str, bool]()  # Whether `read` or `set` fills it row by row, and nothing else in turn.
        self.tables = set[str]()  # The inputs that `read` has taken.

    def assign(self, name: str, value: Word, *, in_turn: bool = False) -> None:
        text = value.text if value.literal else _OUTPUT.sub("$_", value.text)
        readings = [] if value.literal else [each for (each,) in self._texts([text], growing=name)]
        if in_turn and not (value.literal or value.quoted):  # As in `for a in $b`.
            cuts = dict.fromkeys((_BLANKS, self.blanks)) if value.splits else [BETWEEN_ITEMS]
            readings = [item for each in readings or [text] for cut in cuts for item in re.split(cut, each) if item]
        if name == "IFS":
            self.blanks = _BLANKS if "$" in text else f"[{BETWEEN_ITEMS}{re.escape(text)}]" + "+" * text.isspace()
        if in_turn:
            self._is_column[name] = False
        elif not value.literal and any(self._is_column.get(use[1] or use[2]) for use in _USE.finditer(text)):
            self._is_column.setdefault(name, True)
        self._known[name] += readings or [text]

    def take_from(self, command: Command, fed: str) -> None:
        """Notes what the command gives to variables. `fed` is its input, if that is known exactly."""
        name = name_of(command)
        if name == "shift":
            for position in "123456789":
                self.assign(position, Word("$@", literal=False), in_turn=True)
        elif name in _DECLARERS:  # The grammar does not take `export "a=b"` or `env a=b` for an assignment.
            for word in command:
                variable, sign, value = word.text.partition("=")
                if sign and (word.literal or word.quoted):
                    self.assign(variable, word._replace(text=value))
        elif name in (*READERS, *SHELLS, "set") or (name, *command[1:2]) == ("printf", Word("-v")):
            fed = fed if name in READERS else ""
            for filled, given in list(self.put_into(command, fed)) or [(command, fed)]:
                self._spend(len(given))
                self.tables.add(given)
                for variable, value in set_by(filled, given, self.blanks, self._spend):
                    self._known[variable].append(value)
                    self._is_column.setdefault(variable, name != "printf")

    def put_into(self, command: Command, fed: str) -> Iterator[tuple[Command, str]]:
        """The command and its input, once for each choice of values."""
        for reading in self._texts([*("" if word.literal else word.text for word in command), fed]):
            *texts, given = (text.replace(BETWEEN_ITEMS, " ") for text in reading)
            words = list[Word]()
            for word, text in zip(command, texts, strict=True):
                parts = [text] if word.quoted else text.split()
                is_same = word.literal or text == word.text
                words += [word] if is_same else (Word(part, not _COMPUTED.search(part)) for part in parts)
            yield tuple(words), given

    def _texts(self, texts: list[str], growing: str = "") -> Iterator[list[str]]:
        """Nothing if no value is known. Of the `growing` variable, only the last value counts."""
        pieces = [_OUTPUT.sub("$_", text) for text in texts]  # What is inside those is read as commands of its own.
        choices = dict[str, list[str]]()
        for use in (use for piece in pieces for use in _USE.finditer(piece)):
            name = use[1] or use[2]
            known = self._known[name][-1:] if name == growing else self._known[name]
            self._spend(len(known))
            if known or use[3]:
                choices.setdefault(name, [*known]).extend(filter(None, [use[3]]))
        together = defaultdict[object, list[str]](list)  # Columns of one length are a table, whose rows are not mixed.
        for name, values in choices.items():
            together[len(values) if self._is_column.get(name) else name].append(name)
        tables = list[Iterable[tuple[str, ...]]]()
        for names in together.values():
            rows = zip(*(choices[name] for name in names), strict=True)
            # A variable that is made from a column keeps in step with it only if no row is left out.
            tables.append(rows if growing and self._is_column.get(names[0]) else dict.fromkeys(rows))
        for chosen in product(*tables) if tables else ():
            self._readings += 1
            if self._readings > MAX_READINGS:
                raise Unreadable(f"more than {MAX_READINGS:,} ways to fill in its variables")
            yield self._filled(pieces, dict(zip(chain(*together.values()), chain(*chosen), strict=True)))

    def _filled(self, texts: list[str], values: dict[str, str]) -> list[str]:
        def value_of(use: re.Match[str]) -> str:
            if (value := values.get(use[1] or use[2])) is None:
                return use[0]
            self._spend(len(value) * (1 + len(use[5] or "")))
            return _trimmed(value, use[4], use[5]) if use[4] else value

        self._spend(sum(map(len, texts)))
        return [_USE.sub(value_of, text) for text in texts]


def _trimmed(value: str, operator: str, pattern: str) -> str:
    """As `${a#b}` and `${a%b}` do. It stays whole if a part is unknown, or if several `*` could take long."""
    if pattern.count("*") > 1 or "$" in value:
        return value
    step, star = (1 if "#" in operator else -1), (".*" if operator[1:] else ".*?")
    start = re.match(star.join(map(re.escape, pattern[::step].split("*"))), value[::step], re.DOTALL)
    return value[::step][start.end() if start else 0 :][::step]
