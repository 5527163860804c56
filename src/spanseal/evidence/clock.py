"""What a ledger makes of its clock, any one reading of which can be wrong.

A reading that is earlier than the last is either slow, or the correction of a fast one. Nothing tells which, so the
rules below are safe under both. A jump, either way, is believed once the clock has kept to it for a while.
"""

from datetime import datetime, timedelta
from typing import Self

from msgspec import Struct

LONGEST_PROBATION = timedelta(days=1)
# A clock that is behind by less than this is taken to be slow, and not corrected, by what expires.
PLAUSIBLY_SLOW = timedelta(hours=1)


class Clock(Struct, frozen=True, array_like=True):
    """The newest reading, and what the earlier ones say about it."""

    now: datetime
    latest: datetime  # The furthest reading that is still believed. What counts against a limit is dated by it.
    sure: datetime  # A reading that later ones have borne out.
    claimed: datetime  # The reading that waits for that.
    went_back_to: datetime  # The last reading that was earlier than the one before it.

    @classmethod
    def at(cls, now: datetime) -> Self:
        return cls(now, now, now, now, now)

    @classmethod
    def unconfirmed(cls, now: datetime) -> Self:
        return cls(now, now, now - 3650 * LONGEST_PROBATION, now, now)

    def read(self, now: datetime) -> "Clock":
        back = now if now < self.now else self.went_back_to
        latest, sure, claimed = max(self.latest, now), self.sure, min(self.claimed, now)
        if now < latest and _has_held(back, now, latest - back):
            latest, sure = now, min(sure, now)
        if _has_held(claimed, now, claimed - sure):
            sure, claimed = max(sure, claimed), now
        return Clock(now, latest, sure, claimed, back)

    @property
    def passed(self) -> datetime:
        """Only what had ended by then may be destroyed."""
        return min(self.sure, self.now)

    @property
    def is_behind(self) -> bool:
        return self.now < self.latest

    @property
    def at_the_latest(self) -> datetime:
        """The time, if this reading is slow."""
        return self.latest if self.latest - self.now <= PLAUSIBLY_SLOW else max(self.sure, self.now)

    def is_over(self, since: datetime, until: datetime) -> bool:
        """For what gives authority for a time. A slow clock does not bring it back."""
        return until <= (self.at_the_latest if since < self.went_back_to else self.now)

    def is_yet_to_come(self, since: datetime, until: datetime) -> bool:
        """Whether it is dated so far ahead that its age cannot be told."""
        return since - self.now > until - since


def _has_held(since: datetime, now: datetime, jump: timedelta) -> bool:
    return now > since and now - since >= min(jump / 10, LONGEST_PROBATION)
