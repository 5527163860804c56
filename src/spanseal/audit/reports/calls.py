"""One row for each tool call, from verified events only. The rows wait in a temporary file until all have held."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from spanseal.audit.periods.retained_values import Selection
from spanseal.audit.reports.listing import verdict_word
from spanseal.audit.text import counted
from spanseal.audit.verifying.disclosure import Disclosure
from spanseal.audit.verifying.follower import Batch, Followed
from spanseal.evidence.canonical import Json, canonical, decode
from spanseal.evidence.events import CREATED
from spanseal.evidence.halts import Halt
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import ALLOWED
from spanseal.evidence.states import State, state_of
from spanseal.evidence.terms import people, person
from spanseal.ledger.scratch import Scratch, scratch

MAX_ARGUMENT_COLUMNS = 100  # A model can make up names. The rest share one column.
MAX_NAMES_OFFERED = 20
# What came of a call, by its status.
RESULTS = {
    "ran": ("executed", "failed", "paused"),
    "ungoverned": ("ungoverned",),
    "unknown": ("started", "unknown"),
    "refused": ("denied", "rejected", "expired"),
    "not run": ("pending", "skipped"),
}
_RESULT_OF = {status: result for result, statuses in RESULTS.items() for status in statuses}
_SCHEMA = (
    """CREATE TABLE calls (
        seq INTEGER PRIMARY KEY, last_seq INTEGER, in_period INTEGER, is_replay INTEGER, decision_id TEXT, call BLOB
    )""",
    "CREATE TABLE arguments (seq INTEGER PRIMARY KEY, value BLOB)",
    "CREATE TABLE erased (decision_id TEXT PRIMARY KEY)",
    "CREATE TABLE names (workspace TEXT, tool TEXT, PRIMARY KEY (workspace, tool))",  # Of the period, listed or not.
)
_ADD_CALL = """INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (seq) DO UPDATE SET last_seq = excluded.last_seq,
    in_period = in_period OR excluded.in_period, call = excluded.call"""
_LISTED = "FROM calls LEFT JOIN arguments USING (seq) WHERE in_period AND NOT is_replay"


class Call(Struct):
    """The columns of a report, in their order."""

    decision_id: str
    time: str  # When it was proposed.
    workspace: str
    agent: str
    subject: str | None
    tool: str | None
    verdict: str | None
    rule: str | None
    policy: str | None
    policy_version: str | None
    reviewers: tuple[str, ...]
    assurance: tuple[str, ...]  # Of each reviewer.
    status: str
    outcome: str | None  # As JSON.
    trace_id: str | None
    started: str | None  # When it was first cleared to run.
    times_started: int
    would_have: str | None
    incidents: tuple[str, ...]
    warnings: tuple[str, ...]
    witnessed: bool | None = None  # None if no witnesses were checked.
    exceptions: tuple[str, ...] = ()
    state: str = ""
    halt: str | None = None
    erased: bool = False
    approved_by: tuple[str, ...] = ()  # Also where it was then rejected or revoked.

    @property
    def result(self) -> str:
        return _RESULT_OF[self.status]


class Row(NamedTuple):
    call: Call
    arguments: Json | None  # None unless they were disclosed.


class Report:
    """Give it every batch, then any disclosures, then `finish`. Only then read its rows."""

    def __init__(self, database: Scratch, wanted: Selection, is_replay: Callable[[str], bool]) -> None:
        self.wanted = wanted
        self.argument_names: dict[str, None] = {}
        self.has_other_arguments = False
        self._database = database
        self._is_replay = is_replay
        self._as_of = ""
        self._pending: dict[int, Decision] = {}  # How these stand is known only at the end.
        self._halts: Mapping[str, Halt] = {}
        self._witnessed: int | None = None

    def add(self, batch: Batch) -> None:
        latest: dict[int, Followed] = {}
        in_period = set()
        for each in batch.events:
            if each.decision.header.kind == "tool":
                latest[each.first_seq] = each
                if each.event.body.occurred_at in self.wanted.period:
                    in_period.add(each.first_seq)
            elif each.decision.header.kind == "erasure" and each.event.body.event_type == CREATED:
                listed = each.decision.action.get("erased")
                ids = [(str(one),) for one in listed] if isinstance(listed, list) else []
                self._database.run_many("INSERT OR IGNORE INTO erased VALUES (?)", ids)
        self._halts = batch.place.standing.unlifted
        rows = []
        for seq, each in latest.items():
            decision, workspace = each.decision, each.event.body.workspace_id
            if self.wanted.takes(workspace, decision.tool):
                apart = self.wanted.workspace is None and self._is_replay(workspace)
                if decision.status == "pending":
                    self._pending[seq] = decision
                else:
                    self._pending.pop(seq, None)
                call = _call(decision, state_of(decision, each.event.body.occurred_at, {}))
                packed = msgspec.msgpack.encode(astuple(call))
                rows.append((seq, each.event.seq, seq in in_period, apart, decision.decision_id, packed))
        self._database.run_many(_ADD_CALL, rows)
        names = {(latest[seq].event.body.workspace_id, latest[seq].decision.tool or "") for seq in in_period}
        self._database.run_many("INSERT OR IGNORE INTO names VALUES (?, ?)", list(names))

    def disclose(self, disclosures: Iterable[tuple[int, Disclosure]]) -> None:
        """Each has been checked, and comes with the seq of its decision's first event. A call shows its first."""
        for seq, disclosure in disclosures:
            is_listed = self._database.one(f"SELECT 1 {_LISTED} AND seq = ? AND value IS NULL", seq)
            if is_listed and disclosure.field == "arguments" and isinstance(disclosure.value, dict):
                self._database.run("INSERT INTO arguments VALUES (?, ?)", seq, encoded := canonical(disclosure.value))
                for name in decode(encoded):
                    if len(self.argument_names) < MAX_ARGUMENT_COLUMNS:
                        self.argument_names[name] = None
                    self.has_other_arguments |= name not in self.argument_names

    def finish(self, as_of: str, witnessed: int | None) -> None:
        """An approval is over if its time was up `as_of` then. `witnessed` counts events, if that was checked."""
        self._as_of, self._witnessed = as_of, witnessed

    def __len__(self) -> int:
        return int(self._database.run(f"SELECT count(*) {_LISTED}")[0][0])

    def rows(self) -> Iterator[Row]:
        """In the order in which the calls were proposed."""
        query = f"SELECT seq, last_seq, decision_id IN erased, call, value {_LISTED} ORDER BY seq"
        for seq, last_seq, erased, packed, arguments in self._database.stream(query):
            if pending := self._pending.get(seq):
                call = _call(pending, state_of(pending, self._as_of, self._halts))
            else:
                call = Call(*msgspec.msgpack.decode(packed))
            call.erased = bool(erased)
            call.witnessed = None if self._witnessed is None else last_seq <= self._witnessed
            call.exceptions = _exceptions(call)
            yield Row(call, decode(arguments) if arguments else None)

    def notes(self) -> Iterator[str]:
        """Which calls are left out, and which have arguments."""
        if scope := self.wanted.scope():
            yield f"Only calls{scope} are listed and counted."
        packed = self._database.stream("SELECT call FROM calls WHERE in_period AND is_replay")
        for workspace, calls in Counter(Call(*msgspec.msgpack.decode(call)).workspace for (call,) in packed).items():
            yield f"Left out: {counted(calls, 'call')} of a replay, which `--workspace {workspace}` lists."
        if self.argument_names:
            [(shown,)] = self._database.run("SELECT count(*) FROM arguments")
            yield f"Arguments are disclosed for {shown:,} of the {len(self):,} calls, and match their commitments."

    def unmatched(self) -> Iterator[str]:
        """A mistyped name must not pass for a period without such calls."""
        workspace, query = self.wanted.workspace, "SELECT DISTINCT {0} FROM names WHERE {1} ORDER BY {0}"
        workspaces = [name for (name,) in self._database.run(query.format("workspace", "1"))]
        if workspaces and workspace not in (None, *workspaces):
            yield f'No call of the period is in the workspace "{workspace}". There are calls in: {_some(workspaces)}.'
        within = query.format("tool", "workspace = coalesce(?, workspace)")
        tools = [name for (name,) in self._database.run(within, workspace)]
        for pattern in self.wanted.tools if tools else ():
            if not any(fnmatchcase(tool, pattern) for tool in tools):
                yield f'No call of the period is of the tool "{pattern}". There are calls of: {_some(tools)}.'


@contextmanager
def new_report(wanted: Selection, is_replay: Callable[[str], bool]) -> Iterator[Report]:
    with scratch(*_SCHEMA) as database:
        yield Report(database, wanted, is_replay)


def _call(decision: Decision, state: State) -> Call:
    opening, would_have = decision.opening, decision.header.would_have or {}
    ruling, review = decision.ruling or would_have, state.answer
    # Whoever rejected a call or revoked its approval answers for that, whatever approvals it had.
    reviews = [review] if review and not review.approved else decision.approvals
    reviewers = {person(each.reviewer): each for each in reviews}.values()
    return Call(
        *(opening.decision_id, opening.occurred_at, opening.workspace_id, decision.agent),
        *(decision.header.subject, decision.tool, verdict_word(decision.verdict)),
        rule=_text(ruling.get("rule_id")),
        policy=_text(ruling.get("policy_id")),
        policy_version=_text(ruling.get("version")),
        reviewers=tuple(each.reviewer or "(the host)" for each in reviewers),
        assurance=tuple(each.assurance for each in reviewers),
        status="expired" if state.word == "expired" else state.status,
        outcome=None if decision.outcome is None else _text(decision.outcome),
        trace_id=decision.trace_id,
        started=decision.started_at,
        times_started=decision.requests,
        would_have=verdict_word(_text(would_have.get("decision"))),
        incidents=decision.incidents,
        warnings=decision.warnings,
        state=state.word,
        halt=state.halt_id,
        approved_by=people(decision.approvals),
    )


def _exceptions(call: Call) -> tuple[str, ...]:
    applies = {
        "ungoverned": call.result == "ungoverned",
        "unknown": call.result == "unknown",
        "refused": call.result == "refused" or (call.incidents and call.status != "skipped"),
        "unenforced": call.would_have not in (None, verdict_word(ALLOWED)),
        "irregular": call.warnings,
        "unwitnessed": call.witnessed is False,
    }
    return tuple(name for name, holds in applies.items() if holds)


def _some(names: list[str]) -> str:
    more = len(names) - MAX_NAMES_OFFERED
    return ", ".join(names[:MAX_NAMES_OFFERED]) + (f" and {more:,} more" if more > 0 else "")


def _text(value: object) -> str | None:
    """A host's own verdict can hold anything."""
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)
