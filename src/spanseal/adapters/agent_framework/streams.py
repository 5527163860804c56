"""Follows a stream to its end. The framework's own hooks cannot tell a finished stream from an abandoned one."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from agent_framework import ResponseStream

Ended = Callable[[bool, str | None], Awaitable[None]]


def follow(
    stream: ResponseStream[Any, Any], around: Callable[[], AbstractContextManager[None]] | None, ended: Ended
) -> None:
    """Wraps each pull in `around`. Tells `ended` whether the stream was drained, or the type of its error."""
    watch = _Watch(around or nullcontext)

    async def clean_up() -> None:
        await ended(watch.drained, watch.error_type)

    stream.with_pull_context_manager(lambda: watch).with_cleanup_hook(clean_up)


class _Watch:
    """A stream is pulled by one reader at a time, so one object serves all its pulls."""

    def __init__(self, around: Callable[[], AbstractContextManager[None]]) -> None:
        self._around = around
        self.drained = False
        self.error_type: str | None = None

    def __enter__(self) -> None:
        self._entered = self._around()
        self._entered.__enter__()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._entered.__exit__(None, None, None)
        if kind is StopAsyncIteration:
            self.drained = True
        elif kind:
            self.error_type = kind.__name__
