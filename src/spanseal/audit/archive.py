"""Reads a bundle's files from a ZIP or a folder, however it was packed on the way."""

import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from spanseal.errors import BadInput, Invalid
from spanseal.evidence.bundles import ATTESTATION, EVENTS, MANIFEST

MAX_UNPACKED_BYTES = 256_000_000
MAX_FILES = 1000
_DESKTOP_FILES = (".DS_Store", "Thumbs.db", "desktop.ini")

_Member = tuple[str, int, Callable[[], IO[bytes]]]


def read_bundle(path: Path) -> dict[str, bytes]:
    with _members(path) as members:
        return _read(path, members)


def read_members(path: Path, names: re.Pattern[str]) -> Iterator[tuple[str, bytes]]:
    """The files with such names, from an archive that is not a bundle."""
    with _members(path) as members:
        wanted = [member for member in members if names.fullmatch(member[0])]
        if sum(size for _, size, _ in wanted) > MAX_UNPACKED_BYTES:
            raise BadInput(f"{path}: unpacked, it is larger than the limit of {MAX_UNPACKED_BYTES:,} bytes.")
        for name, size, opener in wanted:
            with opener() as file:
                yield name, file.read(size)


@contextmanager
def _members(path: Path) -> Iterator[Iterator[_Member]]:
    try:
        if path.is_dir():
            yield _in_folder(path)
        else:
            with zipfile.ZipFile(path) as archive:
                yield _in_archive(path, archive)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror or 'the archive is damaged'}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, UnicodeError, RuntimeError, OverflowError) as error:
        raise BadInput(f"{path}: this is not a readable ZIP archive ({type(error).__name__}).") from None


def _in_folder(folder: Path) -> Iterator[_Member]:
    for path in folder.rglob("*"):
        if path.is_file():
            yield path.relative_to(folder).as_posix(), path.stat().st_size, partial(io.FileIO, path)


def _in_archive(path: Path, archive: zipfile.ZipFile) -> Iterator[_Member]:
    for info in archive.infolist():
        # Python unpacks the other methods a whole block at a time, whatever size is asked for.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise BadInput(f"{path}: only stored and deflated entries are read. Unpack it, and verify the folder.")
        name = info.filename.replace("\\", "/")  # Some Windows tools write backslashes.
        if not name.endswith("/"):
            yield name, info.file_size, partial(archive.open, info)


def _read(path: Path, members: Iterator[_Member]) -> dict[str, bytes]:
    kept: dict[PurePosixPath, tuple[int, Callable[[], IO[bytes]]]] = {}
    for name, size, opener in members:
        member = PurePosixPath(name)
        if "__MACOSX" in member.parts or member.name in _DESKTOP_FILES or member.name.startswith("._"):
            continue
        if member in kept:
            raise Invalid(f"The bundle holds {member} twice.")
        kept[member] = (size, opener)
        if len(kept) > MAX_FILES:
            raise BadInput(f"{path}: this is not one bundle: it holds more than the limit of {MAX_FILES:,} files.")
    if sum(size for size, _ in kept.values()) > MAX_UNPACKED_BYTES:
        raise BadInput(f"{path}: unpacked, it is larger than the limit of {MAX_UNPACKED_BYTES:,} bytes.")
    tops = {member.parent for member in kept if member.name in (MANIFEST, ATTESTATION, EVENTS)}
    if len(tops) != 1:
        raise BadInput(f"{path}: it holds {'several bundles' if tops else f'no {MANIFEST}, so it is not a bundle'}.")
    (top,) = tops
    files = {}
    for member, (size, opener) in kept.items():
        if not member.is_relative_to(top):
            raise Invalid(f"{member} is not covered by the attestation.")
        with opener() as file:
            files[member.relative_to(top).as_posix()] = file.read(size)
    return files
