"""How long work tells its caller how far it is."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

T = TypeVar("T")
Advance = Callable[[int], object]
# Opens a progress bar, given its description and its total, if that is known.
Meter = Callable[[str, int | None], AbstractContextManager[Advance]]


def unmetered(_description: str, _total: int | None) -> AbstractContextManager[Advance]:
    return nullcontext(lambda _: None)


def tracked(meter: Meter, description: str, items: Iterable[T], total: int | None = None) -> Iterator[T]:
    with meter(description, total) as advance:
        for item in items:
            yield item
            advance(1)
