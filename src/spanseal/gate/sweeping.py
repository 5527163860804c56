"""Clears out what has expired, a little at a time, so that no call waits for much of it."""

import time

from spanseal.approvals import reviews
from spanseal.evidence.events import timestamp
from spanseal.gate import open_calls
from spanseal.ledger.state import abandoned, budgets, facts, history, paused, retained
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Writer

SWEEP_INTERVAL_SECONDS = 60
# Each sweep, and how many rows it takes in one transaction. An expired approval costs a signature.
_SWEEPS = (
    (reviews.sweep, 32),
    (abandoned.sweep, 32),
    (open_calls.sweep, 256),
    (history.sweep, 512),
    (budgets.sweep, 128),
    (facts.sweep, 512),
    (retained.sweep, 512),
    (paused.sweep, 512),
)


class Sweeper:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._due_at = 0.0

    def sweep_when_due(self) -> None:
        if time.monotonic() >= self._due_at:
            self._due_at = time.monotonic() + SWEEP_INTERVAL_SECONDS
            self._writer.post(self._sweep)

    def _sweep(self, tx: Transaction) -> None:
        passed = timestamp(tx.clock.passed)
        if [sweep for sweep, most in _SWEEPS if sweep(tx, passed, most) == most]:
            self._due_at = time.monotonic() + SWEEP_INTERVAL_SECONDS
            self._writer.post(self._sweep)  # Behind whatever has been queued meanwhile.
