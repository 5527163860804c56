"""Every request that a gate takes, with its answer, and the interface that takes them. All are frozen, plain data.

A `Record` tells what has happened, and nobody waits for it. It is written before any later request is answered.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, partial
from typing import Annotated, Any, Generic, Literal, Protocol, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from spanseal.evidence.canonical import Json, Value
from spanseal.evidence.events import new_id
from spanseal.evidence.names import MAX_NAME_CHARACTERS
from spanseal.evidence.payloads import Need, Trace
from spanseal.evidence.refusals import Refusal
from spanseal.evidence.schemas import schema_digest
from spanseal.evidence.states import ApprovalStatus

A = TypeVar("A")

# Python's `$` lets a last line break pass, so each pattern has a length too.
Digest = Annotated[str, Meta(pattern="^[0-9a-f]{64}$", max_length=64, description="The SHA-256 of canonical JSON.")]
NewDecisionId = Annotated[str, Meta(pattern="^dec_[0-9a-f]{24}$", max_length=28)]
NewEventId = Annotated[str, Meta(pattern="^evt_[0-9a-f]{24}$", max_length=28)]
# These three are recorded in the clear. In the last two, NUL and half a surrogate pair are spelt out.
Link = Annotated[str, Meta(pattern=r"^[!-~]+$(?!\n)", max_length=128, description="The id of a decision or an event.")]
Name = Annotated[str, Meta(max_length=MAX_NAME_CHARACTERS)]
Text = Annotated[str, Meta(max_length=20_000)]  # Some providers put a signature of kilobytes in a call's id.
Count = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
MAX_USER_CHARACTERS = 100_000
MAX_LISTED = 2000  # Where each item is a statement under the ledger's lock.
THE_CONVERSATION = "conversation"  # As a run's id, for a framework that has no runs: the conversation is one.
OF_THE_SUBJECT = "subject"  # Likewise where there are no conversations either. The gate keeps one for each subject.


class Data(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Request(Data, Generic[A], frozen=True, kw_only=True, tag=True):
    """`A` is the type of its answer."""


class Record(Request[None], frozen=True, kw_only=True):
    pass


class Outline(Data, frozen=True, kw_only=True):
    """As much of the policy and the settings as a client must know, to ask only what is needed."""

    workspace_id: str
    observe: bool = False
    has_policy: bool = True
    requires_scope: bool = True  # Whether, without a policy, a call must be under a host's decision.
    meters: tuple[tuple[str, str], ...] = ()  # The id and measure of each limit on tokens, cost or time.
    has_pins: bool = False
    vouches_for_user: bool = False  # Whether to send `UserSaid`.
    user_tokens: tuple[str, str] | None = None  # The issuer and the audience of the policy's `subject_identity`.
    mirror: str | None = None  # The service that also gets the evidence. It chooses the ids of decisions.


# What requests have in common.


class Definition(Data, frozen=True, kw_only=True, dict=True):
    """A tool as the model is told of it."""

    name: Name
    description: str = ""
    schema: Value = msgspec.field(default_factory=lambda: Value({}))
    server: Name | None = None  # The name of its MCP server. None for a local tool.
    # What else that server says of it: `title`, `annotations` and `outputSchema`. None if that cannot be seen.
    extras: Value | None = None

    @cached_property
    def schema_sha256(self) -> str:
        return schema_digest(self.schema.value)


class Place(Data, frozen=True, kw_only=True):
    """The run in which something happens. Limits per run, `history` and facts go by it."""

    id: Name | None = None  # Shared by a run and all its sub-agents. Without one, a limit per run refuses.
    decision_id: Link | None = None  # The run's own, or the host's decision that it is under.
    conversations: Annotated[tuple[str, ...], Meta(max_length=100)] = ()  # Its own comes last.
    owns_facts: bool = False  # Whether the outermost run has no conversation, so that facts are kept under `id`.
    started: tuple[Name, ...] = ()  # The tools that the client has seen start in it.
    suspected: tuple[Name, ...] = ()  # Those that may have started without the gate.


NOWHERE = Place()


@dataclass(frozen=True)
class OidcToken:
    """A person's token from the identity provider. It is checked against the policy, and never stored."""

    token: str = field(repr=False)


# Tool calls.


class PathInside(Data, frozen=True, kw_only=True):
    """A condition's `path_inside(path, root, base)`. Only the client has the disk that settles it."""

    path: str
    root: str
    base: str
    answer: bool | None = None  # None if it is unclear, which denies.


class Verdict(Data, frozen=True, kw_only=True):
    """The answer to `Authorize`. Only "allow" lets the tool run, and then `Finish` must follow."""

    effect: Literal["allow", "ask", "refuse", "resolve"]
    decision_id: str  # Empty for "resolve", which decides nothing: answer its `paths`, and send the request again.
    paths: tuple[PathInside, ...] = ()
    refusal: Refusal | None = None
    can_still_run: bool = False  # It was refused for now: it lacks its review, or is halted.
    enforced: bool = True  # False for a call that is only observed, or ungoverned.
    reads_result: bool = False  # Whether the policy reads the result.
    screens_result: bool = False  # Whether a rule may rewrite or withhold it. Then end the call with `Screen`.
    unvouched: tuple[str, ...] = ()  # The arguments that it asks or refuses for, as nobody vouched for them.
    resumed_from: str | None = None  # For a call that continues an approval: the run that proposed it, or "".
    warrant: str | None = None  # If the policy has one for the tool. Keep it out of logs.
    # For the call's span.
    verdict: str | None = None
    would_have: str | None = None
    rule_id: str | None = None
    ungoverned: bool = False
    log_size: int = 0
    log_root: str = ""

    def __repr__(self) -> str:
        return f"Verdict({self.effect!r}, {self.decision_id!r}, {self.refusal!r})"


class Authorize(Request[Verdict], frozen=True, kw_only=True):
    """Proposes a tool call. It is answered once the decision is signed and on disk."""

    id: str  # The client makes it. A request that is repeated under it is one decision.
    tool: Definition
    arguments: Value | None = None  # An object, with the tool's defaults filled in. None if it cannot be read.
    flaw: Text | None = None  # Why they cannot be read, or why the tool's own validation refuses them.
    names_own_file: bool = False  # Only the client can tell, since it has the disk that the tool will use.
    resolves_paths: bool = False  # Whether it can be asked about paths. If not, one that is not in `paths` denies.
    paths: tuple[PathInside, ...] = ()
    subject: Name | None = None
    claims: Value | None = None
    token: OidcToken | None = None  # The user's own. The gate takes the subject and the claims from it.
    agent: Name | None = None
    run: Place = NOWHERE
    trace: Trace = Trace()
    call_id: Text | None = None  # The model's own id for the call.
    model: Name | None = None
    proposed_by: Link | None = None  # The event of the model call that proposed it.
    always_ask: bool = False
    # The application's own code approved it within the run that proposed it. That meets `always_ask`, but no rule.
    approved_by_application: bool = False
    occurrence_id: Text | None = None  # The framework's id for this very call, by which it finds its approval again.
    resumed: bool = False
    decision_id: str | None = None  # The decision that a resumed call claims. It is checked, never trusted.
    # Set if the caller waits in place for a person. No approval lasts longer, and giving up ends it.
    wait_seconds: Annotated[float, Meta(gt=0)] | None = None
    # If it asks, the same call can be made again later under a new `id`, and then continues that decision.
    defer: bool = False
    folder: str | None = None  # Where the tool will run, if that is part of what makes it the same call.
    # Marks that the framework's own tracking puts on this call. They can only make the ruling stricter.
    labels: tuple[Literal["untrusted", "private", "user_identity"], ...] = ()
    blocked_by: Literal["fides"] | None = None  # It is only to be recorded, as refused.
    under: str | None = None  # The host's decision that governs it. Then the next two are needed.
    as_given: Value | None = None  # The arguments without the defaults.
    defaults: Value | None = None


class Finish(Record, frozen=True, kw_only=True):
    """How an allowed call ended. Ask it, and show the model the result only once that has returned."""

    call: str  # The id of its `Authorize`.
    status: Literal["executed", "failed", "paused", "unknown"]
    error_type: Name | None = None
    digest: Digest | None = None
    withheld: bool = False
    resumes: bool = False  # Whether the framework will make a paused call again.
    trace: Trace | None = None  # The tool's own span, if it has one.
    # Only if the verdict `reads_result`: the call's arguments again, and the result as `protocol.readings` gives it.
    arguments: Value | None = None
    readings: tuple[tuple[Value, ...], ...] = ()
    too_large: bool = False  # It could not be sent, so the facts that it would teach are unknown.


class Shown(Data, frozen=True, kw_only=True):
    """What the model gets. With neither of the first two, that is the result as it came."""

    withheld: str | None = None  # This text, and nothing of the result.
    result: Value | None = None  # The result, masked.
    rule_id: str | None = None


class Screen(Request[Shown], frozen=True, kw_only=True):
    """In place of `Finish`, if the verdict `screens_result`. Without an answer, withhold the result."""

    finish: Finish
    result: Value | None = None  # All that the model would get, also of an error. None if it cannot be read.

    @property
    def given_up(self) -> Finish:
        """To send in its place. The model never gets that result, so it must teach nothing."""
        return replace(self.finish, arguments=None, readings=(), too_large=True)


class CheckHalts(Request[Refusal | None], frozen=True, kw_only=True):
    """For an allowed call that has paused and is about to go on. The answer is the halt that stops it."""

    decision_id: str


class NeverStarted(Record, frozen=True, kw_only=True):
    """An allowed call ends before its tool has started."""

    call: str
    because: Literal["changed", "not_run"]


class GiveUp(Record, frozen=True, kw_only=True):
    """The client never got the answer to an `Authorize`. If that was "allow", what it had reserved is freed."""

    call: str
    because: Literal["cancelled", "failed"]


class Note(Record, frozen=True, kw_only=True):
    """The client refused an attempt under a decision. If it `ends`, so does a call that has not started."""

    decision_id: str
    refusal: Refusal
    id: str = msgspec.field(default_factory=partial(new_id, "req"))  # A record that is repeated under it counts once.
    ends: bool = False
    tool: Name | None = None
    trace: Trace = Trace()


class Offered(Record, frozen=True, kw_only=True):
    """The tools that the model is told of, so that a person can review them before any call."""

    tools: Annotated[tuple[Definition, ...], Meta(max_length=MAX_LISTED)]


class RanUngoverned(Record, frozen=True, kw_only=True):
    decision_id: NewDecisionId
    seen_by: Literal["span", "provider", "host", "middleware"]
    tool: Name
    arguments: Value | None = None
    subject: Name | None = None
    agent: Name | None = None
    run: Place = NOWHERE
    trace: Trace = Trace()


class UngovernedEnded(Record, frozen=True, kw_only=True):
    decision_id: str
    tool: Name
    status: Literal["executed", "failed", "unknown"]
    error_type: Name | None = None
    trace: Trace = Trace()


class Identify(Request[str], frozen=True, kw_only=True):
    """The answer is the subject that a user's token names."""

    token: OidcToken


# Runs and model calls.


class RunBegan(Record, frozen=True, kw_only=True):
    decision_id: NewDecisionId
    agent: Name | None = None
    subject: Name | None = None
    model: Name | None = None
    parent_decision_id: Link | None = None
    called_by: Link | None = None  # The call inside which a sub-agent runs.
    trace: Trace = Trace()


class BeginRun(Request[str], frozen=True, kw_only=True):
    """In place of the record, where a mirror chooses the run's id. That is the answer."""

    run: RunBegan


class CheckModelCall(Request[Refusal | None], frozen=True, kw_only=True):
    """The answer is why the model must not be called."""

    run: Place
    agent: Name | None = None
    subject: Name | None = None
    model: Name | None = None
    offers_hosted_tools: bool = False
    under_host: bool = False
    trace: Trace = Trace()


class ModelReplied(Record, frozen=True, kw_only=True):
    event_id: NewEventId
    run: Place
    agent: Name | None = None
    subject: Name | None = None
    requested_model: Name | None = None
    model: Name | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    prompt: Digest | None = None
    reply: Digest | None = None
    trace: Trace = Trace()


class ReplyBrokeOff(Record, frozen=True, kw_only=True):
    event_id: NewEventId
    decision_id: str
    model: Name | None = None
    error_type: Name | None = None
    trace: Trace = Trace()


class UserSaid(Record, frozen=True, kw_only=True):
    """The user's own words, in a run that has begun. Only keyed digests of its phrases are kept."""

    run: Place
    subject: str | None = None
    text: Annotated[str, Meta(max_length=MAX_USER_CHARACTERS)]


class TimePassed(Record, frozen=True, kw_only=True):
    run: Place
    agent: Name | None = None
    subject: Name | None = None
    seconds: Annotated[float, Meta(ge=0, le=1e10)]
    id: str = msgspec.field(default_factory=partial(new_id, "req"))  # As for `Note`.


class RunEnded(Record, frozen=True, kw_only=True):
    decision_id: str
    error_type: Name | None = None
    input_tokens: Count = 0
    output_tokens: Count = 0
    # The calls that an earlier run proposed, and this one took up again.
    resumed: Annotated[tuple[Link, ...], Meta(max_length=MAX_LISTED)] = ()
    trace: Trace = Trace()


# Calls that asked for an approval. The first three name one as a resumed `Authorize` does.


class Asked(Data, frozen=True, kw_only=True):
    decision_id: str
    proposed_in: str | None = None  # The run.
    tool: str
    call_id: str | None = None
    is_rejected: bool = False


class FindAsked(Request[Asked | None], frozen=True, kw_only=True):
    """With `withdraw`, the host has told its framework that the call is rejected."""

    run: Place = NOWHERE
    occurrence_id: str | None = None
    decision_id: str | None = None
    withdraw: bool = False


class CheckResuming(Request[None], frozen=True, kw_only=True):
    """Raises `NotYet` while a session that is resumed too soon can still be resumed again. Passing grants nothing."""

    run: Place = NOWHERE
    occurrence_id: str | None = None
    decision_id: str | None = None
    by_host: bool = False
    subject: str | None = None
    agent: str | None = None
    trace: Trace = Trace()
    event_id: NewEventId = msgspec.field(default_factory=partial(new_id, "evt"))  # So that a repeat is recorded once.


class ShowRejection(Request[Verdict], frozen=True, kw_only=True):
    """Ties a rejected call to a span of the trace that resumes it."""

    decision_id: str
    trace: Trace


@dataclass(frozen=True, slots=True, kw_only=True)
class Approval:
    """A call that asked for a person's approval. docs/approvals.md explains the fields."""

    decision_id: str
    workspace_id: str
    status: ApprovalStatus
    tool: str
    subject: str | None
    agent: str
    rule_id: str | None
    reason: str
    expires_at: datetime | None
    needs: tuple[Need, ...]
    approved_by: tuple[str, ...]
    missing: int
    rejected_by: str | None  # Or who revoked it.
    cause: str | None
    halted: bool
    halt_id: str | None
    erased: bool
    arguments: Mapping[str, Any] | None = field(repr=False)
    unvouched: tuple[str, ...] = ()


class GetApproval(Request[Approval], frozen=True, kw_only=True):
    """With `until`, the answer comes once the call no longer waits for a review, or is no longer halted."""

    decision_id: str
    with_arguments: bool = False
    until: Literal["answered", "not_halted"] | None = None


class ListApprovals(Request[list[Approval]], frozen=True, kw_only=True):
    reviewer: str | OidcToken | None = None


class Review(Request[Json | None], frozen=True, kw_only=True):
    """A person's answer. The event that holds it comes back, unless it is `optional` and the call was denied."""

    decision_id: str
    reviewer: str | OidcToken
    approved: bool
    reason: str = ""
    optional: bool = False
    trace: Trace = Trace()


class Revoke(Request[Approval], frozen=True, kw_only=True):
    decision_id: str
    reviewer: str | OidcToken | None = None
    reason: str = ""
    trace: Trace = Trace()


# Decisions that the host creates, and the record of any decision. Answers have the shapes of LoopGrid's API.


class StartDecision(Request[Json], frozen=True, kw_only=True):
    decision_type: str
    agent: Json
    authority: Json
    model: Json
    context: Json
    action: Json  # Its `tool`, and what else the host says of it in the clear.
    arguments: Value
    metadata: Json = {}
    privacy_mode: str = "redacted"
    max_tool_calls: int = 1
    subject: str | None = None
    policy: Json | None = None
    idempotency_key: str | None = None


class RecordPolicy(Request[Json], frozen=True, kw_only=True):
    decision_id: str
    policy: Json


class EnterDecision(Request[str], frozen=True, kw_only=True):
    """Checks that calls can be made under a host's decision. The answer is its id in the ledger."""

    decision_id: str


class RecordOutcome(Request[Json], frozen=True, kw_only=True):
    decision_id: str
    outcome: Json
    observer: str = "application"
    running: tuple[str, ...] = ()  # The decisions of the calls that the client knows to be under way.


class GetDecision(Request[Json], frozen=True, kw_only=True):
    decision_id: str


class ExportEvidence(Request[bytes], frozen=True, kw_only=True):
    decision_id: str
    include_payloads: bool = True


@dataclass(frozen=True, slots=True)
class Health:
    """True as a condition if it is `ok`. docs/monitoring.md explains the fields."""

    ok: bool
    problems: tuple[str, ...]
    warnings: tuple[str, ...]
    queued: int

    def __bool__(self) -> bool:
        return self.ok


class CheckHealth(Request[Health], frozen=True, kw_only=True):
    timeout: Annotated[float, Meta(gt=0, le=3600)] = 2


class Flush(Request[None], frozen=True, kw_only=True):
    """It is answered once all earlier records are in the ledger, and with `sync` on disk."""

    sync: bool = False


FOREVER = 1e9  # As `wait_seconds`. JSON has no infinity.


class Authority(Protocol):
    """A gate, in this process or in another. Threads and event loops can share it."""

    @property
    def outline(self) -> Outline: ...

    @property
    def closed(self) -> bool: ...

    async def ask(self, request: Request[A]) -> A:
        """Raises a `SpansealError`. A `Record` can be asked too, and has been written when this returns."""

    def tell(self, record: Record) -> None:
        """It never blocks or raises, so callers wait for room before they act."""

    async def room(self) -> None:
        """Waits while too many records are queued, and raises `LedgerUnavailable` if they cannot be written."""

    def room_blocking(self) -> None: ...

    def flush(self) -> object:
        """Waits until all that was told is on disk."""
