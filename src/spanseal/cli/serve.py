"""`spanseal serve`."""

import ipaddress
import os
import socket
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import click

from spanseal.audit.backend import Backend, web_address
from spanseal.cli.options import jaeger_options, key_options, location_options, signer_option, trust_of
from spanseal.cli.output import say
from spanseal.cli.steps import install_command
from spanseal.errors import BadInput
from spanseal.evidence.signing import Signer
from spanseal.ledger.keyring import Keyring
from spanseal.ledger.location import Location

DEFAULT_PORT = 8640
MIN_TOKEN_CHARACTERS = 16
TOKEN_VARIABLE = "SPANSEAL_VIEWER_TOKEN"  # noqa: S105


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, show_default=True, metavar="N")
@click.option("--host", default="127.0.0.1", show_default=True, help=f"Any but loopback needs {TOKEN_VARIABLE}.")
@click.option("--allow-host", "names", metavar="NAME", multiple=True, help="A name that browsers use. Repeatable.")
@click.option("--trace-url", metavar="URL", help="A link to a trace, with {trace_id} in it. Default: into --backend.")
@jaeger_options
@location_options
@key_options
@signer_option
def serve(
    port: int,
    host: str,
    names: Sequence[str],
    trace_url: str | None,
    jaeger_url: str | None,
    headers: Mapping[str, str],
    location: Location,
    key_files: Sequence[Path],
    key_ids: Sequence[str],
    signers: Sequence[Signer],
) -> None:
    """Show decisions and traces as read-only web pages, verified on each view."""
    try:
        import uvicorn

        from spanseal.viewer.app import create_app
        from spanseal.viewer.pages import Site
    except ImportError as error:
        how = f" Add it with: {line}" if (line := install_command("viewer")) else ""
        raise BadInput(f"The viewer needs spanseal's `viewer` extra: {error.name} is not installed.{how}") from None
    token = _token(host)
    jaeger = Backend(jaeger_url, headers) if jaeger_url else None
    if trace_url and web_address(trace_url) and "{trace_id}" not in trace_url:
        raise BadInput("--trace-url must have {trace_id} where the trace's id belongs.")
    trace_url = trace_url or (jaeger.page if jaeger else None)
    trust = partial(trust_of, location, key_files, key_ids)  # Read on each view, so that it follows a rotation.
    with location.read():
        signer_checked = trust().checked
    site = Site(location, trust, Keyring(location.keys, signers) if location.keys else None, jaeger, trace_url)
    with _listen(host, port) as listener, site.reader.following():
        say(f"Serving http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/ (Ctrl+C stops it)")
        if not token:
            state = "empty" if TOKEN_VARIABLE in os.environ else "not set"
            say(f"{TOKEN_VARIABLE} is {state}, so anyone who reaches this port can read the pages.", colour="yellow")
        if not signer_checked:
            say('No key is trusted, so pages will say "signer not checked". Name one with --key.', colour="yellow")
        app = create_app(site, [host, *names], token)
        config = uvicorn.Config(app, log_level="warning", server_header=False, ws="none", lifespan="off")
        try:
            uvicorn.Server(config).run([listener])
        except KeyboardInterrupt:
            say("Stopped.")


def _token(host: str) -> str | None:
    """From the environment only, since a command line is there for every user to read."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    try:
        loopback = host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        loopback = False
    if (token or not loopback) and len(token) < MIN_TOKEN_CHARACTERS:
        why = "" if loopback else f"{host} is not a loopback address. "
        raise BadInput(f"{why}Set {TOKEN_VARIABLE} to a secret of {MIN_TOKEN_CHARACTERS} or more characters.")
    return token or None


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise BadInput(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Else each page waits for a delayed ACK.
    return listener
