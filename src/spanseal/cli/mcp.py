"""`spanseal mcp`."""

import asyncio
import logging
import os
import shutil
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from spanseal.audit.addresses import web_address
from spanseal.bridge import Bridge, parts_of
from spanseal.cli.gate import get_ready, policy_named, tls_files
from spanseal.cli.options import FILE, json_option, recordable, signer_option, single_option
from spanseal.cli.telemetry import Exports, export_options, tracing
from spanseal.client.scope import Scope
from spanseal.errors import BadInput
from spanseal.evidence.names import is_confidential
from spanseal.evidence.signing import Signer
from spanseal.extras import require_extra

if TYPE_CHECKING:
    from spanseal.adapters.mcp.calls import Gateway
    from spanseal.adapters.mcp.upstream import Connect

AUTHORIZATION_VARIABLE = "SPANSEAL_UPSTREAM_AUTHORIZATION"
_NOT_FOR_THE_SERVER = ("SPANSEAL_", "LOOPGRID_")  # The variables that begin so.


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1)
@click.option("--name", type=recordable, metavar="NAME", required=True, help="For pins, and `server` in conditions.")
@click.option("--upstream", metavar="URL", help="A server on streamable HTTP, in place of a COMMAND.")
@click.option("--listen", "port", type=click.IntRange(0, 65535), metavar="PORT", help="Serve HTTP, and not stdio.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs tokens and TLS.")
@single_option("--tls-cert", type=FILE, help="The certificate and its chain (PEM).")
@single_option("--tls-key", type=FILE, help="Its private key (PEM).")
@single_option("--subject", metavar="NAME", callback=recordable, help="Who the calls are for, if no token says.")
@click.option("--agent", metavar="NAME", help="The client's name, for the record and for conditions.")
@click.option("--viewer-url", metavar="URL", help="Where `spanseal serve` is, for the link to a call that waits.")
@click.option("--gate", metavar="URL", envvar="SPANSEAL_GATE", help="A gate service. It needs SPANSEAL_CREDENTIAL.")
@click.option("--policy", "policies", metavar="FILE|MODULE:NAME", multiple=True, help="In place of --gate. Repeatable.")
@click.option("--reload", is_flag=True, help="Follow changes to the policy files.")
@click.option("--observe", is_flag=True, help="Record what the policy would do, and let every call run.")
@click.option("--workspace", metavar="ID", help="Default: the credential's, else `default`.")
@click.option("--ledger", metavar="PATH|URL", help="With --policy. Default: SPANSEAL_LEDGER, else spanseal.db.")
@click.option("--keys", type=FILE, help="With --policy. Default: SPANSEAL_KEYS, else <ledger>.keys.")
@signer_option
@export_options
@json_option
def mcp(
    command: Sequence[str],
    name: str,
    upstream: str | None,
    port: int | None,
    host: str,
    tls_cert: Path | None,
    tls_key: Path | None,
    subject: str | None,
    agent: str | None,
    viewer_url: str | None,
    gate: str | None,
    policies: Sequence[str],
    reload: bool,
    observe: bool,
    workspace: str | None,
    ledger: str | None,
    keys: Path | None,
    signers: Sequence[Signer],
    exports: Exports,
    as_json: bool,
) -> None:
    """Stand in front of an MCP server, and gate its tool calls.

    Give the server's COMMAND after `--`, or else --upstream. That gets SPANSEAL_UPSTREAM_AUTHORIZATION, if it is set,
    as its Authorization header.
    """
    require_extra("The gateway", "mcp", "httptools", "mcp_types", "starlette", "uvicorn")
    from spanseal.adapters.mcp.calls import Gateway

    if bool(command) == bool(upstream):
        raise click.UsageError("Give either the server's command, after `--`, or --upstream.")
    if bool(gate) == bool(policies):
        raise click.UsageError("Give either --policy, or --gate or SPANSEAL_GATE.")
    has_host = click.get_current_context().get_parameter_source("host") is not ParameterSource.DEFAULT
    if port is None and (has_host or tls_cert or tls_key):
        raise click.UsageError("--host, --tls-cert and --tls-key are for HTTP. Give --listen too, or leave them out.")
    tls = tls_files(tls_cert, tls_key)
    logging.basicConfig(format="spanseal: %(message)s")
    connect = _connector(command, upstream)
    bridge = Bridge(
        policy_named(policies),
        ledger,
        gate=gate or None,
        keys=keys,
        signers=signers,
        mode="observe" if observe else "enforce",
        workspace_id=workspace,
        agent_id=agent,
        viewer_url=viewer_url,
        reload=reload,
    )
    gateway = Gateway(parts_of(bridge)[0], name, bool(exports.otlp or exports.file))
    with bridge, tracing(bridge, exports) if gateway.exports_spans else nullcontext(), suppress(KeyboardInterrupt):
        if port is None:
            _serve_stdio(gateway, connect, subject)
        else:
            _serve_http(gateway, connect, subject, host, port, tls, as_json)


def _connector(command: Sequence[str], url: str | None) -> "Connect":
    from spanseal.adapters.mcp.upstream import Program, Remote

    if url is None:
        if not (program := shutil.which(command[0])):
            raise BadInput(f"There is no program {command[0]}. A desktop client may need its full path.")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_FOR_THE_SERVER)}
        return partial(Program, [program, *command[1:]], environment)
    authorization = os.environ.get(AUTHORIZATION_VARIABLE, "").strip()
    web_address(url)
    if authorization and not is_confidential(url):
        raise BadInput(f"With {AUTHORIZATION_VARIABLE}, --upstream must be https://, or http:// on loopback.")
    if not (authorization.isascii() and authorization.isprintable()):
        raise BadInput(f"{AUTHORIZATION_VARIABLE} must be one line of ASCII, such as `Bearer ...`.")
    return partial(Remote, url, {"authorization": authorization} if authorization else {})


def _serve_stdio(gateway: "Gateway", connect: "Connect", subject: str | None) -> None:
    from spanseal.adapters.mcp.stdio import serve

    # Whatever else this process prints, as a Python policy may, must not reach the client.
    source, output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    if not asyncio.run(serve(gateway, connect, Scope(subject), source, output)):
        raise BadInput(f"The MCP server {gateway.server} has ended.")


def _serve_http(
    gateway: "Gateway",
    connect: "Connect",
    subject: str | None,
    host: str,
    port: int,
    tls: tuple[Path, Path] | None,
    as_json: bool,
) -> None:
    from spanseal.adapters.mcp.http import LOOPBACK, App, Server
    from spanseal.service.server import listen

    takes_tokens, address = bool(gateway.client.gate.outline.user_tokens), f"[{host}]" if ":" in host else host
    if takes_tokens and subject:
        raise click.UsageError("The policy has a `subject_identity`, so tokens name the subjects. Leave out --subject.")
    if not takes_tokens and not LOOPBACK.fullmatch(address):
        raise BadInput("Beyond loopback the gateway must know who calls. Give the policy a `subject_identity`.")
    server = Server(App(gateway, connect, subject), tls)
    with listen(host, port, has_tls=bool(tls)) as listener:
        get_ready("gateway", host, listener, bool(tls), as_json, "/mcp")
        server.run([listener])
