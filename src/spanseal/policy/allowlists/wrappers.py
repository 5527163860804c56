"""Programs whose job is to start another program, and where in their arguments that one begins."""

import getopt
import re
from collections.abc import Iterator
from typing import NamedTuple

MAX_OPTION_WORDS = 256  # getopt takes quadratic time.
SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "ash")


class Unreadable(ValueError):
    """Names the construct, in words that fit after "it has". They are recorded, so they never quote the line."""


class Word(NamedTuple):
    text: str
    literal: bool = True  # False if the shell will expand it.
    assigns: bool = False  # Whether it starts with `NAME=`, typed without quotes or escapes.
    quoted: bool = False  # Whether all its expansions are in quotes, so that it stays one word.
    splits: bool = False  # Whether one is outside quotes, and no blank is inside. `"$@"` is neither.


Command = tuple[Word, ...]

# name: (short options in getopt's notation, operands before the program). Any other option is refused.
_WRAPPERS = {
    "builtin": ("", 0),
    "busybox": ("", 0),
    "command": ("pvV", 0),
    "doas": ("nu:", 0),
    "env": ("i0u:C:", 0),
    "exec": ("cla:", 0),
    "nice": ("n:", 0),
    "nohup": ("", 0),
    "setsid": ("cfw", 0),
    "stdbuf": ("i:o:e:", 0),
    "sudo": ("EHnu:g:", 0),
    "time": ("p", 0),
    "timeout": ("k:s:v", 1),
    "xargs": ("0rtxa:d:E:I:L:n:P:s:", 0),
}
_FIND_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")
_FROM_INPUT = Word("{}", literal=False)


def inner_commands(command: Command) -> Iterator[Command]:
    name, args = name_of(command), command[1:]
    if name == "find":
        yield from (_action(args, n + 1) for n, word in enumerate(args) if word.text in _FIND_ACTIONS)
    elif name in _WRAPPERS:
        yield from _wrapped(name, args)


def _wrapped(name: str, args: Command) -> list[Command]:
    letters, operands = _WRAPPERS[name]
    first = [word.text for word in args[:MAX_OPTION_WORDS]]
    try:
        options, rest = getopt.getopt(first, letters)
    except getopt.GetoptError:
        raise Unreadable(f"an option of `{name}` that is not known") from None
    if not rest and len(first) < len(args):
        raise Unreadable(f"more than {MAX_OPTION_WORDS} words of options for `{name}`")
    start = len(first) - len(rest) + operands
    assigned: list[Command] = []
    while start < len(args) and name in ("env", "sudo", "time") and "=" in args[start].text:
        variable = args[start].text.partition("=")[0]
        if not variable.isidentifier() or (name == "time" and not args[start].assigns):
            raise Unreadable(f"an argument of `{name}` that could be a variable or a program")
        assigned.append((Word(f"{variable}="),))
        start += 1
    if not all(word.literal for word in args[:start]):
        raise Unreadable(f"a computed argument of `{name}`")
    inner = args[start:]
    if name == "command" and any(option in ("-v", "-V") for option, _ in options):
        return []
    if name == "xargs" and inner:
        markers = [value for option, value in options if option == "-I"]
        inner = (*(Word(w.text, w.literal and not any(m in w.text for m in markers)) for w in inner), _FROM_INPUT)
    return [*assigned, inner] if inner else assigned


def inner_line(command: Command) -> str | None:
    """The line that `eval` or `sh -c` runs."""
    name, args = name_of(command), command[1:]
    if name == "eval":
        script = args[1:] if args and args[0].text == "--" else args
    elif name in SHELLS and args and (args[0].text.startswith(("-", "+")) or not args[0].literal):
        option, has_operand = args[0].text, bool(args[1:]) and not args[1].text.startswith(("-", "+"))
        runs_a_file = re.fullmatch(r"-[elnuvx]+", option) and has_operand and args[1].literal
        if runs_a_file or (name, option) == ("bash", "--version"):
            return None
        if not re.fullmatch(r"-[elux]*c[elux]*", option) or (args[1:] and not has_operand):
            raise Unreadable(f"an option of `{name}` that is not known")
        script = args[1:2]
    else:
        return None
    if not all(word.literal for word in script):
        raise Unreadable(f"a computed script for `{name}`")
    return " ".join(word.text for word in script)


def name_of(command: Command) -> str:
    return command[0].text.rpartition("/")[2]


def _action(words: Command, start: int) -> Command:
    for end in range(start + 1, len(words)):
        if words[end].text == ";" or (words[end - 1].text, words[end].text) == ("{}", "+"):
            return tuple(Word(word.text, word.literal and "{}" not in word.text) for word in words[start:end])
    raise Unreadable("an action of `find` that has no end")
