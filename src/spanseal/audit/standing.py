"""The rules that hold across decisions, in the log's order. `verify`, `watch` and the viewer all apply them here."""

from msgspec import Struct
from msgspec.structs import replace

from spanseal.errors import Invalid
from spanseal.evidence.events import CREATED, Event
from spanseal.evidence.lifecycle import Decision


class Standing(Struct, frozen=True):
    """What the log so far has put in force. `watch` saves it, so it stays small and each field has a default."""

    key_id: str | None = None  # The key under which decisions begin. None if no event has shown it yet.


def standing_after(standing: Standing, event: Event, decision: Decision) -> Standing:
    """Raises `Invalid` if the event cannot happen now. `decision` already includes it."""
    if event.body.event_type != CREATED:
        return standing
    if standing.key_id not in (None, event.key_id):
        raise Invalid(f"{decision.decision_id} began under {event.key_id} when the key was {standing.key_id}.")
    key_id = str(decision.action.get("key_id")) if decision.header.kind == "key" else event.key_id
    return standing if key_id == standing.key_id else replace(standing, key_id=key_id)
