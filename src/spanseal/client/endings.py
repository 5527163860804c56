"""Tells how a tool ended, from what it returned or raised. It runs none of that object's code.

Frameworks are known by the names of their classes, so that none has to be installed or imported.
"""

from collections.abc import AsyncIterator, Awaitable, Generator, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from pathlib import PurePath
from typing import Any, Literal, NamedTuple


class Ending(NamedTuple):
    """Any end but a success. It teaches no fact."""

    status: Literal["failed", "paused", "unknown"]
    error_type: str | None = None
    value: object = None  # What the caller gets.
    resumes: bool = False  # Whether the framework will make the same call again.


_JSON_TYPES = frozenset({str, int, float, bool, list, type(None)})
# By package and class: whether the framework resumes such a pause by calling the tool again.
_PAUSES = {
    ("langgraph", "GraphInterrupt"): True,
    ("langgraph", "GraphDrained"): True,
    ("pydantic_ai", "ApprovalRequired"): True,
    ("pydantic_ai", "CallDeferred"): False,
    ("mcp_types", "InputRequiredResult"): True,
    ("mcp", "UrlElicitationRequiredError"): True,
    ("agent_framework", "UserInputRequiredException"): True,
}
# By package and class: the field and the value that make such a result an error.
_ERRORS: dict[tuple[str, str], tuple[str, object]] = {
    ("mcp_types", "CallToolResult"): ("is_error", True),
    ("mcp", "CallToolResult"): ("isError", True),  # Before version 2.
    ("langchain_core", "ToolMessage"): ("status", "error"),
    ("autogen_core", "ToolResult"): ("is_error", True),
    ("autogen_core", "FunctionExecutionResult"): ("is_error", True),
    ("agent_framework", "Content"): ("type", "error"),
}
_COMMAND = ("langgraph", "Command")
TOOL_ERROR = "ToolError"  # The error type of a result that names none.


def of_error(error: BaseException) -> Ending:
    if not isinstance(error, Exception):  # Cancelled. A tool in a thread carries on, so nobody knows what it did.
        return Ending("unknown")
    return _pause(error) or Ending("failed", type(error).__name__, error)


def of_result(value: object) -> Ending | None:
    """None for a success."""
    kind = type(value)
    if kind in _JSON_TYPES:
        return None
    if issubclass(kind, Exception):
        return Ending("failed", kind.__name__, value)
    if _is_error(value):
        return Ending("failed", TOOL_ERROR, value)
    return Ending("unknown", None, value) if _acts_later(kind) else _pause(value)


def _names(value: object) -> list[tuple[str, str]]:
    return [(str(kind.__module__).partition(".")[0], kind.__name__) for kind in type(value).__mro__]


def _pause(value: object) -> Ending | None:
    return next((Ending("paused", None, value, _PAUSES[name]) for name in _names(value) if name in _PAUSES), None)


def _is_error(value: Any) -> bool:
    if type(value) is dict:  # An MCP result, as it is sent.
        return "content" in value and (value.get("isError") is True or value.get("is_error") is True)
    for name in _names(value):
        if name in _ERRORS:
            field, error = _ERRORS[name]
            return bool(vars(value).get(field) == error)
        if name == _COMMAND and type(value.update) is dict and type(told := value.update.get("messages")) is list:
            return any(map(_is_error, told[-1:]))  # The tool's own message follows any that it passes on.
    return False


def _acts_later(kind: type) -> bool:
    """Whether the work may be done only when the caller reads, awaits or enters the result."""
    if hasattr(kind, "__getattr__") or issubclass(kind, PurePath | memoryview):  # A mock claims every protocol.
        return False
    if issubclass(kind, Generator | AsyncIterator | Awaitable):
        return True
    is_open = hasattr(kind, "close") or hasattr(kind, "aclose")  # Such as a file, a cursor or a response.
    return not is_open and issubclass(kind, Iterator | AbstractContextManager | AbstractAsyncContextManager)
