"""Blocking work for Core, on a few threads of its own, so that a dead Core takes none of the application's."""

import asyncio
import queue
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from spanseal.loopgrid.api import Deadline

MAX_THREADS = 8

T = TypeVar("T")


class Errand(Generic[T]):
    """Await it, or block on `result`. Past its deadline it is dropped if not begun, and otherwise left to finish."""

    def __init__(self, future: Future[T], deadline: Deadline, too_late: Callable[[], Exception]) -> None:
        self._future = future
        self._deadline = deadline
        self._too_late = too_late

    def result(self) -> T:
        try:
            return self._future.result(self._deadline.left)
        except TimeoutError:
            self._future.cancel()
            raise self._too_late() from None

    def __await__(self) -> Generator[Any, None, T]:
        return self._wait().__await__()

    async def _wait(self) -> T:
        try:
            async with asyncio.timeout(self._deadline.left):
                return await asyncio.wrap_future(self._future)
        except TimeoutError:
            raise self._too_late() from None


class Pool:
    """Unlike `ThreadPoolExecutor`, it does not hold up the interpreter's exit, and still works in `atexit`."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        for _ in range(MAX_THREADS):
            threading.Thread(target=self._serve, name="spanseal-core", daemon=True).start()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._work.put((work, future))
        return future

    def close(self) -> None:
        for _ in range(MAX_THREADS):
            self._work.put(None)

    def _serve(self) -> None:
        while item := self._work.get():
            work, future = item
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)
