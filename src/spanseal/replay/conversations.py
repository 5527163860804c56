"""Reads a file of recorded conversations, and pairs each tool call with its result."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from spanseal.errors import BadInput
from spanseal.replay.documents import read_documents
from spanseal.replay.formats import Made, Prompt, Reply, Result, Step, keys_of, refuse, refuse_unread_calls, steps

# What a request offers the model. A tool's schema can look like a call.
_OFFERS = ("tools", "functions", "tool_choice", "function_call", "toolConfig", "tool_config")
_GEMINI_LISTS = ("contents", "automatic_function_calling_history", "automaticFunctionCallingHistory", "candidates")


@dataclass
class RecordedCall:
    call_id: str
    tool: str
    arguments: str
    hosted: bool
    result: str = ""


class Turn(NamedTuple):
    """What the model said in one reply."""

    text: str
    calls: list[RecordedCall]


class Exchange(NamedTuple):
    """One run of the agent: what it was sent, and the model's replies up to its answer."""

    prompts: list[Prompt]
    turns: list[Turn]


def read_conversations(path: Path) -> Iterator[list[Exchange]]:
    """Raises `BadInput` with the file, the line and the cause. Its messages quote no value from the file."""
    current: _Conversation | None = None
    for line, document in read_documents(path):
        try:
            for place, each in _entries(document):
                if current is None or not current.goes_on_with(each):
                    if current:
                        yield current.exchanges
                    current = _Conversation()
                current.read(each, place)
        except BadInput as error:
            raise BadInput(f"{path}:{line}: {error}") from None
    if current:
        yield current.exchanges


def _is_message(value: object) -> bool:
    return (
        isinstance(value, dict)
        and not value.keys() & {"messages", "state"}
        and bool(value.keys() & {"role", "type", "parts"})
    )


def _entries(document: object) -> Iterable[tuple[str, Any]]:
    if isinstance(document, list) and not any(map(_is_message, document)):
        return _listed(document, "")
    return [("", document)]


def _messages(document: Any, place: str) -> Iterator[tuple[str, Any]]:
    """Those that make up one conversation, each with its place."""
    match document:
        case list():
            yield from _listed(document, place)
            return
        case {"type": "session", "state": {"in_memory": {"messages": list(messages)}}}:
            yield from _listed(messages, f"{place}.state.in_memory.messages")
            return
        case {"messages": _, "output": {"message": _}}:
            keys = ["messages", "output"]
        case {"messages": _}:
            keys = ["messages"]
        case {"output": {"message": _}}:
            keys = ["output"]
        case {"input": list()} | {"output": list()}:
            keys = [key for key in ("input", "output") if isinstance(document.get(key), list)]
            if isinstance(document.get("input"), str):
                yield f"{place}.input", {"role": "user", "content": document["input"]}
        case {"contents": list() | dict() | str()} | {"candidates": list()}:
            keys = [key for key in _GEMINI_LISTS if document.get(key)]
        case {"promptFeedback": dict()} | {"prompt_feedback": dict()}:  # Gemini blocked the prompt.
            keys = []
        case _:
            wanted = "`messages`, `input`, `output`, `contents` or `candidates`"
            refuse(place, f"is missing required field {wanted}, and has {keys_of(document)}")
    refuse_unread_calls(document, place, read=(*keys, *_OFFERS))
    for key in keys:
        if key == "output" and isinstance(document[key], dict):
            yield from _held(document[key], "message", f"{place}.{key}")
        elif key == "contents":  # Gemini also takes one message without a list, and a prompt as bare text.
            for at, item in _listed(
                document[key] if isinstance(document[key], list) else [document[key]], place + ".contents"
            ):
                yield at, {"role": "user", "content": item} if isinstance(item, str) else item
        elif key == "candidates":
            for at, candidate in _listed(document[key], f"{place}.{key}"):
                yield from _held(candidate, "content", at)
        else:
            yield from _listed(document[key], f"{place}.{key}")


def _listed(items: object, place: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(items, list):
        refuse(place.lstrip("."), "is not a list")
    return ((f"{place}[{n}]", item) for n, item in enumerate(items))


def _held(holder: object, key: str, place: str) -> Iterator[tuple[str, Any]]:
    """A reply that was blocked has no message."""
    refuse_unread_calls(holder, place, read=[key])
    if isinstance(holder, dict) and holder.get(key):
        yield f"{place}.{key}", holder[key]


class _Conversation:
    def __init__(self) -> None:
        self.exchanges: list[Exchange] = []
        self._replying = False
        self._fresh: list[str | None] = []  # The ids of the latest reply's calls.
        self._known: set[str | None] = set()
        self._open: dict[str | None, deque[RecordedCall]] = defaultdict(deque)
        self._is_log = False
        self._response_id: object = None

    def goes_on_with(self, entry: Any) -> bool:
        """A log has one message a line, and a request to the Responses API can name the response before it."""
        if _is_message(entry):  # Rollouts that were joined each have their `session_meta`.
            return self._is_log and not (entry.get("type") == "session_meta" and self.exchanges)
        previous = entry.get("previous_response_id") if isinstance(entry, dict) else None
        return previous is not None and previous == self._response_id

    def read(self, entry: Any, place: str) -> None:
        self._is_log = _is_message(entry)
        if self._is_log:
            self._add(steps(entry, "message"))
            return
        self._replying, self._response_id = False, entry.get("id") if isinstance(entry, dict) else None
        for at, item in _messages(entry, place):
            self._add(steps(item, at.lstrip(".")))

    def _add(self, found: Iterable[Step]) -> None:
        for step in found:
            match step:
                case Prompt():
                    if not self.exchanges or self.exchanges[-1].turns:
                        self.exchanges.append(Exchange([], []))
                    self.exchanges[-1].prompts.append(step)
                    self._replying = False
                case Reply():
                    self._start_turn(step.text)
                case Made():
                    self._call(step)
                case Result():
                    self._answer(step)

    def _start_turn(self, text: str) -> None:
        # A run ends at a reply that leaves the agent nothing to call.
        turns = self.exchanges[-1].turns if self.exchanges else None
        if turns is None or (turns and all(call.hosted for call in turns[-1].calls)):
            self.exchanges.append(Exchange([], []))
        self.exchanges[-1].turns.append(Turn(text, []))
        self._replying, self._fresh = True, []

    def _call(self, made: Made) -> None:
        if made.echo and made.call_id in self._known:
            return
        if not self._replying:
            self._start_turn("")
        call = RecordedCall(made.call_id or "call", made.tool, made.arguments, made.hosted)
        self.exchanges[-1].turns[-1].calls.append(call)
        if made.call_id not in self._fresh:  # Ids repeat in real recordings, and a result is for the latest reply.
            self._open[made.call_id].clear()
        self._fresh.append(made.call_id)
        self._known.add(made.call_id)
        self._open[made.call_id].append(call)

    def _answer(self, result: Result) -> None:
        self._replying = False
        # Where the call or the result has no id, their order pairs them.
        ids = self._fresh if result.call_id is None else (result.call_id, None)
        if waiting := next((self._open[each] for each in ids if self._open[each]), None):
            waiting.popleft().result = result.text
        elif result.call_id is None or result.call_id not in self._known:
            refuse(result.place, "is the result of a call that was not found before it, and so cannot be judged")
