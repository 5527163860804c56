"""The errands that a bridge sends to LoopGrid Core, and the threads that run them."""

import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple, TypeVar

from msgspec import Struct

from spanseal.errors import BadInput, LedgerUnavailable
from spanseal.evidence.canonical import Json
from spanseal.evidence.events import ADJUDICATED, APPROVED, REJECTED, Draft
from spanseal.ledger.location import Location
from spanseal.ledger.state import outbox
from spanseal.ledger.state.outbox import Undelivered
from spanseal.ledger.writer import Writer
from spanseal.loopgrid.api import Client, CoreEvent, CoreRefused, CoreUnavailable, Deadline
from spanseal.loopgrid.courier import Courier
from spanseal.loopgrid.errands import Errand, Pool
from spanseal.loopgrid.sender import Sender

_REVIEWS = (APPROVED, REJECTED, ADJUDICATED)

T = TypeVar("T")
log = logging.getLogger("spanseal")


class _Decision(Struct):
    events: list[CoreEvent]


class _Process(NamedTuple):
    sender: Sender
    pool: Pool
    courier: Courier


class Link:
    """Each errand raises `LedgerUnavailable` when Core cannot be had within the client's time-out.

    One that is not `needed` gives up at once during an outage or a rate limit, and leaves its events to the courier.
    """

    def __init__(self, client: Client, location: Location, writer: Writer) -> None:
        self._client = client
        self._location = location
        self._writer = writer
        self._closed = False
        self._processes: dict[int, _Process] = {}
        self.start()
        api = self._process().sender.api
        writer.post(lambda tx: outbox.remember_core(tx, api.workspace_id, outbox.Core(api.origin)))

    def start(self) -> None:
        """Makes sure that this process delivers. A forked child inherits neither threads nor usable connections."""
        pid = os.getpid()
        if pid not in self._processes and not self._closed:
            sender = Sender(self._client, self._location, self._writer)
            process = _Process(sender, Pool(), Courier(sender))
            if self._processes.setdefault(pid, process) is process:
                process.courier.start()
            else:
                process.pool.close()

    def register(self, opening: Draft, host_key: str | None, *, needed: bool) -> Errand[str]:
        """Sends a decision's first event ahead of the ledger, and gives the id that Core chose."""
        return self._errand(lambda sender, by: sender.register(opening, by, host_key), needed=needed, writes=True)

    def deliver(self, decision_id: str, *, needed: bool) -> Errand[list[Undelivered]]:
        """Sends all that the ledger holds of a decision, and gives the events that Core has refused."""
        return self._errand(lambda *how: self._deliver(decision_id, *how), needed=needed, writes=True)

    def confirm(self, decision_id: str, event_id: str) -> Errand[None]:
        """Succeeds only once Core has acknowledged this event, and so the decision and its verdict."""

        def work(sender: Sender, deadline: Deadline) -> None:
            refused = self._deliver(decision_id, sender, deadline)
            with sender.reading() as records:
                ids = [event.body.event_id for each in refused if (event := records.event(each.seq))]
            if event_id in ids:
                raise CoreRefused(" ".join(dict.fromkeys(each.refusal for each in refused if each.refusal)))

        return self._errand(work, writes=True)

    def fetch_review(self, decision_id: str) -> Errand[CoreEvent | None]:
        """The answer that was given in Core's own queue, if there is one that the ledger has not yet seen."""

        def work(sender: Sender, deadline: Deadline) -> CoreEvent | None:
            with sender.reading() as records:
                entry = records.entry(decision_id)
                core_id = outbox.core_id(records, entry)
                if core_id is None or outbox.has_core_review(records, entry.decision_id):
                    return None
            with suppress(CoreUnavailable):
                if set(sender.api.event_types(core_id)).isdisjoint(_REVIEWS):
                    return None
            events = sender.api.ask(lambda sdk: sdk.get_decision(core_id), _Decision, deadline).events
            reviews = [event for event in events if event.event_type in _REVIEWS and event.decision_id == core_id]
            return reviews[-1] if reviews and reviews[-1].event_type != ADJUDICATED else None

        return self._errand(work)

    def evaluate(self, policy_id: str, action: Json, authority: Json, shape: type[T]) -> Errand[T]:
        def work(sender: Sender, deadline: Deadline) -> T:
            def attempt() -> T:
                return sender.api.call(lambda sdk: sdk.evaluate_policy(policy_id, action, authority), shape, "evaluate")

            return sender.api.retrying(attempt, deadline, "evaluate")

        return self._errand(work)

    def bundle(self, decision_id: str, include_payloads: bool) -> Errand[bytes]:
        def work(sender: Sender, deadline: Deadline) -> bytes:
            refused = self._deliver(decision_id, sender, deadline)
            with sender.reading() as records:
                core_id = outbox.core_id(records, records.entry(decision_id))
            if core_id is None:
                raise CoreRefused(f"{sender.api.name} refused {decision_id}. See `spanseal sync`.")
            if refused:
                log.warning("Core's bundle of %s lacks %d events that it refused.", decision_id, len(refused))
            return sender.api.bundle(core_id, deadline, include_payloads=include_payloads)

        return self._errand(work)

    def alone(self, name: str) -> AbstractContextManager[None]:
        """Keeps out everyone who shares the ledger and asks for the same name."""
        sender = self._process().sender
        return sender.locks.held(name, Deadline.after(2 * sender.api.timeout))

    @property
    def outage(self) -> str | None:
        return self._process().sender.outage

    def close(self) -> None:
        """Call it before the writer is closed."""
        process, was_closed, self._closed = self._processes.get(os.getpid()), self._closed, True
        if process is None or was_closed:
            return
        with suppress(LedgerUnavailable):
            self._writer.flush()
        process.courier.finish()
        process.pool.close()
        with suppress(LedgerUnavailable), process.sender.reading() as records:
            if outbox.due(records, process.sender.api.workspace_id, 0):
                log.warning("Some events have not reached LoopGrid Core. The next start or `spanseal sync` sends them.")
        process.sender.close()

    def _process(self) -> _Process:
        if self._closed:
            raise LedgerUnavailable("The bridge is closed.")
        self.start()
        return self._processes[os.getpid()]

    def _errand(self, work: Callable[[Sender, Deadline], T], *, needed: bool = True, writes: bool = False) -> Errand[T]:
        sender, pool, _ = self._process()
        if not needed and (outage := sender.outage):
            raise CoreUnavailable(outage)
        deadline = Deadline.after(sender.api.timeout, patient=needed)

        def too_late() -> Exception:
            reason = f"{sender.api.name} did not answer within {sender.api.timeout:g} s."
            if writes:
                sender.note_outage(reason)
            return CoreUnavailable(reason)

        return Errand(pool.submit(lambda: work(sender, deadline)), deadline, too_late)

    def _deliver(self, decision_id: str, sender: Sender, deadline: Deadline) -> list[Undelivered]:
        self._writer.read_blocking(lambda _: None)  # Posted events become readable.
        with sender.reading() as records:
            entry = records.entry(decision_id)
        if entry.workspace_id != sender.api.workspace_id:
            raise BadInput(f"{decision_id} belongs to another workspace.")
        return sender.deliver(entry.decision_id, lambda: deadline)
