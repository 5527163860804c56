"""CEL expressions over a call, on the CEL project's own runtime."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from decimal import Decimal
from functools import cache
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_lists, ext_math, ext_strings

from spanseal.errors import BadInput
from spanseal.evidence.canonical import is_readable
from spanseal.policy import amounts
from spanseal.policy.allowlists import shell, urls
from spanseal.policy.allowlists.wrappers import Unreadable
from spanseal.policy.document import likely
from spanseal.policy.protocol import Call
from spanseal.policy.sources import NOTE_KEY, FactUses, Source
from spanseal.policy.vouching import NOTHING_VOUCHED, Vouched, links
from spanseal.protocol import paths

_VARIABLES = {
    "tool": cel.Type.STRING,
    "args": cel.Type.Map(cel.Type.STRING, cel.Type.DYN),
    "subject": cel.Type.STRING,
    "agent": cel.Type.STRING,
    "client": cel.Type.STRING,
    "server": cel.Type.STRING,
    "history": cel.Type.List(cel.Type.STRING),
    "marks": cel.Type.List(cel.Type.STRING),
    "claims": cel.Type.Map(cel.Type.STRING, cel.Type.DYN),
    "now": cel.Type.TIMESTAMP,
    "facts": cel.Type.Map(cel.Type.STRING, cel.Type.DYN),
    "result": cel.Type.DYN,
    "reviewer": cel.Type.Map(cel.Type.STRING, cel.Type.DYN),
}
# The variables of each kind of expression. `vouched` is a function, but reads the conversation as they do.
_ALL = frozenset({*_VARIABLES, "vouched"})
OF_A_RULE = _ALL - {"result", "reviewer"}
OF_A_FACT = OF_A_RULE - {"facts", "history", "marks", "vouched"} | {"result"}
OF_A_REVIEWER = OF_A_RULE - {"marks", "vouched"} | {"reviewer"}
_TEXT, _BOOL, _TEXTS = cel.Type.STRING, cel.Type.BOOL, cel.Type.List(cel.Type.STRING)
_LINE = [[_TEXT], [_TEXTS]]
_AMOUNT = [
    [kind, *places] for kind in (cel.Type.DOUBLE, cel.Type.INT, cel.Type.UINT) for places in ([], [cel.Type.INT])
]
PathQuestion = tuple[str, str, str]  # The arguments of `path_inside`.
_ELSEWHERE: ContextVar[tuple[Mapping[PathQuestion, bool | None], set[PathQuestion]] | None] = ContextVar(
    "spanseal_paths", default=None
)


@contextmanager
def on_another_disk(answers: Mapping[PathQuestion, bool | None] | None) -> Iterator[set[PathQuestion]]:
    """Unless `answers` is None, `path_inside` goes by them alone. It fails for other questions, and gathers them."""
    unanswered: set[PathQuestion] = set()
    token = _ELSEWHERE.set(None if answers is None else (answers, unanswered))
    try:
        yield unanswered
    finally:
        _ELSEWHERE.reset(token)


def path_inside(path: str, root: str, base: str = ".") -> bool:
    if (elsewhere := _ELSEWHERE.get()) is None:
        return paths.path_inside(path, root, base)
    answers, unanswered = elsewhere
    if (path, root, base) not in answers:
        unanswered.add((path, root, base))
    if (answer := answers.get((path, root, base))) is None:
        raise ValueError("The client gave no answer for this path.")
    return answer


_VOUCHED: ContextVar[Vouched] = ContextVar("spanseal_vouched", default=NOTHING_VOUCHED)


def vouched(value: object) -> bool:
    return _VOUCHED.get()(value)


_ANY_LIST, _ANY_MAP = cel.Type.List(cel.Type.DYN), cel.Type.Map(cel.Type.DYN, cel.Type.DYN)
_VOUCHABLE = [[kind] for kind in (_TEXT, cel.Type.INT, cel.Type.UINT, cel.Type.DOUBLE, cel.Type.NULL, _ANY_LIST)]
# function: (what its failure means, result, the parameters of each overload)
_FUNCTIONS: dict[Callable[..., Any], tuple[str, cel.Type, list[list[cel.Type]]]] = {
    path_inside: ("path unclear", _BOOL, [[_TEXT, _TEXT], [_TEXT, _TEXT, _TEXT]]),
    urls.url_host: ("URL unclear", _TEXT, [[_TEXT]]),
    urls.host_in: ("URL unclear", _BOOL, [[_TEXT, _TEXTS]]),
    shell.programs: ("line unclear", _TEXTS, _LINE),
    shell.variables: ("line unclear", _TEXTS, _LINE),
    shell.commands: ("line unclear", cel.Type.List(cel.Type.Map(_TEXT, cel.Type.DYN)), _LINE),
    links: ("condition failed", _TEXTS, [[_TEXT], [cel.Type.NULL], [_ANY_LIST], [_ANY_MAP]]),
    vouched: ("condition failed", _BOOL, _VOUCHABLE),
    amounts.cents: ("amount unclear", cel.Type.INT, _AMOUNT),
}
_COMMON_FUNCTIONS = ("startsWith", "endsWith", "contains", "matches", "size", "lowerAscii", "exists", "filter")
_STRAY = (
    " Look for a curly quote, a no-break space or another such character outside a string."
    " A field with a letter beyond ASCII needs brackets, as in `args['café']`."
)


class Unclear(str):
    """What a function could not read, such as "line unclear". For a shell line, `construct` says which part."""

    construct = "something that is not checked"


_UNCLEAR: ContextVar[Unclear | None] = ContextVar("spanseal_unclear", default=None)

FactKeys = set[tuple[str, str | int]]  # Each is a fact's id and a key.
_ASKED: ContextVar[FactKeys | None] = ContextVar("spanseal_fact_keys", default=None)


@contextmanager
def noting_keys() -> Iterator[FactKeys]:
    """Gathers the single keys that expressions look up in facts, whether or not they find them."""
    token = _ASKED.set(asked := FactKeys())
    try:
        yield asked
    finally:
        _ASKED.reset(token)


def _note_key(fact: str, key: object) -> object:
    found_as = int(key) if isinstance(key, float) and key.is_integer() else key  # As CEL compares numbers.
    if (asked := _ASKED.get()) is not None and isinstance(found_as, str | int) and not isinstance(found_as, bool):
        asked.add((fact, found_as))
    return key


_KEYS = (_TEXT, _BOOL, cel.Type.INT, cel.Type.UINT, cel.Type.DOUBLE)  # CEL refuses any other kind of key.
_NOTE_KEY = cel.FunctionDecl(
    NOTE_KEY, [cel.Overload(f"{NOTE_KEY}_{n}", kind, [_TEXT, kind], impl=_note_key) for n, kind in enumerate(_KEYS)]
)


class Unevaluable(Exception):
    """An expression gave no answer. CEL's own text can quote the call's values, so it is never kept."""

    def __init__(self, unclear: Unclear | None = None) -> None:
        self.unclear = unclear


@cache
def _environment(names: frozenset[str]) -> cel.Env:
    functions = {each: about for each, about in _FUNCTIONS.items() if each is not vouched or "vouched" in names}
    return cel.NewEnv(
        variables={name: kind for name, kind in _VARIABLES.items() if name in names},
        extensions=[ext_strings.ExtStrings(), ext_lists.ExtLists(), ext_math.ExtMath()],
        functions=[_NOTE_KEY, *(_declare(function, *signatures) for function, signatures in functions.items())],
    )


def _declare(
    function: Callable[..., Any], meaning: str, result: cel.Type, overloads: list[list[cel.Type]]
) -> cel.FunctionDecl:
    def noting(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            unclear = Unclear(meaning)
            if isinstance(error, Unreadable):
                unclear.construct = str(error)
            _UNCLEAR.set(unclear)  # The runtime hands back only the exception's text.
            raise

    name = function.__name__
    return cel.FunctionDecl(
        name, [cel.Overload(f"{name}_{n}", result, p, impl=noting) for n, p in enumerate(overloads)]
    )


class Bound(dict[str, Any]):
    """The variables of one call. The runtime converts each of them once, however many expressions read it."""

    vouched = NOTHING_VOUCHED
    _activation: cel.Activation | None = None

    @property
    def activation(self) -> cel.Activation:
        if self._activation is None:
            self._activation = _environment(_ALL).Activation(dict(self))
        return self._activation


def variables(call: Call, wanted: Iterable[str] = OF_A_RULE, **more: object) -> Bound:
    """A variable that is left out makes any expression that reads it fail."""
    bound = Bound()
    for name in wanted:
        if name == "vouched":
            bound.vouched = call.vouched
            continue
        value = more[name] if name in more else getattr(call, name)
        if type(value) is not dict:
            value = dict(value) if isinstance(value, Mapping) else list(value) if isinstance(value, tuple) else value
        if (value or name != "agent") and value is not None and is_readable(value):
            bound[name] = value
    return bound


class Expression:
    results: tuple[cel.Type, ...] = ()  # The types that it may give. Empty for any.

    def __init__(self, source: str, names: frozenset[str] = OF_A_RULE) -> None:
        """`names` are the variables that it may read. Raises `BadInput` with the cause."""
        self.source = source
        try:
            self._compiled = _environment(names).compile(source)
        except RuntimeError as error:
            stray = "unexpected character" in str(error) and not source.isascii()
            raise BadInput(_explain(str(error), names) + _STRAY * stray) from None
        if self.results and self._compiled.return_type() not in (*self.results, cel.Type.DYN):
            given = self._compiled.return_type().name().lower()
            raise BadInput(f"it gives a value of type {given}, not {self.results[0].name().lower()}.")
        self.reads = frozenset(name for name in names if name in source and not self._compiles(names - {name}))
        text = Source(source)
        self.shell_arguments = text.shell_arguments()
        self.facts, self.whole_facts, noting = (
            text.fact_uses() if "facts" in self.reads else FactUses(frozenset(), frozenset(), source)
        )
        try:
            self._noting = self._compiled if noting == source else _environment(names).compile(noting)
        except RuntimeError:  # A key of a kind that no map has, or an expression at CEL's limits.
            self._noting, self.whole_facts = self._compiled, self.facts or frozenset()

    def _compiles(self, names: frozenset[str]) -> bool:
        try:
            _environment(names).compile(self.source)
        except RuntimeError:
            return False
        return True

    def value(self, bound: Bound) -> Any:
        _UNCLEAR.set(None)
        if "vouched" in self.reads:
            _VOUCHED.set(bound.vouched)
        try:
            result = self._noting.eval(bound.activation)
        except RuntimeError as error:
            too_long = str(error).startswith("INTERNAL: Iteration budget exceeded")
            raise Unevaluable(Unclear("too many steps") if too_long else _UNCLEAR.get()) from None
        if result.type() == cel.Type.ERROR:
            raise Unevaluable(_UNCLEAR.get())
        return result.plain_value()

    def complaint(self, bound: Bound) -> str | None:
        """CEL's own words for a failure. They can quote values, so they are only for whoever typed those."""
        _VOUCHED.set(bound.vouched)
        try:
            result = self._compiled.eval(bound.activation)
        except RuntimeError as error:
            return _without_code(str(error))
        return _without_code(str(result.value())) if result.type() == cel.Type.ERROR else None


class Condition(Expression):
    results = (cel.Type.BOOL,)

    def holds(self, bound: Bound) -> bool:
        value = self.value(bound)
        if not isinstance(value, bool):
            raise Unevaluable
        return value


class Sum(Expression):
    results = (cel.Type.DOUBLE, cel.Type.INT, cel.Type.UINT)

    def amount(self, bound: Bound) -> Decimal:
        value = self.value(bound)
        if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
            raise Unevaluable
        return amounts.exact(value)


def _explain(complaint: str, names: frozenset[str]) -> str:
    if unknown := re.search(r"undeclared reference to '(\w+)", complaint):
        own = [name for name in _VARIABLES if name in names]
        known = [*own, *_COMMON_FUNCTIONS, *(function.__name__ for function in _FUNCTIONS)]
        if unknown[1] in ("marks", "vouched"):
            return f"`{unknown[1]}` can be used only in `rules` and `limits`, and not in a `reviewer_when`."
        hint = likely(unknown[1], known) or f" The variables are {', '.join(own)}."
        return f"unknown name `{unknown[1]}`.{hint}"
    return _without_code(complaint)


def _without_code(complaint: str) -> str:
    first_line = complaint.partition("\n")[0]
    return re.sub(r"^[A-Z_]+: (ERROR: <input>:-?\d+:-?\d+: )?| \[[A-Z_]+\]$", "", first_line) + "."
