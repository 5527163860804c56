"""`spanseal gate`."""

import gc
import logging
import pkgutil
import re
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import click

from spanseal.cli.core import core_option
from spanseal.cli.options import FILE, json_option, location_options, signer_option, single_option, workspace_option
from spanseal.cli.output import say, say_json
from spanseal.embedded import Embedded
from spanseal.errors import PolicyError
from spanseal.evidence.signing import Signer
from spanseal.extras import require_extra
from spanseal.ledger.database import LOCK_TIMEOUT_SECONDS
from spanseal.ledger.location import Location
from spanseal.loopgrid.fetching import client_at
from spanseal.service.metering import exporting_metrics


@click.command()
@click.option("--policy", "policies", metavar="FILE|MODULE:NAME", multiple=True, required=True, help="Repeatable.")
@click.option("--reload", is_flag=True, help="Follow changes to the policy files.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but a loopback address needs TLS.")
@click.option("--port", type=click.IntRange(0, 65535), default=8641, show_default=True, help="0 takes a free one.")
@single_option("--tls-cert", type=FILE, help="The certificate and its chain (PEM).")
@single_option("--tls-key", type=FILE, help="Its private key (PEM).")
@core_option("Also write to this LoopGrid Core, and serve only --workspace.")
@workspace_option
@location_options
@signer_option
@json_option
def gate(
    policies: Sequence[str],
    reload: bool,
    host: str,
    port: int,
    tls_cert: Path | None,
    tls_key: Path | None,
    core_url: str | None,
    workspace: str,
    location: Location,
    signers: Sequence[Signer],
    as_json: bool,
) -> None:
    """Serve the gate over HTTP, to agents that hold only a credential from `spanseal clients add`.

    Metrics go to OTEL_EXPORTER_OTLP_ENDPOINT, if that is set.
    """
    require_extra("The gate service", "gate", "httptools", "starlette", "uvicorn")
    from spanseal.service.server import Server, listen

    tls = tls_files(tls_cert, tls_key)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    policy, core = policy_named(policies), client_at(core_url, workspace) if core_url else None
    with (
        listen(host, port, has_tls=bool(tls)) as listener,
        exporting_metrics(),
        closing(
            Embedded(
                policy,
                location,
                workspace,
                signers=signers,
                core=core,
                reload=reload,
                lock_timeout=LOCK_TIMEOUT_SECONDS,
            )
        ) as embedded,
    ):
        server = Server(embedded, tls)
        get_ready("gate", host, listener, bool(tls), as_json)
        with suppress(KeyboardInterrupt):
            server.run([listener])


def get_ready(what: str, host: str, listener: socket.socket, has_tls: bool, as_json: bool, path: str = "") -> None:
    """Sets this process up to serve until it is stopped, and says where."""
    # The server raises the signal again once it has stopped. By default that would skip closing the ledger.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.freeze()  # What is loaded by now stays, and requests leave few cycles to look for.
    gc.set_threshold(20_000)
    address = f"[{host}]" if ":" in host else host
    url = f"{'https' if has_tls else 'http'}://{address}:{listener.getsockname()[1]}{path}"
    if as_json:
        say_json({"url": url})
    else:
        say(f"The {what} listens at {url}. Stop it with Ctrl+C.")
    sys.stdout.flush()


def tls_files(certificate: Path | None, key: Path | None) -> tuple[Path, Path] | None:
    if bool(certificate) != bool(key):
        raise click.UsageError("Give both --tls-cert and --tls-key.")
    return (certificate, key) if certificate and key else None


def policy_named(names: Sequence[str]) -> Any:
    """What `Bridge` takes as its policy: none, one, or a list."""
    sources = list(map(_policy_source, names))
    return sources if len(sources) > 1 else next(iter(sources), None)


def _policy_source(name: str) -> Any:
    if not re.fullmatch(r"[\w.]{2,}:[\w.]+", name) or Path(name).exists():
        return Path(name)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise PolicyError(f"The policy {name} cannot be imported: {error}. Put its folder on PYTHONPATH.") from None
