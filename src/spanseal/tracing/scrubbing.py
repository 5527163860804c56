"""Lets no prompt, argument, result or exception text out, whatever a library calls it."""

import glob
import hmac
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.trace import Link, Status
from opentelemetry.util.types import Attributes

from spanseal.errors import BadInput
from spanseal.evidence.canonical import encode
from spanseal.policy.patterns import Patterns
from spanseal.tracing import content

MIN_KEY_BYTES = 16


def scrubbed(
    exporter: SpanExporter, *, key: bytes | None = None, keep: Iterable[str] = (), also: Iterable[str] = ()
) -> SpanExporter:
    """Wraps `exporter` so that each attribute leaves as a keyed digest, unless it is known to hold no content.

    `keep` names more attributes to leave as they are, or patterns such as `shop.*`. `also` names those to digest all
    the same. Equal values get equal digests under one `key`. Without one, a random key is made and never stored.
    """
    return _Exporter(exporter, Scrubber(key, keep, also))


class Scrubber:
    def __init__(self, key: bytes | None, keep: Iterable[str], also: Iterable[str]) -> None:
        if key is not None and (not isinstance(key, bytes) or len(key) < MIN_KEY_BYTES):
            raise BadInput(f"key must be at least {MIN_KEY_BYTES} secret bytes.")
        self._key = key or secrets.token_bytes(32)
        self._keep, self._also = _names("keep", keep), _names("also", also)

    def span(self, span: ReadableSpan) -> ReadableSpan:
        status = span.status
        return _Copy(
            span,
            self._digested(span.attributes),
            [Event(event.name, self._digested(event.attributes), event.timestamp) for event in span.events],
            [Link(link.context, self._digested(link.attributes)) for link in span.links],
            Status(status.status_code, self._digest(status.description)) if status.description else status,
        )

    def log(self, record: Any, scope: str) -> None:
        """In place, as OpenTelemetry lets a log record be changed. Its class has had several names."""
        found = record.attributes or {}
        event = str(record.event_name or found.get(content.EVENT_NAME) or "")
        is_payload = event and not event.startswith(content.OWN_EVENTS) and event not in self._keep
        if is_payload or content.FRAMEWORK_LOGGER.match(scope):
            record.body = self._digest(repr(record.body))
        for name in list(found):
            if not self._is_kept(name):
                found[name] = self._digest(repr(found[name]))

    def _is_kept(self, name: str) -> bool:
        return name not in self._also and (content.KEPT.match(name) is not None or name in self._keep)

    def _digest(self, value: object) -> str:
        return "hmac-sha256:" + hmac.digest(self._key, encode(value), "sha256")[:16].hex()

    def _digested(self, found: Attributes) -> Attributes:
        return {name: value if self._is_kept(name) else self._digest(value) for name, value in (found or {}).items()}


def _names(option: str, given: Iterable[str]) -> Patterns:
    """Each is both a pattern and a name, since a name such as `items[0]` looks like a pattern."""
    names = list(given)
    if isinstance(given, str) or not all(isinstance(each, str) for each in names):
        raise BadInput(f"{option} must be a list of attribute names or patterns, such as ['shop.*'].")
    return Patterns([*names, *map(glob.escape, names)])


class _Exporter(SpanExporter):
    def __init__(self, exporter: SpanExporter, scrubber: Scrubber) -> None:
        self._exporter = exporter
        self._scrubber = scrubber

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return self._exporter.export([self._scrubber.span(span) for span in spans])

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._exporter.force_flush(timeout_millis)

    def shutdown(self) -> None:
        self._exporter.shutdown()


class _Copy(ReadableSpan):
    """Other processors share the original, so it is left as it is."""

    def __init__(
        self, span: ReadableSpan, found: Attributes, events: Sequence[Event], links: Sequence[Link], status: Status
    ) -> None:
        super().__init__(
            name=span.name,
            context=span.context,
            parent=span.parent,
            resource=span.resource,
            attributes=found,
            events=events,
            links=links,
            kind=span.kind,
            status=status,
            start_time=span.start_time,
            end_time=span.end_time,
            instrumentation_scope=span.instrumentation_scope,
        )
        self._dropped = span.dropped_attributes, span.dropped_events, span.dropped_links

    @property
    def dropped_attributes(self) -> int:
        return self._dropped[0]

    @property
    def dropped_events(self) -> int:
        return self._dropped[1]

    @property
    def dropped_links(self) -> int:
        return self._dropped[2]
