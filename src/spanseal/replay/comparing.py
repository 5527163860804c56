"""Finds the calls to which two replays of one file gave different effects."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from spanseal.audit.reports.listing import verdict_word
from spanseal.ledger.records import Filter, Records
from spanseal.replay.conversations import Exchange


class Judged(NamedTuple):
    tool: str | None
    effect: str | None
    rule_id: str | None
    decision_id: str


class Altered(NamedTuple):
    """Conversations count from 1 in the file, and calls from 1 in their conversation."""

    conversation: int
    call: int
    before: Judged
    after: Judged


def number_calls(exchanges: Sequence[Exchange], conversation: int) -> None:
    """Recorded ids can repeat, so each call gets its place in the file as its id."""
    calls = (call for exchange in exchanges for turn in exchange.turns for call in turn.calls)
    for n, call in enumerate(calls, 1):
        call.call_id = f"{conversation}.{n}"


def judged(records: Records, workspace_id: str) -> dict[tuple[int, ...], Judged]:
    """By the place that `number_calls` gave."""
    found = {}
    for entry in records.entries(Filter(kind="tool", workspace_id=workspace_id)):
        if entry.verdict:  # Else the provider ran it.
            place = records.events(entry)[0].body.payload["proposed_action"]["call_id"].split(".")
            effect = verdict_word(entry.verdict)
            found[tuple(map(int, place))] = Judged(entry.tool, effect, entry.rule_id, entry.decision_id)
    return found


def altered(before: dict[tuple[int, ...], Judged], after: dict[tuple[int, ...], Judged]) -> Iterator[Altered]:
    for place in sorted(before.keys() | after.keys()):
        if before[place].effect != after[place].effect:
            yield Altered(place[0], place[1], before[place], after[place])
