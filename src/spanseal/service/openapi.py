"""The service's OpenAPI document, made from the very types that it reads and writes."""

import inspect
from functools import cache
from importlib.metadata import version
from typing import Any

import msgspec

from spanseal.evidence.canonical import Json
from spanseal.protocol import messages, wire
from spanseal.service.bounds import FOR_HOSTS

_FAILURES = {
    "400": "The message is malformed, or names what the client may not.",
    "401": "The credential is not accepted.",
    "403": "The request is refused, or needs another role.",
    "409": "The decision's record does not allow it.",
    "413": "The body is too large, or has no Content-Length.",
    "422": "The policy failed.",
    "429": "The client is at one of its bounds.",
    "500": "The gate failed. A call that it was asked about must not run.",
    "503": "The ledger is away. The request can be sent again.",
}
_TEXT = {"type": "string"}
_JWK_MEMBERS = ("kty", "crv", "x", "kid", "alg", "use")
_VALUE = {"description": "Any JSON value. Give a key that starts with `$` one more `$`."}


@cache
def document() -> Json:
    kinds = list(wire.REQUESTS.values())
    types = [wire.AnyRecord, messages.Outline, wire.Failure, *kinds, *map(wire.answer_type, kinds)]
    (record, outline, failure, *rest), components = msgspec.json.schema_components(
        types, schema_hook=lambda _: _VALUE, ref_template="#/components/schemas/{name}"
    )
    paths = _public_paths(failure)
    for kind, answer in zip(kinds, rest[len(kinds) :], strict=True):
        request = components[kind.__name__]  # Its path says what it is, so unlike a record it needs no `type`.
        request = request | {"required": [name for name in request["required"] if name != "type"]}
        records = {"type": "array", "items": record, "maxItems": wire.MAX_RECORDS}
        answered = _content(_object({"answer": answer, "outline": outline}, "answer", "outline"))
        operation = {
            "operationId": kind.__name__,
            "description": inspect.cleandoc(kind.__doc__ or "") + (" It is for the role `host`." * (kind in FOR_HOSTS)),
            "requestBody": {"required": True} | _content(_object({"request": request, "records": records}, "request")),
            "responses": {"200": {"description": "The answer."} | answered}
            | {status: {"description": text} | _content(failure) for status, text in _FAILURES.items()},
        }
        paths[wire.path_of(kind)] = {"post": operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "spanseal gate", "version": version("spanseal"), "description": messages.__doc__},
        "servers": [{"url": "."}],  # Beside this document, under whatever path a proxy gives it.
        "security": [{"credential": []}],
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"credential": {"type": "http", "scheme": "bearer"}}},
    }


def _public_paths(failure: Json) -> Json:
    def get(name: str, about: str, answer: Json, **others: Json) -> Json:
        responses = {"200": {"description": about} | _content(answer), **others}
        return {"get": {"operationId": name, "security": [], "responses": responses}}

    health = _object({"ok": {"type": "boolean"}}, "ok")
    is_down = {"description": "The ledger takes no write, or the gate is stopping."} | _content(health)
    key = _object(dict.fromkeys(_JWK_MEMBERS, _TEXT), *_JWK_MEMBERS)
    jwks = _object({"keys": {"type": "array", "items": key}}, "keys")
    has_no_key = {"description": "The gate lacks the key, or its ledger is away."} | _content(failure)
    return {
        "/healthz": get("GetHealth", "The gate can authorize calls.", health, **{"503": is_down}),
        "/.well-known/jwks.json": get("GetJwks", "The key that checks warrants.", jwks, **{"503": has_no_key}),
        "/openapi.json": get("GetOpenApi", "This document.", {"type": "object"}),
    }


def _object(properties: Json, *required: str) -> Json:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def _content(schema: Any) -> Json:
    return {"content": {"application/json": {"schema": schema}}}
