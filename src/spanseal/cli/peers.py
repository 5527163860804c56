"""Options that name other systems: witnesses, a time-stamp server and a trace backend. Their libraries load slowly."""

import re
from collections.abc import Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import click

from spanseal.audit.addresses import web_address
from spanseal.audit.witnesses.checking import Outsiders, read_witnesses
from spanseal.cli.options import FILE, Command, single_option
from spanseal.cli.output import say
from spanseal.evidence.witnesses import WitnessPolicy


def _witnesses(path: Path) -> WitnessPolicy:
    policy = read_witnesses(path)
    for note in policy.uncounted.values():
        say(note, colour="yellow", error=True)
    return policy


witnesses_option = single_option(
    "--witnesses", type=FILE, callback=_witnesses, help="The witnesses and their quorum, as a C2SP tlog-policy."
)
tsa_option = click.option(
    "--tsa",
    metavar="URL",
    callback=lambda _context, _option, url: None if url is None else str(web_address(url)),
    help="Have the head time-stamped by this RFC 3161 server.",
)


def outsider_options(command: Command) -> Command:
    """Passes `outsiders`."""

    @witnesses_option
    @click.option(
        "--tsa-cert", "tsa_certs", type=FILE, multiple=True, help="A time-stamp authority's chain (PEM). Repeatable."
    )
    @wraps(command)
    def with_outsiders(witnesses: WitnessPolicy | None, tsa_certs: Sequence[Path], **options: Any) -> Any:
        return command(outsiders=Outsiders.of(witnesses, tsa_certs), **options)

    return with_outsiders


def backend_options(command: Command) -> Command:
    """Passes `backend_url` and `headers`."""
    address = click.option(
        "--backend",
        "backend_url",
        metavar="URL",
        envvar="SPANSEAL_BACKEND_URL",
        help="Jaeger's address, or any backend's link with {trace_id} in it. Default: SPANSEAL_BACKEND_URL.",
    )
    headers = click.option(
        "--header",
        "headers",
        metavar="'NAME: VALUE'",
        multiple=True,
        callback=lambda _context, _option, lines: dict(map(_header, lines)),
        help="A header for the trace backend. Repeatable.",
    )
    return address(headers(command))


def _header(line: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"([A-Za-z0-9_.-]+) *[:=] *([ -~]*)", line.strip())):
        raise click.BadParameter("write it as 'Name: value', in ASCII and on one line.")  # It may hold a secret.
    return match[1], match[2]
