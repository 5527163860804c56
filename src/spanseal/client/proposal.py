"""What an adapter hands the client: a tool, and its arguments with the declared defaults that the tool will use."""

import json
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal

from msgspec import Struct

from spanseal.evidence.canonical import Json, Unencodable, Value, encode, plain, rough_size
from spanseal.evidence.schemas import resolved
from spanseal.protocol.messages import Definition

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
UNMATCHED = "The values that the tool would get cannot be matched to the names in its schema."


class Tool(Struct, frozen=True, dict=True):
    """A tool as the model is told of it. `server` names its MCP server, and is None for a local tool."""

    name: str
    description: str = ""
    schema: Json = {}
    server: str | None = None
    defaults: Json = {}  # These win over the schema's.
    # What else its MCP server says of it: `title`, `annotations` and `outputSchema`. None if that cannot be seen.
    extras: Json | None = None
    function: object = None  # The Python function behind it, if that is known.

    @cached_property
    def definition(self) -> Definition:
        extras = None if self.extras is None else Value(self.extras)
        return Definition(
            name=self.name, description=self.description, schema=Value(self.schema), server=self.server, extras=extras
        )

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"


class Proposal(Struct, frozen=True):
    """One call. `protocol.messages.Authorize` explains the fields that it shares."""

    tool: Tool
    arguments: Mapping[str, Any]
    flaw: str | None = None
    always_ask: bool = False
    occurrence_id: str | None = None
    resumed: bool = False
    call_id: str | None = None
    approved_by_application: bool = False
    decision_id: str | None = None
    wait_seconds: float | None = None
    defer: bool = False
    labels: tuple[Any, ...] = ()
    blocked_by: Literal["fides"] | None = None
    parse_result: Callable[[str], object] = json.loads  # Undoes the framework's turning a result into text.

    def __repr__(self) -> str:
        return f"Proposal({self.tool.name!r})"


class Waiting(Struct, frozen=True):
    """The call needs a person's approval first."""

    decision_id: str
    unvouched: tuple[str, ...] = ()


class Validated(Json):
    """The very values that the tool gets. Where the schema has a default and they have none, it is not the truth."""


class Unvalidated(Json):
    """Arguments for a tool that validates out of our sight, and may know a parameter by a second name."""


def with_defaults(tool: Tool, arguments: Mapping[str, Any]) -> Json:
    """A plain copy of `arguments`. Raises `Unencodable`."""
    filled: Json = plain(tool.defaults | dict(arguments))
    _fill(filled, tool.schema, tool.schema, type(arguments))
    return filled


def read_within(tool: Tool, arguments: Mapping[str, Any], most_bytes: int) -> Value:
    """The arguments as the rules see them, and as they are committed to. Raises `Unencodable`."""
    if rough_size(arguments) <= most_bytes:
        filled = with_defaults(tool, arguments)
        if len(encoded := encode(filled)) <= most_bytes:
            return Value(filled, encoded)
    raise Unencodable(f"The arguments are larger than {most_bytes:,} bytes, the bridge's `max_argument_bytes`.")


def _fill(value: object, schema: Any, root: Json, kind: type) -> None:
    if not (schema := resolved(schema, root)):
        return
    if isinstance(value, list):
        for item in value if schema.get("items") else ():
            if isinstance(item, (dict, list)):
                _fill(item, schema["items"], root, kind)
    elif isinstance(value, dict):
        properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        for name, item in value.items():
            if isinstance(item, (dict, list)):
                _fill(item, properties.get(name, schema.get("additionalProperties")), root, kind)
        for name, declared in properties.items():
            if name not in value and isinstance(declared, dict) and "default" in declared:
                if kind is Validated:
                    raise Unencodable(UNMATCHED)
                if kind is Unvalidated and not value.keys() <= properties.keys():
                    raise Unencodable(f"An undeclared key could stand for {name}. Leave it out, or give {name} too.")
                value[name] = plain(_default(declared))


def _default(declared: Json) -> object:
    """Pydantic declares a Decimal as a number or a string, and writes its default as the string."""
    default, choices = declared["default"], declared.get("anyOf")
    takes_number = isinstance(choices, list) and any(isinstance(c, dict) and c.get("type") == "number" for c in choices)
    return Decimal(default) if takes_number and isinstance(default, str) and _NUMBER.fullmatch(default) else default
