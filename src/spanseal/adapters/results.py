"""Lets facts be learned from what a tool returned. The text that a framework makes of it can lack its fields."""

import json
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar

from spanseal.client import endings
from spanseal.protocol.readings import Either, opened

# A result is made into text and recorded in one task, so no other call's can come between.
_RETURNED: ContextVar[object] = ContextVar("spanseal_returned", default=None)
_STRUCTURED: ContextVar[object] = ContextVar("spanseal_structured", default=None)  # An MCP result's, shown or not.


def note(returned: object, structured: object = None) -> None:
    """Call it with None before each tool, and with the tool's value once that is known."""
    _RETURNED.set(returned)
    _STRUCTURED.set(structured)


def ending(shown: object) -> object:
    """`shown`, which is what the model gets, or an `Ending` if the value behind it is no success."""
    found = None if type(shown) is endings.Ending else endings.of_result(_RETURNED.get())
    return found._replace(value=shown) if found else shown


def behind(shown: object) -> object:
    """For `Proposal.parse_result`. `shown` is what the model gets."""
    returned = _RETURNED.get()
    if isinstance(shown, str):
        if isinstance(opened(returned), Mapping | list | tuple):
            return returned
        with suppress(ValueError, RecursionError):
            shown = json.loads(shown)
    return shown if (structured := _STRUCTURED.get()) is None else Either((shown, structured))
