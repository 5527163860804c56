"""A gate in this process: its policies, its ledger and its keys."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from spanseal.audit.verifying.trust import Trust
from spanseal.context import blocking
from spanseal.errors import LedgerUnavailable, PolicyError
from spanseal.evidence.canonical import Json
from spanseal.evidence.signing import Signer
from spanseal.gate.admit import Caller
from spanseal.gate.gate import Gate
from spanseal.gate.session import Session
from spanseal.gate.sweeping import Sweeper
from spanseal.ledger.export import export_bundle
from spanseal.ledger.keyring import public_keys_in
from spanseal.ledger.leaks import holds_secret
from spanseal.ledger.location import Location
from spanseal.ledger.opening import open_writer
from spanseal.ledger.state.policies import announce
from spanseal.ledger.writer import Writer
from spanseal.loopgrid.api import Client
from spanseal.loopgrid.link import Link
from spanseal.loopgrid.mirror import Core, NoCore
from spanseal.loopgrid.policy import CoreEvaluator, CorePolicy
from spanseal.loopgrid.view import decision_view
from spanseal.policy.combined import Policies
from spanseal.policy.live import LivePolicies
from spanseal.policy.own_files import names_own_file
from spanseal.policy.protocol import Policy
from spanseal.tracing import reporting
from spanseal.tracing.metrics import gauge


class Embedded:
    def __init__(
        self,
        policy: object,
        location: Location,
        workspace_id: str,
        *,
        signers: Sequence[Signer],
        core: Client | None,
        reload: bool,
        lock_timeout: float,
    ) -> None:
        sources = _sources(policy, has_core=core is not None, reload=reload)
        policies = self.policies = LivePolicies(sources, listed=isinstance(policy, list | tuple))
        self.location = location
        writer = self.writer = open_writer(location, signers, lock_timeout=lock_timeout)
        writer.on_commit = reporting.committed
        self._link = Link(core, location, writer) if core else None
        self._mirror = Core(self._link, writer) if self._link else NoCore()
        for source in sources:
            if self._link and isinstance(source, CoreEvaluator):
                source.link = self._link
        self.workspace_id = workspace_id
        self.own_paths = _own_paths(location, policies.current)
        self._sweeper = Sweeper(writer)
        self._workspaces: dict[str, Callable[[], None]] = {}  # Each with what stops its gauges.
        if reload:
            policies.follow(partial(_announce, writer, self._workspaces))

    def gate_for(self, caller: Caller) -> Gate:
        """The policies come into force in a workspace with its first caller."""
        if (workspace_id := caller.workspace_id) not in self._workspaces:
            if self._link and workspace_id != self.workspace_id:
                raise LedgerUnavailable(f"This gate writes to LoopGrid Core, and so serves only {self.workspace_id}.")
            self._workspaces[workspace_id] = gauge(workspace_id, self.location, self.writer, self.policies)
            _announce(self.writer, [workspace_id], self.policies.current)
        return Gate(Session(self.writer, self.policies, self._mirror, caller), self._sweeper, self)

    def close(self) -> None:
        for step in (
            self.policies.close,
            self._mirror.close,
            self.writer.close,
            reporting.flush,
            *self._workspaces.values(),
        ):
            step()

    # For the client, since a tool in this process can reach the gate's own files.

    def are_named_by(self, tool: str, arguments: Mapping[str, Any]) -> bool:
        return names_own_file(arguments, self.own_paths, self.policies.current.shell_arguments(tool))

    def are_shown_by(self, value: object, encoded: bytes | None) -> bool:
        return holds_secret(self.writer.keyring.folder, value, encoded)

    # For the gate.

    def view(self, decision_id: str) -> Json:
        if self._link:
            with suppress(LedgerUnavailable):  # A decision that does not verify is still shown, with its failures.
                blocking(self._mirror.fetch_review(decision_id))
        self.writer.flush()
        with self.location.read() as records:
            return decision_view(records, decision_id, Trust(public_keys_in(self.location.keys)))

    def bundle(self, decision_id: str, include_payloads: bool) -> bytes:
        if self._link and self.writer.commit_blocking(lambda tx: tx.decision(decision_id)).value.header.core:
            return self._link.bundle(decision_id, include_payloads).result()
        return export_bundle(self.location, self.writer, decision_id)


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


def _announce(writer: Writer, workspaces: Iterable[str], policies: Policies, before: Policies | None = None) -> None:
    """It is queued ahead of any call that these policies judge."""
    files = list(zip(policies.files, policies.names, (before or policies).names, strict=True))
    for workspace_id, (file, name, was) in product(tuple(workspaces), files):
        job = partial(announce, workspace_id=workspace_id, name=name, policy_id=file.id, version=file.version)
        writer.post(partial(job, source=file.text, was=None if was in policies.names else was))
