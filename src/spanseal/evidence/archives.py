"""The signed word that old events have moved out of the ledger."""

from msgspec import Struct

from spanseal.evidence.canonical import Json


class Removal(Struct, frozen=True):
    """`proposed_action` of a decision of the kind `archive`. A verifier goes on from it, after the event `last`."""

    file: str
    sha256: str  # Of the extract's manifest.
    first: int
    last: int
    before: str  # All those events are dated before this.
    frontier: str  # In hex, the complete subtrees over the log's first `last` events.
    standing: Json  # What those events have put in force.
    kept: int  # How many of the decisions that began by then stay in the ledger too.
    kept_sha256: str  # Over the chain hash that each of them had by then, in the order in which they began.
    # Over the id of every decision that began by then, kept or not. Version 2 of the ledger signed none.
    ids_sha256: str | None = None
