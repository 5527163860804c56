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
        self._any = re.compile("|".join(map(fnmatch.translate, self.texts)) or "(?!)")

    def __contains__(self, name: str) -> bool:
        return self._any.match(name) is not None
