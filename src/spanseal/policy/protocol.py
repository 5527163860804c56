"""What the gate asks of a policy, and what it gets back."""

from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from decimal import Decimal
from typing import Any, Literal, Protocol, runtime_checkable

from spanseal.policy.patterns import Patterns

Effect = Literal["allow", "ask", "deny"]
Measure = Literal["calls", "sum", "tokens", "cost", "seconds"]

DEFAULT_APPROVAL_TIME = timedelta(hours=24)


@dataclass(frozen=True, slots=True)
class Call:
    """A proposed tool call. `args` holds only dicts, lists and scalars, with declared defaults filled in."""

    tool: str
    args: Mapping[str, Any] = field(default_factory=dict, repr=False)
    subject: str | None = None
    agent: str = ""
    history: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Limit:
    id: str
    per: Literal["run", "subject", "workspace"]
    max: Decimal
    measure: Measure = "calls"
    window: timedelta | None = None
    subjects: Patterns | None = None
    reason: str = ""
    policy_id: str = ""

    @property
    def reached(self) -> str:
        return self.reason or f"The limit {self.id} has been reached."


@dataclass(frozen=True, slots=True)
class Charge:
    """What a call or a model reply takes from one limit."""

    limit: Limit
    amount: Decimal = field(repr=False)


@dataclass(frozen=True, slots=True)
class Ruling:
    """A policy's answer. `rule_id` and `reason` are recorded and shown to the model: keep values out of them."""

    effect: Effect
    rule_id: str = "custom"
    reason: str = ""
    policy_id: str = "custom"
    version: str = "1"
    policy_sha256: str | None = None
    # For "ask": a reviewer must match a pattern of each list, and present a token from `issuer` if it is set.
    reviewers: tuple[tuple[str, ...], ...] = ()
    issuer: str | None = None
    expires: timedelta = DEFAULT_APPROVAL_TIME
    charges: tuple[Charge, ...] = ()

    def __post_init__(self) -> None:
        if self.effect not in ("allow", "ask", "deny"):
            raise ValueError('The effect must be "allow", "ask" or "deny".')

    def not_a_number(self) -> "Ruling":
        return replace(self, effect="deny", rule_id="not-a-number", reason="An argument is NaN or infinite.")


@runtime_checkable
class Policy(Protocol):
    """Anything with this method can stand in for a policy file. It may be a coroutine."""

    def decide(self, call: Call) -> Ruling | Awaitable[Ruling]: ...


@dataclass(frozen=True, slots=True)
class Price:
    """Per million tokens."""

    input: Decimal
    output: Decimal


@dataclass(frozen=True, slots=True)
class Identity:
    """Whose OIDC tokens identify reviewers."""

    issuer: str
    audience: str
    jwks: str
    claim: str = "sub"
    prefix: str = ""


@dataclass(frozen=True, slots=True)
class PolicySettings:
    """The parts of a policy file that reach beyond one call's ruling."""

    meters: tuple[Limit, ...] = ()  # The limits on tokens, cost and time.
    prices: Mapping[str, Price] = field(default_factory=dict)
    pins: Literal["off", "mcp", "all"] = "off"
    hosted_tools: Literal["record", "deny"] = "record"
    identity: Identity | None = None
    reads_history: bool = True
