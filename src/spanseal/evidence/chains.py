"""Checks one of spanseal's decisions: its signatures, its chain and its lifecycle."""

from collections.abc import Container, Sequence

from spanseal.errors import Invalid
from spanseal.evidence.events import GENESIS, Event, Signed
from spanseal.evidence.lifecycle import Decision, advance, begin, require_opening
from spanseal.evidence.signing import PublicKey


def check_chain(events: Sequence[Event], key: PublicKey, good: Container[Signed] = ()) -> Decision:
    """What `events` add up to. Raises `Invalid` unless `key` signed them, in this order, from the start."""
    for event in events:
        event.check(key, good)
    require_opening(events[0].body)
    decision, previous, seq = begin(events[0].body), GENESIS, 0
    for event in events:
        body = event.body
        if (body.decision_id, body.workspace_id) != (decision.decision_id, decision.opening.workspace_id):
            raise Invalid(f"Event {event.seq} belongs to another decision.")
        if event.previous != previous or event.seq <= seq:
            raise Invalid(f"The chain breaks before event {event.seq}: an event is missing or out of order.")
        if seq:
            decision = advance(decision, body.event_type, body.payload)
        previous, seq = event.chain_hash, event.seq
    return decision
