"""Whether the task that sent a plain function to this thread has stopped waiting for it.

Python cannot cancel a thread, and tells it nothing. So this looks at the worker's own frame, which is private to
`concurrent.futures` or to AnyIO. Tests fail if either moves.
"""

import asyncio
import inspect
import sys
from typing import Any


def caller_has_left() -> bool:
    """Call it on the function's thread."""
    frame = inspect.currentframe()
    while frame:
        match frame.f_globals.get("__name__"), frame.f_code.co_qualname:
            case "concurrent.futures.thread", "_WorkItem.run":
                return _left_executor(frame.f_locals["self"].future)
            case "anyio._backends._asyncio", "WorkerThread._run_job" | "WorkerThread.run":  # Pydantic AI and the MCP server use these.
                return _is_cancelled(frame.f_locals.get("future")) or _left_cancel_scope()
        frame = frame.f_back
    return False


def _left_executor(job: Any) -> bool:
    """`run_in_executor` ties the job to the future that the task awaits, by a callback."""
    callbacks = filter(inspect.isfunction, list(job._done_callbacks))
    return any(_is_cancelled(inspect.getclosurevars(each).nonlocals.get("destination")) for each in callbacks)


def _is_cancelled(future: object) -> bool:
    return asyncio.isfuture(future) and future.cancelled()


def _left_cancel_scope() -> bool:
    """A cancelled scope leaves the future alone, and waits for the thread."""
    try:
        sys.modules["anyio"].from_thread.check_cancelled()
    except asyncio.CancelledError:
        return True
    return False
