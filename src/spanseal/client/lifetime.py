"""Closes what a bridge holds: when asked, at a normal exit, or once nothing can use the bridge any more."""

import atexit
import gc
import threading
import warnings
import weakref
from collections.abc import Callable

# An agent holds its bridge in a reference cycle, which Python can leave alone for longer than descriptors last.
_COLLECT_EVERY_OPEN_BRIDGES = 32
_OPEN: set["Lifetime"] = set()


class Lifetime:
    def __init__(self, user: object, *steps: Callable[[], None]) -> None:
        """`user` is what the bridge, its middleware and its span processor all hold. No step may hold it."""
        self._steps = steps
        self._finalizer = weakref.finalize(user, self._collected)
        self._finalizer.atexit = False
        atexit.register(self.close)
        _OPEN.add(self)
        if len(_OPEN) % _COLLECT_EVERY_OPEN_BRIDGES == 0:
            gc.collect()

    def close(self) -> None:
        self._finalizer.detach()
        for step in self._steps:
            step()
        atexit.unregister(self.close)
        _OPEN.discard(self)

    def _collected(self) -> None:
        # A finalizer can run in the middle of anything, the writer included.
        threading.Thread(target=self.close, name="spanseal-closing", daemon=True).start()
        message = "A spanseal Bridge was never closed. Make one for each process, or use `with Bridge(...)`."
        warnings.warn(message, ResourceWarning, stacklevel=1)
