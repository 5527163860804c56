"""The sink that has the log's head cosigned and time-stamped as it grows."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from spanseal.audit.verifying.follower import Batch, Place
from spanseal.audit.witnesses.asking import attest, require_addresses
from spanseal.evidence.witnesses import WitnessPolicy
from spanseal.ledger.location import Location
from spanseal.ledger.writer import Writer
from spanseal.watch.sink import Alarm, Undelivered


class Witnesses:
    """Asks at its start, and then at most once in `interval` seconds while there are new events.

    It always offers the ledger's newest head, whatever it has taken: a cosignature says that the log ended there.
    """

    name = "witnesses"
    needs_every_event = False

    def __init__(
        self,
        location: Location,
        writing: Callable[[], AbstractContextManager[Writer]],
        policy: WitnessPolicy | None,
        tsa: str | None,
        *,
        interval: float,
        tell: Callable[[str], None],
    ) -> None:
        if policy:
            require_addresses(policy)
        self._location, self._writing, self._policy, self._tsa = location, writing, policy, tsa
        self._interval, self._tell = interval, tell
        self._covered = -1
        self._asked_at = -math.inf
        self._trouble = ""  # Why the last round was not enough.
        self._told: list[str] = []

    def take(self, batch: Batch) -> None:
        self.tick(batch.place)

    def tick(self, place: Place) -> None:
        if place.size > self._covered and time.monotonic() - self._asked_at >= self._interval:
            with self._writing() as writer:
                outcome = attest(self._location, writer, self._policy, self._tsa)
            self._asked_at, self._trouble = time.monotonic(), "" if outcome.is_enough else " ".join(outcome.failures)
            if outcome.is_enough:
                if outcome.failures and outcome.failures != self._told:
                    self._tell(f"{' '.join(outcome.failures)} The others still make a quorum.")
                self._covered, self._told = outcome.attested.size, outcome.failures
        if self._trouble:
            raise Undelivered(self._trouble)

    def alarm(self, alarm: Alarm) -> None:
        """The protocol has no way to tell a witness."""

    def memo(self) -> None:
        """What was cosigned is in the ledger."""

    def resume(self, memo: object) -> None: ...
