"""`spanseal policy`."""

from pathlib import Path

import click

from spanseal.cli.options import FILE, json_option
from spanseal.cli.output import say, say_json
from spanseal.policy.loader import load_policy


@click.group()
def policy() -> None:
    """Check a policy file."""


@policy.command()
@click.argument("file", type=FILE)
@json_option
def check(file: Path, as_json: bool) -> None:
    """Load a policy as a bridge would, and name the line of any mistake."""
    loaded = load_policy(file)
    rules, limits = len(loaded.rules), len(loaded.limits) + len(loaded.controls.meters)
    if as_json:
        about = {"id": loaded.id, "version": loaded.version, "sha256": loaded.sha256, "default": loaded.default}
        say_json(about | {"rules": rules, "limits": limits})
    else:
        counts = f"rules: {rules}, limits: {limits}"
        say(f"{file} is valid: {loaded.id} v{loaded.version}, default {loaded.default}, {counts}.")
