"""`spanseal watch`."""

import gc
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import click

from spanseal.audit.addresses import web_address
from spanseal.audit.text import counted
from spanseal.audit.verifying.trust import Trust, Untrusted
from spanseal.cli.options import FILE, key_options, location_options, signer_option, single_option, trust_of, writing
from spanseal.cli.output import say, say_lines
from spanseal.cli.peers import tsa_option, witnesses_option
from spanseal.errors import BadInput, LedgerUnavailable
from spanseal.evidence.canonical import label
from spanseal.evidence.signing import PublicKey, Signer
from spanseal.evidence.times import duration
from spanseal.evidence.witnesses import WitnessPolicy
from spanseal.ledger.keyring import public_keys_in
from spanseal.ledger.location import Location
from spanseal.watch.lines import JsonLines
from spanseal.watch.messages import Messages
from spanseal.watch.notices import Channel, Notifier
from spanseal.watch.otlp import OtlpLogs
from spanseal.watch.sink import Alarm, Sink, Undelivered
from spanseal.watch.state import open_state
from spanseal.watch.watcher import Pace, Watcher
from spanseal.watch.webhook import SECRET_VARIABLE, Webhook
from spanseal.watch.witnesses import Witnesses

_tell = partial(say, error=True)


def _interval(text: str) -> float | None:
    try:
        return None if text == "never" else duration(text).total_seconds()
    except ValueError:
        raise click.BadParameter("use an interval such as 30m, 6h or 1d, or never.") from None


@click.command()
@click.option("--state", "state_file", type=FILE, help="Keep the place here. Without it, begin at the first event.")
@click.option("--once", is_flag=True, help="Stop at the head of the log.")
@click.option(
    "--reread",
    type=_interval,
    default="1h",
    show_default=True,
    metavar="INTERVAL",
    help="Verify the whole ledger at the start and this often, or never.",
)
@click.option(
    "--archive", "archives", type=FILE, multiple=True, help="Feed sinks that are behind from this archive. Repeatable."
)
@click.option("--json", "as_json", is_flag=True, help="Print each event as a line of JSON.")
@click.option("--otlp", metavar="URL", help="Send each event here as a log record, over OTLP/HTTP.")
@click.option(
    "--notify",
    metavar="URL",
    multiple=True,
    envvar="SPANSEAL_NOTIFY",
    show_envvar=True,
    help="Tell people of approvals, halts and alarms, at this Apprise address. Repeat it for more.",
)
@click.option(
    "--webhook", metavar="URL", multiple=True, help=f"Post the same here, signed with {SECRET_VARIABLE}. Repeatable."
)
@click.option("--public-url", metavar="URL", help="Where people reach `spanseal serve`, for links in notifications.")
@single_option("--workspace", type=label, metavar="ID", help="Notify only of this workspace's calls and halts.")
@witnesses_option
@tsa_option
@click.option(
    "--witness-every",
    type=_interval,
    default="1m",
    show_default=True,
    metavar="INTERVAL",
    help="Ask the witnesses and the time-stamp server at most this often.",
)
@signer_option
@location_options
@key_options
@click.option("--any-signer", is_flag=True, help="Accept whoever signed. This shows consistency only.")
def watch(
    state_file: Path | None,
    once: bool,
    reread: float | None,
    archives: Sequence[Path],
    as_json: bool,
    otlp: str | None,
    notify: Sequence[str],
    webhook: Sequence[str],
    public_url: str | None,
    workspace: str | None,
    witnesses: WitnessPolicy | None,
    tsa: str | None,
    witness_every: float | None,
    signers: Sequence[Signer],
    location: Location,
    key_files: Sequence[Path],
    key_ids: Sequence[str],
    any_signer: bool,
) -> None:
    """Follow the log, verify each new event, and pass it on.

    Exits 1 when the evidence does not hold, and 2 when it could not be checked or, with --once, delivered.
    """
    if any_signer and (key_files or key_ids):
        raise click.UsageError("--any-signer cannot be combined with --key or --key-id.")
    trust = Trust if any_signer else _named_trust(location, key_files, key_ids)

    reader_left = threading.Event()

    def print_lines(lines: list[str]) -> None:
        try:
            say_lines(lines)
        except BrokenPipeError:
            reader_left.set()
            watcher.stop()
            raise Undelivered("Its reader has closed the pipe.") from None

    sinks: list[Sink] = []
    if as_json:
        sinks.append(JsonLines(print_lines))
    if logs := OtlpLogs(web_address(otlp), _tell) if otlp else None:
        sinks.append(logs)
    channels: list[Channel] = [*map(Messages, notify), *(Webhook(web_address(url)) for url in webhook)]
    if (public_url or workspace) and not channels:
        raise click.UsageError("--public-url and --workspace apply only to --notify and --webhook.")
    for channel in {channel.name: channel for channel in channels}.values():
        sinks.append(Notifier(channel, location, trust, workspace=workspace, public_url=_base_of_links(public_url)))
    to_write = partial(writing, location, signers)
    if witnesses or tsa:
        if witness_every is None:
            raise click.UsageError("To ask nobody, leave out --witnesses and --tsa.")
        interval = 0 if once else witness_every
        sinks.append(Witnesses(location, to_write, witnesses, tsa, interval=interval, tell=_tell))
    with closing(location.database(writable=False)) as database:
        name = database.name
    with open_state(state_file) as file:
        if not file.state.place.size:  # Later, a ledger or a key that is gone is an alarm, which the sinks must get.
            with location.read():
                trust()
        if (witnesses or tsa) and _can_read(location):
            with to_write():  # A missing key is said now, and not retried for ever.
                pass
        pace = Pace(reread=reread)
        watcher = Watcher(location, trust, sinks, file, pace=pace, once=once, tell=_tell, archives=archives)
        with _on_signals(watcher.stop), _collecting_rarely():
            _tell(f"Following {name} from event {watcher.place.size + 1:,}.")
            alarm = watcher.run()
    sys.exit(_conclude(watcher, alarm, had_to_deliver=once or reader_left.is_set(), lost=logs.lost if logs else 0))


def _can_read(location: Location) -> bool:
    with suppress(LedgerUnavailable), location.read():
        return True
    return False


def _base_of_links(public_url: str | None) -> str | None:
    url = web_address(public_url) if public_url else None
    if url and (url.userinfo or url.query or url.fragment):
        raise click.UsageError("--public-url is sent to everyone who is notified. Give it no login, ? or #.")
    return str(url).rstrip("/") if url else None


def _named_trust(location: Location, key_files: Sequence[Path], key_ids: Sequence[str]) -> Callable[[], Trust]:
    """The keys folder is read each time, to follow a rotation. Keys are kept, since a deployment may replace it."""
    if key_files or key_ids:
        named = trust_of(location, key_files, key_ids)
        return lambda: named
    seen: dict[str, PublicKey] = {}

    def trust() -> Trust:
        try:
            seen.update({key.key_id: key for key in public_keys_in(location.keys)})
        except (BadInput, OSError):
            if not seen:
                raise
        if not seen:
            where = f": {location.keys} holds no public key" if location.keys else ""
            raise BadInput(f"No signer is trusted{where}. Name one with --keys, --key or --key-id.")
        return Trust(seen.copy().values())

    return trust


@contextmanager
def _on_signals(stop: Callable[[], None]) -> Iterator[None]:
    before = {number: signal.signal(number, lambda *_: stop()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """A batch is many objects and no cycles. At Python's default, looking for cycles takes a tenth of the time."""
    before = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def _conclude(watcher: Watcher, alarm: Alarm | None, had_to_deliver: bool, lost: int) -> int:
    behind = [feed for feed in watcher.feeds if not feed.is_level]
    for feed in behind:
        due = counted(max(watcher.place.size - feed.place.size, 0), "event")
        _tell(f"Still due to the sink {feed.sink.name}: {due} and {counted(len(feed.alarms), 'alarm')}.")
    if lost:
        _tell(f"The receiver of --otlp refused {counted(lost, 'record')}.")
    if alarm is None:
        _tell(f"Verified up to event {watcher.place.size:,}.", colour="green")
        return 2 if had_to_deliver and (behind or lost or not watcher.finished) else 0
    if alarm.result != "failed":
        _tell("Error: the ledger is no longer watched. Mend the cause above, and start again.")
        return 2
    _tell("FAILED: the evidence does not hold.", colour="red", bold=True)
    if not isinstance(watcher.cause, Untrusted):  # That one has its own advice.
        _tell("Keep a copy of the ledger and of the state file. `spanseal verify` shows how far any damage goes.")
    return 1
