"""What the text of a CEL expression shows of its use of facts, shell lines and amounts. It must have compiled."""

import re
from itertools import pairwise
from typing import NamedTuple

NOTE_KEY = "spanseal_fact_key"

_TOKEN = re.compile(
    r"""[bB]?[rR][bB]?(?P<raw>\'{3}|"{3}|['"]).*?(?P=raw)|[bB]?(?P<quote>\'{3}|"{3}|['"])(?:\\.|.)*?(?P=quote)"""
    r"""|//[^\n]*|\w+|&&|\|\||[<>=!]=|\S""",
    re.DOTALL,
)
_QUOTED_NAME = re.compile(r"""(['"])([\w-]+)\1""")
_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")
_BEFORE_A_RELATION = (*_OPENING, ",", "?", ":", "&&", "||", "")
_AFTER_A_RELATION = (*_CLOSING, ",", "?", ":", "&&", "||", "")
_RELATIONS = ("==", "!=", "<", "<=", ">", ">=", "in")
_SHELL_FUNCTIONS = ("programs", "commands", "variables")
_NO_DOUBLES = ("cents", "int", "uint", "size", "string", "timestamp", "duration", "now", "round")


class FactUses(NamedTuple):
    ids: frozenset[str] | None  # None if it uses `facts` as a whole, and so could read any.
    whole: frozenset[str]  # Those of which it reads more than single keys.
    noting: str  # The same expression, with each key passed through `NOTE_KEY`.


def _adds_amounts(term: list[str]) -> bool:
    adds = any(sign in ("+", "-") and before not in _OPENING for before, sign in pairwise(term))
    values = sum(token in ("args", "facts", "claims", "result") for token in term)
    others = any(token in _NO_DOUBLES or token[-1] in "'\"" for token in term)
    return adds and not others and (values > 1 or "double" in term)


class Source:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = [token for token in _TOKEN.finditer(text) if not token[0].startswith("//")]

    def fact_uses(self) -> FactUses:
        ids, whole, edits = set[str](), set[str](), list[tuple[int, str]]()
        for at in self._places("facts"):
            fact, after = self._member(at + 1)
            # After a dot, it can be a field of that name, or CEL's way to name the variable from any scope.
            if fact is None or self._at(at - 1) == ".":
                return FactUses(None, frozenset(), self._text)
            ids.add(fact)
            if key := self._key(at, after):
                edits += [(self._tokens[key[0]].start(), f" {NOTE_KEY}('{fact}', "), (self._tokens[key[1]].end(), ")")]
            else:
                whole.add(fact)
        noting = self._text
        for place, text in sorted(edits, key=lambda edit: edit[0], reverse=True):
            noting = noting[:place] + text + noting[place:]
        return FactUses(frozenset(ids), frozenset(whole), noting)

    def shell_arguments(self) -> frozenset[str]:
        """The names of the arguments or fields that it parses as shell lines. `NAME[]` is a list of lines."""
        names = set[str]()
        for at in self._places(*_SHELL_FUNCTIONS):
            if self._at(at + 1) == "(":
                for inner in range(at + 2, self._closing(at + 1)):
                    if self._at(inner).isidentifier() and self._at(inner - 1) != ".":
                        names.update(self._names_behind(inner))
        return frozenset(names)

    def fields(self) -> set[str]:
        """Each name that it reads as `.name` or `['name']`."""
        return {name for at in self._places(".", "[") if (name := self._member(at)[0])}

    def arguments(self) -> set[tuple[str, ...]]:
        """Each path that it reads, as in `args.order['id']`, or looks for, as in `'order' in args`."""
        found = set[tuple[str, ...]]()
        for at in (at for at in self._places("args") if self._at(at - 1) != "."):
            path, after = self._path(at + 1)
            sought = self._at(at - 1) == "in" and not path and self._at(after) not in (".", "[")
            found.add((name[2],) if sought and (name := _QUOTED_NAME.fullmatch(self._at(at - 2))) else path)
        return found - {()}

    def adds_amounts(self) -> bool:
        """Whether a `+` or `-` stands in a term with values of the call that may be doubles. It is a guess."""
        terms: list[list[str]] = [[]]
        for at, token in enumerate(self._tokens):
            if token[0] in (*_RELATIONS, ",", "?", ":", "&&", "||"):
                terms.append([])
            elif self._at(at - 1) != "[" and not (self._at(at - 1) == "." and self._at(at + 1) != "("):
                terms[-1].append(token[0])
        return any(map(_adds_amounts, terms))

    def _names_behind(self, at: int) -> list[str]:
        """The last name of a path such as `args.step.run`, or the list whose members a macro's variable takes."""
        path, after = self._path(at + 1)
        if path:
            return [f"{path[-1]}[]" if self._at(after) == "[" else path[-1]]
        macros = (n for n in self._places(self._at(at)) if (self._at(n - 1), self._at(n + 1)) == ("(", ","))
        return [self._at(n - 5 if self._at(n - 4) == "]" else n - 4).strip("'\"") + "[]" for n in macros]

    def _key(self, start: int, end: int) -> tuple[int, int] | None:
        """The first and last token of KEY, if the fact from `start` to `end` is in `FACT[KEY]` or `KEY in FACT`."""
        if self._at(end) == "[":
            return end + 1, self._closing(end) - 1
        if self._at(start - 1) != "in" or self._at(end) not in _AFTER_A_RELATION:
            return None
        at, depth = start - 2, 0
        while depth or self._at(at) not in (*_BEFORE_A_RELATION, *_RELATIONS):
            depth += (self._at(at) in _CLOSING) - (self._at(at) in _OPENING)
            at -= 1
        return None if self._at(at) in _RELATIONS else (at + 1, start - 2)

    def _path(self, at: int) -> tuple[tuple[str, ...], int]:
        """The names of the members that follow one another from here, and the place after them."""
        path, (name, after) = list[str](), self._member(at)
        while name:
            path.append(name)
            name, after = self._member(after)
        return tuple(path), after

    def _member(self, at: int) -> tuple[str | None, int]:
        """The name in a `.name` or `['name']` that starts here, and the place after it."""
        if self._at(at) == "." and self._at(at + 1).isidentifier() and self._at(at + 2) != "(":
            return self._at(at + 1), at + 2
        if (self._at(at), self._at(at + 2)) == ("[", "]") and (name := _QUOTED_NAME.fullmatch(self._at(at + 1))):
            return name[2], at + 3
        return None, at

    def _closing(self, opening: int) -> int:
        at, depth = opening, 1
        while depth:
            at += 1
            depth += (self._at(at) in _OPENING) - (self._at(at) in _CLOSING)
        return at

    def _places(self, *words: str) -> list[int]:
        return [at for at, token in enumerate(self._tokens) if token[0] in words]

    def _at(self, at: int) -> str:
        return self._tokens[at][0] if 0 <= at < len(self._tokens) else ""
