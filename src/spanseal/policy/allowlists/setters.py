"""The values that commands such as `read`, `set` and `printf -v` give to variables."""

import re
from collections.abc import Callable, Iterator
from itertools import zip_longest

from spanseal.policy.allowlists.options import split
from spanseal.policy.allowlists.wrappers import SHELLS, Command, name_of

BETWEEN_ITEMS = "\x1f"  # Of an array. No line may hold it. To `str.split` it is a blank.
READERS = ("read", "mapfile", "readarray")

_SLOT = re.compile(r"%[-\d.]*[a-z]")


def set_by(command: Command, fed: str, blanks: str, spend: Callable[[int], None]) -> Iterator[tuple[str, str]]:
    """Names and values. `blanks` is a pattern for what divides fields. An array that is read in gives each item."""
    name, args = name_of(command), [word.text for word in command[1:]]
    if name == "printf" and args[1:]:
        yield args[1], printed((command[0], *command[3:]), spend)
    elif name == "set" or (name in SHELLS and re.match(r"-\w*c", "".join(args[:1]))):  # `sh -c` starts at `$0`.
        items = split(args, "[-+][a-z]*o")[1] if name == "set" else args[2:]
        yield from ((str(n), item) for n, item in enumerate(items, name == "set") if item != "{}")
        yield from ((every, BETWEEN_ITEMS.join(items[name != "set" :])) for every in "@*" if items)
    elif name in READERS:
        options, names = split(args, "-[ers]*[dinNptu]" if name == "read" else "-t?[dnOsuCc]")
        names, letters = names or ["REPLY" if name == "read" else "MAPFILE"], "".join(options)
        for row in filter(None, [fed] if "d" in letters else fed.split("\n")):
            fields = re.split(blanks, row.strip(), maxsplit=len(names) - 1) if names[1:] else [row.strip()]
            if "a" in letters:
                yield from ((names[0], field) for field in re.split(blanks, row.strip()))
            else:
                yield from zip_longest(names, fields, fillvalue="")


def printed(command: Command, spend: Callable[[int], None]) -> str:
    """What `echo` or `printf` prints. Nothing for other programs, or if it depends on how a word is split."""
    name, args = name_of(command), [word.text for word in command[1:]]
    if name == "echo":
        text = re.sub(r"^(-[neE]+ )+", "", " ".join(args))
    elif name == "printf" and all(word.literal or word.quoted for word in command):
        form, *items = args[args[:1] == ["--"] :] or [""]
        turns, rest = range(0, len(items) or 1, len(_SLOT.findall(form)) or len(items) or 1), iter(items)
        spend(len(turns) * len(form))
        text = "".join(_SLOT.sub(lambda _: next(rest, ""), form) for _ in turns)
    else:
        return ""
    return text.replace("\\n", "\n").replace("\\t", "\t").rstrip("\n")
