"""The host that a URL leads to."""

import ipaddress
import re
from collections.abc import Sequence
from urllib.parse import urlsplit

_DEFAULT_PORTS = {"http": 80, "ws": 80, "https": 443, "wss": 443}
_NAME = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_NUMERIC_LABEL = re.compile(r"(^|\.)([0-9]+|0x[0-9a-f]*)$")
# URL parsers disagree about backslashes, control characters, escapes, a second "@" and non-ASCII names.
_PLAIN_AUTHORITY = re.compile(r"([\w.~!$&'()*+,=:%-]*@)?([\w.-]+|\[[0-9a-fA-F:.]+\])(:[0-9]*)?", re.ASCII)


def url_host(url: str) -> str:
    """In lower case, without user-info, port or trailing dot."""
    return address(url)[0]


def host_in(url: str, allowed: Sequence[str]) -> bool:
    """An entry is `host` or `*.host` (any subdomain), with an optional `:port`."""
    host, port = address(url)
    entries = [(entry.startswith("*."), *_entry(entry.removeprefix("*."))) for entry in allowed]
    return any(
        (host.endswith(f".{name}") if below else host == name) and wanted_port in (None, port)
        for below, name, wanted_port in entries
    )


def _entry(entry: str) -> tuple[str, int | None]:
    if set(entry) & set("/?#@"):  # Read as a host, "example.com/docs" would allow more than it says.
        raise ValueError("An entry is not a host.")
    return address(f"http://{entry}", default_port=False)


def address(url: str, default_port: bool = True) -> tuple[str, int | None]:
    parts = urlsplit(url)
    plain = url.isprintable() and url == url.strip() and _PLAIN_AUTHORITY.fullmatch(parts.netloc)
    if not plain or parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
        raise ValueError("This is not a plain http or ws URL.")
    host = parts.hostname.lower().removesuffix(".")
    if ":" in host:
        ip = ipaddress.IPv6Address(host)
        host = str(ip.ipv4_mapped or ip)
    elif _NUMERIC_LABEL.search(host):
        host = str(ipaddress.IPv4Address(host))  # Refuses 0x7f.1 and its kind.
    elif not _NAME.fullmatch(host):
        raise ValueError("This is not a host name.")
    return host, _DEFAULT_PORTS[parts.scheme] if parts.port is None and default_port else parts.port
