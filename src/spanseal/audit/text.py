"""Text on its way in from a user's file, and on its way out to a person."""

import re
from collections.abc import Iterable
from pathlib import Path

from spanseal.errors import BadInput


def read_text(path: Path, limit_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            return as_text(str(path), file.read(limit_bytes + 1), limit_bytes)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.") from None


def as_text(source: str, data: bytes, limit_bytes: int) -> str:
    if len(data) > limit_bytes:
        raise BadInput(f"{source}: it is larger than the limit of {limit_bytes:,} bytes.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{source}:{line}: this is not UTF-8 text.") from None


def printable(value: object) -> str:
    """Spells out control, line-breaking and direction-changing characters."""
    text = "-" if value is None else str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def gist(findings: Iterable[str]) -> list[str]:
    """The first of each kind of finding, and how many more there are that differ only in their ids and numbers."""
    kinds: dict[str, list[str]] = {}
    for finding in findings:
        kinds.setdefault(re.sub(r"\([^()]*\)|\S+", _unless_particular, finding), []).append(finding)
    return [f"{first} ({len(more):,} more like this.)" if more else first for first, *more in kinds.values()]


def _unless_particular(word: re.Match[str]) -> str:
    return "" if re.search(r"[(\d]", word[0]) else word[0]
