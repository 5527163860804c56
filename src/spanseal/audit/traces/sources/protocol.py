"""What a reader is asked, and what it answers with."""

import base64
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol
from urllib.parse import unquote

import httpx
from msgspec import Struct

from spanseal.evidence import attributes


class Span(Struct, frozen=True):
    """Attribute values are text, since some backends keep no other type."""

    trace_id: str
    span_id: str
    parent_id: str | None
    name: str
    attributes: dict[str, str]

    @property
    def operation(self) -> str:
        return attributes.operation_of(self.name, self.attributes)

    @property
    def tool(self) -> str:
        return attributes.tool_of(self.name, self.attributes)

    def __str__(self) -> str:
        return f'span {self.span_id} "{self.name}"'


class Located(NamedTuple):
    """Where a link's trace is fetched. A reader gives only paths, so no link can lead to another host than its own."""

    trace_id: str
    base_path: str
    apis: tuple[str, ...]  # Below the base, in the order to try them. The trace's id is appended.


class Incomplete(ValueError):
    """The backend itself says that spans are missing, and any of them could be a tool call."""


class Source(Protocol):
    name: str

    def read(self, document: object) -> Iterable[Span] | None:
        """None if the JSON is not in this source's shape. If it is, all of it is read or ValueError is raised."""

    def locate(self, link: httpx.URL) -> Located | None:
        """None if this is not the source's link to one trace."""
        return None


def as_trace_id(text: str) -> str | None:
    """Jaeger leaves out leading zeros."""
    return text.lower().zfill(32) if re.fullmatch(r"[0-9a-fA-F]{1,32}", text) else None


def by_path(link: httpx.URL, before_id: str, *apis: str) -> Located | None:
    """For a link whose path is a base, the pattern `before_id`, the trace's id and perhaps the name of a tab."""
    match = re.fullmatch(f"(.*?)/(?:{before_id})/([^/]+)(?:/[a-z]*)?", path_of(link))
    try:
        return Located(_id(unquote(match[2]), 32), match[1], apis) if match else None
    except ValueError:
        return None


def path_of(link: httpx.URL) -> str:
    """Still percent-encoded."""
    return link.raw_path.decode().partition("?")[0]


def span(trace_id: str, span_id: str, parent_id: str | None, name: str, found: Mapping[str, object]) -> Span:
    """Lists and maps are left out: no attribute that is compared with the ledger is one."""
    texts = {key: str(value) for key, value in found.items() if isinstance(value, str | int | float)}
    return Span(_id(trace_id, 32), _id(span_id, 16), _id(parent_id, 16) if parent_id else None, name, texts)


def _id(text: str, digits: int) -> str:
    """OTLP asks for hex, but protobuf's own JSON, which several tools write, has base64."""
    if re.fullmatch(r"[A-Za-z0-9+/_-]{22}==" if digits == 32 else r"[A-Za-z0-9+/_-]{11}=", text):
        return base64.urlsafe_b64decode(text).hex()  # It takes both alphabets.
    if not re.fullmatch(f"[0-9a-fA-F]{{1,{digits}}}", text):
        raise ValueError(f"a {'trace' if digits == 32 else 'span'} id is not up to {digits} hex digits")
    return text.lower().zfill(digits)
