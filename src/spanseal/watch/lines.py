"""The sink that prints each event as a line of JSON."""

import json
from collections.abc import Callable
from contextlib import suppress

import msgspec

from spanseal.audit.verifying.follower import Batch, Followed
from spanseal.evidence.canonical import Json
from spanseal.evidence.payloads import trace_of
from spanseal.ledger.records import Entry
from spanseal.watch.sink import Alarm


class JsonLines:
    """`write` is given whole lines."""

    name = "json"

    def __init__(self, write: Callable[[list[str]], None]) -> None:
        self._write = write

    def take(self, batch: Batch) -> None:
        self._write([_line(_document(followed)) for followed in batch.events])

    def alarm(self, alarm: Alarm) -> None:
        self._write([_line({"type": "alarm"} | msgspec.structs.asdict(alarm))])


def _line(document: Json) -> str:
    """In ASCII, so that no name can break a line or steer a terminal. msgspec is much faster, but escapes less."""
    with suppress(UnicodeError):  # Half a surrogate pair, or anything else that is not ASCII.
        if "\x7f" not in (line := msgspec.json.encode(document).decode("ascii")):
            return line
    return json.dumps(document, separators=(",", ":"))


def _document(followed: Followed) -> Json:
    event, trace = followed.event, trace_of(followed.event.body)
    return {
        "type": "event",
        **event.document(followed.key.algorithm),
        "trace_id": trace.trace_id,
        "span_id": trace.span_id,
        "decision": Entry.of(followed.first_seq, followed.decision).fields(),
    }
