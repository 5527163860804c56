"""The built-in rule `own-files`: whether a call's arguments name the gate's own files, or run its command.

It needs only the arguments, the paths and the disk that the tool will use. It stops accidents and plain attempts.
A script, or a name that is put together as the line runs, gets round it.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any

from spanseal.policy.allowlists import shell
from spanseal.policy.allowlists.wrappers import SHELLS, Unreadable, Word, name_of
from spanseal.policy.disk import MAX_PATH_CHARACTERS, Disk

SHELL_ARGUMENTS = frozenset({"command", "cmd", "script", "commands", "commands[]"})
MAX_BRACE_WORDS = 256  # In one line. Past these, what is in braces counts as a wildcard.

_FOLDER_ARGUMENTS = ("cwd", "workdir", "working_directory", "directory", "dir", "folder")
_NAME = re.compile(r"""[^\s'"`;|&<>(){}\[\]=,:@$\\]+""")
_PROGRAM = re.compile(r"spanseal(\.exe|(@|==|\[).*)?")
_MODULE = re.compile(r"(^| )(-\w*m ?|--module[ =])spanseal\b(?!-)")
_IN_CODE = re.compile(r"""(\bimport\s+|\bfrom\s+|['"])spanseal\b(?![-/])""")
# Their arguments and input are code, in which a path is one token among others.
_INTERPRETER = re.compile(r"(python|pypy|perl|ruby|php|lua)[\d.]*|node|deno|bun|[gm]?awk|sqlite3|pwsh|ed|ex|vim?")
_COPIERS = ("cp", "mv", "ln", "install", "rsync", "scp")
_BRACES = re.compile(r"\{([^{},]*,[^{}]*)\}")
_PATCH_STARTS = ("*** Begin Patch", "diff ", "--- ", "Index: ")
_PATCHED = re.compile(r"^(?:\*\*\* (?:\w+ File|Move to):|---|\+\+\+|rename (?:from|to)) ([^\t\n]+)", re.MULTILINE)


def names_own_file(
    arguments: Mapping[str, Any], paths: Collection[str], shell_arguments: Collection[str] = (), cwd: str | None = None
) -> bool:
    """`paths` are absolute, and a folder stands for all that is in it. Relative arguments start from `cwd`.

    `shell_arguments` are further names under which a shell line is given. `NAME[]` is a list of lines.
    """
    texts, lines = _gathered(arguments, SHELL_ARGUMENTS.union(shell_arguments))
    if not texts or not paths:
        return False
    disk = Disk(paths, cwd)
    for name in _FOLDER_ARGUMENTS:
        if isinstance(folder := arguments.get(name), str):
            disk.may_start_from(folder)
    texts.update([path for text in texts if text.startswith(_PATCH_STARTS) for path in _patched_by(text)])
    return disk.has_any(texts) or any(_is_reached_by(line, disk) for line in lines)


def _gathered(arguments: Mapping[str, Any], shell_names: frozenset[str]) -> tuple[set[str], list[Any]]:
    """Each text at any depth, and the shell lines among them."""
    texts: set[str] = set()
    names: set[str] = set()
    lines: list[Any] = []
    lists = _lists_among(shell_names)
    pending: list[Any] = [dict(arguments)]
    while pending:
        members = holder = pending.pop()
        if type(holder) is dict:
            members = holder.values()
            names.update(holder)
            if not shell_names.isdisjoint(holder):
                lines += [holder[name] for name in shell_names.intersection(holder)]
            for name in lists:
                if isinstance(several := holder.get(name), list):
                    lines += several
        for member in members:
            if (kind := type(member)) is str:
                texts.add(member)
            elif kind is dict or kind is list:
                pending.append(member)
    # A map can go from paths to contents. A bare word there is a field's name.
    texts.update(name for name in names if "." in name or os.sep in name)
    return texts, [line for line in lines if isinstance(line, str | list)]


@lru_cache
def _lists_among(shell_names: frozenset[str]) -> set[str]:
    return {name[:-2] for name in shell_names if name.endswith("[]")}


def _is_reached_by(line: str | list[Any], disk: Disk) -> bool:
    try:
        reading = shell.read(line)
    except Unreadable:
        return _holds_name(line if isinstance(line, str) else " ".join(map(str, line)), disk)
    words, code = set(reading.values), set[str]()
    for command, fed, *_ in reading.found:
        name, texts = name_of(command), [word.text for word in command]
        interprets = _INTERPRETER.fullmatch(name)
        if _PROGRAM.fullmatch(name) or ((interprets or name == "uv") and _MODULE.search(" ".join(texts))):
            return True
        if name in ("cd", "pushd") and command[1:]:
            disk.may_start_from(os.path.expandvars(texts[-1][:MAX_PATH_CHARACTERS]))
        if interprets:
            code.update((*texts[1:], fed))
        elif name in (*SHELLS, "xargs") and _holds_name(fed, disk):
            return True
        elif name in ("patch", "git", "apply_patch"):
            words.update(Word(path) for text in (*texts, fed) for path in _patched_by(text))
        elif name in _COPIERS:  # The last word may be a folder, in which each file keeps its name.
            folder = texts[-1][:MAX_PATH_CHARACTERS]
            words.update(Word(f"{folder}/{os.path.basename(text)}") for text in texts[1:-1])  # noqa: PTH119
        words.update(command if os.sep in texts[0] else command[1:])
    words.update(_spelled_out(words))
    program = "\n".join(code)
    named = {path for word in words for path in _paths_in(word)}.union(_NAME.findall(program))
    patterns = (path for word in words if not word.literal for path in _paths_in(word))
    return bool(_IN_CODE.search(program)) or disk.has_any(named) or any(map(disk.matches, patterns))


def _patched_by(text: str) -> Iterator[str]:
    """The files that a patch changes, with and without the first folder, which is Git's `a/` or `b/`."""
    for path in _PATCHED.findall(text):
        yield from (path, re.sub("^[ab]/", "", path))


def _spelled_out(words: Collection[Word]) -> list[Word]:
    """`a{,.bak}` is `a` and `a.bak`."""
    patterns = (word.text for word in words if not word.literal and len(word.text) <= MAX_PATH_CHARACTERS)
    texts = sorted(filter(_BRACES.search, patterns))
    for text in texts:  # The list grows as it is read.
        if len(texts) < MAX_BRACE_WORDS and (braces := _BRACES.search(text)):
            texts += [text[: braces.start()] + choice + text[braces.end() :] for choice in braces[1].split(",")]
    return [Word(text, False) for text in texts[:MAX_BRACE_WORDS]]


def _holds_name(text: str, disk: Disk) -> bool:
    """For text that may be a shell line, and whose words cannot be told for sure."""
    names = {*_NAME.findall(text), *_NAME.findall(re.sub(r"""['"\\]""", "", text))}
    runs = any("spanseal" in name and re.fullmatch(r"(.*/|-m)?spanseal", name) for name in names)
    return runs or disk.has_any({path for name in names for path in _from_anywhere(name)})


def _paths_in(word: Word) -> Iterator[str]:
    """The word itself, and the value in `--file=x`, `of=x`, `@x` or `-fx`."""
    if len(text := word.text) > MAX_PATH_CHARACTERS:
        return
    if not word.literal:
        text = os.path.expandvars(re.sub(r"\$PWD\b|\$\{PWD\}|\$\(pwd\)|`pwd`", ".", text)).replace("'", "")
        # What cannot be expanded here may stand for the working folder.
        text = re.sub(r"^\$(\w+|\{[^}]*\}|\([^)]*\))/", "./", text)
    attached = text[2:] if re.match(r"-\w", text) else ""
    for path in {text, attached, *([] if " " in text else re.split("[=@:,]", text)), text.partition("=")[2]}:
        yield from _from_anywhere(path)


def _from_anywhere(path: str) -> Iterator[str]:
    """A shell may work in a folder below ours, from which `../` leads back."""
    yield path
    if path.startswith("../"):
        yield re.sub(r"^(\.\./)+", "", path)
