"""What the gate asks of a policy, and what it gets back."""

from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, Literal, Protocol, runtime_checkable

from spanseal.errors import PolicyError
from spanseal.evidence.payloads import Need, Terms
from spanseal.policy.patterns import Patterns
from spanseal.policy.vouching import NOTHING_VOUCHED, Vouched

Effect = Literal["allow", "ask", "deny"]
Measure = Literal["calls", "sum", "tokens", "cost", "seconds"]

DEFAULT_APPROVAL_TIME = timedelta(hours=24)
_LONGEST_APPROVAL_TIME = timedelta(days=100_000)

Facts = Mapping[str, Mapping[str | int, Any] | None]


class Undecided(PolicyError, ValueError):
    """A policy gave no usable ruling. Unlike any other error from a policy, its text is ours and can be recorded."""


@dataclass(frozen=True, slots=True)
class Call:
    """A proposed tool call. `args` holds only dicts, lists and scalars, with declared defaults filled in."""

    tool: str
    args: Mapping[str, Any] = field(default_factory=dict, repr=False)
    subject: str | None = None
    agent: str = ""  # Empty if it is not known.
    history: tuple[str, ...] = ()
    claims: Mapping[str, Any] = field(default_factory=dict, repr=False)
    now: datetime = field(default_factory=lambda: datetime.now(UTC), compare=False)
    facts: Facts = field(default_factory=dict, repr=False)  # By id, then by key. A fact that is unknown is None.
    client: str = ""  # The name of its credential, behind the gate service.
    server: str = ""  # The name of the tool's MCP server.
    marks: tuple[str, ...] = ()
    vouched: Vouched = field(default=NOTHING_VOUCHED, repr=False, compare=False)  # Call it with a value.


@dataclass(frozen=True, slots=True)
class Limit:
    """In a `Charge`, `max` and `by` are what the file's expressions gave for that call."""

    id: str
    per: Literal["run", "subject", "agent", "workspace"]
    max: Decimal = field(repr=False)
    measure: Measure = "calls"
    window: timedelta | None = None
    subjects: Patterns | None = None
    reason: str = ""
    policy_id: str = ""
    by: str | None = field(default=None, repr=False)

    def covers(self, subject: str | None) -> bool:
        return self.subjects is None or subject is None or subject in self.subjects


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
    approvals: int | None = None  # How many different people must approve.
    # Filled in for a policy file: what each asking rule demands.
    needs: tuple[Need, ...] = ()
    also_matched: tuple[str, ...] = field(default=(), compare=False)  # The rules that matched, beside `rule_id`.
    unvouched: tuple[str, ...] = ()  # The arguments in which its rules found a value that nobody vouched for.

    def __post_init__(self) -> None:
        if self.effect not in ("allow", "ask", "deny"):
            raise Undecided('The effect must be "allow", "ask" or "deny".')
        if not _all_are(self.reviewers, list | tuple) or not all(_all_are(each, str) for each in self.reviewers):
            raise Undecided('A ruling\'s reviewers must be lists of patterns, such as (("user:dana", "user:lee"),).')
        if not isinstance(self.issuer, str | None) or not isinstance(self.policy_sha256, str | None):
            raise Undecided("A ruling's issuer and policy_sha256 must be strings.")
        if not isinstance(self.expires, timedelta) or abs(self.expires) > _LONGEST_APPROVAL_TIME:
            raise Undecided(f"A ruling's expires must be a timedelta of at most {_LONGEST_APPROVAL_TIME.days:,} days.")
        if self.approvals is not None and (type(self.approvals) is not int or self.approvals < 1):
            raise Undecided("A ruling's approvals must be a positive integer.")
        if not _all_are(self.charges, Charge) or not _all_are(self.needs, Need):
            raise Undecided("A ruling's charges and needs come from a policy file. Pass them on as they are.")
        if self.also_matched and not _all_are(self.also_matched, str):
            raise Undecided("A ruling's also_matched must be a list of rule ids.")

    @property
    def all_needs(self) -> tuple[Need, ...]:
        lists: list[tuple[str, ...] | None] = [tuple(patterns) for patterns in self.reviewers]
        return self.needs or tuple(Need(patterns, self.issuer, count=self.approvals) for patterns in lists or [None])

    def terms(self, expires_at: str, schema_sha256: str) -> Terms:
        """What is signed for an "ask"."""
        needs = self.all_needs
        return Terms(
            expires_at,
            tuple(need.reviewers for need in needs if need.reviewers is not None),
            next((need.issuer for need in needs if need.issuer), None),
            needs if any(need.count or need.when for need in needs) or len({n.issuer for n in needs}) > 1 else (),
            schema_sha256,
            listed_only=not all(need.says_who for need in needs),
        )

    def or_else_for(self, reviewers: tuple[tuple[str, ...], ...]) -> "Ruling":
        """With these lists wherever it does not say who may approve. An allowed tool may still ask by itself."""
        if not reviewers or self.effect == "deny":
            return self
        needs = [need for need in self.all_needs if need.says_who]
        needs += (Need(who, n.issuer, count=n.count) for n in self.all_needs if not n.says_who for who in reviewers)
        return replace(self, needs=tuple(dict.fromkeys(needs)))


def _all_are(items: object, kind: Any) -> bool:
    return isinstance(items, list | tuple) and all(isinstance(item, kind) for item in items)


@runtime_checkable
class Policy(Protocol):
    """Anything with this method can stand in for a policy file. It may be a coroutine.

    Among several policies, it may return None for no opinion.
    """

    def decide(self, call: Call) -> Ruling | Awaitable[Ruling | None] | None: ...


@dataclass(frozen=True, slots=True)
class Price:
    """Per million tokens."""

    input: Decimal
    output: Decimal


@dataclass(frozen=True, slots=True)
class Identity:
    """Whose tokens identify reviewers, or subjects."""

    issuer: str
    audience: str
    jwks: str
    claim: str = "sub"
    prefix: str = ""
    scopes: tuple[str, ...] = ()  # What the inbox asks for at sign-in, beside `openid` and `profile`.
    other_audience: str | None = None  # That of the other kind of token, which is never taken for this kind.


@dataclass(frozen=True, slots=True)
class PolicySettings:
    """The parts of a policy file that reach beyond one call's ruling."""

    meters: tuple[Limit, ...] = ()  # The limits on tokens, cost and time.
    prices: Mapping[str, Price] = field(default_factory=dict)
    pins: Literal["off", "mcp", "all"] = "off"
    hosted_tools: Literal["record", "deny"] = "record"
    identity: Identity | None = None
    subject_identity: Identity | None = None
    reviewers: tuple[tuple[str, ...], ...] = ()  # Each file's top-level list.
    retain: tuple[tuple[Patterns, timedelta], ...] = ()  # Whose arguments are kept, and for how long.
    warrants: tuple[tuple[Patterns, str], ...] = ()  # Whose calls get one, and for which service.
    fixed_time: datetime | None = None  # For a replay: what conditions get as `now`.

    def price_of(self, model: str | None) -> Price | None:
        """The longest pattern that matches wins, so that `gpt-4o-mini*` beats `gpt-4o*`."""
        matching = [pattern for pattern in self.prices if model and model in Patterns([pattern])]
        return self.prices[max(sorted(matching), key=len)] if matching else None

    def audiences(self, tool: str) -> tuple[str, ...]:
        return tuple(sorted({audience for tools, audience in self.warrants if tool in tools})) if self.warrants else ()

    def retention(self, tool: str) -> timedelta | None:
        return max((lifetime for tools, lifetime in self.retain if tool in tools), default=None)
