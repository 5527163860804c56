"""The rules that hold across decisions, in the log's order. `verify`, `watch` and the viewer all apply them here."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from spanseal.errors import Invalid
from spanseal.evidence.events import CREATED, REQUESTED, Body, Event
from spanseal.evidence.halts import Halt
from spanseal.evidence.lifecycle import Decision


class Standing(Struct, frozen=True):
    """What the log so far has put in force. `watch` saves it, so it stays small and each field has a default."""

    key_id: str | None = None  # The key under which decisions begin. None if no event has shown it yet.
    halts: dict[str, Halt] = {}  # By decision id. One goes when it is lifted, or a call is dated after its end.
    # Those of the second sort. That call's clock may have been fast, so they still bind a call that is dated sooner.
    lapsed: dict[str, Halt] = {}
    lapsed_until: str = ""  # The latest of their ends. No call that is dated after it need be held to them.

    @property
    def unlifted(self) -> dict[str, Halt]:
        return self.lapsed | self.halts


def standing_after(standing: Standing, event: Event, decision: Decision) -> Standing:
    """Raises `Invalid` if the event cannot happen now. `decision` already includes it."""
    if event.body.event_type == REQUESTED and (standing.halts or event.body.occurred_at < standing.lapsed_until):
        return _after_admission(standing, event.body, decision)
    if event.body.event_type != CREATED:
        return standing
    if standing.key_id not in (None, event.key_id):
        raise Invalid(f"{decision.decision_id} began under {event.key_id} when the key was {standing.key_id}.")
    if decision.header.kind == "halt":
        standing = _after_halt(standing, decision)
    key_id = str(decision.action.get("key_id")) if decision.header.kind == "key" else event.key_id
    return standing if key_id == standing.key_id else replace(standing, key_id=key_id)


def check_halt_rows(standing: Standing, rows: Mapping[str, object], now: str) -> None:
    """The gate finds halts by an unsigned table. At the log's head, that must list just those that are in force."""
    signed = {halt_id: halt.until for halt_id, halt in standing.unlifted.items() if not halt.is_over(now)}
    listed = {halt_id: until for halt_id, until in rows.items() if not (isinstance(until, str) and until <= now)}
    problems = [
        f"The halt {halt_id} is in force, and its row in the table `halts` was removed or altered, so that the gate "
        f"may not obey it. Impose it anew, and then end this one with `spanseal halt --lift {halt_id}`."
        for halt_id in signed
        if halt_id not in listed or listed[halt_id] != signed[halt_id]
    ]
    problems += (
        f"The table `halts` was altered: it lists {halt_id}, which is not a halt in force."
        for halt_id in listed
        if halt_id not in signed
    )
    if problems:
        raise Invalid(*problems)


def _after_halt(standing: Standing, decision: Decision) -> Standing:
    if halt := decision.halt:
        return replace(standing, halts=standing.halts | {decision.decision_id: halt})
    halts, lapsed = (
        {halt_id: halt for halt_id, halt in each.items() if halt_id != decision.action.get("lifts")}
        for each in (standing.halts, standing.lapsed)
    )
    return replace(standing, halts=halts, lapsed=lapsed)


def _after_admission(standing: Standing, admitted: Body, call: Decision) -> Standing:
    now, subject = admitted.occurred_at, call.header.subject or admitted.payload.get("subject")
    for halt_id, halt in (standing.unlifted if now < standing.lapsed_until else standing.halts).items():
        if halt.stops(now, admitted.workspace_id, str(call.tool), admitted.actor.id, str(subject or "")):
            raise Invalid(f"{call.decision_id} was cleared to run while the halt {halt_id} was in force.")
    if not (over := {halt_id: halt for halt_id, halt in standing.halts.items() if halt.is_over(now)}):
        return standing
    lasting = {halt_id: halt for halt_id, halt in standing.halts.items() if halt_id not in over}
    until = max(standing.lapsed_until, *(str(halt.until) for halt in over.values()))
    return replace(standing, halts=lasting, lapsed=standing.lapsed | over, lapsed_until=until)
