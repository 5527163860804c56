"""Fetches a trace from Jaeger's query API."""

import re
from collections.abc import Mapping
from typing import Self

import httpx

from spanseal.audit.spans import MAX_TRACE_BYTES, Span, as_trace_id, parse_spans
from spanseal.audit.text import as_text
from spanseal.errors import BadInput

TIMEOUT_SECONDS = 15
_TRACE_PATH = re.compile(r"(.*?)/(?:trace|api/traces|api/v3/traces)/([^/]+)(?:/[a-z]*)?")
_HINTS = {
    401: " If it needs a login, pass --header.",
    403: " If it needs a login, pass --header.",
    404: " The trace may have been dropped or have expired, or the address is not Jaeger's.",
}


class _NotThere(BadInput):
    """Either the trace or the API that it was asked of does not exist."""


def web_address(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host and 0 < (url.port or 80) < 65536:
            return url
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise BadInput("An address must begin with http:// or https://, and name a host and a valid port.")


class Jaeger:
    def __init__(self, base_url: str, headers: Mapping[str, str] | None = None) -> None:
        url = web_address(base_url).copy_with(query=None, fragment=None)
        self._base = str(url).rstrip("/").removesuffix("/search")
        self._headers = headers
        self.address = str(httpx.URL(self._base).copy_with(userinfo=b""))  # Safe to show: it holds no password.

    @classmethod
    def from_link(cls, link: str, headers: Mapping[str, str] | None = None) -> tuple[Self, str]:
        """The backend and the trace id in a link that was copied from the browser."""
        url = web_address(link)
        match = _TRACE_PATH.fullmatch(url.raw_path.decode().partition("?")[0])
        if not match or not (trace_id := as_trace_id(match[2])):
            raise BadInput("This is not a link to one trace in Jaeger, which ends in /trace/ and the trace's id.")
        return cls(str(url.copy_with(path=match[1])), headers), trace_id

    def spans(self, trace_id: str) -> list[Span]:
        try:
            body = self._get("api/traces", trace_id)
        except _NotThere as error:
            # Jaeger calls that API internal, and has begun to retire it. Other backends offer only that one.
            try:
                body = self._get("api/v3/traces", trace_id)
            except BadInput:
                raise error from None
        spans = parse_spans(self.address, as_text(self.address, body, MAX_TRACE_BYTES))
        if any(span.trace_id != trace_id for span in spans):
            raise BadInput(f"{self.address} answered with another trace than {trace_id}.")
        return spans

    def _get(self, api: str, trace_id: str) -> bytes:
        url, body = f"{self._base}/{api}/{trace_id}", bytearray()
        try:
            # No redirect is followed: it would take the headers to an address that nobody named.
            with httpx.stream("GET", url, headers=self._headers, timeout=TIMEOUT_SECONDS) as response:
                if (status := response.status_code) != httpx.codes.OK:
                    hint = _HINTS.get(401 if response.is_redirect else status, "")
                    kind = _NotThere if status == httpx.codes.NOT_FOUND else BadInput
                    raise kind(f"{self.address} answered HTTP {status} for the trace {trace_id}.{hint}")
                if "html" in response.headers.get("content-type", ""):
                    raise _NotThere(f"{self.address} answered with a web page, not a trace.{_HINTS[401]}")
                for chunk in response.iter_bytes():
                    body += chunk
                    if len(body) > MAX_TRACE_BYTES:
                        break
        except httpx.HTTPError as error:
            # Other errors can quote a header.
            cause = error if isinstance(error, httpx.ConnectError) else type(error).__name__
            raise BadInput(f"{self.address} could not be reached ({cause}).") from None
        return bytes(body)
