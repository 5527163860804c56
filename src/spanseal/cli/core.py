"""The options that name a LoopGrid Core."""

from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import click

from spanseal.audit.verifying.trust import Trust
from spanseal.cli.options import FILE, Command
from spanseal.ledger.keyring import read_public_key
from spanseal.loopgrid.fetching import Comparison


def core_option(purpose: str) -> Callable[[Command], Command]:
    """Passes `core_url`."""
    return click.option("--core", "core_url", metavar="URL", help=f"{purpose} The API key is LOOPGRID_API_KEY.")


def comparison_options(command: Command) -> Command:
    """Passes `comparison`, which is None without --core."""

    @core_option("Also compare the decision with its copy in this LoopGrid Core.")
    @click.option("--core-key", "core_keys", type=FILE, multiple=True, help="Core's trusted public key (PEM).")
    @wraps(command)
    def with_comparison(core_url: str | None, core_keys: Sequence[Path], **options: Any) -> Any:
        if core_keys and core_url is None:
            raise click.UsageError("--core-key needs --core.")
        comparison = None if core_url is None else Comparison(core_url, Trust(map(read_public_key, core_keys)))
        return command(comparison=comparison, **options)

    return with_comparison
