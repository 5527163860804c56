"""The values that a line itself gives its variables, and what its words become with them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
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
        # Each variable's columns. One holds a value for each row of a table, or a single value that fits any row.
        self._known = defaultdict[str, list[list[str]]](list)
        self._read = defaultdict[str, list[str]](list)  # The column that `read` and `set` fill.
        self._last = dict[str, str]()
        self._readings = 0
        self.blanks = _BLANKS  # Matches what divides fields, as `IFS` says.
        self.tables = set[str]()  # The inputs that `read` has taken.

    def assign(self, name: str, value: Word, *, in_turn: bool = False) -> None:
        text = value.text if value.literal else _OUTPUT.sub("$_", value.text)
        made = () if value.literal else self._texts([text], growing=name)
        columns = [[each for (each,) in rows] for rows in made] or [[text]]
        if in_turn:
            items = [*chain(*columns)]
            if not (value.literal or value.quoted):  # As in `for a in $b`.
                cuts = dict.fromkeys((_BLANKS, self.blanks)) if value.splits else [BETWEEN_ITEMS]
                items = [item for each in items for cut in cuts for item in re.split(cut, each) if item]
            columns = [[item] for item in items or [text]]
        if name == "IFS":
            self.blanks = _BLANKS if "$" in text else f"[{BETWEEN_ITEMS}{re.escape(text)}]" + "+" * text.isspace()
        self._known[name] += columns
        self._last[name] = columns[-1][-1]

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
                    column = [] if name == "printf" else self._read[variable]
                    if not column:
                        self._known[variable].append(column)
                    column.append(value)
                    self._last[variable] = value

    def put_into(self, command: Command, fed: str) -> Iterator[tuple[Command, str]]:
        """The command and its input, once for each choice of values."""
        typed = [*("" if word.literal else word.text for word in command), fed]
        for reading in chain.from_iterable(self._texts(typed)):
            *texts, given = (text.replace(BETWEEN_ITEMS, " ") for text in reading)
            words = list[Word]()
            for word, text in zip(command, texts, strict=True):
                parts = [text] if word.quoted else text.split()
                is_same = word.literal or text == word.text
                words += [word] if is_same else (Word(part, not _COMPUTED.search(part)) for part in parts)
            yield tuple(words), given

    def _texts(self, texts: list[str], growing: str = "") -> Iterator[Iterator[list[str]]]:
        """The rows for each choice of known columns. Of the `growing` variable, only the last value counts."""
        pieces = [_OUTPUT.sub("$_", text) for text in texts]  # What is inside those is read as commands of its own.
        choices = dict[str, dict[tuple[str, ...], None]]()
        for use in (use for piece in pieces for use in _USE.finditer(piece)):
            name = use[1] or use[2]
            known = [[self._last[name]]] if name == growing and name in self._last else self._known[name]
            self._spend(sum(map(len, known)))
            if columns := [*known, *([[use[3]]] if use[3] else ())]:
                choices.setdefault(name, {}).update(dict.fromkeys(map(tuple, columns)))
        for chosen in product(*choices.values()) if choices else ():
            # A variable that is made from a column keeps in step with it only if no row is left out.
            yield self._rows(pieces, dict(zip(choices, chosen, strict=True)), repeats=bool(growing))

    def _rows(self, texts: list[str], columns: dict[str, tuple[str, ...]], *, repeats: bool) -> Iterator[list[str]]:
        together = defaultdict[int, list[str]](list)  # Columns of one length are a table, whose rows are not mixed.
        for name, column in columns.items():
            self._spend(len(column))
            together[len(column)].append(name)
        tables = (zip(*(columns[name] for name in names), strict=True) for names in together.values())
        for chosen in product(*(rows if repeats else dict.fromkeys(rows) for rows in tables)):
            self._readings += 1
            if self._readings > MAX_READINGS:
                raise Unreadable(f"more than {MAX_READINGS:,} ways to fill in its variables")
            yield self._filled(texts, dict(zip(chain(*together.values()), chain(*chosen), strict=True)))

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
