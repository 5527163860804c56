"""The policies in force, and the thread that follows their files."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from spanseal.errors import PolicyError
from spanseal.policy.combined import Policies
from spanseal.policy.document import read_source
from spanseal.policy.loader import load_policy
from spanseal.policy.protocol import Policy
from spanseal.policy.rules import PolicyFile

POLL_SECONDS = 0.2
# Half a policy can load, and allow more. So a file is taken only once it has been the same for this long.
STEADY_SECONDS = 0.8

log = logging.getLogger("spanseal")


class _File:
    def __init__(self, path: Path, loaded: PolicyFile) -> None:
        self.path = path
        # Each is the file's text, or why it could not be read.
        self.tried: bytes | str = loaded.text
        self.seen: bytes | str = loaded.text
        self.seen_since = 0.0
        self.error: str | None = None

    def has_settled_anew(self) -> bool:
        """Compares the text itself, so a rename, a symlink and a clock that is set back all make no difference."""
        try:
            text: bytes | str = read_source(self.path)
        except PolicyError as error:
            text = str(error)
        if text != self.seen:
            self.seen, self.seen_since = text, time.monotonic()
        return text != self.tried and time.monotonic() - self.seen_since >= STEADY_SECONDS

    def load(self) -> PolicyFile:
        """From the text that settled, and not from whatever the file holds by now."""
        if isinstance(self.seen, str):
            raise PolicyError(self.seen)
        return load_policy(self.path, self.seen)


class LivePolicies:
    def __init__(self, sources: Sequence[Path | Policy], *, listed: bool) -> None:
        """Raises `PolicyError`. `current` is replaced whole, so a call that reads it once is judged by one version."""
        members = [load_policy(source) if isinstance(source, Path) else source for source in sources]
        self.current = Policies(members, listed=listed)
        self.failed_reloads = 0
        self._files = {
            n: _File(source.expanduser().absolute(), member)
            for n, (source, member) in enumerate(zip(sources, members, strict=True))
            if isinstance(source, Path) and isinstance(member, PolicyFile)
        }
        self._announce: Callable[[Policies, Policies], None] | None = None

    @property
    def errors(self) -> list[str]:
        """Why the files as they stand now are not in force."""
        return [file.error for file in self._files.values() if file.error]

    def follow(self, announce: Callable[[Policies, Policies], None]) -> None:
        """`announce` gets each new version just before it comes into force, and the one that it replaces."""
        self._announce = announce
        _FOLLOWING.add(self)
        self._start()

    def close(self) -> None:
        _FOLLOWING.discard(self)

    def _start(self) -> None:
        threading.Thread(target=self._run, name="spanseal-reload", daemon=True).start()

    def _run(self) -> None:
        while self in _FOLLOWING:
            if changed := [n for n, file in self._files.items() if file.has_settled_anew()]:
                self._reload(changed)
            time.sleep(POLL_SECONDS)

    def _reload(self, changed: Sequence[int]) -> None:
        loaded: dict[int, PolicyFile] = {}
        # A file that clashed with another may fit now that the other has changed.
        for n, file in self._files.items():
            if n in changed or (file.error and file.seen == file.tried):
                try:
                    loaded[n] = file.load()
                except Exception as error:
                    self._fail(file, error)
        try:
            self._take(loaded)
        except PolicyError:  # A file that clashes must not hold up the others.
            for n, policy in loaded.items():
                try:
                    self._take({n: policy})
                except PolicyError as error:
                    self._fail(self._files[n], error)

    def _take(self, loaded: Mapping[int, PolicyFile]) -> None:
        members = [loaded.get(n, member) for n, member in enumerate(self.current.members)]
        policies = Policies(members, listed=self.current.listed)
        for limit in _restarted(self.current, policies):
            log.warning("The total of the limit %s starts again from zero, since how it is counted changed.", limit)
        if loaded and self._announce:
            self._announce(policies, self.current)
            self.current = policies
        for file in (self._files[n] for n in loaded):
            file.tried, file.error = file.seen, None
            log.info("The policy %s was reloaded.", file.path)

    def _fail(self, file: _File, error: Exception) -> None:
        if file.tried != file.seen:
            cause = error if isinstance(error, PolicyError) else f"{file.path}: {type(error).__name__}."
            file.tried, file.error = file.seen, f"{cause} The policy from before stays in force."
            self.failed_reloads += 1
            log.error("A policy was not reloaded. %s", file.error)


def _restarted(before: Policies, after: Policies) -> list[str]:
    """The limits that keep their id, but no longer their totals."""
    old, new = (
        {(it.id, it.policy_id, it.measure, it.window, it.per) for it in each.limits} for each in (before, after)
    )
    return sorted({name for name, *_ in old - new} & {name for name, *_ in new - old})


_FOLLOWING: weakref.WeakSet[LivePolicies] = weakref.WeakSet()


def _after_fork() -> None:
    for policies in list(_FOLLOWING):
        policies._start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
