"""Which policy texts were in force, by their signed decisions."""

from collections.abc import Iterable, Iterator

from spanseal.audit.ledger import LedgerAudit
from spanseal.evidence.events import REQUESTED
from spanseal.ledger.records import Filter
from spanseal.ledger.state.policies import Change


def changes(audit: LedgerAudit, workspace_id: str | None) -> Iterator[Change]:
    """In the log's order."""
    for entry in list(audit.records.entries(Filter(kind="policy", workspace_id=workspace_id))):
        yield Change.of(audit.decision(entry).decision)


def in_force_at(history: Iterable[Change], moment: str) -> list[Change]:
    latest: dict[tuple[str, str | None], Change] = {}
    for change in history:
        if change.since <= moment:
            latest.pop((change.workspace_id, change.was), None)
            latest[change.workspace_id, change.name] = change
    return list(latest.values())


def digests_of(audit: LedgerAudit, decision_id: str) -> list[str]:
    """The text that a decision put in force, or those that judged its call: first when proposed, then when resumed."""
    decision, events = audit.by_id(decision_id)
    if decision.header.kind == "policy":
        return [Change.of(decision).sha256]
    # The verdict on a host's decision is the host's own word.
    first = None if decision.by_host else decision.ruling or decision.header.would_have
    later = (event.body.payload.get("bridge_policy") for event in events if event.body.event_type == REQUESTED)
    digests = (verdict.get("policy_sha256") for verdict in (first, *later) if isinstance(verdict, dict))
    return list(dict.fromkeys(digest for digest in digests if isinstance(digest, str)))
