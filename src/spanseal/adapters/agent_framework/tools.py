"""A `FunctionTool` and its arguments, as the gate needs to see them."""

import inspect
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from agent_framework import FunctionInvocationContext, FunctionTool
from pydantic import ValidationError

from spanseal.adapters.agent_framework import internals
from spanseal.adapters.agent_framework.internals import MCPTool
from spanseal.adapters.aliases import Aliases
from spanseal.adapters.arguments import Unreadable, misfit
from spanseal.client.proposal import Tool, Unvalidated
from spanseal.evidence.canonical import Json, Unencodable, plain


class Arguments(NamedTuple):
    """What the tool will get. If there is a `flaw`, it will get nothing, and `values` are as they were given."""

    values: Mapping[str, Any]
    flaw: str | None = None


class _Inspected(NamedTuple):
    defaults: Json
    aliases: Aliases | None
    server: "weakref.ref[MCPTool] | None"  # The function's own closure keeps it alive.
    remote_name: str | None


# Looking into a function is slow, and its answer does not change.
_INSPECTED: weakref.WeakKeyDictionary[FunctionTool, _Inspected] = weakref.WeakKeyDictionary()


def describe(function: FunctionTool) -> Tool:
    found = _inspect(function)
    server = found.server and found.server()
    name = server.name if isinstance(server, MCPTool) else None
    extras = internals.mcp_extras(server, found.remote_name) if server and found.remote_name else None
    return Tool(function.name, function.description, function.parameters(), name, found.defaults, extras, function.func)


def effective_arguments(
    function: FunctionTool, given: object, runtime: Mapping[str, Any], context: FunctionInvocationContext | None
) -> Arguments:
    """An MCP server also gets those of the run's keyword arguments that it declares."""
    found = _inspect(function)
    try:
        values = internals.validated(function, given, context)
    except Exception as error:  # Its text quotes the arguments.
        problems = error.__cause__.errors() if isinstance(error.__cause__, ValidationError) else ()
        flaw = str(misfit(function.parameters(), ((each["loc"], each["type"]) for each in problems)))
        return Arguments(given if isinstance(given, Mapping) else Unreadable(flaw), flaw)
    if found.remote_name and (server := found.server and found.server()):
        values = Unvalidated(internals.mcp_arguments(server, found.remote_name, {**runtime, **values}))
    return Arguments(found.aliases.applied(values) if found.aliases else values)


def _inspect(function: FunctionTool) -> _Inspected:
    if (found := _INSPECTED.get(function)) is None:
        server, remote_name = internals.mcp_origin(function) or (None, None)
        aliases = Aliases.of(function.input_model, function.parameters())
        defaults = _signature_defaults(function, aliases)
        found = _Inspected(defaults, aliases, weakref.ref(server) if server else None, remote_name)
        _INSPECTED[function] = found
    return found


def _signature_defaults(function: FunctionTool, aliases: Aliases | None) -> Json:
    """The defaults that Python will apply. The schema's can differ."""
    defaults, model = {}, function.input_model
    declared = model.model_fields if model else function.parameters().get("properties", {})
    with suppress(TypeError, ValueError):  # A callable need not have a signature.
        for name, parameter in inspect.signature(function.func).parameters.items():  # type: ignore[arg-type]
            if name in declared and parameter.default is not parameter.empty:
                with suppress(Unencodable):
                    defaults[name] = plain(parameter.default)
    return aliases.applied(defaults) if aliases else defaults
