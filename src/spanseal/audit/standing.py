"""The rules that hold across decisions, in the log's order. `verify`, `watch` and the viewer all apply them here."""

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


def standing_after(standing: Standing, event: Event, decision: Decision) -> Standing:
    """Raises `Invalid` if the event cannot happen now. `decision` already includes it."""
    if event.body.event_type == REQUESTED and standing.halts:
        return _after_admission(standing, event.body, decision)
    if event.body.event_type != CREATED:
        return standing
    if standing.key_id not in (None, event.key_id):
        raise Invalid(f"{decision.decision_id} began under {event.key_id} when the key was {standing.key_id}.")
    if decision.header.kind == "halt":
        halts = {halt_id: halt for halt_id, halt in standing.halts.items() if halt_id != decision.action.get("lifts")}
        standing = replace(standing, halts=halts | ({decision.decision_id: halt} if (halt := decision.halt) else {}))
    key_id = str(decision.action.get("key_id")) if decision.header.kind == "key" else event.key_id
    return standing if key_id == standing.key_id else replace(standing, key_id=key_id)


def _after_admission(standing: Standing, admitted: Body, call: Decision) -> Standing:
    now, subject = admitted.occurred_at, call.header.subject or admitted.payload.get("subject")
    for halt_id, halt in standing.halts.items():
        if halt.stops(now, admitted.workspace_id, str(call.tool), admitted.actor.id, str(subject or "")):
            raise Invalid(f"{call.decision_id} was cleared to run while the halt {halt_id} was in force.")
    lasting = {halt_id: halt for halt_id, halt in standing.halts.items() if not halt.is_over(now)}
    return standing if len(lasting) == len(standing.halts) else replace(standing, halts=lasting)
