"""Whether text resolves to one of a few paths, or to something inside one."""

# ruff: noqa: PTH109, PTH111, PTH112, PTH114, PTH116, PTH118, PTH119, PTH120, PTH206, PTH208
# An argument can hold many thousands of texts, and a `Path` for each costs too much.

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from urllib.parse import unquote

MAX_PATH_CHARACTERS = 4096
MAX_FOLDERS = 16  # From which a relative path may start. Each costs another look at every path.

_LISTED_FROM_NAMES = 32  # For this many names, one listing of a folder is cheaper than asking for each.
_ANY_NAME = re.compile(r"[*?]*|\*+\.\*+")
_URL = re.compile(r"(?:file:(?://(?:localhost)?)?|sqlite[\w+]*:///)([^?#]*)", re.IGNORECASE)


class Disk:
    """Resolves the paths of one call. It asks the disk nothing twice, and next to nothing about prose."""

    def __init__(self, paths: Collection[str], cwd: str | None) -> None:
        self._paths = paths
        self._bases = [cwd or _working_folder()]
        self._real: dict[str, str] = {}
        self._inside: dict[str, bool] = {}

    def may_start_from(self, folder: str) -> None:
        if len(folder) <= MAX_PATH_CHARACTERS:
            for base in (self._bases[0], self._bases[-1]):
                joined = os.path.join(base, _as_path(folder))
                if len(self._bases) < MAX_FOLDERS and joined not in self._bases and os.path.isdir(joined):
                    self._bases.append(joined)

    def has_any(self, texts: Iterable[str]) -> bool:
        paths = [path for text in texts if len(text) <= MAX_PATH_CHARACTERS and (path := _as_path(text))]
        return any(self._is_own(os.path.join(base, path)) for base in self._bases for path in self._near(base, paths))

    def matches(self, pattern: str) -> bool:
        """Whether a wildcard picks out one of the paths. A bare `*` or `*.*` stands for its folder, and so passes."""
        pattern = re.sub(r"\{[^{}]*\}", "?*", _as_path(pattern))
        for base in self._bases if re.search(r"[*?\[]", pattern) else ():
            parts = os.path.normpath(os.path.join(base, pattern)).split(os.sep)
            for own in self._listed:
                is_picked = len(parts) >= len(own) and not _ANY_NAME.fullmatch(parts[len(own) - 1])
                if is_picked and all(map(_expands_to, parts, own)):
                    return True
        return False

    def _near(self, base: str, paths: list[str]) -> Iterator[str]:
        """Leaves out each relative path whose first step leads nowhere."""
        known = set(os.sep.join(self._paths).casefold().split(os.sep))  # These may not exist yet.
        listed = False
        if len(paths) >= _LISTED_FROM_NAMES:
            with suppress(OSError):
                known.update(map(str.casefold, os.listdir(base)))
                listed = True
        for path in paths:
            first = path.partition(os.sep)[0]
            leads_away = first in ("", ".") or ".." in path or os.path.splitdrive(path)[0]
            if leads_away or first.casefold() in known or (not listed and os.path.lexists(os.path.join(base, first))):
                yield path

    def _is_own(self, path: str) -> bool:
        # After a symlink, the system and a tool that tidies the path first take ".." to different places.
        with suppress(OSError, ValueError):  # No file can have such a name.
            for reading in {path, os.path.normpath(path)}:
                folder, name = os.path.split(reading)
                if folder not in self._real:
                    self._real[folder] = os.path.realpath(folder)
                entry = os.path.normpath(os.path.join(self._real[folder], name))
                if self._is_inside(entry) or (os.path.islink(entry) and self._is_inside(os.path.realpath(entry))):
                    return True
        return False

    def _is_inside(self, path: str) -> bool:
        """Also by the file's identity, which sees through a hard link, or another case where that is ignored."""
        passed = []
        while path not in self._inside:
            passed.append(path)
            if (own := path in self._names or _identity(path) in self._identities) or path == os.path.dirname(path):
                self._inside[path] = own
            else:
                path = os.path.dirname(path)
        self._inside.update(dict.fromkeys(passed, self._inside[path]))
        return self._inside[path]

    @cached_property
    def _names(self) -> set[str]:
        """Resolved for each call, since a deployment can point a link at a new file."""
        folders = {folder: os.path.realpath(folder) for folder in set(map(os.path.dirname, self._paths))}
        entries = {os.path.join(folders[os.path.dirname(path)], os.path.basename(path)) for path in self._paths}
        return entries | {os.path.realpath(entry) for entry in entries if os.path.islink(entry)}

    @cached_property
    def _members(self) -> set[str]:
        members = set(self._names)
        for path in self._names:
            with suppress(OSError):
                members.update(os.path.join(path, name) for name in os.listdir(path))
        return members

    @cached_property
    def _identities(self) -> set[tuple[int, int]]:
        return set(filter(None, map(_identity, self._members)))

    @cached_property
    def _listed(self) -> list[list[str]]:
        return [path.split(os.sep) for path in {*self._members, *self._paths} if os.path.lexists(path)]


def _expands_to(pattern: str, name: str) -> bool:
    """As in a shell, where a leading `*` passes over hidden names."""
    return name == pattern or (fnmatchcase(name, pattern) and not (pattern.startswith("*") and name.startswith(".")))


def _as_path(text: str) -> str:
    text = text.strip()
    if ":" in text and (url := _URL.match(text)):
        return unquote(url[1])
    if text.startswith("~"):
        with suppress(ValueError):
            return os.path.expanduser(text)
    return text


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else None


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:  # It was deleted.
        return os.sep
