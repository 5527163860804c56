"""Reads JSON Lines of conversations in OpenAI's chat format."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Struct

from spanseal.errors import BadInput
from spanseal.evidence.canonical import plain

MAX_LINE_CHARACTERS = 32_000_000


class RecordedCall(NamedTuple):
    call_id: str
    tool: str
    arguments: str
    result: str


class Turn(NamedTuple):
    """What the model said in one reply."""

    text: str
    calls: list[RecordedCall]


class Exchange(NamedTuple):
    """One run of the agent: what it was sent, as (role, text), and the model's replies up to its answer."""

    prompts: list[tuple[str, str]]
    turns: list[Turn]


_Name = Annotated[str, msgspec.Meta(min_length=1)]
# Not a `Literal`, whose error would quote the value.
_Role = Annotated[str, msgspec.Meta(pattern=r"^(system|developer|user|assistant|tool|function)\Z")]


class _Function(Struct):
    name: _Name
    arguments: str | dict[str, Any] | None = None


class _ToolCall(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: _Role
    content: str | list[Any] | dict[str, Any] | None = None
    tool_calls: list[_ToolCall] | None = None
    function_call: _Function | None = None  # The older form of a single call.
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        parts = self.content if isinstance(self.content, list) else [self.content or ""]
        texts = (part.get("text", part) if isinstance(part, dict) else part for part in parts)
        return "".join(text if isinstance(text, str) else json.dumps(text) for text in texts)


class _Line(Struct):
    messages: list[_Message]


def read_conversations(path: Path) -> Iterator[list[Exchange]]:
    """Raises `BadInput` with the file, the line and the cause. Its messages never quote the file."""
    if not path.is_file():
        raise BadInput(f"{path}: there is no such regular file.")
    try:
        # A bad byte is kept, so that the line that holds it can be named.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            lines = iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), "")
            for number, line in enumerate(lines, 1):
                try:
                    if line.strip():
                        yield _exchanges(_messages(line))
                except BadInput as error:
                    raise BadInput(f"{path}:{number}: {error}") from None
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.") from None


def _messages(line: str) -> list[_Message]:
    if len(line) > MAX_LINE_CHARACTERS:
        raise BadInput(f"the line is longer than the limit of {MAX_LINE_CHARACTERS:,} characters.")
    try:
        document = _parsed(line.encode().decode("utf-8-sig"))  # Files joined with `cat` keep each BOM.
    except UnicodeError:
        raise BadInput("this is not UTF-8 text. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg} at column {error.colno}"
        raise BadInput(f'this is not JSON ({cause}). Each line must be one whole {{"messages": [...]}}.') from None
    try:
        return msgspec.convert(document, _Line).messages
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(f'expected {{"messages": [...]}} in OpenAI\'s chat format: {error}.') from None


def _parsed(text: str) -> object:
    try:
        document = json.loads(text)
    except json.JSONDecodeError:
        raise
    except (RecursionError, ValueError):
        raise BadInput("the JSON is nested too deeply, or holds a number with too many digits.") from None
    plain(document)  # Refuses a nesting that the gate would.
    return document


def _exchanges(messages: list[_Message]) -> list[Exchange]:
    exchanges: list[Exchange] = []
    for at, message in enumerate(messages):
        if message.role in ("tool", "function"):
            continue
        turns = exchanges[-1].turns if exchanges else None
        # A run ends at a reply without calls, or when someone else speaks.
        if turns is None or (turns and (message.role != "assistant" or not turns[-1].calls)):
            exchanges.append(Exchange([], []))
        if message.role == "assistant":
            exchanges[-1].turns.append(Turn(message.text, _calls(message, messages, at + 1)))
        else:
            exchanges[-1].prompts.append(("user" if message.role == "user" else "system", message.text))
    return exchanges


def _calls(reply: _Message, messages: list[_Message], after: int) -> list[RecordedCall]:
    """Call ids repeat in real recordings, so a result is looked for only right after its reply."""
    results = []
    while after < len(messages) and messages[after].role in ("tool", "function"):
        results.append(messages[after])
        after += 1
    calls = []
    for made in reply.tool_calls or ([_ToolCall(reply.function_call)] if reply.function_call else []):
        found = next((n for n, result in enumerate(results) if result.tool_call_id == made.id), None)
        arguments = made.function.arguments
        text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
        with suppress(json.JSONDecodeError):  # A model can make such a call, and the agent answers it.
            _parsed(text)
        result = "" if found is None else results.pop(found).text
        calls.append(RecordedCall(made.id or "call", made.function.name, text, result))
    return calls
