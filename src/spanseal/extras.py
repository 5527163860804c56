"""What is said where one of the package's extras is not installed."""

import re
import shlex
import sys
from importlib.util import find_spec

from spanseal.errors import BadInput


def install_command(extra: str) -> str:
    """What adds an extra to this very environment. It does not name spanseal, which is installed from a clone."""
    from importlib import metadata  # It loads slowly, and every command that opens a ledger imports this module.

    wanted = rf"([^;]+); *(?:\((.+)\) and )?extra == .{extra}."
    lines = (line.replace("'", '"') for line in metadata.requires("spanseal") or ())
    found = filter(None, (re.fullmatch(wanted, line) for line in lines))
    python = sys.executable
    installer = [python, "-m", "pip", "install"] if find_spec("pip") else ["uv", "pip", "install", "--python", python]
    return shlex.join([*installer, *("; ".join(filter(None, match.groups())) for match in found)])


def needs_extra(what: str, extra: str) -> str:
    return f"{what} needs spanseal's `{extra}` extra. Add it with: {install_command(extra)}"


def require_extra(what: str, extra: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise BadInput(needs_extra(what, extra))
