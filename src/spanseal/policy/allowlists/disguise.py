"""Hides from the Bash grammar the pieces of a line that it misreads.

Each is overwritten with neutral bytes of the same length. The grammar then finds the line's structure, and words
are read from the line as it was typed.
"""

import re
from collections.abc import Container
from typing import NamedTuple

from spanseal.policy.allowlists.wrappers import Unreadable

MAX_HEREDOCS = 100

# A lone `-`, `[` or `]` is an ordinary word to Bash, and so is a `$` that starts no expansion.
_ORDINARY = re.compile(
    rb"\\.|\$\$|(?P<sign>(?<![^\s;&|(])(?<![<>]&)[-\[\]](?![^\s;&|)<>])|\$(?=[\s|&;)<>/.,:%\]]|\\[^\n]|\Z))", re.DOTALL
)
_OPERATOR = re.compile(rb"(?<!<)<<(?P<tabs>-?)[ \t]*(?:(['\"])(\w[\w .-]*)\2|(\\?)(\w[\w.-]*))(?=[\s;&|)<>])")


class Heredoc(NamedTuple):
    start: int  # Of its `<<`.
    newline: int  # The one before its text.
    marker: bytes
    text: bytes
    expanded: bool


def disguised(source: bytes, quoted: Container[int]) -> tuple[bytes, list[Heredoc]]:
    """A here-document becomes a redirection from a file. The caller must check that each stands where one can.

    `quoted` holds the places of each `<<` that has turned out to be mere text.
    """
    shown = bytearray(_ORDINARY.sub(lambda match: b"%" if match["sign"] else match[0], source))
    heredocs, at = list[Heredoc](), 0
    # Where each line last occurs, so that a `<<` with no end costs no search.
    lines = list(re.finditer(rb"\n(\t*)(.*)", source)) if b"<<" in source else []
    last = {(tabs, line[2]): line.start() for line in lines for tabs in (True, bool(line[1]))}
    while operator := _OPERATOR.search(source, at):
        at, marker = operator.end(), operator[3] or operator[5]
        if last.get((bool(operator["tabs"]), marker), -1) < at:
            continue
        newline = source.find(b"\n", at)
        last_line = re.compile(b"\n%s%s$" % (b"\t*" if operator["tabs"] else b"", re.escape(marker)), re.MULTILINE)
        if operator.start() in quoted or not (end := last_line.search(source, newline)):
            continue
        if len(heredocs) == MAX_HEREDOCS:
            raise Unreadable(f"more than {MAX_HEREDOCS} here-documents")
        expanded = not (operator[2] or operator[4])
        heredocs.append(Heredoc(operator.start(), newline, marker, source[newline : end.start() + 1], expanded))
        shown[operator.start() : at] = b"<".ljust(len(operator[0]), b"%")
        shown[newline : end.end()] = b"\n".ljust(end.end() - newline)
        at = end.end()
    return bytes(shown), heredocs
