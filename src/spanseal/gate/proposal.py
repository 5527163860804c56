"""What an adapter hands the gate."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from spanseal.evidence.canonical import Json
from spanseal.evidence.schemas import schema_digest


@dataclass(frozen=True, slots=True)
class Tool:
    """A tool as the model is told of it. `server` names its MCP server, and is None for a local tool."""

    name: str
    description: str = ""
    schema: Json = field(default_factory=dict)
    server: str | None = None
    defaults: Json = field(default_factory=dict, repr=False)  # These win over the schema's.
    # What else its MCP server says of it: `title`, `annotations` and `outputSchema`. None if that cannot be seen.
    extras: Json | None = field(default=None, repr=False)
    function: object = field(default=None, repr=False)  # The Python function behind it, if that is known.

    @property
    def schema_sha256(self) -> str:
        return schema_digest(self.schema)


@dataclass(frozen=True, slots=True)
class Proposal:
    """What an adapter asks the gate to authorize."""

    tool: Tool
    arguments: Mapping[str, Any] = field(repr=False)
    flaw: str | None = None  # Why the tool's own validation refuses these arguments.
    always_ask: bool = False
    # The framework's id for this very call, under which a resumed call finds its approval.
    request_id: str | None = None
    resumed: bool = False
    call_id: str | None = None  # The model's own id for the call.
    # The application's own code approved it within the run that proposed it. That meets `always_ask`, but no rule.
    approved_by_application: bool = False
    decision_id: str | None = None  # The decision that a resumed call claims. It is checked, never trusted.
    wait_seconds: float = math.inf  # How long its caller can wait for a person. No approval lasts longer.
    parse_result: Callable[[str], object] = json.loads  # Undoes the framework's turning a result into text.


class Waiting(Struct, frozen=True):
    """The call needs a person's approval first."""

    decision_id: str
