"""Next steps to print, written so that they run as printed."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from spanseal.ledger.location import Location


def command(location: Location, *arguments: object) -> str:
    """A spanseal command on this ledger. A URL can hold a password, so that is left to SPANSEAL_LEDGER."""
    ledger = ["--ledger", location.ledger] if location.path and location.ledger != Location.of().ledger else []
    keys = ["--keys", location.keys] if location.keys != Location.of(location.ledger).keys else []
    return shlex.join(map(str, [*_spanseal(), *arguments, *ledger, *keys]))


def _spanseal() -> list[str]:
    script = Path(sys.executable).with_name("spanseal")
    if not script.exists():
        return [_short(sys.executable), "-m", "spanseal"]
    return ["spanseal"] if (found := shutil.which("spanseal")) and script.samefile(found) else [_short(str(script))]


def _short(path: str) -> str:
    """Relative, where that is a path into a folder below this one."""
    relative = path.removeprefix(f"{Path.cwd()}{os.sep}")
    return relative if os.sep in relative else path
