"""Which policy texts were in force, and what a verdict rested on, by the signed events."""

from collections.abc import Iterable, Iterator, Sequence

from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.evidence.canonical import Json
from spanseal.evidence.events import REQUESTED, Event
from spanseal.evidence.lifecycle import Decision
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
    digests = (verdict.get("policy_sha256") for verdict in _verdicts(decision, events))
    return list(dict.fromkeys(digest for digest in digests if isinstance(digest, str)))


def facts_from(decision: Decision, events: Sequence[Event]) -> list[str]:
    """The decisions whose facts the policy could read when it judged this call."""
    lists = (verdict.get("facts_from") for verdict in _verdicts(decision, events))
    return list(dict.fromkeys(str(each) for ids in lists if isinstance(ids, list) for each in ids))


def _verdicts(decision: Decision, events: Sequence[Event]) -> Iterator[Json]:
    """The bridge's own. The verdict on a host's decision is the host's word, and can hold anything."""
    first = None if decision.by_host else decision.ruling or decision.header.would_have
    later = (event.body.payload.get("bridge_policy") for event in events if event.body.event_type == REQUESTED)
    return (verdict for verdict in (first, *later) if isinstance(verdict, dict))
