"""CEL expressions over a call, on the CEL project's own runtime."""

import math
import re
from collections.abc import Callable
from contextvars import ContextVar
from decimal import Decimal
from functools import cache
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_lists, ext_math, ext_strings

from spanseal.errors import BadInput
from spanseal.policy.allowlists import paths, shell, urls
from spanseal.policy.allowlists.wrappers import Unreadable
from spanseal.policy.document import likely
from spanseal.policy.protocol import Call

_VARIABLES = {
    "tool": cel.Type.STRING,
    "args": cel.Type.Map(cel.Type.STRING, cel.Type.DYN),
    "subject": cel.Type.STRING,
    "agent": cel.Type.STRING,
    "history": cel.Type.List(cel.Type.STRING),
}
_TEXT, _BOOL, _TEXTS = cel.Type.STRING, cel.Type.BOOL, cel.Type.List(cel.Type.STRING)
# function: (what its failure means, result, the parameters of each overload)
_FUNCTIONS: dict[Callable[..., Any], tuple[str, cel.Type, list[list[cel.Type]]]] = {
    paths.path_inside: ("path unclear", _BOOL, [[_TEXT, _TEXT], [_TEXT, _TEXT, _TEXT]]),
    urls.url_host: ("URL unclear", _TEXT, [[_TEXT]]),
    urls.host_in: ("URL unclear", _BOOL, [[_TEXT, _TEXTS]]),
    shell.programs: ("line unclear", _TEXTS, [[_TEXT]]),
    shell.commands: ("line unclear", cel.Type.List(cel.Type.Map(_TEXT, cel.Type.DYN)), [[_TEXT]]),
}
_COMMON_FUNCTIONS = ("startsWith", "endsWith", "contains", "matches", "size", "lowerAscii", "exists", "filter")
_UNSAFE_TEXT = re.compile("[\0\ud800-\udfff]")


class Unclear(str):
    """What a function could not read, such as "line unclear". For a shell line, `construct` says which part."""

    construct = "something that is not checked"


_UNCLEAR: ContextVar[Unclear | None] = ContextVar("spanseal_unclear", default=None)


class Unevaluable(Exception):
    """An expression gave no answer. CEL's own text can quote the call's values, so it is never kept."""

    def __init__(self, unclear: Unclear | None = None) -> None:
        self.unclear = unclear


@cache
def _environment(without: str | None = None) -> cel.Env:
    return cel.NewEnv(
        variables={name: kind for name, kind in _VARIABLES.items() if name != without},
        extensions=[ext_strings.ExtStrings(), ext_lists.ExtLists(), ext_math.ExtMath()],
        functions=[_declare(function, *signatures) for function, signatures in _FUNCTIONS.items()],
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
    return cel.FunctionDecl(name, [cel.Overload(f"{name}_{len(p)}", result, p, impl=noting) for p in overloads])


def variables(call: Call) -> dict[str, Any]:
    """A variable that is left out makes any expression that reads it fail."""
    bound = {
        "tool": call.tool,
        "args": dict(call.args),
        "subject": call.subject,
        "agent": call.agent,
        "history": list(call.history),
    }
    return {name: value for name, value in bound.items() if value is not None and _is_readable(value)}


def _is_readable(value: object) -> bool:
    """False where CEL would give a wrong answer rather than an error.

    The runtime cuts text short at a NUL, so a rule would judge less than the tool gets. NaN makes every
    comparison false, so it would slip past a deny rule.
    """
    if isinstance(value, str):
        return not _UNSAFE_TEXT.search(value)
    if isinstance(value, dict):
        return all(map(_is_readable, value)) and all(map(_is_readable, value.values()))
    if isinstance(value, list):
        return all(map(_is_readable, value))
    if isinstance(value, float):
        return math.isfinite(value)
    return 0 not in value if isinstance(value, bytes) else not isinstance(value, Decimal)


class Expression:
    def __init__(self, source: str, *results: cel.Type) -> None:
        """Raises `BadInput` with the cause."""
        self.source = source
        try:
            self._compiled = _environment().compile(source)
        except RuntimeError as error:
            raise BadInput(_explain(str(error))) from None
        if self._compiled.return_type() not in (*results, cel.Type.DYN):
            given = self._compiled.return_type().name().lower()
            raise BadInput(f"it gives a value of type {given}, not {results[0].name().lower()}.")

    def reads(self, variable: str) -> bool:
        if variable not in self.source:
            return False
        try:
            _environment(without=variable).compile(self.source)
        except RuntimeError:
            return True
        return False

    def _evaluate(self, bound: dict[str, Any]) -> object:
        _UNCLEAR.set(None)
        try:
            result = self._compiled.eval(data=bound)
        except RuntimeError:
            raise Unevaluable(_UNCLEAR.get()) from None
        if result.type() == cel.Type.ERROR:
            raise Unevaluable(_UNCLEAR.get())
        return result.value()


class Condition(Expression):
    def __init__(self, source: str) -> None:
        super().__init__(source, cel.Type.BOOL)

    def holds(self, bound: dict[str, Any]) -> bool:
        value = self._evaluate(bound)
        if not isinstance(value, bool):
            raise Unevaluable
        return value


class Sum(Expression):
    def __init__(self, source: str) -> None:
        super().__init__(source, cel.Type.DOUBLE, cel.Type.INT, cel.Type.UINT)

    def amount(self, bound: dict[str, Any]) -> Decimal:
        value = self._evaluate(bound)
        if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
            raise Unevaluable
        # A double keeps 15 decimal digits. Rounding to them gives back the 0.1 that was meant.
        return Decimal(f"{value:.15g}") if isinstance(value, float) else Decimal(value)


def _explain(complaint: str) -> str:
    if unknown := re.search(r"undeclared reference to '(\w+)", complaint):
        known = [*_VARIABLES, *_COMMON_FUNCTIONS, *(function.__name__ for function in _FUNCTIONS)]
        hint = likely(unknown[1], known) or f" The variables are {', '.join(_VARIABLES)}."
        return f"unknown name `{unknown[1]}`.{hint}"
    first_line = complaint.partition("\n")[0]
    return re.sub(r"^[A-Z_]+: (ERROR: <input>:-?\d+:-?\d+: )?| \[[A-Z_]+\]$", "", first_line) + "."
