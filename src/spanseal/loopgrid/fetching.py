"""What an operator asks of LoopGrid Core. The API key is read from the environment, never from a flag."""

import os
import re
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from spanseal.audit.verifying.bundle import verify_bundle
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.trust import Trust, Verified
from spanseal.audit.verifying.unpacking import read_bundle
from spanseal.errors import BadInput, Invalid
from spanseal.ledger.location import Location
from spanseal.loopgrid.api import Api, Client, CoreRefused, Deadline, client_for
from spanseal.loopgrid.comparing import compare, delivered_as

# Longer than Core's rate-limit window. Core also verifies its whole workspace before it answers with a bundle.
PATIENCE_SECONDS = 90


def client_at(core_url: str, workspace_id: str) -> Client:
    return client_for(core_url, os.environ.get("LOOPGRID_API_KEY"), None, workspace_id)


def fetch_bundle(core_url: str, workspace_id: str, core_id: str) -> bytes:
    with _patient(core_url, workspace_id) as api:
        return api.bundle(core_id, Deadline.after(PATIENCE_SECONDS))


def chain_problem(core_url: str, workspace_id: str) -> str | None:
    with _patient(core_url, workspace_id) as api:
        return api.chain_problem(Deadline.after(PATIENCE_SECONDS))


def _patient(core_url: str, workspace_id: str) -> closing[Api]:
    client = client_at(core_url, workspace_id)
    client.timeout = PATIENCE_SECONDS / 3
    return closing(Api(client))


@dataclass(frozen=True)
class Comparison:
    """The Core to compare with, and the keys that its signature must be by."""

    core_url: str
    trust: Trust

    def verify(self, locally: Callable[[], Verified], location: Location, trust: Trust, target: str | None) -> Verified:
        """Adds the comparison to the checks that `locally` makes."""
        if target is None or not re.fullmatch(r"dec_\w+", target):
            raise BadInput("--core compares one decision. Give its id.")
        local = locally()
        with location.read() as records:
            entry = records.entry(target)
            ours = [event.body for event in LedgerAudit(records, trust).decision(entry).events]
            core_id = delivered_as(records, entry)
        try:
            bundle = fetch_bundle(self.core_url, entry.workspace_id, core_id)
        except CoreRefused as error:
            raise Invalid(f"Core has no copy of {core_id}. {error}") from None
        if problem := chain_problem(self.core_url, entry.workspace_id):
            raise Invalid(problem)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "core.zip")
            path.write_bytes(bundle)
            try:
                theirs = verify_bundle(read_bundle(path), self.trust)
            except Invalid as error:
                advised = (problem.replace("--key or --key-id", "--core-key") for problem in error.problems)
                raise Invalid(*(f"Core's bundle: {problem}" for problem in advised)) from None
        warnings = (*theirs.verified.warnings, *compare(ours, [event.body for event in theirs.events]))
        (signer,) = theirs.verified.signers
        if not self.trust.checked:
            warnings += (f"Core's signer {signer} was not checked. Name the one that you trust with --core-key.",)
        about = {"decision_id": core_id, "signer": signer, "signer_checked": self.trust.checked}
        return replace(
            local,
            summary=f"{local.summary} Core has the same events, as {core_id}.",
            details=local.details | {"core": about},
            warnings=(*local.warnings, *warnings),
        )
