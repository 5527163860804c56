"""The one object that an application holds: a client, its gate and the adapters."""

import logging
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, TypeAlias, TypeVar, cast, overload

from opentelemetry.sdk.trace import SpanProcessor

from spanseal.adapters.plain import Authorization, RunBlock, guarded, on_asking
from spanseal.adapters.signature import Signature, declared
from spanseal.client.client import MAX_ARGUMENT_BYTES, Client, Settings
from spanseal.client.host import Approvals, declaration
from spanseal.client.lifetime import Lifetime
from spanseal.client.permit import UNDER_WAY
from spanseal.client.proposal import Tool
from spanseal.client.remote import RemoteGate
from spanseal.client.scope import ActingFor
from spanseal.client.waiting import checked_timeout
from spanseal.context import blocking, current_trace
from spanseal.errors import BadInput, Denied
from spanseal.evidence.canonical import clear
from spanseal.evidence.names import checked_name
from spanseal.evidence.signing import Signer
from spanseal.ledger.database import LOCK_TIMEOUT_SECONDS
from spanseal.ledger.location import Location, StrPath
from spanseal.policy.protocol import Policy
from spanseal.protocol import messages
from spanseal.protocol.messages import Authority, Health, OidcToken
from spanseal.tracing import reporting
from spanseal.tracing.processor import EvidenceProcessor

if TYPE_CHECKING:
    from agent_framework import AgentContext, Content

    from spanseal.embedded import Embedded
    from spanseal.loopgrid import api
    from spanseal.loopgrid.policy import CorePolicy

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
_MAX_HEALTH_SECONDS = 3600
OnAsk = Literal["wait", "defer"]
OnDeny = Literal["tell_model", "raise"]
PolicySource: TypeAlias = "StrPath | Policy | CorePolicy"


class _NoMiddleware:
    """Agent Framework skips a middleware that it does not recognize, and runs the tools. It does call a callable."""

    async def __call__(self, context: "AgentContext", call_next: object) -> NoReturn:
        raise BadInput("Pass `middleware=bridge.middleware`, or `middleware=[*bridge.middleware, your_own]`.")


class _MiddlewareList(_NoMiddleware, list[Any]):
    pass


class Bridge(_NoMiddleware):
    """Authorizes an agent's tool calls and keeps signed evidence of them. docs/reference.md lists the arguments.

    Make one per process and share it between agents, threads and event loops. It survives a fork.
    """

    def __init__(
        self,
        policy: "PolicySource | Sequence[PolicySource] | None" = None,
        ledger: StrPath | None = None,
        *,
        gate: str | None = None,
        credential: str | None = None,
        keys: StrPath | None = None,
        signers: Sequence[Signer] = (),
        mode: Literal["enforce", "observe"] = "enforce",
        on_deny: OnDeny | None = None,
        workspace_id: str | None = None,
        agent_id: str | None = None,
        viewer_url: str | None = None,
        require_scope: bool = True,
        base_url: str | None = None,
        api_key: str | None = None,
        client: "api.Client | None" = None,
        reload: bool = False,
        ask_timeout: float | None = None,
        lock_timeout: float = LOCK_TIMEOUT_SECONDS,
        max_argument_bytes: int = MAX_ARGUMENT_BYTES,
    ) -> None:
        if mode not in ("enforce", "observe"):
            raise BadInput('mode must be "enforce" or "observe".')
        if type(max_argument_bytes) is not int or max_argument_bytes < 1:
            raise BadInput("max_argument_bytes must be a positive integer.")
        if workspace_id is not None:
            checked_name("workspace_id", workspace_id)
        self.agent_id = None if agent_id is None else checked_name("agent_id", agent_id)
        settings = Settings(
            self.agent_id, _checked_on_deny(on_deny), viewer_url, checked_timeout(ask_timeout), max_argument_bytes
        )
        self.client: Any = None
        if gate is None:
            from spanseal.embedded import Embedded
            from spanseal.gate.admit import Caller
            from spanseal.loopgrid.api import client_for

            if credential is not None:
                raise BadInput("A credential is for a gate service. Name that with gate.")
            self.client = client_for(base_url, api_key, client, workspace_id)
            workspace_id = self.client.workspace_id if self.client else workspace_id or "default"
            options = {"signers": signers, "core": self.client, "reload": reload, "lock_timeout": lock_timeout}
            self._embedded = Embedded(policy, Location.of(ledger, keys), workspace_id, **options)
            held: Embedded | RemoteGate = self._embedded
            authority: Authority = self._embedded.gate_for(Caller(workspace_id, mode == "observe", require_scope))
        else:
            local = {"policy": policy, "ledger": ledger, "keys": keys, "signers": signers, "reload": reload}
            local |= {"base_url": base_url, "api_key": api_key, "client": client, "require_scope": not require_scope}
            if given := next((name for name, value in local.items() if value), None):
                raise BadInput(f"{given} belongs to the gate service, and cannot be given together with gate.")
            held = authority = _connect(gate, credential, lock_timeout, workspace_id, mode)
        self.workspace_id: str = authority.outline.workspace_id
        self._client = Client(authority, settings, held, reporting.authorized)
        self._processor = EvidenceProcessor(self._client)
        self.span_processor: SpanProcessor = self._processor
        self.approvals = Approvals(self._client)
        self._lifetime = Lifetime(self._client, self._processor.undecided.close, held.close)

    # Any Python code.

    def acting_for(self, subject: str | OidcToken, *, claims: Mapping[str, Any] | None = None) -> Any:
        """Names who the agent acts for: `with` it around awaiting or reading a run, or pass it as run middleware.

        Given the user's access token, it waits for the gate to check that, and raises `Denied` if it is refused.
        """
        about: Mapping[str, Any] | OidcToken | None = claims
        if isinstance(subject, OidcToken):
            if claims is not None:
                raise BadInput("A token brings its own claims. Leave claims out.")
            about = subject
            subject = self._ask(messages.Identify(token=subject))
        if "agent_framework" not in sys.modules:
            return ActingFor(self._client.scopes, subject, about)
        from spanseal.adapters.agent_framework.runs import ActingForMiddleware

        return ActingForMiddleware(self._client.scopes, subject, about)

    def run(self, agent: str | None = None, conversation: str | None = None, request: str | None = None) -> RunBlock:
        """`with` or `async with` it around calls that belong together. A `conversation` outlives the run.

        `request` is what the user wrote, for a policy that vouches for that.
        """
        return RunBlock(self._client, agent, conversation, request)

    def authorize(
        self,
        tool: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        on_ask: OnAsk = "wait",
        ask_timeout: float | None = None,
    ) -> Authorization:
        """`with` or `async with` it around the code that makes the call. If that may not run, it raises `Denied`."""
        if not isinstance(arguments, Mapping | None):
            raise BadInput("arguments must be a mapping of names to values.")
        read = partial(declared, arguments or {})
        return Authorization(
            self._client,
            self._processor,
            Tool(checked_name("tool", tool)),
            read,
            on_asking(self._client, on_ask, ask_timeout),
        )

    @overload
    def guard(self, function: F, /, **options: Any) -> F: ...

    @overload
    def guard(
        self,
        *,
        name: str | None = None,
        exclude: Collection[str] = (),
        on_deny: OnDeny | Callable[[Denied], Any] = "raise",
        on_ask: OnAsk = "wait",
        ask_timeout: float | None = None,
    ) -> Callable[[F], F]: ...

    def guard(  # type: ignore[misc]
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        exclude: Collection[str] = (),
        on_deny: OnDeny | Callable[[Denied], Any] = "raise",
        on_ask: OnAsk = "wait",
        ask_timeout: float | None = None,
    ) -> Any:
        """A decorator that authorizes each call of a function, plain or async, and keeps its signature."""
        if not callable(on_deny) and on_deny not in (None, "tell_model", "raise"):
            raise BadInput('on_deny must be "tell_model", "raise", or a function that takes the Denied.')
        answer = on_deny if callable(on_deny) else str if on_deny == "tell_model" else None
        authorize = on_asking(self._client, on_ask, ask_timeout)

        def decorate(function: F) -> F:
            signature = Signature(function, name, exclude)
            return cast(F, guarded(self._client, self._processor, function, signature, authorize, answer))

        return decorate if function is None else decorate(function)

    @property
    def current_decision_id(self) -> str | None:
        """Inside a tool, that call's decision: a ready idempotency key. Else that of the `decision_context`.

        The calls of a host's decision share its id, so with `max_tool_calls` above 1 it does not tell them apart.
        """
        scope = self._client.scopes.get()
        return scope.permit.decision_id if scope.permit else scope.host

    @property
    def current_warrant(self) -> str | None:
        """Inside a tool that the policy's `warrants` name: what to hand to the service that does the work."""
        permit = self._client.scopes.get().permit
        return permit.warrant if permit else None

    # Agent Framework, which is imported only when one of these is used.

    @property
    def middleware(self) -> list[Any]:
        """Pass as `Agent(middleware=...)`, alone or anywhere among your own."""
        from spanseal.adapters.agent_framework.protect import middleware_for

        # The same objects every time, even if two threads get here at once.
        made = vars(self).get("_middleware") or vars(self).setdefault("_middleware", middleware_for(self._client))
        return _MiddlewareList(made)

    def protect(self, agent: T) -> T:
        """Installs the middleware on a built agent or workflow, and on the agents that it delegates to."""
        from spanseal.adapters.agent_framework.protect import protect

        protect(agent, self._client, self.middleware)
        return agent

    async def review(
        self, request: "Content", *, approved: bool, reviewer: str | OidcToken, reason: str = ""
    ) -> "Content":
        """Records a person's answer to an approval request, and returns the response to hand to the agent."""
        from spanseal.adapters.agent_framework.approvals import review

        return await review(self._client, request, approved, reviewer, reason)

    # Decisions that the host creates, and the record of any decision.

    @property
    def require_scope(self) -> bool:
        """Whether a bridge without a policy refuses calls outside a `decision_context`."""
        return self._client.gate.outline.requires_scope

    def start_decision(
        self,
        *,
        decision_type: str,
        agent: Mapping[str, Any],
        authority: Mapping[str, Any],
        model: Mapping[str, Any],
        context: Mapping[str, Any],
        proposed_action: Mapping[str, Any],
        policy: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        privacy_mode: str = "redacted",
        idempotency_key: str | None = None,
        max_tool_calls: int = 1,
    ) -> dict[str, Any]:
        """Creates a decision for the `tool` and `arguments` of `proposed_action`, with the host's verdict if given."""
        request = declaration(
            proposed_action,
            policy,
            {"agent": agent, "authority": authority, "model": model, "context": context, "metadata": metadata or {}},
            decision_type=decision_type,
            privacy_mode=privacy_mode,
            max_tool_calls=max_tool_calls,
            idempotency_key=idempotency_key,
            subject=self._client.scopes.get().subject,
        )
        return self._ask(request)

    def record_policy(self, decision_id: str, policy: Mapping[str, Any]) -> dict[str, Any]:
        """Records the host's verdict: its `decision`, `policy_id` and `version`."""
        return self._ask(messages.RecordPolicy(decision_id=decision_id, policy=clear("policy", policy)))

    @contextmanager
    def decision_context(self, decision_id: str) -> Iterator[Self]:
        """Runs inside it are governed by a decision from `start_decision`."""
        with self._client.scopes.changed(host=self._ask(messages.EnterDecision(decision_id=decision_id)), permit=None):
            yield self

    def record_human_review(
        self, decision_id: str, *, reviewer: str | OidcToken, approved: bool, reason: str = ""
    ) -> dict[str, Any]:
        """Records a person's answer, for any decision that waits for one."""
        review = messages.Review(
            decision_id=decision_id, reviewer=reviewer, approved=approved, reason=reason, trace=current_trace()
        )
        return self._ask(review) or {}

    def record_outcome(
        self, decision_id: str, outcome: Mapping[str, Any], *, observer: str = "application"
    ) -> dict[str, Any]:
        """Records, in the clear, what the host saw happen in the world. The bridge never does this by itself."""
        observed, running = clear("outcome", outcome or {}), tuple({*UNDER_WAY.copy().values()})
        return self._ask(
            messages.RecordOutcome(decision_id=decision_id, outcome=observed, observer=observer, running=running)
        )

    def get_decision(self, decision_id: str) -> dict[str, Any]:
        """The decision's `summary`, `events`, `coverage` and `verification`, from the ledger.

        With LoopGrid Core, it first looks there for a review that the decision waits for.
        """
        return self._ask(messages.GetDecision(decision_id=decision_id))

    def export_evidence(self, decision_id: str, include_payloads: bool = True) -> bytes:
        """The decision's bundle, as ZIP bytes: Core's if the decision is written through, else the ledger's.

        The ledger's holds no raw content, so `include_payloads` matters only to Core.
        """
        return self._ask(messages.ExportEvidence(decision_id=decision_id, include_payloads=include_payloads))

    def health(self, timeout: float = 2) -> Health:
        """Whether a call could be authorized now. It blocks for up to `timeout` seconds, and adds no event."""
        if not isinstance(timeout, int | float) or not 0 < timeout <= _MAX_HEALTH_SECONDS:
            raise BadInput(f"timeout must be a number of seconds above 0, up to {_MAX_HEALTH_SECONDS:,}.")
        return self._ask(messages.CheckHealth(timeout=timeout))

    def close(self) -> None:
        """Writes and syncs what is queued. Later calls are refused. It also runs at a normal exit."""
        self._lifetime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, request: messages.Request[T]) -> T:
        return blocking(self._client.gate.ask(request))


def parts_of(bridge: Bridge) -> tuple[Client, EvidenceProcessor]:
    """All that an adapter gets of a bridge."""
    return bridge._client, bridge._processor


def embedded_in(bridge: Bridge) -> "Embedded":
    return bridge._embedded


def _connect(url: object, credential: str | None, timeout: float, workspace_id: str | None, mode: str) -> RemoteGate:
    """The credential settles the workspace and the mode. A bridge that expects others does not start."""
    if not isinstance(url, str) or not isinstance(credential, str | None):
        raise BadInput("gate and credential must be strings.")
    if not isinstance(timeout, int | float) or not 0 < timeout <= 86_400:
        raise BadInput("lock_timeout must be a number of seconds above 0, up to 86,400.")
    remote = RemoteGate(url, (credential or os.environ.get("SPANSEAL_CREDENTIAL", "")).strip(), timeout)
    outline = remote.outline
    if workspace_id not in (None, outline.workspace_id) or (mode == "observe" and not outline.observe):
        remote.close()
        what = "only observes" if outline.observe else "enforces"
        raise BadInput(f"The credential is for the workspace {outline.workspace_id}, and {what}.")
    if outline.observe and mode != "observe":
        logging.getLogger("spanseal").warning(
            "This credential is only observed, so the policy stops none of its calls."
        )
    return remote


def _checked_on_deny(on_deny: OnDeny | None) -> OnDeny | None:
    if on_deny not in (None, "tell_model", "raise"):
        raise BadInput('on_deny must be "tell_model" or "raise".')
    return on_deny
