"""Running totals of verified events, by workspace and UTC day. They grow with days and names, and not with events.

All of a decision counts on the day that it began, because that is how the list of decisions finds it.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from datetime import datetime
from typing import Any

from spanseal.audit.reports.listing import VERDICTS, verdict_word
from spanseal.audit.verifying.follower import Batch, Follower, Place, place_after
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.left_by_archive import check_kept
from spanseal.evidence import events as ev
from spanseal.evidence.canonical import Json
from spanseal.evidence.extracts import Period
from spanseal.evidence.lifecycle import Decision, advance, begin
from spanseal.evidence.payloads import rules_in
from spanseal.ledger.state import archives
from spanseal.ledger.state.policies import Change

OBSERVED = tuple(f"would_{word}" for word in VERDICTS)
COUNTS = ("calls", *VERDICTS, *OBSERVED, "ungoverned")
ANSWERS = {ev.APPROVED: "approved", ev.REJECTED: "rejected"}
MAX_KEYS = 5000  # In one table of one day. A model can make up the names of tools.

Key = tuple[Any, ...]
Count = tuple[str, Key, int]  # A table, a key in it, and what to add.


class Tally:
    """Never changed once it is returned, so a page holds on to one with no lock."""

    def __init__(self, period: Period | None = None) -> None:
        self.period = period or Period()
        self.place = Place()
        self.first = 1  # The first event that was not archived.
        self.tables: dict[tuple[str, str, str], Counter[Key]] = {}  # By workspace, day and name.
        self.changes: tuple[Change, ...] = ()  # Of policy, also outside the period.
        self._in_force: Mapping[str, Mapping[str, str]] = {}  # By workspace and name: each text's hash, newest last.
        self._own: set[tuple[str, str, str]] = set()  # The tables that no earlier tally shares.

    def past_the_archive(self, audit: LedgerAudit) -> "Tally":
        """After a new archive, it starts again from the decisions that stayed."""
        if self.first == audit.seqs.start:
            return self
        tally, archive = Tally(self.period), archives.latest(audit.records)
        tally.place, tally.first = place_after(audit), audit.seqs.start
        for _, events in check_kept(audit):
            if events[-1].seq >= tally.first or (archive and events[0].seq in archive.kept):  # Else it is about to go.
                decision, fired = begin(events[0].body), set[str]()
                for event in (each for each in events if each.seq < tally.first):
                    decision = decision if event is events[0] else advance(decision, event.body)
                    tally._add(decision, event.body, rules := [*{*rules_in(event.body)} - fired])
                    fired.update(rules)
        return tally

    def after(self, batch: Batch) -> "Tally":
        """The batch may begin with events that were counted."""
        tally = copy(self)
        tally.place, tally.tables, tally._own = batch.place, dict(self.tables), set()
        for each in batch.events:
            if each.event.seq > self.place.size:
                tally._add(each.decision, each.event.body, each.new_rules)
        return tally

    def up_to_the_head(self, audit: LedgerAudit, see: Callable[[Batch], object] = lambda _: None) -> "Tally":
        tally = self.past_the_archive(audit)
        follower = Follower(tally.place)
        while (batch := follower.read(audit)).events:
            tally = tally.after(batch)
            see(batch)
        return tally

    def _add(self, decision: Decision, body: ev.Body, new_rules: Sequence[str]) -> None:
        workspace, began = body.workspace_id, decision.opening.occurred_at
        if decision.header.kind == "policy" and body.event_type == ev.CREATED:
            self.changes += (change := Change.of(decision),)
            stay = {k: v for k, v in self._in_force.get(workspace, {}).items() if k not in (change.name, change.was)}
            self._in_force = {**self._in_force, workspace: stay | {change.name: change.sha256}}
        if began not in self.period:
            return
        lost = None
        try:
            for name, key, amount in _counts(decision, body, new_rules, self._in_force.get(workspace, {})):
                if key in (table := self._table(workspace, began[:10], name)) or len(table) < MAX_KEYS:
                    table[key] += amount
                else:
                    lost = f"A day had too many different names, so the figures by {name} are incomplete."
        except (AttributeError, LookupError, TypeError, ValueError):  # A signature does not vouch for a shape.
            lost = f"An event of the type {body.event_type} is malformed, and is not counted."
        if lost:
            self._table(workspace, began[:10], "lost")[lost,] += 1

    def _table(self, *where: Any) -> Counter[Key]:
        if where not in self._own:
            self._own.add(where)
            self.tables[where] = Counter(self.tables.get(where))
        return self.tables[where]


def _counts(decision: Decision, body: ev.Body, rules: Sequence[str], in_force: Mapping[str, str]) -> Iterator[Count]:
    for rule in rules:
        yield "rule", (rule, "fired"), 1
    match body.event_type:
        case ev.CREATED if decision.header.kind == "tool":
            yield from _call(decision, "calls")
            if verdict := decision.header.would_have:
                yield from _call(decision, f"would_{verdict_word(verdict.get('decision'))}", verdict)
                yield _judge(verdict)
            elif decision.header.ungoverned:
                yield from _call(decision, "ungoverned")
        case ev.POLICY_EVALUATED:
            yield from _call(decision, str(verdict_word(decision.verdict)), body.payload)
            yield _judge(body.payload, decision.by_host)
        case ev.REQUESTED if isinstance(verdict := body.payload.get("bridge_policy"), dict):
            yield _judge(verdict)
        case ev.APPROVED | ev.REJECTED:
            yield "answer", (ANSWERS[body.event_type],), 1
            yield "wait", (waited(str(decision.ruled_at), body),), 1
        case ev.MODEL_COMPLETED:
            usage, asked_for = body.payload.get("usage") or {}, decision.opening.payload["model"].get("name")
            tokens = {f"{side}_tokens": usage.get(side) for side in ("input", "output")}
            is_known = all(isinstance(count, int) for count in tokens.values())
            about = decision.agent, asked_for, body.payload.get("model"), tuple(in_force.values()), is_known
            for name, count in {"model_calls": 1, **tokens}.items():
                yield "model", (*about, name), max(count, 0) if isinstance(count, int) else 0


def _call(decision: Decision, count: str, verdict: Json | None = None) -> Iterator[Count]:
    yield "hour", (decision.opening.occurred_at[:13], count), 1
    yield "tool", (decision.tool or "", count), 1
    yield "agent", (decision.agent, count), 1
    if verdict and isinstance(rule := verdict.get("rule_id"), str) and rule:
        yield "rule", (rule, count), 1


def _judge(verdict: Json, by_host: bool = False) -> Count:
    """The verdict on a host's decision is the host's word, and can hold anything."""
    return "judge", (str(verdict.get("policy_id")), None if by_host else verdict.get("policy_sha256"), by_host), 1


def waited(asked_at: str, answer: ev.Body) -> int:
    """In whole seconds, cut to three digits so that few different values need counting."""
    wait = datetime.fromisoformat(answer.occurred_at) - datetime.fromisoformat(asked_at)
    digits = str(max(int(wait.total_seconds()), 0))
    return int(digits[:3].ljust(len(digits), "0"))
