"""Finds the keys folder's secrets in what a tool returned, as after `grep -r`. It does not see through an encoding."""

import gc
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import FrameType, FunctionType, ModuleType, TracebackType
from typing import Any

_SECRET_SUFFIXES = (".key", ".secret")
# A line is known by either half of its last 42 characters. Those of a PEM file begin alike for every Ed25519 key.
_PIECE_BYTES = 21
_SHORTEST_LINE_BYTES = 16
# An object can lead to the whole program, so only so many are looked into, one inside the other.
_MAX_OBJECT_LEVELS = 4
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_NOT_DATA = (type, ModuleType, FunctionType, FrameType, TracebackType)


def holds_secret(keys: Path, value: object, encoded: bytes | None = None) -> bool:
    """`encoded` is the value's canonical form, if it has one. That is searched much sooner."""
    text = encoded if encoded is not None and b'"$bytes"' not in encoded else b"\n".join(_texts(value))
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


def _texts(value: object) -> Iterator[bytes]:
    """The text and bytes in a value. The garbage collector's view of it uses up nothing, and runs none of its code."""
    waiting: deque[tuple[Any, int]] = deque([(value, _MAX_OBJECT_LEVELS)])
    seen = set()
    while waiting:
        item, levels = waiting.popleft()
        kind = type(item)
        if issubclass(kind, str):
            yield str.encode(item, "utf-8", "surrogatepass")
        elif issubclass(kind, bytes | bytearray | memoryview):
            with suppress(ValueError):  # A view that was released.
                yield bytes(memoryview(item))
        elif id(item) not in seen and not issubclass(kind, _NOT_DATA) and not _is_ours(kind):
            seen.add(id(item))
            if (levels := levels - (not issubclass(kind, _CONTAINERS))) >= 0:
                keys = list(dict.keys(item)) if issubclass(kind, dict) else []  # It leaves out keys that are text.
                waiting.extend((each, levels) for each in (*keys, *gc.get_referents(item)))


def _is_ours(kind: type) -> bool:
    """A result may refer to the bridge, which holds the secrets and shows them to nobody."""
    return str(kind.__module__).startswith("spanseal.")
