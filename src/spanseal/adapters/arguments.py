"""Turns a model's raw arguments into the values that the tool will get, for frameworks that validate only later.

Each function raises `Unencodable` with a reason that the model can act on, and that quotes no value.
"""

import dataclasses
import json
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

from pydantic import BaseModel, RootModel, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from spanseal.client.proposal import UNMATCHED, Unvalidated, Validated
from spanseal.evidence.canonical import MAX_DEPTH_LEVELS, Json, Unencodable, encode

_KEPT_LEVELS = MAX_DEPTH_LEVELS + 8  # What is cut stays too deep, even if validation unwraps it a little.
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++|.', re.DOTALL)
_ALL_BUT_BRACKETS = re.compile(r'(?:"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++)++', re.DOTALL)


@dataclasses.dataclass
class Shape:
    """Of a model or a dataclass. `names` leads from each field's Python name to its name in the schema."""

    names: dict[str, str] = dataclasses.field(default_factory=dict)
    takes_extras: bool = False


UNLISTED = Shape()


class Unreadable(Mapping[str, Any]):
    """Stands in for arguments that could not be read. The gate records the call, and denies it with `reason`."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __iter__(self) -> Iterator[str]:
        raise Unencodable(self.reason)

    def __getitem__(self, name: str) -> Any:
        raise Unencodable(self.reason)

    def __len__(self) -> int:
        return 0


def parsed(text: str) -> Json:
    try:
        return as_object(json.loads(cut_short(text), object_pairs_hook=_without_duplicates))
    except Unencodable:
        raise
    except (TypeError, ValueError):
        raise Unencodable("The arguments are not valid JSON.") from None


def cut_short(arguments: Any) -> Any:
    """Arguments, as JSON text or parsed, with null for whatever lies far below the depth that the gate accepts."""
    if not isinstance(arguments, str):
        return _cut(arguments, _KEPT_LEVELS)
    if arguments.count("[") + arguments.count("{") <= _KEPT_LEVELS or _depth(arguments) <= _KEPT_LEVELS:
        return arguments
    kept, depth = [], 0
    for token in _TOKEN.findall(arguments):
        depth += (opens := token in ("[", "{"))
        if depth <= _KEPT_LEVELS:
            kept.append(token)
        elif opens and depth == _KEPT_LEVELS + 1:
            kept.append("null")
        depth -= token in ("]", "}")
    return "".join(kept)


def _depth(text: str) -> int:
    return max(accumulate(1 if bracket in "[{" else -1 for bracket in _ALL_BUT_BRACKETS.sub("", text)), default=0)


def _cut(value: Any, levels: int) -> Any:
    if type(value) is dict:
        return {key: _cut(item, levels - 1) for key, item in value.items()} if levels else None
    if type(value) is list:
        return [_cut(item, levels - 1) for item in value] if levels else None
    return value


def as_object(arguments: object) -> Json:
    if not isinstance(arguments, Mapping):
        raise Unencodable("The arguments are not a JSON object.")
    return dict(arguments)


def coerced(model: type[BaseModel], schema: Json, arguments: Json) -> Json:
    """The values after pydantic's validation, under the names that the model knows them by."""
    try:
        return Validated(as_object(unpacked(model.model_validate(arguments), partial(_foreseen, shapes_of(model)))))
    except ValidationError as error:
        raise misfit(schema, ((each["loc"], each["type"]) for each in error.errors())) from None


def conforming(schema: Json, arguments: Json) -> Json:
    """For a tool that validates out of our sight. Only what already has the declared types is safe from coercion."""
    from jsonschema import Draft202012Validator, validators  # type: ignore[import-untyped]
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    # A pattern has no bearing on types, and Python's dialect is not the schema's.
    checker = validators.extend(Draft202012Validator, {"pattern": lambda *_: ()})
    try:
        errors = list(checker(schema, registry=Registry()).iter_errors(arguments))  # This registry fetches nothing.
    except Unresolvable:
        raise Unencodable("The tool's schema has a $ref to a definition that it does not hold.") from None
    if errors:
        raise misfit(schema, ((each.path, each.validator) for each in errors))
    return Unvalidated(arguments)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> Json:
    members = dict(pairs)
    if len(members) != len(pairs):
        raise Unencodable("The arguments hold the same key twice.")
    return members


class Lenient(GenerateJsonSchema):
    """One field that has no schema does not keep the others from having names."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Json:
        return {}


@lru_cache(maxsize=1024)
def shapes_of(model: type[BaseModel]) -> dict[type, Shape]:
    """Watches pydantic write the schema. A name can come from the field, its class, or a class around that."""
    shapes: dict[type, Shape] = {}
    around: list[Shape | None] = [None]

    class Watched(Lenient):
        def generate_inner(self, schema: Any) -> Json:
            shape = None if schema["type"] == "typed-dict" else around[-1]
            if schema["type"] in ("model", "dataclass"):
                takes_extras = schema.get("config", {}).get("extra_fields_behavior") == "allow"
                shape = shapes.setdefault(schema["cls"], Shape(takes_extras=takes_extras))
            around.append(shape)
            try:
                return super().generate_inner(schema)
            finally:
                around.pop()

        def _get_alias_name(self, field: Any, name: str) -> str:
            alias, shape = super()._get_alias_name(field, name), around[-1]
            # A TypedDict's value is a plain dict, which does not show whose aliases apply.
            if alias != (shape.names.setdefault(name, alias) if shape else name):
                raise Unencodable(UNMATCHED)
            return alias

    model.model_json_schema(schema_generator=Watched)
    return shapes


def unpacked(value: Any, fields_of: Callable[[Any], Json], leaf: Callable[[Any], object] = lambda each: each) -> Any:
    """Not `model_dump`: a serializer can hide or alter what the tool reads from the instance."""
    kind = type(value)
    if value is None or issubclass(kind, str | int | float):
        return value
    if issubclass(kind, RootModel):
        return unpacked(value.root, fields_of, leaf)
    if issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind):
        value = fields_of(value)
    elif issubclass(kind, set | frozenset):
        return sorted((unpacked(item, fields_of, leaf) for item in value), key=encode)
    elif issubclass(kind, list | tuple | deque):
        return [unpacked(item, fields_of, leaf) for item in value]
    elif not issubclass(kind, Mapping):
        return leaf(value)
    return {key: unpacked(item, fields_of, leaf) for key, item in value.items()}


def members(value: Any, shape: Shape, without: Collection[str] = ()) -> Json:
    """The fields of a model or a dataclass, under their names in the schema."""
    if isinstance(value, BaseModel):
        fields, extras = set(type(value).model_fields), value.model_extra or {}
    else:
        fields = {field.name for field in dataclasses.fields(value)}
        attributes = getattr(value, "__dict__", {}) if shape.takes_extras else {}
        extras = {name: item for name, item in attributes.items() if name not in fields}
    names = {name: shape.names.get(name, name) for name in sorted(fields)}
    # Two values under one name, or an `InitVar`, which leaves no value to read.
    taken = set(names.values())
    if len(taken) < len(fields) or extras.keys() & (taken | fields) or not shape.names.keys() <= fields:
        raise Unencodable(UNMATCHED)
    return extras | {alias: getattr(value, name) for name, alias in names.items() if name not in without}


def _foreseen(shapes: dict[type, Shape], value: Any) -> Json:
    """A factory makes another value when the tool validates, so no rule may rely on this one."""
    declared = type(value).model_fields if isinstance(value, BaseModel) else {}
    made = {name for name, field in declared.items() if field.default_factory and name not in value.model_fields_set}
    return members(value, next((shapes[kind] for kind in type(value).__mro__ if kind in shapes), UNLISTED), made)


def misfit(schema: Json, errors: Iterable[tuple[Iterable[object], object]]) -> Unencodable:
    """Names declared parameters only: any other key is the model's own text."""
    declared = schema.get("properties", {})
    found = ((next(iter(path), None), kind) for path, kind in errors)
    problems = sorted({f"{name} ({kind})" if name in declared else str(kind) for name, kind in found})
    named = f": {', '.join(problems)}" if problems else ""
    return Unencodable(f"The arguments do not fit the tool's parameters{named}.")
