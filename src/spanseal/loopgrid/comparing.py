"""Compares LoopGrid Core's copy of a decision with the ledger's. Each has been verified by itself first."""

import hashlib
from collections.abc import Sequence

from spanseal.errors import BadInput, Invalid, LedgerUnavailable
from spanseal.evidence.canonical import canonical
from spanseal.evidence.events import ADJUDICATED, APPROVED, INCIDENT, REJECTED, Body
from spanseal.evidence.payloads import PARTIAL_APPROVAL
from spanseal.ledger.records import Entry, Records
from spanseal.ledger.state import outbox
from spanseal.loopgrid.wire import as_incident, outgoing

_REVIEWS = (APPROVED, REJECTED)
# What people and Core itself add there. Any other event that the ledger lacks is a claim that it does not back.
_CORES_OWN = (*_REVIEWS, ADJUDICATED, INCIDENT, "replay_executed", "checkpoint_created", "payload_erased")


def is_written_through(opening: Body) -> bool:
    match opening.payload:
        case {"metadata": {"spanseal": {"core": True}}}:
            return True
    return False


def delivered_as(records: Records, entry: Entry) -> str:
    """Core's id for a decision of which nothing is still due."""
    if entry.kind not in ("run", "tool"):
        raise BadInput(f"{entry.decision_id} is of the kind {entry.kind}, which stays in the ledger. Leave out --core.")
    if not is_written_through(records.events(entry)[0].body):
        raise BadInput(f"{entry.decision_id} was made by a bridge that did not write to LoopGrid Core.")
    if due := sum(event.refusal is None for event in outbox.of_decision(records, entry.decision_id)):
        raise LedgerUnavailable(f"{due} events of {entry.decision_id} have not reached Core yet. Run `spanseal sync`.")
    if core_id := outbox.core_id(records, entry):
        return core_id
    raise Invalid(f"Core refused {entry.decision_id}, and has no copy of it. See `spanseal sync`.")


def compare(ours: Sequence[Body], theirs: Sequence[Body]) -> tuple[str, ...]:
    """Raises `Invalid` unless Core has each of our events, unchanged, once and in order. Returns warnings."""
    problems, found = [], []
    if theirs[0].workspace_id != ours[0].workspace_id:
        problems.append(f"Core has the decision in the workspace {theirs[0].workspace_id}.")
    for body in ours:
        place = next((n for n, other in enumerate(theirs) if n not in found and _is_copy(body, other)), None)
        if place is None:
            problems.append(f"Core lacks {body.event_type} ({body.event_id}), or has it with other contents.")
        else:
            found.append(place)
    # A review from Core's queue enters the ledger when it is fetched, which can be after later events.
    in_order = [place for place in found if _was_sent(theirs[place]) or theirs[place].event_type not in _REVIEWS]
    if in_order != sorted(in_order):
        problems.append("Core has the events in another order.")
    warnings: list[str] = []
    for other in (other for place, other in enumerate(theirs) if place not in found):
        sentence = f"Core has {other.event_type} ({other.event_id}), which the ledger lacks."
        (warnings if other.event_type in _CORES_OWN and not _was_sent(other) else problems).append(sentence)
    if problems:
        raise Invalid(*problems)
    return tuple(warnings)


def _is_copy(ours: Body, theirs: Body) -> bool:
    if theirs.event_type in _REVIEWS and not _was_sent(theirs):
        answer = APPROVED if ours.payload.get("code") == PARTIAL_APPROVAL else ours.event_type
        return answer == theirs.event_type and ours.actor.id in (theirs.payload.get("reviewer"), theirs.actor.id)
    if ours.event_type in _REVIEWS and theirs.event_type == INCIDENT:
        ours = as_incident(ours)
    if ours.event_type != theirs.event_type:
        return False
    sent = outgoing(ours, ours.workspace_id)
    if (sent.actor, sent.commitment) != (theirs.actor, theirs.payload_commitment):
        return False
    return theirs.privacy_mode != "redacted" or _is_redaction_of(sent.payload, theirs.payload)


def _is_redaction_of(sent: object, shown: object) -> bool:
    """The commitment is to what Core received. Its readers see `shown`, which nothing else ties to that."""
    match sent, shown:
        case _, {"redacted": True, "sha256": digest} if digest == hashlib.sha256(canonical(sent)).hexdigest():
            return True
        case dict(), dict():
            return sent.keys() == shown.keys() and all(_is_redaction_of(sent[key], shown[key]) for key in sent)
        case list(), list():
            return len(sent) == len(shown) and all(map(_is_redaction_of, sent, shown))
    return sent == shown


def _was_sent(theirs: Body) -> bool:
    return "spanseal_event" in theirs.payload
