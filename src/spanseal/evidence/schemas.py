"""The schema of a tool's parameters: what a part of it stands for, and when two count as one."""

import hashlib
from typing import Any

from spanseal.evidence.canonical import Json, encode


def settled(schema: Json) -> Json:
    """Without what a model's client changes in place: OpenAI's Responses client closes a schema as it sends it."""
    return {key: value for key, value in schema.items() if key != "additionalProperties" or type(value) is not bool}


def schema_digest(schema: Json) -> str:
    """`required` and `enum` are sets, whose order can differ from one process to the next."""
    return hashlib.sha256(encode(_unordered(settled(schema)))).hexdigest()


def _unordered(schema: object) -> object:
    if isinstance(schema, dict):
        return {key: _unordered(item) for key, item in schema.items()}
    return sorted(map(_unordered, schema), key=encode) if isinstance(schema, list) else schema


def resolved(schema: Any, root: Json) -> Json:
    """Looks through `Optional` and a local `$ref`. Of a wider union, nobody can say which choice applies."""
    if isinstance(schema, dict) and isinstance(choices := schema.get("anyOf"), list):
        choices = [choice for choice in choices if choice != {"type": "null"}]
        schema = choices[0] if len(choices) == 1 else None
    return referred(schema, root)


def referred(schema: Any, root: Json) -> Json:
    """The schema itself, or the one that its local `$ref` names."""
    if isinstance(schema, dict) and isinstance(reference := schema.get("$ref"), str):
        schema = root
        for part in reference.split("/")[1:]:
            schema = schema.get(part) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}
