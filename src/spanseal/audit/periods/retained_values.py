"""Turns the arguments that `retain` kept into disclosures, each checked against its signed commitment."""

import json
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec import Struct

from spanseal.audit.verifying.disclosure import Disclosure, check_disclosure
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.evidence.events import timestamp
from spanseal.evidence.extracts import Period
from spanseal.ledger.keyring import Secret
from spanseal.ledger.state import retained


class Selection(Struct, frozen=True):
    """Which calls are wanted: those with an event in the period, of any of the tools, in the workspace."""

    period: Period = Period()
    tools: tuple[str, ...] = ()  # Patterns.
    workspace: str | None = None

    def takes(self, workspace: str, tool: str | None) -> bool:
        named = not self.tools or any(fnmatchcase(tool or "", pattern) for pattern in self.tools)
        return named and self.workspace in (None, workspace)

    def scope(self) -> str:
        """Words to follow "calls". They are empty if every tool and workspace is wanted."""
        tools = f" of the tool {' or '.join(self.tools)}" if self.tools else ""
        return tools + ("" if self.workspace is None else f" in the workspace {self.workspace}")


class Value(NamedTuple):
    seq: int  # That of the event which committed to it.
    decision_seq: int
    disclosure: Disclosure


def retained_values(audit: LedgerAudit, secret: Secret, seqs: range, wanted: Selection) -> Iterator[Value]:
    """For a range that has been verified. What has expired or was erased is passed over."""
    records, now = audit.records, timestamp()
    for entry in retained.decisions(records, now, up_to=seqs[-1]):
        if not wanted.takes(entry.workspace_id, entry.tool):
            continue
        events = [event for event in records.events(entry) if event.seq <= seqs[-1]]
        if not any(event.seq in seqs and event.body.occurred_at in wanted.period for event in events):
            continue
        held, salts = retained.of_decision(records, secret, entry, now), secret.salts(records.seed(entry) or b"")
        for event in events:
            if (event_id := event.body.event_id) in held:
                salt, value = salts.salt(event_id, "arguments").hex(), json.loads(held[event_id])
                disclosure = Disclosure("spanseal/disclosure/1", entry.decision_id, event_id, "arguments", salt, value)
                check_disclosure(disclosure, [event])
                yield Value(event.seq, entry.seq, disclosure)
