"""Whether the task that sent a plain function to this thread has stopped waiting for it.

Python cannot cancel a thread, and tells it nothing. So this looks at the worker's own frame, which is private to
`concurrent.futures` or to AnyIO. Tests fail if either moves.
"""

import asyncio
import inspect
import sys
from typing import Any


def caller_has_left() -> bool | None:
    """Call it on the function's thread. None if no task sent it there."""
    frame = inspect.currentframe()
    while frame:
        match frame.f_globals.get("__name__"), frame.f_code.co_qualname:
            case "concurrent.futures.thread", "_WorkItem.run":
                return _left_executor(frame.f_locals["self"].future)
            case (
                "anyio._backends._asyncio",
                "WorkerThread._run_job" | "WorkerThread.run",
            ):  # Pydantic AI and the MCP server use these.
                return _left_anyio(frame.f_locals["future"], frame.f_locals["cancel_scope"])
        frame = frame.f_back
    return None


def _left_executor(job: Any) -> bool:
    """`run_in_executor` ties the job to the future that the task awaits, by a callback."""
    callbacks = filter(inspect.isfunction, list(job._done_callbacks))
    return any(_is_cancelled(inspect.getclosurevars(each).nonlocals.get("destination")) for each in callbacks)


def _is_cancelled(future: object) -> bool:
    return asyncio.isfuture(future) and future.cancelled()


def _left_anyio(future: object, scope: Any) -> bool:
    """AnyIO can hold a cancelled task until its thread returns, so that not even the run ends."""
    if _is_cancelled(future) or ((task := scope._host_task) and task.cancelling()):
        return True
    try:
        sys.modules["anyio"].from_thread.check_cancelled()
    except asyncio.CancelledError:
        return True
    return False
