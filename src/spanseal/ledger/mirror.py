"""What the gate needs from LoopGrid Core when evidence is written through to it."""

from typing import Protocol

from spanseal.evidence.events import Draft


class Mirror(Protocol):
    """Each method blocks, and raises `LedgerUnavailable` when Core cannot be had within the deadline."""

    def register(self, opening: Draft, idempotency_key: str | None = None) -> str:
        """Sends a decision's first event ahead of the ledger, and returns the id that Core gave it."""

    def confirm(self, decision_id: str) -> None:
        """Returns once Core has acknowledged every event that the ledger holds for this decision."""

    def fetch_review(self, decision_id: str) -> None:
        """Copies into the ledger a review that was made in Core's own queue, if there is one."""

    def close(self) -> None: ...
