"""Turns a model's raw arguments into the values that the tool will get, for frameworks that validate only later.

Each function raises `Unencodable` with a reason that the model can act on, and that quotes no value.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel, RootModel, ValidationError

from spanseal.evidence.canonical import Json, Unencodable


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
        return as_object(json.loads(text, object_pairs_hook=_without_duplicates))
    except Unencodable:
        raise
    except (TypeError, ValueError):
        raise Unencodable("The arguments are not valid JSON.") from None


def as_object(arguments: object) -> Json:
    if not isinstance(arguments, Mapping):
        raise Unencodable("The arguments are not a JSON object.")
    return dict(arguments)


def coerced(model: type[BaseModel], schema: Json, arguments: Json) -> Json:
    """The values after pydantic's validation, under the names that the model knows them by."""
    try:
        return as_object(_values(model.model_validate(arguments)))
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
    return arguments


def _without_duplicates(pairs: list[tuple[str, Any]]) -> Json:
    members = dict(pairs)
    if len(members) != len(pairs):
        raise Unencodable("The arguments hold the same key twice.")
    return members


def _values(value: object) -> object:
    """Not `model_dump`: a serializer can hide or alter what the tool reads from the instance."""
    if isinstance(value, RootModel):
        return _values(value.root)
    if isinstance(value, BaseModel):
        members = dict(value.model_extra or {})
        for name, field in type(value).model_fields.items():
            # A factory makes another value when the tool validates, so no rule may rely on this one.
            if name in value.model_fields_set or field.default_factory is None:
                alias = field.validation_alias
                members[alias if isinstance(alias, str) else name] = getattr(value, name)
        value = members
    if isinstance(value, dict):
        return {key: _values(item) for key, item in value.items()}
    return [_values(item) for item in value] if isinstance(value, list | tuple) else value


def misfit(schema: Json, errors: Iterable[tuple[Iterable[object], object]]) -> Unencodable:
    """Names declared parameters only: any other key is the model's own text."""
    declared = schema.get("properties", {})
    found = ((next(iter(path), None), kind) for path, kind in errors)
    problems = sorted({f"{name} ({kind})" if name in declared else str(kind) for name, kind in found})
    named = f": {', '.join(problems)}" if problems else ""
    return Unencodable(f"The arguments do not fit the tool's parameters{named}.")
