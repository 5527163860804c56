"""The values that a line itself gives its variables, and what its words become with them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import product

from spanseal.policy.allowlists.wrappers import Command, Unreadable, Word

MAX_READINGS = 1000
BETWEEN_ITEMS = "\x1f"  # Of an array. No line may hold it. To `str.split` it is a blank.

_USE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?[-+]([\w./*:-]*)|[\[%#:?][^${}]*)?\})")
_OUTPUT = re.compile(r"\$\((.*\)|.*)|`[^`]*`?", re.DOTALL)
_COMPUTED = re.compile(r"[$`*?\[{]")


class Values:
    """Any of a variable's values may hold at any place, since loops and conditions are not followed."""

    def __init__(self, spend: Callable[[int], None]) -> None:
        self._spend = spend
        self._known = defaultdict[str, list[str]](list)
        self._readings = 0

    def assign(self, name: str, value: Word, *, in_turn: bool = False) -> None:
        text = value.text if value.literal else _OUTPUT.sub("$_", value.text)
        readings = [] if value.literal else [each for (each,) in self._texts([text], growing=name)]
        if in_turn and not value.quoted and _USE.fullmatch(text) and not self._known["IFS"]:  # As in `for a in $b`.
            readings = [item for each in readings for item in each.split(BETWEEN_ITEMS if "[@]" in text else None)]
        self._known[name] += readings or [text]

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
        choices = dict[str, dict[str, None]]()
        for use in (use for piece in pieces for use in _USE.finditer(piece)):
            name = use[1] or use[2]
            known = self._known[name][-1:] if name == growing else self._known[name]
            self._spend(len(known))
            if values := [*known, *filter(None, [use[3]])]:
                choices.setdefault(name, {}).update(dict.fromkeys(values))
        for chosen in product(*choices.values()) if choices else ():
            self._readings += 1
            if self._readings > MAX_READINGS:
                raise Unreadable(f"more than {MAX_READINGS:,} ways to fill in its variables")
            yield self._filled(pieces, dict(zip(choices, chosen, strict=True)))

    def _filled(self, texts: list[str], values: dict[str, str]) -> list[str]:
        def value_of(use: re.Match[str]) -> str:
            self._spend(len(value := values.get(use[1] or use[2], use[0])))
            return value

        self._spend(sum(map(len, texts)))
        return [_USE.sub(value_of, text) for text in texts]
