"""The one encoder for everything that is hashed. docs/evidence-format.md specifies it."""

import base64
import dataclasses
import decimal
import json
import math
import re
from collections import deque
from collections.abc import Iterator, Mapping
from decimal import Decimal
from enum import Enum
from types import FunctionType
from typing import Any

import msgspec
from pydantic_core import PydanticSerializationError, to_jsonable_python

from spanseal.errors import BadInput

MAX_DEPTH_LEVELS = 64
_SMALLEST_INTEGER, _LARGEST_INTEGER = -(10**308), 10**308
_UNSAFE_TEXT = re.compile("[\0\ud800-\udfff]")
_EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)
_JSON = json.JSONEncoder(
    sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False, default=lambda value: _as_json(value)
)
# This writes all but floats and lone surrogates as `_JSON` does, and much faster.
_FAST_JSON = msgspec.json.Encoder(order="sorted")
_WITHOUT_FLOATS = msgspec.json.Decoder(float_hook=str)

Json = dict[str, Any]


class Unencodable(BadInput):
    """A value has no canonical form."""


class OnlyText(msgspec.Struct, gc=False):
    """An object that `encode` need not walk. Its maker knows that it is shallow, and holds only `str` and the like."""

    def __init_subclass__(cls) -> None:
        _UNCHANGED.add(cls)


_UNCHANGED, _SEQUENCES = {str, bool, type(None)}, (list, tuple, deque)
_CONTAINERS = (dict, *_SEQUENCES)
_HARMLESS_ITERATION = (list.__iter__, tuple.__iter__, deque.__iter__)  # A subclass's own may fetch or use up.


class Value:
    """Something that a user or a model made, as it crosses to the gate. It is encoded only if that is needed, once."""

    __slots__ = ("_encoded", "value")

    def __init__(self, value: Any, encoded: bytes | None = None) -> None:
        self.value = value
        self._encoded = encoded

    @classmethod
    def from_tagged(cls, document: object) -> "Value":
        """From what a JSON parser makes of `encoded`."""
        return cls(plain(_untagged(document)))

    @property
    def encoded(self) -> bytes:
        if self._encoded is None:
            self._encoded = encode(self.value)
        return self._encoded

    def __repr__(self) -> str:
        return "Value(...)"


def canonical(document: object) -> bytes:
    """LoopGrid's canonical JSON, which is not RFC 8785: floats are written as Python writes them."""
    return _JSON.encode(document).encode("utf-8", "surrogatepass")


def canonical_payload(payload: Json) -> bytes:
    """As `canonical`, and sooner if it holds only text, integers, lists and objects: such a one reads back equal."""
    try:
        written = _FAST_JSON.encode(payload)
        return written if _WITHOUT_FLOATS.decode(written) == payload else canonical(payload)
    except (TypeError, ValueError):
        return canonical(payload)


def encode(value: object) -> bytes:
    """The bytes that a commitment covers. Equal values give equal bytes, whatever their Python type."""
    reduced = _reduced(value, tagged=True)
    try:
        return _FAST_JSON.encode(reduced)
    except UnicodeEncodeError:
        return canonical(reduced)


def plain(value: object) -> Any:
    """A copy made of dicts, lists and scalars: what `encode` covers, in the form that a policy reads."""
    return _reduced(value, tagged=False)


def decode(encoded: bytes) -> Any:
    """An encoded value, for a person to read. What JSON has no type for stays tagged."""
    return json.loads(encoded, object_pairs_hook=lambda pairs: {k[1:] if k[:2] == "$$" else k: v for k, v in pairs})


def without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    """For `object_pairs_hook`. Python keeps a repeated key's last value, where a person may see its first."""
    if len(members := dict(pairs)) != len(pairs):
        raise BadInput("an object has the same key twice")
    return members


def rough_size(value: object) -> int:
    """About how many bytes `encode` would give, many times sooner. 0 if that cannot be told."""
    try:
        return len(msgspec.json.encode(value, enc_hook=_unwrap))
    except Exception:  # Also from the value's own code.
        return 0


def is_collection(value: object) -> bool:
    """Whether it is a mapping or a sequence whose items can be read without changing it."""
    kind: Any = type(value)
    return kind.__iter__ in _HARMLESS_ITERATION if issubclass(kind, _SEQUENCES) else issubclass(kind, Mapping)


def is_finite(value: object) -> bool:
    """Whether a `plain` value is free of NaN and infinity."""
    if isinstance(value, dict):
        return all(map(is_finite, value.values()))
    if isinstance(value, list):
        return all(map(is_finite, value))
    return not isinstance(value, float) or math.isfinite(value)


def is_readable(value: object) -> bool:
    """False where CEL would give a wrong answer rather than an error.

    The runtime cuts text short at a NUL, so a rule would judge less than the tool gets. NaN makes every
    comparison false, so it would slip past a deny rule.
    """
    if isinstance(value, str):
        return value.isprintable() or not _UNSAFE_TEXT.search(value)
    if isinstance(value, dict):
        return all(map(is_readable, value)) and all(map(is_readable, value.values()))
    if isinstance(value, list):
        return all(map(is_readable, value))
    if isinstance(value, int):
        return -(2**63) <= value < 2**64
    if isinstance(value, float):
        return math.isfinite(value)
    return 0 not in value if isinstance(value, bytes | bytearray) else not isinstance(value, Decimal)


def label(text: object) -> str:
    """A name as it is recorded in the clear. Lone surrogates and NUL, which no store holds, are spelt out."""
    if type(text) is str and text.isprintable():
        return text
    return str(text).encode("utf-8", "backslashreplace").decode().replace("\0", "\\x00")


def clear(what: str, value: Mapping[str, Any]) -> Json:
    """A copy of an object that the host wants recorded in the clear."""
    try:
        copy: Json = json.loads(canonical(to_jsonable_python(dict(value))).decode())
    except (PydanticSerializationError, TypeError, ValueError):
        raise BadInput(f"{what} must be an object of JSON values, without NaN or lone surrogates.") from None
    plain(copy)  # Refuses a nesting that verifiers could not read back.
    return copy


def _untagged(document: Any) -> Any:
    match document:
        case list():
            return list(map(_untagged, document))
        case {"$number": str(text), **others} if not others:
            return Decimal(text)
        case {"$bytes": str(text), **others} if not others:
            return base64.b64decode(text, validate=True)
        case dict():
            return without_repeats([(key[key[:2] == "$$" :], _untagged(item)) for key, item in document.items()])
    return document


def _as_json(reduced: object) -> float | Json:
    if isinstance(reduced, OnlyText):
        return msgspec.structs.asdict(reduced)
    if not isinstance(reduced, msgspec.Raw):
        raise TypeError(f"JSON has no {type(reduced).__name__}.")
    return float(bytes(reduced))


def _reduced(value: object, tagged: bool) -> Any:
    try:
        return _reduce(value, MAX_DEPTH_LEVELS, tagged)
    except Unencodable:
        raise
    except Exception as error:  # From the value's own code, so its text could quote the value.
        raise Unencodable(f"A value has no canonical form: reading it raised {type(error).__name__}.") from None


def _reduce(value: Any, depth: int, tagged: bool) -> Any:
    """If `tagged`, each float is spelt out, as Python writes it.

    It leaves the value as it was. So it goes by the real type, which a mock or a proxy hides from `isinstance`.
    """
    kind = type(value)
    if kind in _UNCHANGED or (kind is int and _SMALLEST_INTEGER < value < _LARGEST_INTEGER):
        return value
    if kind is float and math.isfinite(value) and not value.is_integer():
        return msgspec.Raw(repr(value)) if tagged else value
    if issubclass(kind, _CONTAINERS):
        if depth == 0:
            raise Unencodable(f"The value is nested more than {MAX_DEPTH_LEVELS} levels deep.")
        if not issubclass(kind, dict):
            if kind is not list and not is_collection(value):
                raise _no_form(kind)
            if kind is list and _UNCHANGED.issuperset(map(type, value)):
                return value.copy()
            return [_reduce(item, depth - 1, tagged) for item in value]
        members = {}
        for key, item in value.items():  # Text is not worth a call.
            name = key if type(key) is str and key[:1] != "$" else _key(key, tagged)
            members[name] = item if type(item) in _UNCHANGED else _reduce(item, depth - 1, tagged)
        if len(members) != len(value):
            raise Unencodable("Two keys of one object have the same text.")
        return members
    if issubclass(kind, int | float | Decimal):
        number = _number(value)
        if not tagged or isinstance(number, int):
            return number
        is_json = isinstance(number, float) and math.isfinite(number)
        return msgspec.Raw(repr(number)) if is_json else {"$number": str(number)}
    if issubclass(kind, bytes | bytearray | memoryview):
        return {"$bytes": base64.b64encode(value).decode()} if tagged else bytes(value)
    return _reduce(_unwrap(value), depth, tagged)


def _key(key: object, tagged: bool) -> str:
    if type(key) is not str:
        key = plain(key)
    text = key if isinstance(key, str) else encode(key).decode("utf-8", "surrogatepass")
    # Doubling a leading "$" keeps a user's object from passing for a tag.
    return "$" + text if tagged and text.startswith("$") else text


def _number(value: int | float | Decimal) -> int | float | Decimal:
    if isinstance(value, int) and abs(value) < _LARGEST_INTEGER:
        return int(value)
    if type(value) is float and value.is_integer() and abs(value) < 2**53:
        return int(value)
    exact = Decimal(float.__repr__(value)) if isinstance(value, float) else Decimal(value)
    if not exact.is_finite():
        return math.nan if exact.is_nan() else float(exact)
    if exact.copy_abs() < _LARGEST_INTEGER and exact == exact.to_integral_value(context=_EXACT):
        return int(exact)
    return float(exact) if Decimal(repr(float(exact))) == exact else exact.normalize(_EXACT)


def _unwrap(value: Any) -> object:
    from pydantic import BaseModel  # It loads slowly, and reading a ledger never comes here.

    kind = type(value)
    if issubclass(kind, Enum):
        return value.value
    if issubclass(kind, str):
        return str.__str__(value)
    if issubclass(kind, BaseModel):
        return dict(BaseModel.__iter__(value))
    if issubclass(kind, Iterator):
        raise _no_form(kind)  # Reading it would use it up.
    if issubclass(kind, Mapping):
        return dict(value)
    if issubclass(kind, set | frozenset):
        return sorted(value, key=encode)
    if dataclasses.is_dataclass(kind):
        return {field.name: object.__getattribute__(value, field.name) for field in dataclasses.fields(kind)}
    if hasattr(kind, "get_secret_value"):
        return value.get_secret_value()  # Serialized, every Pydantic secret is the same row of stars.
    if hasattr(kind, "__getattr__") or isinstance(kind.__getattribute__, FunctionType):
        raise _no_form(kind)  # Pydantic would ask it for attributes, which it may make up.
    try:
        return to_jsonable_python(value)
    except (PydanticSerializationError, ValueError):
        raise _no_form(kind) from None


def _no_form(kind: type) -> Unencodable:
    return Unencodable(f"A value of type {kind.__name__} has no canonical form.")
