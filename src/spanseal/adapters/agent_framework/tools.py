"""A `FunctionTool` and its arguments, as the gate needs to see them."""

import inspect
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from agent_framework import FunctionTool
from pydantic import BaseModel, ValidationError

from spanseal.adapters.agent_framework import internals
from spanseal.adapters.agent_framework.internals import MCPTool
from spanseal.evidence.canonical import Json, Unencodable, plain
from spanseal.gate.case import Tool

# Looking into a function is slow, and its answer does not change.
_INSPECTED: weakref.WeakKeyDictionary[FunctionTool, tuple[Json, "tuple[weakref.ref[MCPTool], str] | None"]]
_INSPECTED = weakref.WeakKeyDictionary()


def describe(function: FunctionTool) -> Tool:
    defaults, origin = _inspect(function)
    server = origin[0].name if origin else None
    return Tool(function.name, function.description, function.parameters(), server, defaults)


def effective_arguments(function: FunctionTool, arguments: object, runtime: Mapping[str, Any]) -> Mapping[str, Any]:
    """What the tool will get. An MCP server also gets those of the run's keyword arguments that it declares."""
    given: Any = arguments.model_dump(exclude_unset=True) if isinstance(arguments, BaseModel) else arguments or {}
    _, origin = _inspect(function)
    return internals.mcp_arguments(*origin, {**runtime, **given}) if origin else given


def validated(function: FunctionTool, raw: Mapping[str, Any]) -> Mapping[str, Any]:
    """A model's arguments as function middleware will later be handed them."""
    if function.input_model is not None:
        with suppress(ValidationError, TypeError):
            return function.input_model.model_validate(dict(raw)).model_dump(exclude_unset=True)
    return raw


def _inspect(function: FunctionTool) -> tuple[Json, tuple[MCPTool, str] | None]:
    if function not in _INSPECTED:
        found = internals.mcp_origin(function)
        _INSPECTED[function] = (_signature_defaults(function), (weakref.ref(found[0]), found[1]) if found else None)
    defaults, origin = _INSPECTED[function]
    server = origin[0]() if origin else None  # The function's own closure keeps it alive.
    return defaults, (server, origin[1]) if server and origin else None


def _signature_defaults(function: FunctionTool) -> Json:
    """The defaults that Python will apply. The schema's can differ: there a Decimal is a string."""
    defaults, declared = {}, function.parameters().get("properties", {})
    with suppress(TypeError, ValueError):  # A callable need not have a signature.
        for name, parameter in inspect.signature(function.func).parameters.items():  # type: ignore[arg-type]
            if name in declared and parameter.default is not parameter.empty:
                with suppress(Unencodable):
                    defaults[name] = plain(parameter.default)
    return defaults
