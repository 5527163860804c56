"""Checks one of spanseal's decisions: its signatures, its chain and its lifecycle."""

from collections.abc import Container, Sequence
from itertools import pairwise

from spanseal.errors import Invalid
from spanseal.evidence.events import GENESIS, Event, Signed
from spanseal.evidence.lifecycle import Decision, advance, begin, require_opening
from spanseal.evidence.signing import PublicKey


def check_chain(events: Sequence[Event], key: PublicKey, good: Container[Signed] = ()) -> Decision:
    """What `events` add up to. Raises `Invalid` unless `key` signed them, in this order, from the start."""
    for event in events:
        event.check(key, good)
    require_opening(events[0].body)
    decision = begin(events[0].body)
    _require_link(decision, None, events[0])
    for last, event in pairwise(events):
        decision = extend_chain(decision, last, event)
    return decision


def extend_chain(decision: Decision, last: Event, event: Event) -> Decision:
    """One more event, whose signature the caller has checked."""
    _require_link(decision, last, event)
    return advance(decision, event.body)


def _require_link(decision: Decision, last: Event | None, event: Event) -> None:
    body = event.body
    if (body.decision_id, body.workspace_id) != (decision.decision_id, decision.opening.workspace_id):
        raise Invalid(f"Event {event.seq} belongs to another decision.")
    previous, seq = (last.chain_hash, last.seq) if last else (GENESIS, 0)
    if event.previous != previous or event.seq <= seq:
        raise Invalid(f"The chain breaks before event {event.seq}: an event is missing or out of order.")
