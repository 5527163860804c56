"""The JSON documents in a file: one a line, or indented."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from spanseal.errors import BadInput
from spanseal.evidence.canonical import plain, without_repeats

MAX_DOCUMENT_CHARACTERS = 32_000_000
TOO_DEEP = "the JSON is nested too deeply, or holds a number with too many digits."

_GAP = re.compile(r"[\s\ufeff]*")  # Files joined with `cat` keep each byte order mark.
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_DECODER = json.JSONDecoder(object_pairs_hook=without_repeats)


def read_documents(path: Path) -> Iterator[tuple[int, Any]]:
    """Each with the line that it starts on. JSON Lines are read a line at a time, so such a file has no limit."""
    if not path.is_file():
        raise BadInput(f"{path}: there is no such regular file.")
    try:
        # A bad byte is kept, so that the line that holds it can be named.
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_DOCUMENT_CHARACTERS + 1), ""), 1):
                yield from _documents(path, number, line, file)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.") from None


def _documents(path: Path, number: int, text: str, rest: TextIO) -> Iterator[tuple[int, Any]]:
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        limit = f"the limit of {MAX_DOCUMENT_CHARACTERS:,} characters"
        raise BadInput(f"{path}:{number}: the JSON is longer than {limit}. Write one conversation a line.")
    if bad := _NOT_UTF8.search(text):
        number += text.count("\n", 0, bad.start())
        raise BadInput(f"{path}:{number}: this is not UTF-8 text. Save the file as UTF-8.")
    at = end = 0
    while (start := _GAP.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        number, at = number + text.count("\n", at, start), start
        try:
            document, end = _DECODER.raw_decode(text, at)
            plain(document)  # Refuses a nesting that the gate would.
        except json.JSONDecodeError as error:
            if error.pos == len(text) and (more := rest.read(MAX_DOCUMENT_CHARACTERS)):  # It goes on past its line.
                yield from _documents(path, number, text[at:] + more, rest)
                return
            line = number + text.count("\n", at, error.pos)
            cause = f"{error.msg.removesuffix(' at')} at line {line}, column {error.colno}"
            raise BadInput(f"{path}:{number}: this is not JSON ({cause}). Mend or remove it.") from None
        except BadInput as error:
            raise BadInput(f"{path}:{number}: {str(error).rstrip('.')}. Mend or remove it.") from None
        except (RecursionError, ValueError):
            raise BadInput(f"{path}:{number}: {TOO_DEEP}") from None
        yield number, document
