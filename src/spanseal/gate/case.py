"""One tool call on its way through the gate."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from spanseal.errors import Denied
from spanseal.evidence.canonical import Json
from spanseal.evidence.payloads import Trace
from spanseal.policy.protocol import Call, PolicySettings, Ruling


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


class Account(Struct, frozen=True):
    """Whose budgets a call draws on."""

    workspace_id: str
    subject: str | None
    run_id: str | None


@dataclass(frozen=True, slots=True)
class Case:
    """A proposal with everything that can be known about it outside the ledger."""

    proposal: Proposal
    call: Call
    encoded: bytes | None = field(repr=False)  # None if the arguments have no canonical form.
    ruling: Ruling
    policy_settings: PolicySettings
    account: Account
    conversations: tuple[str, ...]
    request: str | None
    trace: Trace
    observe: bool


class Refusal(Struct, frozen=True):
    """Why a call may not run. `rule_id` names the rule or limit, if it was one."""

    code: str
    reason: str
    rule_id: str | None = None

    def error(self, what: str, decision_id: str | None) -> Denied:
        by = f" by {self.rule_id}" if self.rule_id else ""
        kind = Unreviewed if self.code == "not_reviewed" else Denied
        return kind(f"{what} was denied{by}: {self.reason}", decision_id, self.rule_id)


class Unreviewed(Denied):
    """The host resumed a call without recording a review. That is the host's to fix, so the model is not told."""


class Waiting(Struct, frozen=True):
    """The call needs a person's approval first."""

    decision_id: str
