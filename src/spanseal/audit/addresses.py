"""Checks an address that a user gave."""

import httpx

from spanseal.errors import BadInput


def web_address(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host and 0 < (url.port or 80) < 65536:
            return url
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise BadInput("An address must begin with http:// or https://, and name a host and a valid port.")
