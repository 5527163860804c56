"""Holds the dates of events, which are the operator's word, against outsiders' clocks and against each other."""

from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from spanseal.evidence.events import Event
from spanseal.evidence.extracts import MOMENT
from spanseal.evidence.times import in_utc

# Clocks differ, and an event can wait for the ledger. So dates are not quite in the order of the log.
LEEWAY = timedelta(hours=1)
_NEVER = datetime.min.replace(tzinfo=UTC)


class Sighting(NamedTuple):
    """An outsider saw the log with this many events at this time."""

    size: int
    at: datetime


class Dates:
    """Constant work and memory for each event. They are added in the log's order, with or without gaps."""

    def __init__(self, sightings: Iterable[Sighting] = ()) -> None:
        self._ahead: list[tuple[Sighting, Sighting]] = []  # Largest first, each with the earliest that holds it.
        for sighting in sorted(sightings, reverse=True):
            earliest = min(sighting, self._ahead[-1][1], key=lambda seen: seen.at) if self._ahead else sighting
            self._ahead.append((sighting, earliest))
        self._without = Sighting(0, _NEVER)  # The latest that does not hold the event.
        self._newest = Sighting(0, _NEVER)  # The event with the latest date so far.
        self._first: dict[str, str] = {}
        self._counts = Counter[str]()

    @property
    def warnings(self) -> tuple[str, ...]:
        more = {kind: f" ({count - 1:,} more like this.)" if count > 1 else "" for kind, count in self._counts.items()}
        return tuple(first + more[kind] for kind, first in self._first.items())

    def add(self, event: Event) -> None:
        try:
            dated = datetime.fromisoformat(event.body.occurred_at)
            behind = self._newest.at - dated
            if not 1 < dated.year < 9999 or not MOMENT.match(event.body.occurred_at):
                raise ValueError
        except (TypeError, ValueError):
            if self._is_first("undated"):
                self._first["undated"] = f"Event {event.seq} has no date that can be read."
            return
        if behind <= timedelta():
            self._newest = Sighting(event.seq, dated)
        elif behind > LEEWAY:
            self._warn("backwards", event, dated, "it follows event {} of {}: a clock ran backwards", self._newest)
        while self._ahead and self._ahead[-1][0].size < event.seq:
            self._without = max(self._without, self._ahead.pop()[0], key=lambda seen: seen.at)
        if self._without.at - dated > LEEWAY:
            self._warn("early", event, dated, "the log ended at event {} on {}: it may be backdated", self._without)
        if self._ahead and dated - (holding := self._ahead[-1][1]).at > LEEWAY:
            self._warn("late", event, dated, "the log already reached event {} on {}: a clock was ahead", holding)

    def _warn(self, kind: str, event: Event, dated: datetime, against: str, seen: Sighting) -> None:
        if self._is_first(kind):
            but = against.format(seen.size, in_utc(seen.at))
            self._first[kind] = f"Event {event.seq} is dated {in_utc(dated)}, but {but}."

    def _is_first(self, kind: str) -> bool:
        self._counts[kind] += 1
        return self._counts[kind] == 1
