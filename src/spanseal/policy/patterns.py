"""Wildcard patterns for tools, subjects, reviewers and models."""

import fnmatch
import re
from collections.abc import Iterable


class Patterns:
    """Shell-style and case-sensitive: `*`, `?` and `[abc]`, against the whole name."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.texts = tuple(patterns)
        self._expressions = [re.compile(fnmatch.translate(pattern)) for pattern in self.texts]

    def __contains__(self, name: str) -> bool:
        return any(expression.match(name) for expression in self._expressions)
