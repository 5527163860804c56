"""When two schemas of a tool's parameters count as one."""

import hashlib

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
