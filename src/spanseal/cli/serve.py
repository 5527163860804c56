"""`spanseal serve`."""

import ipaddress
import os
import re
import threading
import webbrowser
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from urllib.parse import urlsplit

import click

from spanseal.approvals.desk import Desk
from spanseal.approvals.identity import PAIRWISE, is_pairwise
from spanseal.audit.addresses import web_address
from spanseal.audit.traces.backend import Backend
from spanseal.audit.verifying.trust import Trust
from spanseal.cli.options import FILE, key_options, location_options, signer_option, single_option, trust_of, writing
from spanseal.cli.output import say
from spanseal.cli.peers import backend_options
from spanseal.errors import BadInput
from spanseal.evidence.names import is_confidential
from spanseal.evidence.signing import Signer
from spanseal.extras import needs_extra
from spanseal.ledger.keyring import Keyring, read_public_key
from spanseal.ledger.location import Location
from spanseal.loopgrid.mirror import NoCore
from spanseal.policy.loader import load_policy
from spanseal.policy.protocol import Identity
from spanseal.service.ports import open_port

DEFAULT_PORT = 8640
MIN_TOKEN_CHARACTERS = 16
TOKEN_VARIABLE = "SPANSEAL_VIEWER_TOKEN"  # noqa: S105
SECRET_VARIABLE = "SPANSEAL_OIDC_SECRET"  # noqa: S105


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, show_default=True, metavar="N")
@click.option("--host", default="127.0.0.1", show_default=True, help=f"Any but loopback needs {TOKEN_VARIABLE}.")
@click.option("--allow-host", "names", metavar="NAME", multiple=True, help="A name that browsers use. Repeatable.")
@click.option("--trace-url", metavar="URL", help="A link to a trace, with {trace_id} in it. Default: into --backend.")
@click.option("--inbox", "signs_in", is_flag=True, help="Let people sign in at /approvals, and answer calls.")
@click.option(
    "--policy", "policy_file", type=FILE, help="With --inbox: the policy whose `identity` names the provider."
)
@click.option("--public-url", metavar="URL", help="With --inbox: this server's address, as browsers use it.")
@click.option("--inbox-as", metavar="NAME", help="Try the inbox as this reviewer, with no sign-in. Only on loopback.")
@single_option("--workspace", metavar="ID", help="Hold the inbox to this workspace's calls.")
@click.option("--open", "opens", is_flag=True, help="Open the first page in a browser.")
@backend_options
@location_options
@key_options
@signer_option
def serve(
    port: int,
    host: str,
    names: Sequence[str],
    trace_url: str | None,
    signs_in: bool,
    policy_file: Path | None,
    public_url: str | None,
    inbox_as: str | None,
    workspace: str | None,
    opens: bool,
    backend_url: str | None,
    headers: Mapping[str, str],
    location: Location,
    key_files: Sequence[Path],
    key_ids: Sequence[str],
    signers: Sequence[Signer],
) -> None:
    """Show decisions and traces as web pages, verified on each view. With an inbox, let people answer calls."""
    if inbox_as is not None and (signs_in or public_url or names or not _is_loopback(host)):
        raise click.UsageError(
            "--inbox-as makes every visitor that reviewer, so it is refused with --inbox, --public-url, --allow-host "
            "or a --host other than loopback. For other people, use --inbox with a sign-in."
        )
    if not signs_in == bool(policy_file) == bool(public_url):
        raise click.UsageError("--inbox, --policy and --public-url go together. To try the inbox, use --inbox-as NAME.")
    if workspace is not None and not signs_in and inbox_as is None:
        raise click.UsageError("--workspace holds only the inbox to a workspace, so it needs --inbox or --inbox-as.")
    try:
        import uvicorn

        from spanseal.viewer.app import create_app
        from spanseal.viewer.inbox.pages import Inbox
        from spanseal.viewer.inbox.sessions import AsOneName, Door
        from spanseal.viewer.pages import Site

        door: Door | None = None if inbox_as is None else AsOneName(inbox_as)
        if policy_file and public_url:
            from spanseal.viewer.inbox.openid import OpenId

            secret = os.environ.get(SECRET_VARIABLE, "").strip() or None
            door = OpenId(_identity(policy_file), _checked_public_url(public_url), secret)
            names = [*names, str(urlsplit(public_url).hostname)]
    except ImportError:
        extra = "inbox" if signs_in else "viewer"
        raise BadInput(needs_extra(f"The {extra}", extra)) from None
    token = _token(host, needed=not signs_in)
    backend = Backend(backend_url, headers) if backend_url else None
    if trace_url and web_address(trace_url) and "{trace_id}" not in trace_url:
        raise BadInput("--trace-url must have {trace_id} where the trace's id belongs.")
    trace_url = trace_url or (backend.page if backend else None)
    trust = following_trust(location, key_files, key_ids)
    with location.read():
        signer_checked = trust().checked
    site = Site(location, trust, Keyring(location.keys, signers) if location.keys else None, backend, trace_url)
    with (
        writing(location, signers) if door else nullcontext() as writer,
        open_port(host, port) as listener,
        site.reader.following(),
    ):
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
        say(f"Serving {url} (Ctrl+C stops it)")
        if door:
            url = f"{(public_url or url).rstrip('/')}/approvals"
            say(f"The inbox is at {url}")
        if signs_in:
            say(f"The provider's redirect URI must be {url}/callback")
        elif door:
            say(f"Anyone who reaches this port answers calls as {inbox_as}.", colour="yellow")
        if not token:
            state = "empty" if TOKEN_VARIABLE in os.environ else "not set"
            so = "only the inbox is open" if signs_in else "anyone who reaches this port can read the pages"
            say(f"{TOKEN_VARIABLE} is {state}, so {so}.", colour="yellow")
        if not signer_checked:
            say('No key is trusted, so pages will say "signer not checked". Name one with --key.', colour="yellow")
        inbox = Inbox(Desk(writer, NoCore(), workspace, lambda: None), door) if writer and door else None
        app = create_app(site, [host, *names], token, inbox)
        if opens:  # Some browsers return only when they are closed.
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        config = uvicorn.Config(
            app, log_level="warning", server_header=False, ws="none", lifespan="off", loop="asyncio"
        )
        try:
            uvicorn.Server(config).run([listener])
        except KeyboardInterrupt:
            say("Stopped.")


def following_trust(location: Location, key_files: Sequence[Path], key_ids: Sequence[str]) -> Callable[[], Trust]:
    """Reads the keys on each view. A rotation replaces `public-key.pem`, and the key that it held stays trusted."""
    given = {key.key_id: key for key in map(read_public_key, key_files)}

    def trust() -> Trust:
        given.update({key.key_id: key for key in map(read_public_key, key_files)})
        return Trust(list(given.values()), key_ids) if key_files else trust_of(location, (), key_ids)

    return trust


def _identity(policy_file: Path) -> Identity:
    identity = load_policy(policy_file).settings.identity
    if identity is None:
        raise BadInput(f"{policy_file} has no `identity` section. Add one that names your OpenID provider.")
    if not is_confidential(identity.issuer):
        raise BadInput(f"{policy_file}: for signing in, `issuer` must be an https:// URL, or http:// on loopback.")
    if is_pairwise(identity):
        raise BadInput(f"{policy_file}: {PAIRWISE}")
    return identity


def _checked_public_url(url: str) -> str:
    if not is_confidential(url) or not re.fullmatch(r"[^\s?#@]+", url) or not web_address(url):
        raise BadInput("--public-url must be like https://approvals.example.com. Only loopback may use http://.")
    if url.rstrip("/").endswith("/approvals") and urlsplit(url).path.strip("/"):
        raise BadInput("--public-url is the address of the whole server. Leave /approvals off its end.")
    return url


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _token(host: str, *, needed: bool) -> str | None:
    """From the environment only, since a command line is there for every user to read."""
    token, loopback = os.environ.get(TOKEN_VARIABLE, "").strip(), _is_loopback(host)
    if (token or (needed and not loopback)) and len(token) < MIN_TOKEN_CHARACTERS:
        why = "" if loopback else f"{host} is not a loopback address. "
        raise BadInput(f"{why}Set {TOKEN_VARIABLE} to a secret of {MIN_TOKEN_CHARACTERS} or more characters.")
    return token or None
