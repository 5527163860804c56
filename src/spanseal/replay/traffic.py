"""Past tool calls, from a file of conversations or from the ledger."""

import json
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import NamedTuple

from spanseal.evidence.canonical import Json, Value, label, plain
from spanseal.evidence.events import timestamp
from spanseal.evidence.lifecycle import begin
from spanseal.evidence.names import UNKNOWN_AGENT
from spanseal.ledger.keyring import Secret
from spanseal.ledger.records import Entry, Filter, Records
from spanseal.ledger.state import retained
from spanseal.policy.protocol import Call
from spanseal.replay import is_replay
from spanseal.replay.conversations import read_conversations

HOW_TO_RETAIN = 'To keep arguments, add `retain: [{tools: ["*"], for: 14d}]` to the policy, and let the agent run.'


class Past(NamedTuple):
    call: Call
    has_arguments: bool
    run: str | None  # Its conversation in a file, or its outermost run in the ledger.
    entry: Entry | None = None


def in_file(path: Path) -> Iterator[Past]:
    """But for those that the provider ran."""
    for n, exchanges in enumerate(read_conversations(path)):
        for made in (call for each in exchanges for turn in each.turns for call in turn.calls if not call.hosted):
            arguments = _object(made.arguments)
            yield Past(Call(label(made.tool), arguments or {}), arguments is not None, str(n))


def takes(workspace: str | None) -> Callable[[str], bool]:
    """Without a `workspace`, all but those of replays."""
    return lambda name: name == workspace if workspace else not is_replay(name)


def in_ledger(records: Records, secret: Callable[[], Secret], workspace: str | None) -> Iterator[Past]:
    """Oldest first. The `secret` is asked for only if arguments were retained."""
    records.require_workspace(workspace)
    now, wanted, secret, outermost = timestamp(), takes(workspace), cache(secret), dict[str | None, str]()
    kept = {entry.seq for entry in retained.decisions(records, now, records.seal().size)}
    for entry in records.entries(Filter(workspace_id=workspace)):
        run = outermost.get(entry.parent_decision_id, entry.parent_decision_id)
        if entry.kind == "run":
            outermost[entry.decision_id] = run or entry.decision_id
        if entry.kind != "tool" or not entry.tool or not wanted(entry.workspace_id):
            continue
        values = retained.of_decision(records, secret(), entry, now) if entry.seq in kept else {}
        if not values:
            yield Past(Call(entry.tool, subject=entry.subject), False, run, entry)
        for encoded in values.values():
            decision = begin(records.events(entry)[0].body)
            call = Call(
                entry.tool,
                Value.from_tagged(json.loads(encoded)).value,
                entry.subject,
                "" if entry.agent == UNKNOWN_AGENT else entry.agent,
                now=datetime.fromisoformat(entry.created_at),
                client=decision.header.client or "",
                server=str(decision.action.get("server") or ""),
            )
            yield Past(call, True, run, entry)


def _object(text: str) -> Json | None:
    try:
        arguments = plain(json.loads(text or "{}"))
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None
