"""Which runs and calls happened inside which. They repeat each other's values, in arguments, prompts and replies."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from spanseal.evidence.events import REQUESTED, parse_body
from spanseal.ledger.records import Entry, Filter, Records


class Nesting:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._caller: dict[str, str] = {}  # The call inside which each sub-agent ran. The index does not have it.
        self._called = defaultdict[str, list[str]](list)
        query = "SELECT seq, body FROM decisions JOIN events USING (seq) WHERE kind = 'run' AND body LIKE ?"
        for seq, text in records.database.stream(query, '%"called_by":"%'):
            body = parse_body(seq, text.encode())
            if call_id := body.payload["metadata"]["spanseal"].get("called_by"):
                self._caller[body.decision_id] = call_id
                self._called[call_id].append(body.decision_id)

    def inside(self, entry: Entry) -> list[Entry]:
        """A run's calls, with those that it resumed, and the runs of the sub-agents that a call started."""
        events = self._records.events(entry) if entry.kind == "run" else ()
        resumed = (each for event in events for each in event.body.payload.get("resumed", ()))
        children = list(self._records.entries(Filter(parent_decision_id=entry.decision_id)))
        return children + self._found([*resumed, *self._called.get(entry.decision_id, ())])

    def runs_round(self, entry: Entry) -> list[Entry]:
        """The run that proposed a call, and the one that resumed it."""
        if entry.kind != "tool":
            return []
        admitted = (event.body.payload for event in self._records.events(entry) if event.body.event_type == REQUESTED)
        return self._found([entry.parent_decision_id, *(payload.get("run_decision_id") for payload in admitted)])

    def beside(self, entry: Entry) -> list[Entry]:
        """One step inwards or outwards."""
        outer = [entry.parent_decision_id, self._caller.get(entry.decision_id)] if entry.kind == "run" else []
        return self.inside(entry) + self.runs_round(entry) + self._found(outer)

    def _found(self, decision_ids: Iterable[str | None]) -> list[Entry]:
        return list(filter(None, map(self._records.find, filter(None, decision_ids))))


def reached(entries: Iterable[Entry], step: Callable[[Entry], Iterable[Entry]]) -> dict[int, Entry]:
    """These, and all that any number of steps lead to, by seq."""
    found, ahead = dict[int, Entry](), list(entries)
    while ahead:
        if (entry := ahead.pop()).seq not in found:
            found[entry.seq] = entry
            ahead += step(entry)
    return found
