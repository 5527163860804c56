"""Finds the client behind a credential, and serves its messages within what it may say and use."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from msgspec.structs import replace

from spanseal.embedded import Embedded
from spanseal.errors import Busy, NotAccepted, SpansealError
from spanseal.evidence.refusals import Refusal
from spanseal.gate.admit import Caller
from spanseal.gate.gate import Gate
from spanseal.ledger.state import abandoned, clients
from spanseal.ledger.state.clients import Grant
from spanseal.ledger.transaction import Transaction
from spanseal.policy.patterns import Patterns
from spanseal.protocol import messages as m
from spanseal.protocol import wire
from spanseal.service.bounds import ABOUT_A_DECISION, Bounds

# For each client, at each gate.
MAX_REQUESTS = 512
MAX_BYTES = 2 * wire.MAX_BODY_BYTES
MAX_WAITS = 2000
MAX_OPEN_RUNS = 20_000
MAX_QUEUED_RECORDS = 1000  # Then its next ones wait. The writer's queue, which all share, takes four times that.
MAX_EXPORTS = 2  # The rest wait, since all share the threads that these run on.
# How long a revoked client can go on sending records. Everything else checks its credential in the ledger.
TRUSTED_SECONDS = 5

log = logging.getLogger("spanseal")


class Known:
    """One client."""

    def __init__(self, gate: Gate, grant: Grant, stopping: asyncio.Event) -> None:
        self.gate = gate
        self.name = grant.name
        self._bounds = Bounds(grant)
        self._stopping = stopping
        self._requests = self._bytes = self._waits = self._records = 0
        self._taking = asyncio.Lock()
        self._exporting = asyncio.Semaphore(MAX_EXPORTS)
        self._open_runs: set[str] = set()
        self._counted_at = 0.0

    @contextmanager
    def room_for(self, size: int) -> Iterator[None]:
        if self._requests - self._waits >= MAX_REQUESTS or self._bytes + size > MAX_BYTES:
            raise Busy(f"This client has {MAX_REQUESTS} requests or {MAX_BYTES:,} bytes under way at the gate.")
        self._requests, self._bytes = self._requests + 1, self._bytes + size
        try:
            yield
        finally:
            self._requests, self._bytes = self._requests - 1, self._bytes - size

    async def take(self, documents: list[Any]) -> None:
        """A record that is refused is dropped, since sending it again could not help."""
        await self.gate.room()
        if not documents:
            return
        async with self._taking:
            if self._records + len(documents) > MAX_QUEUED_RECORDS:
                await self.gate.ask(m.Flush())
                self._records = 0
            self._records += len(documents)
            for document in documents:
                try:
                    # A record tells of the past. It is kept without a name that the client may not give.
                    record, _ = self._bounds.apply(wire.convert(document, wire.AnyRecord))
                    if await self._count_run(record):
                        self.gate.tell(record)
                except SpansealError as error:
                    log.warning("A record of the client %s was dropped. %s", self.name, error)

    async def answer(self, request: Any) -> object:
        unproved = None
        if isinstance(request, m.Authorize):
            request, unproved = await self.gate.identified(request)
        session, (request, refusal) = self.gate.session, self._bounds.apply(request)
        if isinstance(request, m.Authorize):
            if len(self._open_runs) >= MAX_OPEN_RUNS and request.run.decision_id not in self._open_runs:
                await self._require_room_for_a_run()
            return await self.gate.authorize(request, unproved or refusal)
        if not isinstance(request, m.Record | m.Flush | m.Screen):
            refusal = await session.writer.read(lambda tx: self._check(tx, request)) or refusal
        if refusal and not isinstance(request, m.Record | m.BeginRun | m.CheckResuming):
            raise refusal.error("The request", getattr(request, "decision_id", None))
        if not await self._count_run(request.run if isinstance(request, m.BeginRun) else request):
            await self._require_room_for_a_run()
        if isinstance(request, m.GetApproval) and request.until:
            return await self._wait(request)
        async with self._exporting if type(request) in (m.GetDecision, m.ExportEvidence) else nullcontext():
            return await self.gate.ask(request)

    def _check(self, tx: Transaction, request: Any) -> Refusal | None:
        session = self.gate.session
        session.require_credential(tx)
        if not isinstance(request, ABOUT_A_DECISION):
            return None
        return self._bounds.check_access(request, session.owns(session.desk.own(tx, request.decision_id)))

    async def _wait(self, request: m.GetApproval) -> object:
        if self._waits >= MAX_WAITS:
            raise Busy(f"This client has {MAX_WAITS:,} calls that wait at the gate.")
        self._waits += 1
        tasks = asyncio.create_task(self.gate.ask(request)), asyncio.create_task(self._stopping.wait())
        try:
            await asyncio.wait(tasks, timeout=wire.LONGEST_WAIT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            return (
                tasks[0].result()
                if tasks[0].done()
                else await self.gate.ask(m.GetApproval(decision_id=request.decision_id))
            )
        finally:
            self._waits -= 1
            for task in tasks:
                task.cancel()

    async def _count_run(self, record: object) -> bool:
        """False for a run too many."""
        if isinstance(record, m.RunEnded):
            self._open_runs.discard(record.decision_id)
        elif isinstance(record, m.RunBegan):
            with suppress(Busy):
                await self._require_room_for_a_run()
            if len(self._open_runs) >= MAX_OPEN_RUNS:
                return False
            self._open_runs.add(record.decision_id)
        return True

    async def _require_room_for_a_run(self) -> None:
        """Another gate may have seen runs end, so the ledger has the last word."""
        if len(self._open_runs) >= MAX_OPEN_RUNS and time.monotonic() - self._counted_at > 1:
            self._counted_at, counted = time.monotonic(), list(self._open_runs)
            await self.gate.ask(m.Flush())
            self._open_runs -= await self.gate.session.writer.read(lambda tx: abandoned.not_open(tx, counted))
        if len(self._open_runs) >= MAX_OPEN_RUNS:
            raise Busy(f"This client has {MAX_OPEN_RUNS:,} open runs. End some, or replace its credential.")


class Callers:
    def __init__(self, embedded: Embedded, require_scope: bool = True) -> None:
        self.stopping = asyncio.Event()
        self._embedded = embedded
        self._require_scope = require_scope
        # Both by the credential's digest.
        self._grants: dict[str, tuple[str, Grant]] = {}
        self._known: dict[str, Known] = {}
        self._read_at = 0.0
        self._reading = asyncio.Lock()

    async def find(self, credential: str) -> Known:
        """Raises `NotAccepted`. Strangers who come at once share one look at the ledger."""
        digest, came_at = clients.digest(credential), time.monotonic()
        if digest not in self._grants or came_at - self._read_at > TRUSTED_SECONDS:
            async with self._reading:
                if self._read_at < came_at:
                    began, grants = time.monotonic(), await self._embedded.writer.read(clients.in_force)
                    self._grants, self._read_at = {each.sha256: (by, each) for by, each in grants.items()}, began
                    self._known = {key: known for key, known in self._known.items() if key in self._grants}
        if digest not in self._grants:
            raise NotAccepted
        if digest not in self._known:
            granted_by, grant = self._grants[digest]
            caller = Caller(grant.workspace, grant.observe, self._require_scope, True, grant.name, granted_by)
            caller = replace(caller, audiences=Patterns(grant.audiences), subjects=Patterns(grant.subjects))
            self._known[digest] = Known(self._embedded.gate_for(caller), grant, self.stopping)
        return self._known[digest]
