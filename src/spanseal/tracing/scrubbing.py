"""An exporter that lets no prompt, argument, result or exception text out, whichever library recorded it."""

import hmac
import re
import secrets
from collections.abc import Callable, Iterable, Sequence

from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.trace import Link, Status
from opentelemetry.util.types import Attributes

from spanseal.errors import BadInput
from spanseal.evidence import attributes
from spanseal.evidence.canonical import encode

MIN_KEY_BYTES = 16
_CONTENT = re.compile(attributes.CONTENT_PATTERN)
_CONTENT_EVENT = re.compile(attributes.CONTENT_EVENT_PATTERN)
_AUTOGEN_SCOPE = re.compile(attributes.AUTOGEN_SCOPE_PATTERN)


def scrubbed(exporter: SpanExporter, *, key: bytes | None = None, also: Iterable[str] = ()) -> SpanExporter:
    """Wraps `exporter` so that raw content leaves as keyed digests. `also` names more attributes to treat so.

    Equal values get equal digests under one `key`. Without one, a random key is made and never stored.
    """
    if key is not None and (not isinstance(key, bytes) or len(key) < MIN_KEY_BYTES):
        raise BadInput(f"key must be at least {MIN_KEY_BYTES} secret bytes.")
    if isinstance(also, str):
        raise BadInput("also must be a list of attribute names, not one string.")
    return _Scrubber(exporter, key or secrets.token_bytes(32), frozenset(also))


class _Scrubber(SpanExporter):
    def __init__(self, exporter: SpanExporter, key: bytes, also: frozenset[str]) -> None:
        self._exporter = exporter
        self._key = key
        self._also = also

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return self._exporter.export([self._scrub(span) for span in spans])

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._exporter.force_flush(timeout_millis)

    def shutdown(self) -> None:
        self._exporter.shutdown()

    def _scrub(self, span: ReadableSpan) -> ReadableSpan:
        scope, status = span.instrumentation_scope, span.status
        names = self._also | {attributes.AUTOGEN_MESSAGE} if scope and _AUTOGEN_SCOPE.match(scope.name) else self._also

        def is_content(name: str) -> bool:
            return name in names or _CONTENT.match(name) is not None

        def event(old: Event) -> Event:
            test = (lambda _: True) if _CONTENT_EVENT.match(old.name) else is_content
            return Event(old.name, self._digested(old.attributes, test), old.timestamp)

        return _Copy(
            span,
            self._digested(span.attributes, is_content),
            [event(old) for old in span.events],
            [Link(link.context, self._digested(link.attributes, is_content)) for link in span.links],
            Status(status.status_code, self._digest(status.description)) if status.description else status,
        )

    def _digested(self, found: Attributes, is_content: Callable[[str], bool]) -> Attributes:
        return {name: self._digest(value) if is_content(name) else value for name, value in (found or {}).items()}

    def _digest(self, value: object) -> str:
        return "hmac-sha256:" + hmac.digest(self._key, encode(value), "sha256")[:16].hex()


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
