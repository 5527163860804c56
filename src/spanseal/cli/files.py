"""Writes a long file so that it appears whole and on disk, or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from spanseal.errors import BadInput


@contextmanager
def whole_file(path: Path, *, force: bool = False, private: bool = False) -> Iterator[BinaryIO]:
    """A kill can leave the draft behind, under a name that ends in `.partial`."""
    if path.exists() and not (force and path.is_file()):
        advice = "Pass --force to replace it." if path.is_file() else "Name a file."
        raise BadInput(f"{path} already exists. {advice}")
    draft = Path(f"{path}.{secrets.token_hex(4)}.partial")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o600 if private else 0o666)) as file:
            try:
                yield file
                file.flush()
                os.fsync(file.fileno())
                file.close()
                path.touch(exist_ok=force)  # Claims the name, if another program has not done so meanwhile.
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
        sync(path)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.") from None


def sync(path: Path) -> None:
    """The file, and its name in its folder."""
    for each in (path, path.resolve().parent) if os.name == "posix" else ():
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
