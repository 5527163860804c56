"""A rule names an argument as the model is told to. The framework hands it on under its Python name."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from spanseal.evidence.canonical import Json
from spanseal.evidence.schemas import referred


class Aliases:
    """Follows a value through two schemas of one model, which differ only in the names of its fields."""

    def __init__(self, by_name: Json, by_alias: Json) -> None:
        self._by_name = by_name
        self._by_alias = by_alias

    @classmethod
    def of(cls, model: type[BaseModel] | None, schema: Json) -> "Aliases | None":
        if model is None or ("$defs" not in schema and list(model.model_fields) == list(schema.get("properties", ()))):
            return None
        by_name, by_alias = model.model_json_schema(by_alias=False), model.model_json_schema()
        return None if by_name == by_alias else cls(by_name, by_alias)

    def applied(self, arguments: Json) -> Json:
        renamed: Json = self._rename(arguments, self._by_name, self._by_alias)
        return renamed

    def _rename(self, value: Any, by_name: object, by_alias: object) -> Any:
        for named, aliased in self._choices(by_name, by_alias):
            if isinstance(value, list | tuple) and named.get("type") == "array":
                return [self._rename(item, _item(named, n), _item(aliased, n)) for n, item in enumerate(value)]
            if isinstance(value, dict) and _fits(value, named):
                aliases = dict(zip(named.get("properties", ()), aliased.get("properties", ()), strict=True))
                members = ((key, aliases.get(key, key), item) for key, item in value.items())
                return {
                    alias: self._rename(item, _member(named, key), _member(aliased, alias))
                    for key, alias, item in members
                }
        return value

    def _choices(self, by_name: object, by_alias: object) -> Iterator[tuple[Json, Json]]:
        named, aliased = referred(by_name, self._by_name), referred(by_alias, self._by_alias)
        yield named, aliased
        for union in ("anyOf", "oneOf"):
            for choice in zip(named.get(union, ()), aliased.get(union, ()), strict=True):
                yield from self._choices(*choice)


def _fits(value: Json, schema: Json) -> bool:
    declared = schema.get("properties", {})
    return schema.get("type") == "object" and (schema.get("additionalProperties") or value.keys() <= declared.keys())


def _member(schema: Json, name: object) -> object:
    return schema.get("properties", {}).get(name) or schema.get("additionalProperties")


def _item(schema: Json, position: int) -> object:
    fixed = schema.get("prefixItems", ())
    return fixed[position] if position < len(fixed) else schema.get("items")
