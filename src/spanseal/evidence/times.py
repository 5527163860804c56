"""Times and durations, as people write and read them."""

import re
from datetime import UTC, datetime, timedelta

LENGTH = re.compile("[0-9]+[smhd]")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def length(text: str) -> timedelta:
    """Of any size. It must match `LENGTH`."""
    return timedelta(seconds=int(text[:-1]) * _UNIT_SECONDS[text[-1]])


def duration(text: object) -> timedelta:
    if not re.fullmatch(r"[1-9][0-9]{0,4} ?[smhd]", str(text)):
        raise ValueError("write a whole number and a unit, such as 90s, 15m, 24h or 7d.")
    return length(str(text))


def moment(text: object) -> datetime:
    try:
        given = datetime.fromisoformat(str(text).strip())
        return given.astimezone(UTC) if given.tzinfo else given.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise ValueError("write a time such as 2026-03-01T14:30+01:00. Without a zone, it is in UTC.") from None


def to_seconds(stamp: object) -> str:
    """A stored time, or any other in UTC. An altered index can hold anything in its place."""
    return str(stamp)[:19].replace("T", " ")


def in_utc(when: str | datetime) -> str:
    return f"{to_seconds(when.astimezone(UTC) if isinstance(when, datetime) else when)} UTC"
