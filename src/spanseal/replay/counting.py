"""Counts what a file of conversations holds, and what a replay of it came to."""

from collections import Counter
from pathlib import Path

from spanseal.audit.text import counted
from spanseal.errors import BadInput
from spanseal.evidence.canonical import Json
from spanseal.evidence.events import POLICY_EVALUATED
from spanseal.evidence.payloads import ALLOWED, APPROVAL_REQUIRED, BLOCKED
from spanseal.ledger.location import Location
from spanseal.ledger.records import Filter
from spanseal.replay.conversations import read_conversations


def count(file: Path) -> tuple[int, int]:
    """The conversations, and the calls that a provider ran."""
    conversations, by_provider = 0, Counter[bool]()
    for exchanges in read_conversations(file):
        conversations += 1
        by_provider.update(call.hosted for exchange in exchanges for turn in exchange.turns for call in turn.calls)
    if not conversations:
        raise BadInput(f"{file}:1: the file holds no conversations.")
    if not by_provider[False]:
        raise BadInput(
            f"{file}: no tool call that a policy could judge was found in {counted(conversations, 'conversation')}. "
            "If the calls are written inside the replies' text, convert them to `tool_calls`."
        )
    return conversations, by_provider[True]


def tally(location: Location, workspace_id: str) -> tuple[Json, Counter[tuple[str, str, str]]]:
    """Counts what the ledger says happened, so that the report and the evidence cannot differ."""
    verdicts: Counter[str | None] = Counter()
    stopped: Counter[tuple[str, str, str]] = Counter()
    approved = 0
    with location.read() as records:
        for entry in records.entries(Filter(kind="tool", workspace_id=workspace_id)):
            if entry.verdict is None:  # The provider ran it.
                continue
            verdicts[entry.verdict] += 1
            approved += entry.verdict == APPROVAL_REQUIRED and entry.status == "executed"
            for body in (event.body for event in records.events(entry)) if entry.verdict != ALLOWED else ():
                if body.event_type == POLICY_EVALUATED:
                    effect = "deny" if entry.verdict == BLOCKED else "ask"
                    # When a window frees up goes by the replay's own clock, and would split a limit's row.
                    reason = body.payload["reason"].partition(" There is room again at ")[0]
                    stopped[body.payload["rule_id"], effect, reason] += 1
    totals = {"allowed": verdicts[ALLOWED], "asked": verdicts[APPROVAL_REQUIRED], "denied": verdicts[BLOCKED]}
    return {"tool_calls": verdicts.total(), **totals, "approved": approved}, stopped
