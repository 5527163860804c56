"""Reads spans from Jaeger's JSON or from OTLP JSON, as one document or as one a line."""

import base64
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from spanseal.audit.text import read_text
from spanseal.errors import BadInput
from spanseal.evidence import attributes

MAX_TRACE_BYTES = 256_000_000
_GAP = re.compile(r"[\s\ufeff]*")  # Files that were joined keep their byte order marks.


class Span(Struct, frozen=True):
    """Attribute values are text, since some backends keep no other type."""

    trace_id: str
    span_id: str
    parent_id: str | None
    name: str
    attributes: dict[str, str]

    @property
    def operation(self) -> str:
        """An MCP call also claims to be `execute_tool`, and only its name tells them apart."""
        word = self.name.partition(" ")[0]
        return word if word == attributes.MCP_CALL else self.attributes.get(attributes.OPERATION) or word

    @property
    def tool(self) -> str:
        return self.attributes.get(attributes.TOOL_NAME) or self.name.partition(" ")[2] or "unknown"

    def __str__(self) -> str:
        return f'span {self.span_id} "{self.name}"'


def as_trace_id(text: str) -> str | None:
    """Jaeger leaves out leading zeros."""
    return text.lower().zfill(32) if re.fullmatch(r"[0-9a-fA-F]{1,32}", text) else None


def read_spans(path: Path) -> list[Span]:
    return parse_spans(str(path), read_text(path, MAX_TRACE_BYTES))


def parse_spans(source: str, text: str) -> list[Span]:
    spans: list[Span] = []
    decoder, at = json.JSONDecoder(), 0
    while (at := _GAP.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        try:
            document, end = decoder.raw_decode(text, at)
            for each in document if isinstance(document, list) else [document]:
                spans += _spans_in(each)
        except json.JSONDecodeError as error:
            raise BadInput(f"{source}:{error.lineno}: this is not JSON: {error.msg.removesuffix(' at')}.") from None
        except (ValueError, RecursionError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
            line = text.count("\n", 0, at) + 1
            raise BadInput(f"{source}:{line}: this is not a trace in Jaeger's JSON or OTLP JSON: {cause}.") from None
        at = end
    if not spans:
        raise BadInput(f"{source}: it holds no spans.")
    return spans


class _Pair(Struct):
    key: str
    value: Any = None


class _Reference(Struct):
    kind: str = field(name="refType")
    span_id: str = field(name="spanID")


class _JaegerSpan(Struct):
    trace_id: str = field(name="traceID")
    span_id: str = field(name="spanID")
    name: str = field(name="operationName")
    references: list[_Reference] | None = None
    tags: list[_Pair] | None = None


class _JaegerTrace(Struct):
    spans: list[_JaegerSpan]


class _OtlpPair(Struct):
    key: str
    value: dict[str, Any] | None = None


class _OtlpSpan(Struct, rename="camel"):
    trace_id: str
    span_id: str
    parent_span_id: str | None = None
    name: str = ""
    attributes: list[_OtlpPair] | None = None


class _Scope(Struct):
    spans: list[_OtlpSpan] = []


class _Resource(Struct, rename="camel"):
    scope_spans: list[_Scope] = []
    instrumentation_library_spans: list[_Scope] = []  # Their name before OTLP 1.0, which an older Jaeger uses.


def _spans_in(document: object) -> Iterator[Span]:
    match document:
        case {"resourceSpans": resources} | {"result": {"resourceSpans": resources}}:  # The second is Jaeger's API v3.
            for resource in msgspec.convert(resources, list[_Resource]):
                for scope in resource.scope_spans or resource.instrumentation_library_spans:
                    yield from map(_from_otlp, scope.spans)
        case {"data": traces}:
            for trace in msgspec.convert(traces or [], list[_JaegerTrace]):
                yield from map(_from_jaeger, trace.spans)
        case {"spans": _}:
            yield from map(_from_jaeger, msgspec.convert(document, _JaegerTrace).spans)
        case {"resourceLogs": _} | {"resourceMetrics": _}:
            pass  # A Collector can write all its signals to one file.
        case _:
            raise ValueError("it has neither `data` nor `resourceSpans`")


def _from_jaeger(span: _JaegerSpan) -> Span:
    parent = next((each.span_id for each in span.references or () if each.kind == "CHILD_OF"), None)
    return _span(span, parent, {tag.key: tag.value for tag in span.tags or ()})


def _from_otlp(span: _OtlpSpan) -> Span:
    found = {pair.key: value for pair in span.attributes or () for value in (pair.value or {}).values()}
    return _span(span, span.parent_span_id, found)


def _span(span: _JaegerSpan | _OtlpSpan, parent: str | None, found: dict[str, Any]) -> Span:
    texts = {name: str(value) for name, value in found.items() if isinstance(value, str | int | float)}
    return Span(_id(span.trace_id, 32), _id(span.span_id, 16), _id(parent, 16) if parent else None, span.name, texts)


def _id(text: str, digits: int) -> str:
    """OTLP asks for hex, but protobuf's own JSON, which several tools write, has base64."""
    if re.fullmatch(r"[A-Za-z0-9+/]{22}==" if digits == 32 else r"[A-Za-z0-9+/]{11}=", text):
        return base64.b64decode(text).hex()
    if not re.fullmatch(f"[0-9a-fA-F]{{1,{digits}}}", text):
        raise ValueError(f"a {'trace' if digits == 32 else 'span'} id is not up to {digits} hex digits")
    return text.lower().zfill(digits)
