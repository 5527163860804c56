"""A gate in another process, over HTTP. It implements `protocol.messages.Authority`.

Records wait for the next request and travel with it. They are kept until the gate has acknowledged them.
"""

import asyncio
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from spanseal.client.line import Line, Unreached, Workers
from spanseal.errors import BadInput, LedgerUnavailable, NotAccepted, SpansealError
from spanseal.evidence.texts import searchable
from spanseal.protocol import messages as m
from spanseal.protocol import wire

MAX_QUEUED_RECORDS = 4096
SEND_DELAY_SECONDS = 0.25  # How long a record waits for a request to take it along.
RETRY_SECONDS = 5  # How long a caller waits for a gate that is away, as during a restart.
_MAX_MESSAGE_BYTES = wire.MAX_BODY_BYTES // 2  # A request and its records get half of a body each.
_NOT_REPEATABLE = (m.StartDecision, m.RecordPolicy, m.RecordOutcome, m.BeginRun)
_KEPT = "The result is kept, and is sent if the gate is back before the bridge closes."

A = TypeVar("A")

log = logging.getLogger("spanseal")


@dataclass(slots=True, eq=False)
class _Told:
    record: m.Record
    text: bytes
    about: set[str] | None  # The decisions that it bears on. None for all.
    at: float = field(default_factory=time.monotonic)
    carriers: int = 0  # The requests under way that have it.


class _Process:
    """A forked child inherits neither connections, threads nor the duty to send its parent's records."""

    def __init__(self, line: Line) -> None:
        self.line = line
        self.workers = Workers()
        self.told: deque[_Told] = deque()  # A finalizer can add to it in the middle of anything.
        self.unacknowledged: dict[_Told, None] = {}
        self.lock = threading.Lock()


class RemoteGate:
    def __init__(self, url: str, credential: str, timeout_seconds: float) -> None:
        """Raises `LedgerUnavailable` unless the gate is there and accepts the credential."""
        self._line = Line(url, credential, timeout_seconds)
        self._credential = credential.encode()
        self._processes: dict[int, _Process] = {}
        self._closing = threading.Event()
        self._outage: str | None = None
        self.outline: m.Outline
        try:
            self._call(m.Flush())
        except BaseException:
            self._closing.set()
            raise

    @property
    def closed(self) -> bool:
        return self._closing.is_set()

    async def ask(self, request: m.Request[A]) -> A:
        if self.closed and not isinstance(request, m.CheckHealth):
            raise LedgerUnavailable("The bridge is closed.")
        here, until = self._here(), request.until if isinstance(request, m.GetApproval) else None
        call = self._health if isinstance(request, m.CheckHealth) else self._call
        while True:
            answer = await asyncio.wrap_future(here.workers.submit(call, request, time.monotonic(), alone=bool(until)))
            if not until or not (answer.halted if until == "not_halted" else answer.status == "waiting"):
                return cast(A, answer)

    def tell(self, record: m.Record) -> None:
        if self.closed:
            return
        try:
            self._here().told.append(_Told(record, _encoded(record), _about(record)))
        except SpansealError as error:
            log.error("A record was not sent to the gate. %s", error)

    async def room(self) -> None:
        while self._is_full():  # noqa: ASYNC110 - callers come from any number of event loops
            await asyncio.sleep(SEND_DELAY_SECONDS / 5)

    def room_blocking(self) -> None:
        while self._is_full() and not threading.current_thread().name.startswith("spanseal-"):
            time.sleep(SEND_DELAY_SECONDS / 5)

    def flush(self) -> None:
        self._call(m.Flush(sync=True))

    def close(self) -> None:
        if self.closed:
            return
        self._closing.set()
        if here := self._processes.get(os.getpid()):
            try:
                if here.told or here.unacknowledged:
                    self.flush()
            except SpansealError as error:
                log.error("%d records were lost at closing. %s", len(here.unacknowledged), error)
            here.workers.close()
            here.line.close()

    # The credential is all that this process holds of the gate.

    def are_named_by(self, tool: str, arguments: Mapping[str, Any]) -> bool:
        return False

    def are_shown_by(self, value: object, encoded: bytes | None) -> bool:
        return self._credential in searchable(value, encoded)

    def _here(self) -> _Process:
        if (pid := os.getpid()) not in self._processes:
            here = _Process(self._line.anew())
            if self._processes.setdefault(pid, here) is here:
                threading.Thread(target=self._send_when_due, args=[here], name="spanseal-records", daemon=True).start()
        return self._processes[pid]

    def _is_full(self) -> bool:
        here = self._here()
        is_full = len(here.told) + len(here.unacknowledged) >= MAX_QUEUED_RECORDS
        if self.closed or (is_full and self._outage):
            raise LedgerUnavailable("The bridge is closed." if self.closed else self._outage)
        return is_full

    def _send_when_due(self, here: _Process) -> None:
        while not self._closing.wait(SEND_DELAY_SECONDS / 2):
            with here.lock:
                oldest = next(
                    (each for each in here.unacknowledged if not each.carriers), here.told[0] if here.told else None
                )
            if oldest and time.monotonic() - oldest.at > SEND_DELAY_SECONDS / 2:
                with suppress(SpansealError):
                    self._call(m.Flush())

    def _health(self, request: m.CheckHealth, began: float) -> m.Health:
        here = self._here()
        try:
            if self.closed:
                raise LedgerUnavailable("The bridge is closed.")
            health: m.Health = self._exchange(here, request, wire.dump(request), began + request.timeout + 0.5)
        except SpansealError as error:
            health = m.Health(False, (str(error),), (), 0)
        return m.Health(health.ok, health.problems, health.warnings, len(here.told) + len(here.unacknowledged))

    def _call(self, request: m.Request[Any], began: float | None = None) -> Any:
        here, text, began = self._here(), _encoded(request), began or time.monotonic()
        waits = isinstance(request, m.GetApproval) and request.until
        gives_up_at, pause = began + here.line.timeout_seconds + (wire.LONGEST_WAIT_SECONDS if waits else 0), 0.02
        tries_until = None
        while True:
            try:
                return self._exchange(here, request, text, gives_up_at)
            except LedgerUnavailable as error:
                tries_until = tries_until or (
                    gives_up_at if waits else min(time.monotonic() + RETRY_SECONDS, gives_up_at)
                )
                may_repeat = isinstance(error, Unreached) and not (
                    error.was_sent and isinstance(request, _NOT_REPEATABLE)
                )
                if may_repeat and time.monotonic() + pause < tries_until:
                    time.sleep(pause)
                    pause = min(2 * pause, 0.5)
                    if waits:  # A proxy may cut off every long request. A short one shows whether the gate is there.
                        request = replace(request, until=None)
                        text = _encoded(request)
                    continue
                if self._outage is None:
                    log.error("%s", error)
                self._outage = str(error)
                if isinstance(request, m.Finish | m.Screen) and not isinstance(error, NotAccepted):
                    kept = request.given_up if isinstance(request, m.Screen) else request
                    here.told.append(_Told(kept, _encoded(kept), None))
                    raise LedgerUnavailable(f"{error} {_KEPT}") from None
                raise LedgerUnavailable(str(error)) from None

    def _exchange(self, here: _Process, request: m.Request[Any], text: bytes, gives_up_at: float) -> Any:
        while True:
            records, are_all = _take(here, request)
            sent, sent_text = (request, text) if are_all else (m.Flush(), b"{}")
            body = b'{"request":%s,"records":[%s]}' % (sent_text, b",".join(each.text for each in records))
            status, are_taken = 0, False
            try:
                status, reply = here.line.post(wire.path_of(type(sent)), body, gives_up_at)
                document = wire.parse(reply)
                if status == 200:
                    self.outline, self._outage = wire.convert(document["outline"], m.Outline), None
                    answer = wire.convert(document["answer"], wire.answer_type(type(sent)))
                else:
                    failure = wire.convert(document, wire.Failure)
                are_taken = status in (200, 400, 403, 409, 422)
            except (BadInput, KeyError, TypeError):
                # A proxy may have refused a record's size or text, and would refuse each request that carries it.
                for each in records if status in (400, 403, 413) else ():
                    each.text = _encoded(_stripped(each.record))
                raise LedgerUnavailable(
                    f"{here.line.name} answered with the status {status}, and not as a gate does."
                ) from None
            finally:
                with here.lock:
                    for each in records:
                        each.carriers -= 1
                        if are_taken:
                            here.unacknowledged.pop(each, None)
            if status != 200:
                raise failure.raised()
            if are_all:
                return answer


def _take(here: _Process, request: m.Request[Any]) -> tuple[list[_Told], bool]:
    """The records that must be written before the request is answered, and whether they all fit in one body.

    Those that another request has with it could be overtaken, so the ones that this depends on are sent again.
    """
    if isinstance(request, m.CheckHealth):
        return [], True
    with here.lock:
        while here.told:
            here.unacknowledged[here.told.popleft()] = None
        needed, about = list[_Told](), _about(request) or set()
        wants_all = isinstance(request, m.Flush) and request.sync
        for each in reversed(here.unacknowledged):
            if wants_all or not each.carriers or each.about is None or not each.about.isdisjoint(about):
                needed.append(each)
                about |= each.about or set()
        taken, size = list[_Told](), 0
        for each in reversed(needed):
            if len(taken) == wire.MAX_RECORDS or (size := size + len(each.text) + 1) > _MAX_MESSAGE_BYTES:
                break
            each.carriers += 1
            taken.append(each)
    return taken, len(taken) == len(needed)


def _about(message: Any) -> set[str] | None:
    if isinstance(message, m.Finish):
        return None
    holders = (message, getattr(message, "run", None))
    named = (getattr(holder, name, None) for holder in holders for name in ("decision_id", "parent_decision_id"))
    return {each for each in named if isinstance(each, str)}


def _encoded(message: m.Request[Any]) -> bytes:
    if len(text := wire.dump(message)) < _MAX_MESSAGE_BYTES - 100:
        return text
    if len(text := wire.dump(_stripped(message))) < _MAX_MESSAGE_BYTES - 100:
        return text
    raise BadInput(f"The request is larger than the {_MAX_MESSAGE_BYTES:,} bytes that can be sent to the gate.")


def _stripped(message: m.Request[Any]) -> m.Request[Any]:
    """Without its values, in a way that can only make a ruling stricter."""
    match message:
        case m.Finish():
            return replace(message, arguments=None, readings=(), too_large=True)
        case m.Screen():
            return m.Screen(finish=message.given_up)
        case m.Authorize():
            flaw = f"The arguments take more than the {_MAX_MESSAGE_BYTES:,} bytes that can be sent to the gate."
            return replace(message, arguments=None, as_given=None, flaw=flaw)
        case m.RanUngoverned():
            return replace(message, arguments=None)
        case m.UserSaid():
            return replace(message, text="")
        case m.Offered():
            return replace(message, tools=())
    return message
