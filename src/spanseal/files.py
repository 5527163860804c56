"""Writes a file, so that a failure leaves no half of one."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal

from spanseal.errors import BadInput


@contextmanager
def replacing(
    path: Path, *, private: bool = False, force: bool = True, draft: Path | None = None
) -> Iterator[BinaryIO]:
    """The file is on disk before it takes its name. A kill can leave the draft behind.

    That ends in `.partial`. A caller who holds a lock can name one `draft`, so that they do not pile up.
    """
    mode: Literal["wb", "xb"] = "wb" if draft else "xb"
    draft = draft or path.with_name(f"{path.name[:50]}.{secrets.token_hex(4)}.partial")  # Any legal name has room.
    with _open(draft, mode, private) as file:
        try:
            yield file
            file.flush()
            os.fsync(file.fileno())
            file.close()
            if not force:
                path.touch(exist_ok=False)  # Claims the name, if another program has not done so meanwhile.
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def whole_file(path: Path, *, force: bool = False, private: bool = False) -> Iterator[BinaryIO]:
    """For a path that a user named. Nothing reaches it unless the block ends well. `private` means for its owner."""
    taken = os.path.lexists(path)
    if path.is_dir() or (taken and not force):
        raise BadInput(f"{path} already exists. {'Name a file.' if path.is_dir() else 'Pass --force to replace it.'}")
    try:
        in_place = taken and (not _can_rename_over(path) or (_is_shared(path) and not private))
        with _copied(path, private) if in_place else _renamed(path, force, private) as file:
            yield file
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.") from None


def _can_rename_over(path: Path) -> bool:
    """Not so for a link, a pipe, a device, or a file that is mounted into a container or lies in a locked folder."""
    is_plain = path.is_file() and not path.is_symlink() and not os.path.ismount(path)
    return is_plain and os.access(path.parent, os.W_OK)


def _is_shared(path: Path) -> bool:
    """Whether a new file in its place would lose its owner, its group or its other names."""
    old = path.stat()
    return old.st_nlink > 1 or (os.name == "posix" and (old.st_uid, old.st_gid) != (os.geteuid(), os.getegid()))


@contextmanager
def _renamed(path: Path, force: bool, private: bool) -> Iterator[BinaryIO]:
    with replacing(path, private=private, force=force) as file:
        if path.exists() and not private:
            shutil.copymode(path, file.name)
        yield file
    with suppress(OSError):  # A folder can take files and yet refuse this. Who must be sure of the name calls `sync`.
        sync(path.resolve().parent)


@contextmanager
def _copied(path: Path, private: bool) -> Iterator[BinaryIO]:
    with tempfile.TemporaryFile() as draft:
        yield draft
        draft.seek(0)
        with _open(path, "wb", private) as file:
            if private and path.is_file():
                path.chmod(0o600)  # It would keep its own.
            shutil.copyfileobj(draft, file)


def _open(path: Path, mode: Literal["xb", "wb"], private: bool) -> BinaryIO:
    return open(path, mode, opener=partial(os.open, mode=0o600 if private else 0o666))


def sync(*paths: Path) -> None:
    """Puts files on disk, or the names in folders."""
    for each in paths if os.name == "posix" else ():
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
