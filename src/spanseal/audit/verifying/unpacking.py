"""Reads the files of a bundle or an extract from a ZIP or a folder, however it was packed on the way."""

import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from spanseal.errors import BadInput, Invalid
from spanseal.evidence import extracts
from spanseal.evidence.bundles import ATTESTATION, EVENTS, MANIFEST

MAX_UNPACKED_BYTES = 256_000_000
MAX_FILES = 1000
_DESKTOP_FILES = (".DS_Store", "Thumbs.db", "desktop.ini")

_Member = tuple[str, int, Callable[[], IO[bytes]]]


class Packed(NamedTuple):
    size: int
    open: Callable[[], IO[bytes]]


def read_bundle(path: Path) -> dict[str, bytes]:
    with packed_files(path, "bundle", (MANIFEST, ATTESTATION, EVENTS)) as packed:
        return dict(_read(path, [(name, *file) for name, file in packed.items()]))


def is_extract(path: Path) -> bool:
    with _members(path) as members:
        names = (PurePosixPath(name).name for name, _, _ in islice(members, 3 * MAX_FILES))
        return any(name in (extracts.MANIFEST, extracts.SIGNATURE) for name in names)


@contextmanager
def packed_files(path: Path, kind: str, marks: Sequence[str]) -> Iterator[dict[str, Packed]]:
    """By their names below the folder that holds one of the files in `marks`."""
    with _members(path) as members:
        yield _below_the_top(path, members, kind, marks)


def read_members(path: Path, names: re.Pattern[str]) -> Iterator[tuple[str, bytes]]:
    """The files with such names, from an archive that is not a bundle."""
    with _members(path) as members:
        yield from _read(path, [member for member in members if names.fullmatch(member[0])])


def _read(path: Path, members: Sequence[_Member]) -> Iterator[tuple[str, bytes]]:
    if sum(size for _, size, _ in members) > MAX_UNPACKED_BYTES:
        raise BadInput(f"{path}: unpacked, it is larger than the limit of {MAX_UNPACKED_BYTES:,} bytes.")
    for name, size, opener in members:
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
        raise BadInput(
            f"{path}: this is not a readable ZIP archive ({type(error).__name__}). If it was cut short on the way, "
            "ask for it again."
        ) from None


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


def _below_the_top(path: Path, members: Iterator[_Member], kind: str, marks: Sequence[str]) -> dict[str, Packed]:
    kept: dict[PurePosixPath, Packed] = {}
    for name, size, opener in members:
        member = PurePosixPath(name)
        if "__MACOSX" in member.parts or member.name in _DESKTOP_FILES or member.name.startswith("._"):
            continue
        if member in kept:
            raise Invalid(f"The {kind} holds {member} twice.")
        kept[member] = Packed(size, opener)
        if len(kept) > MAX_FILES:
            raise BadInput(f"{path}: this is not one {kind}: it holds more than the limit of {MAX_FILES:,} files.")
    tops = {member.parent for member in kept if member.name in marks}
    if len(tops) != 1:
        none = f"no {marks[0]}, so it is not {'an' if kind == 'extract' else 'a'} {kind}"
        wrapped = tops or any(member.suffix.lower() == ".zip" for member in kept)
        step = " Unpack it, and name what is inside." if wrapped else ""
        raise BadInput(f"{path}: it holds {f'several {kind}s' if tops else none}.{step}")
    (top,) = tops
    for member in kept:
        if not member.is_relative_to(top):
            raise Invalid(f"{member} is not covered by the attestation.")
    return {member.relative_to(top).as_posix(): file for member, file in kept.items()}
