"""Requests, answers and errors as JSON."""

import json
from functools import cache
from typing import Any, Union, cast, get_args

import msgspec

from spanseal import errors
from spanseal.errors import BadInput, SpansealError
from spanseal.evidence.canonical import Value, without_repeats
from spanseal.evidence.lifecycle import Impossible
from spanseal.protocol import messages
from spanseal.protocol.messages import Data, Record, Request

REQUESTS: dict[str, type[Request[Any]]] = {
    name: kind
    for name, kind in vars(messages).items()
    if isinstance(kind, type) and issubclass(kind, Request) and kind not in (Request, Record)
}
RECORDS = {name: kind for name, kind in REQUESTS.items() if issubclass(kind, Record)}
AnyRecord: Any = Union[tuple(RECORDS.values())]  # noqa: UP007

_ERRORS = {
    name: kind
    for name, kind in {**vars(errors), "Impossible": Impossible}.items()
    if isinstance(kind, type) and issubclass(kind, SpansealError)
}


class Failure(Data, frozen=True, kw_only=True):
    """An error. No message holds a prompt, an argument or a result."""

    error: str  # Such as "Denied", "BadInput" or "LedgerUnavailable".
    message: str
    decision_id: str | None = None
    rule_id: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, error: SpansealError) -> "Failure":
        name = next(kind.__name__ for kind in type(error).__mro__ if _ERRORS.get(kind.__name__) is kind)
        details = {key: getattr(error, key, None) for key in ("decision_id", "rule_id", "code")}
        return cls(error=name, message=str(error), **details)

    def raised(self) -> SpansealError:
        error = _ERRORS.get(self.error, errors.LedgerUnavailable)(self.message)
        for key in vars(error).keys() & {"decision_id", "rule_id", "code"}:
            setattr(error, key, getattr(self, key))
        return error


@cache
def answer_type(request: type[Request[Any]]) -> Any:
    return None if issubclass(request, Record) else get_args(cast(Any, request).__orig_bases__[0])[0]


def dump(message: object) -> bytes:
    """In ASCII, since a model can write half a surrogate pair, and UTF-8 cannot."""
    return json.dumps(msgspec.to_builtins(message, enc_hook=_tagged), separators=(",", ":")).encode()


def load(text: bytes, kind: Any) -> Any:
    """Raises `BadInput`, which says where the fault is and quotes no value."""
    try:
        return msgspec.convert(json.loads(text, object_pairs_hook=without_repeats), kind, dec_hook=_untagged)
    except msgspec.ValidationError as error:
        what, _, where = str(error).rpartition(" - at ")
        is_safe = (what or where).startswith(("Expected", "Object missing", "Object contains unknown"))
        raise BadInput(
            f"The message is malformed: {error if is_safe else f'a value does not fit at {where if what else None}'}."
        ) from None
    except (ValueError, ArithmeticError, RecursionError):
        raise BadInput("The message is not JSON, repeats a key, or is nested too deeply.") from None


def _tagged(value: object) -> object:
    if not isinstance(value, Value):
        raise BadInput(f"A {type(value).__name__} cannot be sent to the gate.")
    return json.loads(value.encoded.decode("utf-8", "surrogatepass"))


def _untagged(_: type, document: object) -> Value:
    return Value.from_tagged(document)
