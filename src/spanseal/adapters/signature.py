"""Reads a Python call's arguments as a rule sees them: by the names that a model is told."""

import inspect
import sys
import typing
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, create_model
from pydantic.fields import FieldInfo

from spanseal.adapters.aliases import Aliases
from spanseal.adapters.arguments import UNLISTED, Lenient, Shape, Unreadable, members, shapes_of, unpacked
from spanseal.client.proposal import Tool
from spanseal.errors import BadInput
from spanseal.evidence.canonical import Json, Unencodable, plain
from spanseal.evidence.names import checked_name

_FIELD = "spanseal_value"
_UNNAMED = (inspect.Parameter.empty, Any, str, int, float, bool)  # Annotations that name nothing.


class Signature:
    """What `guard` knows of a function."""

    def __init__(self, function: Callable[..., Any], name: str | None, exclude: Collection[str]) -> None:
        if not inspect.isroutine(function) or isinstance(function, staticmethod | classmethod):
            raise BadInput("guard takes a function. Put it directly above the `def`, below any tool decorator.")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise BadInput("A generator runs after its call has returned. Use `bridge.authorize` inside it.")
        self._function = function
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters
        if isinstance(exclude, str):
            raise BadInput(f'exclude is a list of parameters. Write exclude=["{exclude}"].')
        if unknown := sorted(set(exclude) - parameters.keys()):
            raise BadInput(f"exclude: {function.__name__} has {', '.join(parameters)}, and has no {unknown[0]}.")
        excluded = {*exclude, *({"self", "cls"} & set(list(parameters)[:1]))}
        self._judged = {key: parameter for key, parameter in parameters.items() if key not in excluded}
        name = function.__name__ if name is None else checked_name("name", name)
        schema = {"type": "object", "properties": {key: {} for key in self._judged}}
        self.tool = Tool(name, inspect.getdoc(function) or "", schema)

    def arguments(self, positional: tuple[Any, ...], named: Mapping[str, Any]) -> Mapping[str, Any]:
        """Raises `TypeError`, as the function would."""
        bound = self._signature.bind(*positional, **named)
        bound.apply_defaults()
        arguments: Json = {}
        for key, naming in self._namings.items():
            try:
                value = naming.read(bound.arguments[key])
            except Exception as error:
                advice = f'If a library passes it, and not the model, give guard exclude=["{key}"].'
                return Unreadable(f"The parameter {key} cannot be read. {_cause(error)} {advice}")
            is_spread = self._judged[key].kind is inspect.Parameter.VAR_KEYWORD
            # Frameworks differ on whether the model is told a parameter's own alias, so a rule can use either name.
            more = value if is_spread else dict.fromkeys((key, naming.alias or key), value)
            if not arguments.keys().isdisjoint(more):
                raise TypeError(f"{self.tool.name}() got a keyword with the name of a positional parameter.")
            arguments |= more
        return arguments

    @cached_property
    def _namings(self) -> dict[str, "_Naming"]:
        """Made at the first call, when the classes that annotations name have been defined."""
        module = sys.modules.get(self._function.__module__)
        names = getattr(inspect.unwrap(self._function), "__globals__", vars(module) if module else {})
        return {key: _naming_of_parameter(parameter, names) for key, parameter in self._judged.items()}


def declared(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """For `authorize`, whose keys can be the model's own text, and so stay out of a reason."""
    try:
        return {key: _BY_CLASS.read(value) for key, value in arguments.items()}
    except Exception as error:
        return Unreadable(_cause(error))


def _cause(error: Exception) -> str:
    """Only our own errors are known to quote no value."""
    if isinstance(error, RecursionError):
        return "The value is nested too deep."
    return str(error) if isinstance(error, Unencodable) else f"Reading it raised {type(error).__name__}."


class _Naming(NamedTuple):
    """How the values of one type are named. A class that it does not list is named by its own schema."""

    shapes: Mapping[type, Shape]
    alias: str | None = None  # The parameter's own.
    by_schema: Aliases | None = None  # Where a TypedDict has aliases, which its value does not show.

    def read(self, value: object) -> Any:
        read = unpacked(value, self._members, plain)
        return self.by_schema.applied({_FIELD: read}).popitem()[1] if self.by_schema else read

    def _members(self, value: object) -> Any:
        kind: type = type(value)
        if self.by_schema or kind in self.shapes:
            return members(value, self.shapes.get(kind, UNLISTED))
        return _naming_of_class(kind).read(value)


_BY_CLASS = _Naming({})


def _naming_of_parameter(parameter: inspect.Parameter, names: Json) -> _Naming:
    annotation, field = parameter.annotation, parameter.default if isinstance(parameter.default, FieldInfo) else ...
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return _BY_CLASS
    if field is ... and any(annotation is each for each in _UNNAMED):
        return _BY_CLASS
    try:
        holder = SimpleNamespace(__annotations__={_FIELD: Any if annotation is parameter.empty else annotation})
        return _naming(typing.get_type_hints(holder, names, include_extras=True)[_FIELD], field)
    except Exception:  # No framework can have made a schema of it either.
        return _BY_CLASS


@lru_cache(maxsize=1024)
def _naming_of_class(kind: type) -> _Naming:
    with suppress(Exception):  # As above.
        naming = _naming(kind)
        return naming._replace(shapes={kind: UNLISTED, **naming.shapes})
    return _Naming({kind: UNLISTED})


def _naming(annotation: object, field: object = ...) -> _Naming:
    fields: Json = {_FIELD: (annotation, field)}
    model: type[BaseModel] = create_model("Value", __config__=ConfigDict(arbitrary_types_allowed=True), **fields)
    (alias,) = (by_alias := model.model_json_schema(schema_generator=Lenient))["properties"]
    alias = None if alias == _FIELD else alias
    try:
        return _Naming(shapes_of(model), alias)
    except Unencodable:
        return _Naming({}, alias, Aliases(model.model_json_schema(by_alias=False, schema_generator=Lenient), by_alias))
