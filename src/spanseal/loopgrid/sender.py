"""Sends the ledger's events to Core: in order within a decision, once, and one at a time where Core needs that."""

import logging
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from spanseal.errors import Denied, Invalid
from spanseal.evidence.events import APPROVED, CREATED, POLICY_EVALUATED, REJECTED, Body, Draft
from spanseal.ledger.location import Location
from spanseal.ledger.records import Records
from spanseal.ledger.state import outbox
from spanseal.ledger.state.outbox import Undelivered
from spanseal.ledger.writer import Writer
from spanseal.loopgrid.api import Api, Client, CoreEvent, CoreRefused, CoreUnavailable, Deadline, WriteFailed
from spanseal.loopgrid.locks import Locks
from spanseal.loopgrid.wire import MAX_KEY_CHARACTERS, Outgoing, as_incident, outgoing, privacy_mode

# How many decisions are written at once to a Core that runs on PostgreSQL.
LANES = 8
HOW_TO_SWITCH = "To change on purpose, run `spanseal sync --core URL --switch`."

T = TypeVar("T")
log = logging.getLogger("spanseal")


class _Created(Struct):
    event: CoreEvent  # The `decision_id` beside it can be one that lost a race, and does not exist.


class _Database(Struct, frozen=True):
    provider: str = ""


class _Signer(Struct):
    key_id: Annotated[str, Meta(pattern=r"\A[!-~]{1,200}\Z")]


class _SystemInfo(Struct):
    signer: _Signer
    database: _Database = _Database()


class Sender:
    """For one process and one workspace. Every method blocks, and threads may share it."""

    def __init__(self, client: Client, location: Location, writer: Writer, *, quiet: bool = False) -> None:
        self.api = Api(client)
        self.locks = Locks(location)
        self.outage: str | None = None  # Why the last write failed, if others would fail too.
        self.failed_at = 0.0
        self.was_rate_limited = False
        self.delivered = 0
        self._writer = writer
        self._quiet = quiet  # The caller reports failures itself.
        self._database = location.database(writable=False)
        self._takes_parallel_writes: bool | None = None
        self._to_remember: outbox.Core | None = None  # Once it has taken an event.

    @contextmanager
    def reading(self) -> Iterator[Records]:
        with self._database.transaction("read"):
            yield Records(self._database)

    def register(self, opening: Draft, deadline: Deadline, host_key: str | None = None) -> str:
        """Sends a first event ahead of the ledger, and returns the id that Core gave its decision."""

        def attempt() -> str:
            with self._turn(None, deadline):
                if host_key and len(host_key) <= MAX_KEY_CHARACTERS and (core_id := self._claim(opening, host_key)):
                    return core_id
                return self._send(opening, opening, None)

        return self._writing(attempt, deadline)

    def deliver(self, decision_id: str, deadline: Callable[[], Deadline]) -> list[Undelivered]:
        """Sends all that is due of one decision, and returns what Core has refused. Each event asks `deadline`."""
        while True:
            with self.reading() as records:
                left = outbox.of_decision(records, decision_id)
            if all(event.refusal is not None for event in left):
                return left
            self._deliver_next(decision_id, deadline())

    def drain(
        self, deadline: Callable[[], Deadline], skip: Callable[[str], bool] = lambda _: False
    ) -> Iterator[tuple[str, CoreUnavailable]]:
        """One pass over the backlog. Yields each decision that Core fails on, and raises if Core is away."""
        after_seq, failed = 0, set()
        while True:
            with self.reading() as records:
                page = outbox.due(records, self.api.workspace_id, after_seq)
            if not page:
                return
            after_seq = page[-1].seq
            for decision_id in dict.fromkeys(event.decision_id for event in page):
                try:
                    if decision_id not in failed and not skip(decision_id):
                        self.deliver(decision_id, deadline)
                except WriteFailed as error:
                    if error.status != 500:
                        self._info()  # Raises if it is Core that is away.
                    failed.add(decision_id)
                    yield decision_id, error

    def switch(self) -> None:
        """Makes this Core the workspace's, in place of any other."""
        core = outbox.Core(self.api.origin, self._info().signer.key_id)
        self._writer.commit_blocking(lambda tx: outbox.remember_core(tx, self.api.workspace_id, core, switch=True))

    def note_outage(self, reason: str) -> None:
        if self.outage is None and not self._quiet:
            log.warning("%s Events wait in the ledger, and no tool runs until Core takes them.", reason)
        self.outage, self.failed_at, self._takes_parallel_writes = reason, time.monotonic(), None

    def close(self) -> None:
        self.api.close()
        self.locks.close()
        self._database.close()

    def _deliver_next(self, decision_id: str, deadline: Deadline) -> None:
        def attempt() -> None:
            with self._turn(decision_id, deadline):
                # Read again inside the turn: whoever had it before may have sent this very event.
                with self.reading() as records:
                    left = outbox.of_decision(records, decision_id)
                if event := next((each for each in left if each.refusal is None), None):
                    self._settle(event, [each for each in left if each.seq < event.seq])

        self._writing(attempt, deadline)

    def _settle(self, event: Undelivered, refused_earlier: list[Undelivered]) -> None:
        try:
            core_id = self._forward(event, refused_earlier)
        except (CoreRefused, Invalid) as error:
            reason = str(error)
            if not self._quiet:
                log.error("Event %d of %s will not reach Core. %s See `spanseal sync`.", *event[:2], reason)
            self._writer.commit_blocking(lambda tx: outbox.mark_refused(tx, event, reason), sync=False)
        else:
            # If this is lost, the event is sent again under the same key, and Core answers with the first.
            self._writer.commit_blocking(lambda tx: outbox.mark_delivered(tx, event, core_id), sync=False)
            self.delivered += 1

    def _forward(self, event: Undelivered, refused_earlier: list[Undelivered]) -> str:
        with self.reading() as records:
            entry = records.find(event.decision_id)
            if entry is None:
                raise Invalid("Its decision is missing from the ledger.")
            core_id, opening = outbox.core_id(records, entry), self._signed(records, entry.seq, event.decision_id)
            if core_id and outbox.came_from_core(records, event):
                return core_id
            body = self._signed(records, event.seq, event.decision_id)
            if body.event_type in (APPROVED, REJECTED) and outbox.has_core_review(records, event.decision_id):
                body = as_incident(body)
            missing = {self._signed(records, each.seq, event.decision_id).event_type for each in refused_earlier}
        # Without a verdict, Core would take any tool event.
        if missing & {CREATED, POLICY_EVALUATED}:
            raise CoreRefused("Core refused the decision's first event or its verdict.")
        return self._send(body, opening, core_id)

    def _signed(self, records: Records, seq: int, decision_id: str) -> Body:
        """Core would put its own signature on whatever was edited into the ledger."""
        event = records.event(seq)
        if event is None or event.body.decision_id != decision_id:
            raise Invalid(f"Event {seq} is missing from the ledger.")
        event.check(self._writer.keyring.public_key(event.key_id))
        return event.body

    def _claim(self, opening: Draft, host_key: str) -> str | None:
        """Creates the decision under the host's own key, which Core may know from before this ledger.

        None if all that Core has under it is the first event of an attempt that never reached a ledger.
        """
        sent = outgoing(opening, self.api.workspace_id)._replace(idempotency_key=host_key)
        stored = self._post(sent, opening, None)
        if stored.payload_commitment == sent.commitment:
            return stored.decision_id
        match stored.payload:
            case {"metadata": {"spanseal_event": _}} if self.api.event_types(stored.decision_id) == [CREATED]:
                return None
        raise Denied(
            f"The idempotency key already made {stored.decision_id} in Core, which this ledger lacks, so its call may "
            f'have run. Look at bridge.client.get_decision("{stored.decision_id}"). To call anew, use another key.',
            stored.decision_id,
        )

    def _post(self, sent: Outgoing, opening: Draft | Body, core_id: str | None) -> CoreEvent:
        api = self.api
        options = {"privacy_mode": privacy_mode(sent.event_type, opening), "idempotency_key": sent.idempotency_key}
        if sent.event_type == CREATED:
            fields = {name: value for name, value in sent.payload.items() if name != "spec_version"}
            stored = api.call(lambda sdk: sdk.record_decision(**fields, **options), _Created, "ingest").event
        else:
            arguments = (core_id, sent.event_type, sent.payload, sent.actor.type, sent.actor.id)
            stored = api.call(lambda sdk: sdk.add_event(*arguments, **options), CoreEvent, "ingest")
        self.outage = None
        if core := self._to_remember:
            self._to_remember = None
            self._writer.post(partial(outbox.remember_core, workspace_id=api.workspace_id, core=core))
        return stored

    def _send(self, event: Draft | Body, opening: Draft | Body, core_id: str | None) -> str:
        api, sent = self.api, outgoing(event, self.api.workspace_id)
        stored = self._post(sent, opening, core_id)
        # Under a key that it has seen, Core returns the old event without comparing the two.
        expected = (core_id or stored.decision_id, sent.event_type, sent.commitment)
        if (stored.decision_id, stored.event_type, stored.payload_commitment) != expected:
            raise CoreRefused(f"{api.name} acknowledged an event that is not the one that was sent.")
        if sent.event_type == POLICY_EVALUATED and stored.payload.get("decision") != sent.payload["decision"]:
            raise CoreRefused(f"{api.name} cannot read the verdict. Take `decision` out of its redaction_fields.")
        return stored.decision_id

    def _turn(self, decision_id: str | None, deadline: Deadline) -> AbstractContextManager[None]:
        """Parallel writes fork the chain of a Core that runs on SQLite, for good."""
        parallel, name = self._takes_parallel_writes, f"write/{self.api.workspace_id}"
        if parallel is None:
            info = self._info()
            self._recognize(outbox.Core(self.api.origin, info.signer.key_id))
            parallel = self._takes_parallel_writes = info.database.provider.lower().startswith("postgres")
        if not parallel:
            return self.locks.held(name, deadline)
        if decision_id is None:
            return nullcontext()
        return self.locks.held(f"{name}/{zlib.crc32(decision_id.encode()) % LANES}", deadline)

    def _info(self) -> _SystemInfo:
        return self.api.call(lambda sdk: sdk.system_info(), _SystemInfo)

    def _recognize(self, core: outbox.Core) -> None:
        """An event is sent once, so what goes to another Core is lost to the right one."""
        with self.reading() as records:
            known = outbox.core_of(records, self.api.workspace_id)
        if known and known.key_id not in (None, core.key_id):
            raise CoreUnavailable(
                f"{self.api.name} signs as {core.key_id}, but the workspace's Core, last at {known.origin}, signs as "
                f"{known.key_id}. {HOW_TO_SWITCH}",
                200,
            )
        self._to_remember = None if known == core else core

    def _writing(self, attempt: Callable[[], T], deadline: Deadline) -> T:
        try:
            return self.api.retrying(attempt, deadline, "ingest")
        except CoreUnavailable as error:
            if error.status == 429:
                self.was_rate_limited = True
            if error.status != 500 and not isinstance(error, CoreRefused):  # Those two can be about one event.
                self.note_outage(str(error))
            raise
