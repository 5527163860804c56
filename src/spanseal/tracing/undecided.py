"""Tool spans that no middleware announced. Each is an ungoverned call, unless a guard inside it speaks up first."""

import os
import threading
import time

from spanseal.client.ungoverned import UngovernedCall

# A library starts its tool's span, and only then calls the function. This is how long the span's record waits.
PATIENCE_SECONDS = 1.0


class Undecided:
    def __init__(self) -> None:
        self.guarded: set[str] = set()  # The spans of these tools wait until they end.
        self._waiting: dict[int, tuple[int, float, UngovernedCall]] = {}
        self._timer: threading.Timer | None = None

    def add(self, span_id: int, call: UngovernedCall) -> None:
        due_at = float("inf") if call.tool in self.guarded else time.monotonic() + PATIENCE_SECONDS
        self._waiting[span_id] = (os.getpid(), due_at, call)
        if call.tool not in self.guarded:
            call.suspect(True)
            if not (self._timer and self._timer.is_alive()):
                self._arm()

    def take(self, span_id: int) -> UngovernedCall | None:
        """Only one caller gets it. A forked child gets none of its parent's."""
        pid, _, call = self._waiting.pop(span_id, (None, None, None))
        return call if pid == os.getpid() else None

    def write(self, due_by: float) -> None:
        for span_id, (_, due_at, _) in self._waiting.copy().items():
            if due_at <= due_by and (call := self.take(span_id)):
                call.write()

    def close(self) -> None:
        self.write(float("inf"))

    def _arm(self) -> None:
        self._timer = threading.Timer(PATIENCE_SECONDS, self._tick)
        self._timer.daemon = True
        self._timer.start()

    def _tick(self) -> None:
        self._timer = None  # First, so that a span that starts from here on arms a timer of its own.
        self.write(time.monotonic())
        if self._timer is None and any(due_at < float("inf") for _, due_at, _ in self._waiting.copy().values()):
            self._arm()
