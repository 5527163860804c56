"""Wildcard patterns for tools, subjects, reviewers and models."""

import fnmatch
import re
from collections.abc import Iterable


def is_wild(pattern: str) -> bool:
    return bool(set(pattern) & set("*?["))


class Patterns:
    """Shell-style and case-sensitive: `*`, `?` and `[abc]`, against the whole name."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.texts = tuple(patterns)
        self._names = {text for text in self.texts if not is_wild(text)}
        wild = "|".join(fnmatch.translate(text) for text in self.texts if is_wild(text))
        self._wild = re.compile(wild) if wild else None

    def __contains__(self, name: str) -> bool:
        return name in self._names or bool(self._wild and self._wild.match(name))
