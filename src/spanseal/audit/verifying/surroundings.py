"""Gathers from a ledger what `state_of` needs besides the decision itself."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, reduce

from spanseal.errors import BadInput, Invalid
from spanseal.evidence.events import timestamp
from spanseal.evidence.halts import Halt
from spanseal.evidence.lifecycle import Decision, advance, begin
from spanseal.evidence.payloads import BLOCKED
from spanseal.evidence.states import State, state_of
from spanseal.ledger.records import Entry, Filter, Records


class Surroundings:
    """For one transaction. `read` verifies a decision, or for a list only parses it, as `unverified` does."""

    def __init__(self, records: Records, read: Callable[[Entry], Decision | None]) -> None:
        self._records, self._read, self._now = records, read, timestamp()

    @classmethod
    def unverified(cls, records: Records) -> "Surroundings":
        return cls(records, lambda entry: _parsed(records, entry))

    def state(self, decision: Decision, erased: bool) -> State:
        unlifted, lifts = self._halts if decision.status == "pending" or decision.halt else ({}, {})
        return state_of(decision, self._now, unlifted, lifted_by=lifts.get(decision.decision_id), erased=erased)

    def state_of_row(self, entry: Entry, erased: bool) -> State:
        """Most rows of the index say all that there is to say, and their events are not read."""
        by_rule = entry.verdict == BLOCKED and entry.rule_id != "halt"
        says_all = by_rule or (entry.status not in ("pending", "denied") and entry.kind != "halt")
        if not says_all and (decision := self._read(entry)):
            return self.state(decision, erased)
        return State(word=entry.status, status=entry.status, erased=erased)

    @cached_property
    def _halts(self) -> tuple[dict[str, Halt], dict[str, str]]:
        """Those that were not lifted, and what lifted each of the others. An archive removes neither."""
        unlifted, lifts = {}, {}
        for decision in filter(None, map(self._read, list(self._records.entries(Filter(kind="halt"))))):
            if halt := decision.halt:
                unlifted[decision.decision_id] = halt
            elif unlifted.pop(halt_id := str(decision.action.get("lifts")), None):
                lifts[halt_id] = decision.decision_id
        return unlifted, lifts


def _parsed(records: Records, entry: Entry) -> Decision | None:
    with suppress(Invalid, BadInput):  # It stays in the list, and verifying it says what is wrong.
        opening, *later = (event.body for event in records.events(entry))
        return reduce(advance, later, begin(opening))
    return None
