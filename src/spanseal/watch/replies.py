"""Reads what a receiver's HTTP reply says about a failure."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import httpx

from spanseal.audit.text import printable

MAX_REASON = 300  # In characters.
MAX_WAIT_SECONDS = 3600


def retry_after(response: httpx.Response) -> float:
    """In seconds. HTTP allows a number or a date."""
    given, seconds = response.headers.get("retry-after", "").strip(), 0.0
    with suppress(ValueError, OverflowError):
        if given.isdecimal():
            seconds = float(given)
        else:
            moment = parsedate_to_datetime(given)
            seconds = (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return min(max(seconds, 0), MAX_WAIT_SECONDS)


def body_text(response: httpx.Response) -> str:
    return "" if "html" in response.headers.get("content-type", "") else response.text


def quoted(reason: str, secrets: Iterable[str]) -> str:
    """The receiver's words, to end a sentence with. It may have repeated the request's address or login."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        reason = reason.replace(secret, "…")
    return f': "{printable(" ".join(reason.split())[:MAX_REASON])}"' if reason.strip() else ""
