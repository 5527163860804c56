"""Wires the policy, the ledger, the gate and the adapters together."""

import atexit
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Literal, Self, TypeVar

from agent_framework import Content
from opentelemetry.sdk.trace import SpanProcessor

from spanseal.adapters.agent_framework import approvals
from spanseal.adapters.agent_framework.calls import CallMiddleware
from spanseal.adapters.agent_framework.models import ModelMiddleware
from spanseal.adapters.agent_framework.protect import protect
from spanseal.adapters.agent_framework.runs import ActingFor, RunMiddleware
from spanseal.audit.trust import Trust
from spanseal.errors import BadInput, LedgerUnavailable, PolicyError
from spanseal.evidence.signing import Signer
from spanseal.gate.gate import Gate
from spanseal.gate.host import Declaration, HostDecisions
from spanseal.gate.recorder import Recorder, Settings
from spanseal.gate.reviewers import OidcToken
from spanseal.gate.scope import checked_name
from spanseal.ledger.export import export_bundle
from spanseal.ledger.keyring import public_keys_in
from spanseal.ledger.location import Location, StrPath
from spanseal.ledger.opening import open_writer
from spanseal.loopgrid.api import Client, client_for
from spanseal.loopgrid.mirror import Mirror
from spanseal.loopgrid.policy import CoreEvaluator, CorePolicy
from spanseal.loopgrid.view import decision_view
from spanseal.policy.loader import load_policy
from spanseal.policy.protocol import Policy, PolicySettings
from spanseal.policy.rules import PolicyFile
from spanseal.tracing.processor import EvidenceProcessor

T = TypeVar("T")


class Bridge:
    """Authorizes an agent's tool calls and keeps signed evidence of them. docs/reference.md lists the arguments.

    Make one per process and share it between agents, threads and event loops. It survives a fork.
    """

    def __init__(
        self,
        policy: StrPath | Policy | CorePolicy | None = None,
        ledger: StrPath | None = None,
        *,
        keys: StrPath | None = None,
        signers: Sequence[Signer] = (),
        mode: Literal["enforce", "observe"] = "enforce",
        on_deny: Literal["tell_model", "raise"] | None = None,
        workspace_id: str | None = None,
        agent_id: str | None = None,
        viewer_url: str | None = None,
        require_scope: bool = True,
        base_url: str | None = None,
        api_key: str | None = None,
        client: Client | None = None,
    ) -> None:
        if mode not in ("enforce", "observe"):
            raise BadInput('mode must be "enforce" or "observe".')
        if on_deny not in (None, "tell_model", "raise"):
            raise BadInput('on_deny must be "tell_model" or "raise".')
        if workspace_id is not None:
            checked_name("workspace_id", workspace_id)
        self.client = client_for(base_url, api_key, client, workspace_id)
        if isinstance(policy, str | os.PathLike):
            policy = load_policy(policy)
        elif isinstance(policy, CorePolicy):
            if self.client is None:
                raise PolicyError("A CorePolicy needs LoopGrid Core: pass base_url or client.")
        elif policy is not None and not isinstance(policy, Policy):
            raise PolicyError("policy must be a file's path, or an object with a `decide(call)` method.")
        self.workspace_id: str = self.client.workspace_id if self.client else workspace_id or "default"
        self.agent_id = None if agent_id is None else checked_name("agent_id", agent_id)
        settings = Settings(self.workspace_id, agent_id, mode == "observe", on_deny, viewer_url, require_scope)
        policy_settings = policy.settings if isinstance(policy, PolicyFile) else PolicySettings()

        self._location = Location.of(ledger, keys)
        self._writer = open_writer(self._location, signers)
        self._mirror = Mirror(self.client, self._location, self._writer) if self.client else None
        recorder = Recorder(self._writer, settings, policy_settings, self._mirror)
        if isinstance(policy, CorePolicy):
            policy = CoreEvaluator(policy, self._mirror) if self._mirror else None
        self._gate = Gate(recorder, policy)
        self._host = HostDecisions(recorder)
        self.chat_middleware, self.function_middleware = ModelMiddleware(self._gate), CallMiddleware(self._gate)
        self._middleware = (RunMiddleware(self._gate), self.chat_middleware, self.function_middleware)
        self.span_processor: SpanProcessor = EvidenceProcessor(recorder)
        atexit.register(self.close)

    @property
    def middleware(self) -> list[Any]:
        """Pass as `Agent(middleware=...)`, alone or anywhere among your own."""
        return list(self._middleware)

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

    def protect(self, agent: T) -> T:
        """Installs the middleware on a built agent or workflow, and on the agents that it delegates to."""
        protect(agent, self._gate, self._middleware)
        return agent

    def acting_for(self, subject: str) -> ActingFor:
        """Names who the agent acts for: `with` it around awaiting or reading a run, or pass it as run middleware."""
        return ActingFor(self._gate.scopes, subject)

    @property
    def current_decision_id(self) -> str | None:
        """Inside a tool, that call's decision: a ready idempotency key. Else that of the `decision_context`.

        The calls of a host's decision share its id, so with `max_tool_calls` above 1 it does not tell them apart.
        """
        scope = self._gate.scopes.get()
        current = scope.permit or scope.host
        return current.decision_id if current else None

    async def review(self, request: Content, *, approved: bool, reviewer: str | OidcToken, reason: str = "") -> Content:
        """Records a person's answer to an approval request, and returns the response to hand to the agent."""
        return await approvals.review(self._gate, request, approved, reviewer, reason)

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
        with suppress(LedgerUnavailable):  # A decision that does not verify is still shown, with its failures.
            self._host.fetch_review(decision_id)
        self._writer.flush()
        with self._location.read() as records:
            return decision_view(records, decision_id, Trust(public_keys_in(self._location.keys)))

    def export_evidence(self, decision_id: str, include_payloads: bool = True) -> bytes:
        """The decision's bundle, as ZIP bytes: Core's if the decision is written through, else the ledger's.

        The ledger's holds no raw content, so `include_payloads` matters only to Core.
        """
        checked_name("decision_id", decision_id)
        if self._mirror and self._writer.commit_blocking(lambda tx: tx.decision(decision_id)).value.header.core:
            return self._mirror.bundle(decision_id, include_payloads).result()
        return export_bundle(self._location, self._writer, decision_id)

    def close(self) -> None:
        """Writes and syncs what is queued. Later calls are refused. It also runs at a normal exit."""
        atexit.unregister(self.close)
        if self._mirror:
            self._mirror.close()
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
