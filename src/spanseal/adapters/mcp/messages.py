"""JSON-RPC messages, kept as they came. One that two parsers could read differently is refused."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NoReturn, Self

from msgspec import Struct
from msgspec.structs import replace

from spanseal.errors import BadInput
from spanseal.evidence.canonical import Json, without_repeats

MAX_MESSAGE_BYTES = 64_000_000
PARSE_ERROR, INVALID_REQUEST, INVALID_PARAMS, INTERNAL_ERROR = -32700, -32600, -32602, -32603
CALL, CANCELLED = "tools/call", "notifications/cancelled"
VERSION = ("params", "_meta", "io.modelcontextprotocol/protocolVersion")  # Only in the stateless era.
PROGRESS_TOKEN = ("params", "_meta", "progressToken")
SUBSCRIPTION = ("_meta", "io.modelcontextprotocol/subscriptionId")

_ENVELOPE = ("jsonrpc", "id", "method", "params", "result", "error")
_OF_PARAMS = ("name", "arguments", "_meta", "task", "taskId", "requestState", "inputResponses")
_FOLLOWED = (CALL, "tools/list", "tasks/get", "tasks/result", "tasks/update", "tasks/cancel")
_NEXT_KEY = re.compile(r'[\s,]*("(?:[^"\\]|\\.)*")\s*:\s*')
# A tool's default can be a `Decimal`, which its schema had as text.
_ENCODER = json.JSONEncoder(separators=(",", ":"), default=str)
_DECODER = json.JSONDecoder()
_ONE_LINE = bytes.maketrans(b"\r\n", b"  ")


class Message(Struct, frozen=True):
    body: Json
    text: bytes  # On one line.
    status: int | None = None  # For a response: the HTTP status that it came with, or should go with.
    headers: Mapping[str, str] = {}  # For a request: its `Mcp-*` headers.
    is_ours: bool = False  # For an error: the gateway made it, so it does not say what the server did.

    @classmethod
    def of(cls, status: int | None = None, /, **members: object) -> Self:
        return cls(body := {"jsonrpc": "2.0", **members}, dumped(body), status)

    @property
    def id(self) -> Any:
        return self.body.get("id")

    @property
    def method(self) -> str | None:
        return self.body.get("method")

    @property
    def is_request(self) -> bool:
        return "method" in self.body and "id" in self.body

    @property
    def is_stateless(self) -> bool:
        return self.get(*VERSION) is not None

    def get(self, *path: str) -> Any:
        value: Any = self.body
        for key in path:
            if not isinstance(value, dict):
                return None
            value = value.get(key)
        return value

    def put(self, value: object, *path: str) -> Self:
        """A copy in which all else keeps its spelling, numbers too."""
        text = _in_text(self.text.decode(), path, value).encode()
        return replace(self, body=_in_body(self.body, path, value), text=text)

    def __repr__(self) -> str:
        return "Message(...)"


Sink = Callable[[Message], None]


class Refused(Exception):
    """Its `answer` goes to the client, and nothing goes upstream."""

    def __init__(self, answer: Message) -> None:
        self.answer = answer


def error(request_id: object, code: int, text: str, status: int | None = None) -> Message:
    return replace(Message.of(status, id=request_id, error={"code": code, "message": text}), is_ours=True)


def dumped(value: object) -> bytes:
    return _ENCODER.encode(value).encode()


def parse(text: bytes) -> Message:
    """Raises `Refused`."""
    if len(text) > MAX_MESSAGE_BYTES:
        _refuse(None, INVALID_REQUEST, f"it is larger than {MAX_MESSAGE_BYTES:,} bytes", 413)
    try:
        body = _STRICT_DECODER.decode(text.decode())
        if not isinstance(body, dict):
            _refuse(None, INVALID_REQUEST, "send one object, and no batch")
    except BadInput as cause:
        _refuse(_id_in(text), INVALID_REQUEST, str(cause))
    except (ValueError, RecursionError):
        _refuse(_id_in(text), PARSE_ERROR, "it is not JSON in UTF-8")
    if fault := _fault_in(body):
        _refuse(_id_in(text), INVALID_REQUEST, fault)
    return Message(body, text.strip().translate(_ONE_LINE))  # Some readers end a line at a lone CR.


def lookalike(given: Iterable[str], known: Collection[str]) -> str | None:
    """A known name that a lenient reader, such as Go's, would take one of the given ones for."""
    if not (strangers := set(given).difference(known)):
        return None
    folded = set(map(_folded, strangers))
    return next((name for name in known if _folded(name) in folded), None)


def _folded(name: str) -> str:
    return name.partition("\0")[0].strip().upper().casefold()


def _fault_in(body: Json) -> str | None:
    method, params = body.get("method"), body.get("params")
    if name := lookalike(body, _ENVELOPE) or (isinstance(params, dict) and lookalike(params, _OF_PARAMS)):
        return f"a key differs from `{name}` only in its spelling"
    if body.get("jsonrpc") != "2.0" or len(body.keys() & {"method", "result", "error"}) != 1:
        return 'it needs `"jsonrpc": "2.0"`, and exactly one of `method`, `result` and `error`'
    if "method" not in body:
        return None
    if not isinstance(method, str) or lookalike([method], _FOLLOWED):
        return "its method is misspelt"
    if ("id" in body or method in _FOLLOWED) and type(body.get("id")) not in (str, int):
        return "its id must be a string or an integer"
    if not isinstance(params, dict | None) or not isinstance((params or {}).get("_meta"), dict | None):
        return "`params` and `_meta` must be objects"
    return None


def _refuse(request_id: object, code: int, cause: str, status: int = 400) -> NoReturn:
    raise Refused(error(request_id, code, f"The message was refused: {cause}.", status)) from None


def _not_json(_: str) -> NoReturn:
    raise BadInput("JSON has no NaN or Infinity")


_STRICT_DECODER = json.JSONDecoder(object_pairs_hook=without_repeats, parse_constant=_not_json)


def _id_in(text: bytes) -> str | int | None:
    """So that whoever waits for a refused message hears of it."""
    try:
        found = json.loads(text.decode(errors="replace")).get("id")
    except (ValueError, RecursionError, AttributeError):
        return None
    return found if type(found) in (str, int) else None


def _in_body(body: Json | None, path: tuple[str, ...], value: object) -> Json:
    body, key = body or {}, path[0]
    return body | {key: _in_body(body.get(key), path[1:], value) if path[1:] else value}


def _in_text(text: str, path: tuple[str, ...], value: object) -> str:
    """`text` is an object that has been parsed before, or null."""
    text, end = "{}" if text == "null" else text, 1
    while key := _NEXT_KEY.match(text, end):
        start, end = key.end(), _DECODER.raw_decode(text, key.end())[1]
        if _DECODER.raw_decode(key[1])[0] == path[0]:
            inner = _in_text(text[start:end], path[1:], value) if path[1:] else dumped(value).decode()
            return text[:start] + inner + text[end:]
    return text[:end] + "," * (end > 1) + dumped(_in_body(None, path, value)).decode()[1:]
