"""Requests, answers and errors as JSON."""

import json
import re
from functools import cache
from typing import Annotated, Any, NoReturn, Union, cast, get_args

import msgspec

from spanseal import errors
from spanseal.errors import BadInput, SpansealError
from spanseal.evidence.canonical import Value, label, without_repeats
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

MAX_BODY_BYTES = 32_000_000
MAX_RECORDS = 1000  # In one request.
LONGEST_WAIT_SECONDS = 20  # A request that waits for a person is then answered as things stand, and is sent again.

_ERRORS = {
    name: kind
    for name, kind in {**vars(errors), "Impossible": Impossible}.items()
    if isinstance(kind, type) and issubclass(kind, SpansealError)
}


_STATUSES = {
    errors.NotAccepted: 401,
    errors.Busy: 429,
    errors.LedgerUnavailable: 503,
    errors.Denied: 403,
    errors.BadInput: 400,
    errors.Invalid: 409,
    errors.SpansealError: 422,
}


class Envelope(Data, frozen=True, kw_only=True):
    """A request's body. Each record is read by itself, so that a bad one spoils no other."""

    request: dict[str, Any] = {}  # noqa: RUF012 - each gets a copy
    records: Annotated[list[Any], msgspec.Meta(max_length=MAX_RECORDS)] = []  # noqa: RUF012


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


def status_of(error: SpansealError) -> int:
    return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))


@cache
def answer_type(request: type[Request[Any]]) -> Any:
    return None if issubclass(request, Record) else get_args(cast(Any, request).__orig_bases__[0])[0]


def dump(message: object) -> bytes:
    """In ASCII, since a model can write half a surrogate pair, and UTF-8 cannot."""
    return json.dumps(msgspec.to_builtins(message, enc_hook=_tagged), separators=(",", ":")).encode()


@cache
def path_of(request: type[Request[Any]]) -> str:
    return "/v1/" + re.sub("(?<=.)(?=[A-Z])", "-", request.__name__).lower()


def parse(text: bytes) -> Any:
    try:
        return json.loads(text, object_pairs_hook=without_repeats, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        raise BadInput("The message is not JSON, repeats a key, or is nested too deeply.") from None


def convert(document: object, kind: Any) -> Any:
    """Raises `BadInput`, which says where the fault is and quotes no value."""
    try:
        return msgspec.convert(document, kind, dec_hook=_untagged)
    except msgspec.ValidationError as error:
        where = re.search(r"at `(\$[^`]*)`$", str(error))
        quotes_none = str(error).startswith(("Expected", "Object missing", "Object contains unknown"))
        cause = label(error) if quotes_none else f"Invalid value - at `{label(where[1]) if where else '$'}`"
        raise BadInput(f"The message is malformed: {cause}.") from None
    except (ValueError, ArithmeticError, RecursionError):
        raise BadInput("The message is malformed: a value is out of range, or nested too deeply.") from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)


def _tagged(value: object) -> object:
    if not isinstance(value, Value):
        raise BadInput(f"A {type(value).__name__} cannot be sent to the gate.")
    return json.loads(value.encoded.decode("utf-8", "surrogatepass"))


def _untagged(_: type, document: object) -> Value:
    return Value.from_tagged(document)
