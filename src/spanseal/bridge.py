"""Wires the policy, the ledger, the gate and the adapters together."""

import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, TypeVar, cast, overload

from opentelemetry.sdk.trace import SpanProcessor

from spanseal.adapters.plain import Authorization, RunBlock, guarded
from spanseal.adapters.signature import Signature, declared
from spanseal.approvals.desk import Approvals
from spanseal.approvals.identity import OidcToken
from spanseal.audit.trust import Trust
from spanseal.context import blocking
from spanseal.errors import BadInput, Denied, LedgerUnavailable, PolicyError
from spanseal.evidence.names import checked_name
from spanseal.evidence.signing import Signer
from spanseal.gate.gate import Gate
from spanseal.gate.health import Health, check_health
from spanseal.gate.host import Declaration, HostDecisions
from spanseal.gate.lifetime import Lifetime
from spanseal.gate.proposal import Tool
from spanseal.gate.recorder import MAX_ARGUMENT_BYTES, Recorder, Settings
from spanseal.gate.scope import ActingFor
from spanseal.gate.waiting import checked_timeout
from spanseal.ledger.database import LOCK_TIMEOUT_SECONDS
from spanseal.ledger.export import export_bundle
from spanseal.ledger.keyring import public_keys_in
from spanseal.ledger.location import Location, StrPath
from spanseal.ledger.opening import open_writer
from spanseal.ledger.state.policies import announce
from spanseal.ledger.writer import Writer
from spanseal.loopgrid.api import Client, client_for
from spanseal.loopgrid.link import Link
from spanseal.loopgrid.mirror import Core, NoCore
from spanseal.loopgrid.policy import CoreEvaluator, CorePolicy
from spanseal.loopgrid.view import decision_view
from spanseal.policy.combined import Policies
from spanseal.policy.live import LivePolicies
from spanseal.policy.protocol import Policy
from spanseal.tracing import reporting
from spanseal.tracing.metrics import gauge
from spanseal.tracing.processor import EvidenceProcessor

if TYPE_CHECKING:
    from agent_framework import AgentContext, Content

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
OnDeny = Literal["tell_model", "raise"]
PolicySource = StrPath | Policy | CorePolicy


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
        policy: PolicySource | Sequence[PolicySource] | None = None,
        ledger: StrPath | None = None,
        *,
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
        client: Client | None = None,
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
        self.client = client_for(base_url, api_key, client, workspace_id)
        self.workspace_id: str = self.client.workspace_id if self.client else workspace_id or "default"
        self.agent_id = None if agent_id is None else checked_name("agent_id", agent_id)
        settings = Settings(
            workspace_id=self.workspace_id,
            agent_id=self.agent_id,
            observe=mode == "observe",
            on_deny=_checked_on_deny(on_deny),
            viewer_url=viewer_url,
            require_scope=require_scope,
            ask_timeout=checked_timeout(ask_timeout),
            max_argument_bytes=max_argument_bytes,
        )
        sources = _sources(policy, has_core=self.client is not None, reload=reload)
        policies = LivePolicies(sources, listed=isinstance(policy, list | tuple))

        self._location = Location.of(ledger, keys)
        writer = self._writer = open_writer(self._location, signers, lock_timeout=lock_timeout)
        writer.on_commit = reporting.committed
        self._link = Link(self.client, self._location, writer) if self.client else None
        mirror = Core(self._link, writer) if self._link else NoCore()
        for source in sources:
            if self._link and isinstance(source, CoreEvaluator):
                source.link = self._link
        _announce(writer, self.workspace_id, policies.current)
        if reload:
            policies.follow(partial(_announce, writer, self.workspace_id))

        recorder = Recorder(writer, settings, policies, mirror)
        self._gate = Gate(recorder, reporting.authorized, _own_paths(self._location, policies.current))
        self._host = HostDecisions(recorder)
        self._processor = EvidenceProcessor(recorder)
        self.span_processor: SpanProcessor = self._processor
        self.approvals = Approvals(recorder.desk, keeps_open=recorder)
        closing = (policies.close, self._processor.undecided.close, mirror.close, writer.close, reporting.flush)
        self._lifetime = Lifetime(recorder, *closing, gauge(self.workspace_id, self._location, writer, policies))

    # Any Python code.

    def acting_for(self, subject: str, *, claims: Mapping[str, Any] | None = None) -> Any:
        """Names who the agent acts for: `with` it around awaiting or reading a run, or pass it as run middleware."""
        if "agent_framework" not in sys.modules:
            return ActingFor(self._gate.scopes, subject, claims)
        from spanseal.adapters.agent_framework.runs import ActingForMiddleware

        return ActingForMiddleware(self._gate.scopes, subject, claims)

    def run(self, agent: str | None = None, conversation: str | None = None) -> RunBlock:
        """`with` or `async with` it around calls that belong together. A `conversation` outlives the run."""
        return RunBlock(self._gate, agent, conversation)

    def authorize(
        self, tool: str, arguments: Mapping[str, Any] | None = None, *, ask_timeout: float | None = None
    ) -> Authorization:
        """`with` or `async with` it around the code that makes the call. If that may not run, it raises `Denied`."""
        if not isinstance(arguments, Mapping | None):
            raise BadInput("arguments must be a mapping of names to values.")
        read = partial(declared, arguments or {})
        return Authorization(self._gate, self._processor, Tool(checked_name("tool", tool)), read, ask_timeout)

    @overload
    def guard(self, function: F, /, **options: Any) -> F: ...

    @overload
    def guard(
        self,
        *,
        name: str | None = None,
        exclude: Collection[str] = (),
        on_deny: OnDeny | Callable[[Denied], Any] = "raise",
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
        ask_timeout: float | None = None,
    ) -> Any:
        """A decorator that authorizes each call of a function, plain or async, and keeps its signature."""
        if not callable(on_deny) and on_deny not in (None, "tell_model", "raise"):
            raise BadInput('on_deny must be "tell_model", "raise", or a function that takes the Denied.')
        answer = on_deny if callable(on_deny) else str if on_deny == "tell_model" else None
        timeout = checked_timeout(ask_timeout)

        def decorate(function: F) -> F:
            signature = Signature(function, name, exclude)
            return cast(F, guarded(self._gate, self._processor, function, signature, timeout, answer))

        return decorate if function is None else decorate(function)

    @property
    def current_decision_id(self) -> str | None:
        """Inside a tool, that call's decision: a ready idempotency key. Else that of the `decision_context`.

        The calls of a host's decision share its id, so with `max_tool_calls` above 1 it does not tell them apart.
        """
        scope = self._gate.scopes.get()
        current = scope.permit or scope.host
        return current.decision_id if current else None

    # Agent Framework, which is imported only when one of these is used.

    @property
    def middleware(self) -> list[Any]:
        """Pass as `Agent(middleware=...)`, alone or anywhere among your own."""
        from spanseal.adapters.agent_framework.protect import middleware_for

        # The same objects every time, even if two threads get here at once.
        made = vars(self).get("_middleware") or vars(self).setdefault("_middleware", middleware_for(self._gate))
        return _MiddlewareList(made)

    @cached_property
    def chat_middleware(self) -> Any:
        return self.middleware[1]

    @cached_property
    def function_middleware(self) -> Any:
        return self.middleware[2]

    def protect(self, agent: T) -> T:
        """Installs the middleware on a built agent or workflow, and on the agents that it delegates to."""
        from spanseal.adapters.agent_framework.protect import protect

        protect(agent, self._gate, self.middleware)
        return agent

    async def review(
        self, request: "Content", *, approved: bool, reviewer: str | OidcToken, reason: str = ""
    ) -> "Content":
        """Records a person's answer to an approval request, and returns the response to hand to the agent."""
        from spanseal.adapters.agent_framework.approvals import review

        return await review(self._gate, request, approved, reviewer, reason)

    # Decisions that the host creates, and the record of any decision.

    @property
    def require_scope(self) -> bool:
        """Whether a bridge without a policy refuses calls outside a `decision_context`."""
        return self._gate.recorder.settings.require_scope

    @require_scope.setter
    def require_scope(self, required: bool) -> None:
        self._gate.recorder.settings = replace(self._gate.recorder.settings, require_scope=required)

    @property
    def streamed_responses_not_recorded(self) -> int:
        """For code that came from `loopgrid-microsoft-agent`. It is 0, because no stream goes unrecorded here."""
        return 0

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
        declaration = Declaration(
            decision_type=decision_type,
            agent=agent,
            authority=authority,
            model=model,
            context=context,
            proposed_action=proposed_action,
            metadata=metadata or {},
            privacy_mode=privacy_mode,
            max_tool_calls=max_tool_calls,
        )
        return self._host.start(declaration, policy, idempotency_key)

    def record_policy(self, decision_id: str, policy: Mapping[str, Any]) -> dict[str, Any]:
        """Records the host's verdict: its `decision`, `policy_id` and `version`."""
        return self._host.record_policy(decision_id, policy)

    @contextmanager
    def decision_context(self, decision_id: str) -> Iterator[Self]:
        """Runs inside it are governed by a decision from `start_decision`."""
        with self._gate.scopes.changed(host=self._host.host(decision_id), permit=None):
            yield self

    def record_human_review(
        self, decision_id: str, *, reviewer: str | OidcToken, approved: bool, reason: str = ""
    ) -> dict[str, Any]:
        """Records a person's answer, for any decision that waits for one."""
        return self._host.record_review(decision_id, reviewer, approved, reason)

    def record_outcome(
        self, decision_id: str, outcome: Mapping[str, Any], *, observer: str = "application"
    ) -> dict[str, Any]:
        """Records, in the clear, what the host saw happen in the world. The bridge never does this by itself."""
        return self._host.record_outcome(decision_id, outcome, observer)

    def get_decision(self, decision_id: str) -> dict[str, Any]:
        """The decision's `summary`, `events`, `coverage` and `verification`, from the local ledger.

        With LoopGrid Core, it first looks there for a review that the decision waits for.
        """
        checked_name("decision_id", decision_id)
        if self._link:
            with suppress(LedgerUnavailable):  # A decision that does not verify is still shown, with its failures.
                blocking(self._gate.recorder.mirror.fetch_review(decision_id))
        self._writer.flush()
        with self._location.read() as records:
            return decision_view(records, decision_id, Trust(public_keys_in(self._location.keys)))

    def export_evidence(self, decision_id: str, include_payloads: bool = True) -> bytes:
        """The decision's bundle, as ZIP bytes: Core's if the decision is written through, else the ledger's.

        The ledger's holds no raw content, so `include_payloads` matters only to Core.
        """
        checked_name("decision_id", decision_id)
        if self._link and self._writer.commit_blocking(lambda tx: tx.decision(decision_id)).value.header.core:
            return self._link.bundle(decision_id, include_payloads).result()
        return export_bundle(self._location, self._writer, decision_id)

    def health(self, timeout: float = 2) -> Health:
        """Whether a call could be authorized now. It blocks for up to `timeout` seconds, and adds no event."""
        return check_health(self._gate.recorder, timeout)

    def close(self) -> None:
        """Writes and syncs what is queued. Later calls are refused. It also runs at a normal exit."""
        self._lifetime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def parts_of(bridge: Bridge) -> tuple[Gate, EvidenceProcessor]:
    """All that an adapter gets of a bridge."""
    return bridge._gate, bridge._processor


def _checked_on_deny(on_deny: OnDeny | None) -> OnDeny | None:
    if on_deny not in (None, "tell_model", "raise"):
        raise BadInput('on_deny must be "tell_model" or "raise".')
    return on_deny


def _sources(policy: object, *, has_core: bool, reload: bool) -> list[Path | Policy]:
    sources: list[Path | Policy] = []
    if isinstance(policy, list | tuple) and not policy:
        raise PolicyError("The list of policies is empty.")
    for each in policy if isinstance(policy, list | tuple) else [] if policy is None else [policy]:
        if isinstance(each, CorePolicy) and not has_core:
            raise PolicyError("A CorePolicy needs LoopGrid Core: pass base_url or client.")
        if not isinstance(each, str | os.PathLike | CorePolicy | Policy):
            raise PolicyError("policy must be a file's path, an object with a `decide(call)` method, or a list.")
        source = CoreEvaluator(each) if isinstance(each, CorePolicy) else each
        sources.append(Path(source) if isinstance(source, str | os.PathLike) else source)
    if reload and not any(isinstance(source, Path) for source in sources):
        raise PolicyError("reload=True follows policy files, and policy names none.")
    return sources


def _own_paths(location: Location, policies: Policies) -> list[str]:
    ledgers = {location.path, location.path.resolve()} if location.path else set()
    files = [Path(f"{ledger}{ending}") for ledger in ledgers for ending in ("", "-wal", "-shm", "-journal")]
    return [str(path.absolute()) for path in (*files, location.keys, *(file.path for file in policies.files)) if path]


def _announce(writer: Writer, workspace_id: str, policies: Policies, before: Policies | None = None) -> None:
    """It is queued ahead of any call that these policies judge."""
    for file, name, was in zip(policies.files, policies.names, (before or policies).names, strict=True):
        job = partial(announce, workspace_id=workspace_id, name=name, policy_id=file.id, version=file.version)
        writer.post(partial(job, source=file.text, was=None if was in policies.names else was))
