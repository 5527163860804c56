"""Fetches a trace from a backend's query API."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Self

import httpx

from spanseal.audit.addresses import web_address
from spanseal.audit.text import as_text
from spanseal.audit.traces.sources import SOURCES, jaeger
from spanseal.audit.traces.sources.protocol import Located, path_of
from spanseal.audit.traces.spans import MAX_TRACE_BYTES, NoSpans, Span, parse_spans
from spanseal.errors import BadInput

TIMEOUT_SECONDS = 15
ID = "{trace_id}"
_HINTS = {
    401: " If it needs a login, pass --header.",
    403: " If it needs a login, pass --header.",
    404: " The trace may have been dropped or have expired, or the address is not the backend's.",
}


class _WebPage(BadInput):
    """It may be a login form, or the page that is served for every path that is no API."""


class NoSuchTrace(BadInput):
    """The backend said so itself. A web page in its place may be a login."""


class Backend:
    """`base_url` is Jaeger's address, or any backend's link to a trace with `{trace_id}` in place of the id.

    `address` and `page`, which is such a link, are safe to show: they hold no password.
    """

    def __init__(self, base_url: str, headers: Mapping[str, str] | None = None) -> None:
        stand_in = "0123456789abcdef" * 2
        url = web_address(base_url.replace(ID, stand_in))
        if ID in base_url:
            _, base_path, self._apis = _locate(url)
        else:
            base_path, self._apis = path_of(url).rstrip("/").removesuffix("/search"), jaeger.APIS
        base = url.copy_with(path=base_path or "/", query=None, fragment=None)
        self._base, self._headers = str(base).rstrip("/"), headers
        self.address = str(base.copy_with(userinfo=b"")).rstrip("/")
        page = str(url.copy_with(userinfo=b"")).replace(stand_in, ID)
        self.page = page if ID in base_url else f"{self.address}/trace/{ID}"

    @classmethod
    def from_link(cls, link: str, headers: Mapping[str, str] | None = None) -> tuple[Self, str]:
        """The backend and the trace id in a link that was copied from the browser."""
        url = web_address(link)
        trace_id, base_path, apis = _locate(url)
        backend = cls(str(url.copy_with(path=base_path or "/", query=None, fragment=None)), headers)
        backend._apis = apis
        return backend, trace_id

    def spans(self, trace_id: str) -> list[Span]:
        try:
            spans = parse_spans(self.address, as_text(self.address, self._answer(trace_id), MAX_TRACE_BYTES))
        except NoSpans:  # As Tempo answers for an unknown id.
            raise NoSuchTrace(f"{self.address} has no spans of the trace {trace_id}.{_HINTS[404]}") from None
        if any(span.trace_id != trace_id for span in spans):
            raise BadInput(f"{self.address} answered with another trace than {trace_id}.")
        return spans

    def _answer(self, trace_id: str) -> bytes:
        """If no API has the trace, the first one's error says most: the others may never have existed."""
        try:
            return self._get(self._apis[0], trace_id)
        except (NoSuchTrace, _WebPage):
            for api in self._apis[1:]:
                with suppress(BadInput):
                    return self._get(api, trace_id)
            raise

    def _get(self, api: str, trace_id: str) -> bytes:
        url, body = f"{self._base}/{api}{trace_id}", bytearray()
        try:
            # No redirect is followed: it would take the headers to an address that nobody named.
            with httpx.stream("GET", url, headers=self._headers, timeout=TIMEOUT_SECONDS) as response:
                if (status := response.status_code) != httpx.codes.OK:
                    hint = _HINTS.get(401 if response.is_redirect else status, "")
                    kind = NoSuchTrace if status == httpx.codes.NOT_FOUND else BadInput
                    raise kind(f"{self.address} answered HTTP {status} for the trace {trace_id}.{hint}")
                if "html" in response.headers.get("content-type", ""):
                    raise _WebPage(f"{self.address} answered with a web page, not a trace.{_HINTS[401]}")
                for chunk in response.iter_bytes():
                    body += chunk
                    if len(body) > MAX_TRACE_BYTES:
                        break
        except httpx.HTTPError as error:
            # Other errors can quote a header.
            cause = error if isinstance(error, httpx.ConnectError) else type(error).__name__
            raise BadInput(f"{self.address} could not be reached ({cause}).") from None
        return bytes(body)


def _locate(link: httpx.URL) -> Located:
    for source in SOURCES:
        if located := source.locate(link):
            return located
    raise BadInput(
        "This is not a link to one trace in Jaeger, Tempo, Grafana's Explore, Aspire, Zipkin or MLflow. "
        "Open the trace by itself and copy the whole address, or save the trace and name the file."
    )
