"""All the text in what a tool returned, to be searched for a secret. It does not see through an encoding."""

import gc
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType, FunctionType, ModuleType, TracebackType
from typing import Any

# An object can lead to the whole program, so only so many are looked into, one inside the other.
_MAX_OBJECT_LEVELS = 4
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_NOT_DATA = (type, ModuleType, FunctionType, FrameType, TracebackType)


def searchable(value: object, encoded: bytes | None) -> bytes:
    """`encoded` is the value's canonical form, if it has one. That is searched much sooner."""
    return encoded if encoded is not None and b'"$bytes"' not in encoded else b"\n".join(_texts(value))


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
