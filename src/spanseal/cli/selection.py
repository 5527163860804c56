"""The options that choose a period and its calls."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import wraps
from typing import Any

import click

from spanseal.audit.periods.retained_values import Selection
from spanseal.cli.options import Command, single_option
from spanseal.evidence import times
from spanseal.evidence.canonical import label
from spanseal.evidence.events import timestamp
from spanseal.evidence.extracts import Period


def moment(text: str) -> datetime:
    try:
        return datetime.now(UTC) - times.length(text) if times.LENGTH.fullmatch(text) else times.moment(text)
    except (ValueError, OverflowError):
        raise click.BadParameter("use a time such as 2026-03-01 or 2026-03-01T14:30, or an age such as 2h.") from None


since_option = click.option(
    "--since", type=moment, metavar="TIME", help="An ISO time (UTC if it names no zone), or an age: 2h."
)
until_option = click.option("--until", type=moment, metavar="TIME", help="The same, and not included.")


def selection_options(verb: str) -> Callable[[Command], Command]:
    """Passes `wanted`."""

    def decorate(command: Command) -> Command:
        @since_option
        @until_option
        @click.option("--tool", "tools", type=label, metavar="PATTERN", multiple=True, help=f"{verb} only these tools.")
        @single_option("--workspace", type=label, metavar="ID", help=f"{verb} only this workspace.")
        @wraps(command)
        def with_selection(
            since: datetime | None,
            until: datetime | None,
            tools: tuple[str, ...],
            workspace: str | None,
            **options: Any,
        ) -> Any:
            if since and until and since >= until:
                raise click.UsageError("--since must be before --until, which is not included in the period.")
            period = Period(timestamp(since) if since else None, timestamp(until) if until else None)
            return command(wanted=Selection(period, tools, workspace), **options)

        return with_selection

    return decorate
