"""Finds the keys folder's secrets in what a tool returned, as after `grep -r`. It does not see through an encoding."""

import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from spanseal.evidence.texts import searchable

_SECRET_SUFFIXES = (".key", ".secret")
# A line is known by either half of its last 42 characters. Those of a PEM file begin alike for every Ed25519 key.
_PIECE_BYTES = 21
_SHORTEST_LINE_BYTES = 16


def holds_secret(keys: Path, value: object, encoded: bytes | None = None) -> bool:
    text = searchable(value, encoded)
    if len(text) < _SHORTEST_LINE_BYTES:
        return False
    try:
        names = frozenset(name for name in os.listdir(keys) if name.endswith(_SECRET_SUFFIXES))  # noqa: PTH208 - faster
    except OSError:  # A folder can be closed to listing, or gone, while its bridge works on.
        names = frozenset({"commitment.secret"})
    return any(piece in text for piece in _pieces(keys, names))


@lru_cache(maxsize=64)
def _pieces(keys: Path, names: frozenset[str]) -> frozenset[bytes]:
    """Read anew when a file comes or goes, since any process can rotate the keys."""
    lines: list[bytes] = []
    for name in names:
        with suppress(OSError):  # Then no tool in this process can read it either.
            lines += map(bytes.strip, (keys / name).read_bytes().splitlines())
    secret = (line for line in lines if not line.startswith(b"-----"))
    pieces = (piece for line in secret for piece in (line[-2 * _PIECE_BYTES : -_PIECE_BYTES], line[-_PIECE_BYTES:]))
    return frozenset(piece for piece in pieces if len(piece) >= _SHORTEST_LINE_BYTES)
