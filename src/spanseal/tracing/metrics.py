"""The `spanseal.*` instruments. docs/monitoring.md lists them."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from opentelemetry.metrics import Meter, Observation

from spanseal.errors import SpansealError
from spanseal.evidence import attributes
from spanseal.evidence import events as ev
from spanseal.evidence.canonical import Json
from spanseal.evidence.events import timestamp
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import BLOCKED, PARTIAL_APPROVAL
from spanseal.ledger.location import Location
from spanseal.ledger.records import Entry, Records
from spanseal.ledger.state import approvals, halts, outbox
from spanseal.ledger.transaction import Written
from spanseal.ledger.writer import Writer
from spanseal.policy.live import LivePolicies

# A model can invent tools, and a policy object rules. Those that come after these many are counted as `_OTHER`.
MAX_NAMES = 200
MAX_DENIED_NAMES = 100  # Apart from the others, so that a flood of denied inventions takes no real tool's place.
OTHER = "_OTHER"
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


@dataclass(frozen=True, eq=False)
class _Bridge:
    workspace_id: str
    location: Location
    writer: Writer
    policies: LivePolicies


_BRIDGES: set[_Bridge] = set()


def gauge(workspace_id: str, location: Location, writer: Writer, policies: LivePolicies) -> Callable[[], None]:
    """Has the gauges read a bridge, until the function that it returns is called."""
    _BRIDGES.add(bridge := _Bridge(workspace_id, location, writer, policies))
    return partial(_BRIDGES.discard, bridge)


class Instruments:
    """For one thread."""

    def __init__(self, meter: Meter) -> None:
        self._verdicts = meter.create_counter("spanseal.verdicts", "{verdict}", "Verdicts, signed or only observed.")
        self._calls = meter.create_counter("spanseal.calls", "{call}", "Tool calls that have ended.")
        self._incidents = meter.create_counter("spanseal.incidents", "{incident}", "Refusals other than verdicts.")
        timer = partial(meter.create_histogram, unit="s", explicit_bucket_boundaries_advisory=_SECONDS)
        self._timers = {
            "authorize": timer("spanseal.authorize.duration", description="From a proposed call to the gate's answer."),
            "commit": timer("spanseal.commit.duration", description="One transaction, with its wait for the lock."),
            "request": timer("spanseal.request.duration", description="One request to the gate service."),
        }
        self._tools, self._rules = _Names(), _Names()
        for name, unit, description, observe in _GAUGES:
            meter.create_observable_gauge(f"spanseal.{name}", [observe], unit, description)
        failures = _of_bridges(lambda bridge: bridge.policies.failed_reloads)
        meter.create_observable_counter("spanseal.policy.failed_reloads", [failures], "{reload}", "Failed reloads.")

    def time(self, what: str, seconds: float, error_type: str | None) -> None:
        self._timers[what].record(seconds, {attributes.ERROR_TYPE: error_type} if error_type else None)

    def served(self, request: str, client: str | None, status: int, seconds: float) -> None:
        about = {"spanseal.request": request, "spanseal.client": client or "", "http.response.status_code": status}
        self._timers["request"].record(seconds, about)  # type: ignore[arg-type]

    def count(self, written: Written) -> None:
        decision, body = written.decision, written.body
        if is_verdict(written):
            self._verdicts.add(1, self._about(decision))
        if status := _ending(written):
            self._calls.add(1, self._about(decision) | {attributes.STATUS: status})
        if code := incident_code(written):
            self._incidents.add(1, {attributes.WORKSPACE_ID: body.workspace_id, attributes.INCIDENT: code})

    def _about(self, decision: Decision) -> Json:
        about = describe(decision)
        denied = BLOCKED in (decision.verdict, about.get(attributes.WOULD_HAVE))
        for key, names in ((attributes.TOOL_NAME, self._tools), (attributes.RULE_ID, self._rules)):
            if key in about:
                about[key] = names.bounded(about[key], denied)
        return about


def describe(decision: Decision) -> Json:
    """Under the names that spans use. Nothing here tells one person's call from another's."""
    entry = Entry.of(0, decision)
    about = {
        attributes.WORKSPACE_ID: entry.workspace_id,
        attributes.TOOL_NAME: entry.tool,
        attributes.VERDICT: entry.verdict,
        attributes.WOULD_HAVE: entry.would_have,
        attributes.RULE_ID: entry.rule_id,
    }
    return {key: value for key, value in about.items() if value is not None}


def is_verdict(written: Written) -> bool:
    event_type = written.body.event_type
    return event_type == ev.POLICY_EVALUATED or (event_type == ev.CREATED and bool(written.decision.header.would_have))


def incident_code(written: Written) -> str | None:
    code = written.body.payload.get("code") if written.body.event_type == ev.INCIDENT else None
    return None if code == PARTIAL_APPROVAL else code


def _ending(written: Written) -> str | None:
    """The status of the call that this event ends, if it ends one."""
    decision, before, body = written.decision, written.before, written.body
    if decision.header.ungoverned:
        return None if before else decision.status
    if before is None or (before.status == "unknown" and not before.open_requests):
        return None
    match body.event_type:
        case ev.POLICY_EVALUATED if decision.verdict == BLOCKED:
            return "denied"
        case ev.REJECTED:
            return "rejected"
        case ev.EXECUTED:
            return "executed"
        case ev.RESULT | ev.INCIDENT:
            return "paused" if body.payload.get("paused") else body.payload.get("status")
    return None


class _Names:
    def __init__(self) -> None:
        self._denied, self._others = set[str](), set[str]()

    def bounded(self, name: str, denied: bool) -> str:
        known, most = (self._denied, MAX_DENIED_NAMES) if denied else (self._others, MAX_NAMES)
        if name not in self._others and len(known) < most:
            known.add(name)
        return name if name in self._others or name in self._denied else OTHER


Observe = Callable[[object], Iterable[Observation]]


def _of_bridges(read: Callable[[_Bridge], int]) -> Observe:
    def observe(_: object) -> Iterable[Observation]:
        totals = Counter[str]()
        for bridge in _BRIDGES.copy():
            totals[bridge.workspace_id] += read(bridge)
        return [Observation(total, {attributes.WORKSPACE_ID: name}) for name, total in totals.items()]

    return observe


def _of_ledgers(read: Callable[[Records, str], float]) -> Observe:
    """It reads on the metric reader's thread, with a connection of its own. A ledger that is away gives no value."""

    def observe(_: object) -> Iterable[Observation]:
        found: dict[str, float] = {}
        for location, name in {(bridge.location, bridge.workspace_id) for bridge in _BRIDGES.copy()}:
            with suppress(SpansealError), location.read() as records:
                found[name] = max(read(records, name), found.get(name, 0))
        return [Observation(value, {attributes.WORKSPACE_ID: name}) for name, value in found.items()]

    return observe


def _longest_wait(records: Records, workspace_id: str) -> float:
    _, since = approvals.count_waiting(records, workspace_id)
    return max((datetime.now(UTC) - datetime.fromisoformat(since)).total_seconds(), 0) if since else 0


def _backlog(records: Records, workspace_id: str) -> int:
    return sum(each.events for each in outbox.backlog(records) if each.workspace_id == workspace_id)


# fmt: off
_GAUGES = (
    ("queue.size", "{job}", "Writes that wait for the ledger.", _of_bridges(lambda bridge: bridge.writer.queued)),
    ("policy.stale_files", "{file}", "Policy files that changed, and could not be loaded.",
     _of_bridges(lambda bridge: len(bridge.policies.errors))),
    ("approvals.waiting", "{call}", "Calls that wait for an answer.",
     _of_ledgers(lambda records, name: approvals.count_waiting(records, name)[0])),
    ("approvals.oldest_age", "s", "How long the oldest of them has waited.", _of_ledgers(_longest_wait)),
    ("halts.active", "{halt}", "Halts in force in the ledger, for any workspace.",
     _of_ledgers(lambda records, _: len(halts.ids(records, timestamp())))),
    ("core.backlog", "{event}", "Events that are still due to LoopGrid Core.", _of_ledgers(_backlog)),
)
# fmt: on
