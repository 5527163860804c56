"""Lets no prompt, argument, result or exception text out, under any name that `content` knows."""

import hmac
import secrets
from collections.abc import Callable, Iterable, Sequence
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


def scrubbed(exporter: SpanExporter, *, key: bytes | None = None, also: Iterable[str] = ()) -> SpanExporter:
    """Wraps `exporter` so that raw content leaves as keyed digests.

    `also` names more attributes to treat so, or patterns such as `shop.card.*`. Equal values get equal digests under
    one `key`. Without one, a random key is made and never stored.
    """
    return _Exporter(exporter, Scrubber(key, also))


class Scrubber:
    def __init__(self, key: bytes | None, also: Iterable[str]) -> None:
        if key is not None and (not isinstance(key, bytes) or len(key) < MIN_KEY_BYTES):
            raise BadInput(f"key must be at least {MIN_KEY_BYTES} secret bytes.")
        self._key = key or secrets.token_bytes(32)
        self._also = frozenset(also)
        if isinstance(also, str) or not all(isinstance(each, str) for each in self._also):
            raise BadInput("also must be a list of attribute names or patterns, such as ['shop.card.*'].")
        self._patterns = Patterns(self._also)

    def is_content(self, name: str) -> bool:
        return name in self._also or name in self._patterns or content.ATTRIBUTE.match(name) is not None

    def span(self, span: ReadableSpan) -> ReadableSpan:
        scope, status = span.instrumentation_scope, span.status
        own = [names for library, names in content.BY_SCOPE.items() if scope and scope.name.startswith(library)]

        def is_content(name: str) -> bool:
            return self.is_content(name) or any(names.match(name) for names in own)

        def event(old: Event) -> Event:
            test = (lambda _: True) if content.EVENT.match(old.name) else is_content
            return Event(old.name, self._digested(old.attributes, test), old.timestamp)

        return _Copy(
            span,
            self._digested(span.attributes, is_content),
            [event(old) for old in span.events],
            [Link(link.context, self._digested(link.attributes, is_content)) for link in span.links],
            Status(status.status_code, self.digest(status.description)) if status.description else status,
        )

    def log(self, record: Any, scope: str) -> None:
        """In place, as OpenTelemetry lets a log record be changed. Its class has had several names."""
        found = record.attributes or {}
        event = str(record.event_name or found.get(content.EVENT_NAME) or "")
        whole = bool(content.EVENT.match(event) or content.FRAMEWORK_LOGGER.match(scope))
        for name in list(found):
            if self.is_content(name) or (whole and name != content.EVENT_NAME):
                found[name] = self.digest(repr(found[name]))
        if whole:
            record.body = self.digest(repr(record.body))

    def digest(self, value: object) -> str:
        return "hmac-sha256:" + hmac.digest(self._key, encode(value), "sha256")[:16].hex()

    def _digested(self, found: Attributes, is_content: Callable[[str], bool]) -> Attributes:
        return {name: self.digest(value) if is_content(name) else value for name, value in (found or {}).items()}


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
