"""The thread that delivers whatever nobody waits for: results, outcomes, and the backlog of an outage or a restart."""

import logging
import threading
import time
from contextlib import suppress

from spanseal.errors import SpansealError
from spanseal.loopgrid.api import CoreUnavailable, Deadline
from spanseal.loopgrid.sender import Sender

POLL_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 8
# How long a decision whose write fails is left alone: the first time, and at most.
FIRST_REST_SECONDS = 1
MAX_REST_SECONDS = 300
# After a 429, the backlog takes half of Core's default rate limit, which leaves the rest for tool calls.
PACED_SECONDS_PER_EVENT = 0.2
_LAST_TRY_SECONDS = 1
_SETTLING_SECONDS = 1  # By then, what a failed write left behind is in the outbox.

log = logging.getLogger("spanseal")


class Courier(threading.Thread):
    def __init__(self, sender: Sender) -> None:
        super().__init__(name="spanseal-courier", daemon=True)
        self._sender = sender
        self._closing = threading.Event()
        self._last_deadline: Deadline | None = None
        self._resting: dict[str, tuple[float, float]] = {}  # Until when, and for how long.

    def finish(self) -> None:
        """Delivers what it can within one time-out. The rest stays in the ledger."""
        seconds = self._sender.api.timeout
        last = self._last_deadline = Deadline.after(min(seconds, _LAST_TRY_SECONDS) if self._sender.outage else seconds)
        self._closing.set()
        self.join(last.left)

    def run(self) -> None:
        pause = POLL_SECONDS
        while not self._closing.wait(pause):
            try:
                self._make_a_pass()
                pause = POLL_SECONDS
            except Exception as error:
                if pause == POLL_SECONDS and not isinstance(error, CoreUnavailable):  # The sender reports those.
                    cause = error if isinstance(error, SpansealError) else type(error).__name__
                    log.error("Delivery to LoopGrid Core failed, and will be tried again. %s", cause)
                pause = max(min(pause * 2, MAX_BACKOFF_SECONDS), self._sender.api.wait_for("ingest"))
        with suppress(Exception):  # Closing reports what is left.
            list(self._sender.drain(self._next_deadline))

    def _make_a_pass(self) -> None:
        sender, began = self._sender, time.monotonic()
        for decision_id, error in sender.drain(self._next_deadline, self._is_resting):
            _, rested = self._resting.get(decision_id, (0, 0))
            if not rested:
                log.warning("%s The events of %s will be tried again.", error, decision_id)
            rest = min(rested * 2 or FIRST_REST_SECONDS, MAX_REST_SECONDS)
            self._resting[decision_id] = (time.monotonic() + rest, rest)
        self._resting = {key: rest for key, rest in self._resting.items() if rest[0] > began}
        # Another process may have done the delivering, and then nothing else would tell us that Core is back.
        if began - sender.failed_at > _SETTLING_SECONDS:
            sender.outage, sender.was_rate_limited = None, False

    def _is_resting(self, decision_id: str) -> bool:
        return decision_id in self._resting and self._resting[decision_id][0] > time.monotonic()

    def _next_deadline(self) -> Deadline:
        if self._sender.was_rate_limited:
            self._closing.wait(PACED_SECONDS_PER_EVENT)
        if self._last_deadline and not self._last_deadline.left:
            raise CoreUnavailable("The bridge is closed.")
        return self._last_deadline or Deadline.after(self._sender.api.timeout, patient=False)
