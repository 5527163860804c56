"""Next steps to print, written so that they run as printed."""

import os
import re
import shlex
import shutil
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from spanseal.ledger.location import Location


def command(location: Location, *arguments: object) -> str:
    """A spanseal command on this ledger. A URL can hold a password, so that is left to SPANSEAL_LEDGER."""
    ledger = ["--ledger", location.ledger] if location.path and location.ledger != Location.of().ledger else []
    keys = ["--keys", location.keys] if location.keys != Location.of(location.ledger).keys else []
    return shlex.join(map(str, [*_spanseal(), *arguments, *ledger, *keys]))


def install_command(extra: str) -> str | None:
    """What adds an extra to this environment, or None if that is not needed."""
    marked = (re.fullmatch(rf"(.*?) *; *extra == .{extra}.", line) for line in metadata.requires("spanseal") or ())
    missing = [match[1] for match in marked if match and not find_spec(re.split(r"\W", match[1])[0])]
    if not missing:
        return None
    python = _short(sys.executable)
    installer = [python, "-m", "pip", "install"] if find_spec("pip") else ["uv", "pip", "install", "--python", python]
    return shlex.join([*installer, *missing])


def _spanseal() -> list[str]:
    script = Path(sys.executable).with_name("spanseal")
    if not script.exists():
        return [_short(sys.executable), "-m", "spanseal"]
    return ["spanseal"] if (found := shutil.which("spanseal")) and script.samefile(found) else [_short(str(script))]


def _short(path: str) -> str:
    """Relative, where that is a path into a folder below this one."""
    relative = path.removeprefix(f"{Path.cwd()}{os.sep}")
    return relative if os.sep in relative else path
