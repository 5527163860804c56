"""Fills in a tool's declared defaults, so that a rule sees the values that the tool will use."""

from collections.abc import Mapping
from typing import Any

from spanseal.evidence.canonical import Json, plain
from spanseal.gate.case import Tool


def with_defaults(tool: Tool, arguments: Mapping[str, Any]) -> Json:
    """A plain copy of `arguments`. Raises `Unencodable`."""
    filled: Json = plain(tool.defaults | dict(arguments))
    _fill(filled, tool.schema, tool.schema)
    return filled


def _fill(value: object, schema: Any, root: Json) -> None:
    schema = _resolve(schema, root)
    if isinstance(value, list):
        for item in value:
            if isinstance(item, dict | list):
                _fill(item, schema.get("items"), root)
    elif isinstance(value, dict) and isinstance(properties := schema.get("properties"), dict):
        for name, declared in properties.items():
            if isinstance(value.get(name), dict | list):
                _fill(value[name], declared, root)
            elif name not in value and isinstance(declared, dict) and "default" in declared:
                value[name] = plain(declared["default"])


def _resolve(schema: Any, root: Json) -> Json:
    """Looks through `Optional` and a local `$ref`. Of a wider union, nobody can say whose defaults apply."""
    if isinstance(schema, dict) and isinstance(choices := schema.get("anyOf"), list):
        choices = [choice for choice in choices if choice != {"type": "null"}]
        schema = choices[0] if len(choices) == 1 else None
    if isinstance(schema, dict) and isinstance(reference := schema.get("$ref"), str):
        schema = root
        for part in reference.split("/")[1:]:
            schema = schema.get(part) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}
