"""One thread that commits everyone's jobs together, off the event loop."""

import asyncio
import atexit
import concurrent.futures
import logging
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import Struct

from spanseal.errors import BadInput, Denied, Invalid, LedgerUnavailable, NotAccepted, SpansealError
from spanseal.evidence.checkpoints import Head
from spanseal.evidence.lifecycle import Impossible
from spanseal.evidence.merkle import leaf_hash
from spanseal.ledger.database import Interrupted, Mode, Unstorable, is_busy_here
from spanseal.ledger.database import Query as Query
from spanseal.ledger.keyring import MissingKey
from spanseal.ledger.transaction import Transaction, Written

MAX_QUEUED_JOBS = 4096
MAX_BATCH_JOBS = 512
# How long a posted job waits for company, and an unsynced commit for its sync.
POST_DELAY_SECONDS = 0.05
SYNC_DELAY_SECONDS = 0.5
# How long callers wait for a lost connection to come back, before they are told.
RECONNECT_SECONDS = 5.0
MAX_KEY_RETRY_SECONDS = 30
_FULL_QUEUE_POLL_SECONDS = 0.005
_REFUSALS = (BadInput, Denied, Impossible, NotAccepted)
_SYNC, _ONLY_READS = attrgetter("sync"), attrgetter("only_reads")
_KEPT = "The result is kept, and is written if the ledger is back before the bridge closes."
_KEPT_FOR_KEY = "The result is kept, and is written if the key signs again before the bridge closes."

T = TypeVar("T")
# A job may run more than once, since a batch is redone without a job that failed. So it changes nothing but
# the transaction.
Job = Callable[[Transaction], T]
# Told of each attempt to commit: the events that went in, the seconds that it took, and the type of any error.
# It runs on the writer's thread, so it must neither block nor raise.
OnCommit = Callable[[list[Written], float, str | None], None]
# Gives the queries that a job begins with. A server answers them as it grants the lock, which saves round trips.
Ahead = Callable[[], Iterable[Query]]
_Outcome = tuple[Any, list[Written]]  # A job's value, and its events.

log = logging.getLogger("spanseal")


class Committed(NamedTuple, Generic[T]):
    value: T
    head: Head


class _Receipt(Struct, frozen=True):
    """How to find out whether a commit landed: by its last event, or else by the database's own id for it."""

    event: tuple[int, bytes] | None
    transaction_id: int | None


class _Queued(Struct, eq=False):
    job: Job[Any]
    sync: bool = False
    waiter: asyncio.Future[Any] | concurrent.futures.Future[Any] | None = None
    ahead: Ahead = tuple
    keep: bool = False  # It is still to be written after its waiter was told of a failure.
    # The last commit that it went into, and its value and events there.
    attempt: tuple[_Receipt, _Outcome] | None = None
    result: Committed[Any] | Exception | None = None
    meanwhile: Job[Any] | None = None
    only_reads: bool = False


class Writer:
    """A committed job fails when the ledger does. A posted or settled one is kept until the ledger is back.

    No job is written twice, and a connection that is lost for a moment fails none.
    """

    def __init__(self, transaction: Transaction) -> None:
        self.name = transaction.database.name
        self.secret = transaction.secret
        self.keyring = transaction.keyring
        self.now = transaction.database.now
        self.alerts = transaction.database.alerts
        self.on_commit: OnCommit = lambda *_: None  # Set it before the first job.
        self._transaction = transaction
        self._closed = False
        self._threads: dict[int, _Worker] = {}
        weakref.finalize(self, _stop, self._threads).atexit = False

    async def commit(self, job: Job[T], *, sync: bool = True, ahead: Ahead = tuple) -> Committed[T]:
        """Runs `job` in a transaction. With `sync`, the commit and the returned head are on disk."""
        await self.room()
        return await self.submit(job, sync=sync, ahead=ahead)

    async def read(self, job: Job[T], *, ahead: Ahead = tuple) -> T:
        """Runs a `job` that fails if it writes. It sees what all the jobs before it have written.

        It takes no lock, unless it shares a transaction with jobs that do.
        """
        await self.room()
        waiter: asyncio.Future[Committed[T]] = asyncio.get_running_loop().create_future()
        self._enqueue(_Queued(job, waiter=waiter, ahead=ahead, only_reads=True))
        return (await waiter).value

    def read_blocking(self, job: Job[T]) -> T:
        self.room_blocking()
        waiter: concurrent.futures.Future[Committed[T]] = concurrent.futures.Future()
        self._enqueue(_Queued(job, waiter=waiter, only_reads=True))
        return waiter.result().value

    def submit(self, job: Job[T], *, sync: bool, ahead: Ahead = tuple) -> asyncio.Future[Committed[T]]:
        """Queues `job` at once, for work that was let in earlier. Cancelling the future does not recall it."""
        waiter: asyncio.Future[Committed[T]] = asyncio.get_running_loop().create_future()
        self._enqueue(_Queued(job, sync, waiter, ahead))
        return waiter

    async def settle(self, job: Job[Any], meanwhile: Job[Any] | None = None, ahead: Ahead = tuple) -> None:
        """Records what has already happened. If this raises because the ledger is away, the job is still kept.

        So it is while the retired key of its decision does not sign. Then `meanwhile` is committed in its place.
        """
        waiter: asyncio.Future[Committed[Any]] = asyncio.get_running_loop().create_future()
        self._enqueue(_Queued(job, waiter=waiter, ahead=ahead, keep=True, meanwhile=meanwhile))
        await waiter

    def commit_blocking(self, job: Job[T], *, sync: bool = True) -> Committed[T]:
        self.room_blocking()
        return self.submit_from_thread(job, sync=sync).result()

    def submit_from_thread(self, job: Job[T], *, sync: bool = True) -> concurrent.futures.Future[Committed[T]]:
        """Queues `job` at once, for a thread that decides itself how long to wait."""
        waiter: concurrent.futures.Future[Committed[T]] = concurrent.futures.Future()
        self._enqueue(_Queued(job, sync, waiter))
        return waiter

    def post(self, job: Job[Any], ahead: Ahead = tuple, meanwhile: Job[Any] | None = None) -> None:
        """Queues a job that nobody waits for. It never blocks, so callers ask for `room` before they act."""
        with suppress(LedgerUnavailable):  # Closed: a stream that outlived its bridge has nowhere to report.
            self._worker().jobs.append(_Queued(job, ahead=ahead, meanwhile=meanwhile))

    async def room(self) -> None:
        while self._is_full():  # noqa: ASYNC110 - callers come from any number of event loops
            await asyncio.sleep(_FULL_QUEUE_POLL_SECONDS)

    def room_blocking(self) -> None:
        # The garbage collector can end a span on the writer's own thread.
        while self._is_full() and threading.current_thread() is not self._worker():
            time.sleep(_FULL_QUEUE_POLL_SECONDS)

    def flush(self) -> Head:
        """Waits until everything queued so far is on disk."""
        return self.commit_blocking(lambda _: None).head

    @property
    def queued(self) -> int:
        worker = self._threads.get(os.getpid())
        return len(worker.jobs) if worker else 0

    @property
    def closed(self) -> bool:
        return self._closed

    def close(self) -> None:
        """Writes what is queued. Any thread or finalizer may call it: where waiting could deadlock, it does not."""
        self._closed = True
        if not (worker := _stop(self._threads)):
            self._transaction.database.close()
        elif not isinstance(threading.current_thread(), _Worker) and not is_busy_here():
            worker.wait()

    def _is_full(self) -> bool:
        worker = self._worker()
        full = len(worker.jobs) >= MAX_QUEUED_JOBS
        if full and worker.outage:
            raise LedgerUnavailable(worker.outage)
        return full

    def _enqueue(self, queued: _Queued) -> None:
        worker = self._worker()
        worker.jobs.append(queued)
        worker.bell.put(None)
        if worker.stopping:  # It may have taken its last look at the queue.
            _answer([queued], LedgerUnavailable("The bridge is closed."))

    def _worker(self) -> "_Worker":
        """This process's own: a forked child inherits neither the thread nor the duty to write its queue."""
        if self._closed:
            raise LedgerUnavailable("The bridge is closed.")
        pid = os.getpid()
        if pid not in self._threads:
            worker = _Worker(self._transaction, self.on_commit)
            if self._threads.setdefault(pid, worker) is worker:
                worker.start()
                if self.closed:  # Meanwhile, by a thread that found no worker to stop.
                    worker.stop()
        return self._threads[pid]


class _Worker(threading.Thread):
    def __init__(self, transaction: Transaction, on_commit: OnCommit) -> None:
        super().__init__(name="spanseal-writer", daemon=True)
        # Both are safe to use from a finalizer, which can run in the middle of anything.
        self.jobs: deque[_Queued] = deque()
        self.bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.outage: str | None = None
        self.stopping = False
        self._transaction = transaction
        self._on_commit = on_commit
        self._unsynced_since: float | None = None
        self._failing_since: float | None = None
        self._unsigned: list[_Queued] = []  # The jobs that wait for a retired key.
        self._retry_at: float | None = None
        self._retry_seconds = 0.0
        self._began = threading.Event()

    def start(self) -> None:
        try:
            super().start()
        finally:
            self._began.set()

    def stop(self) -> None:
        self.stopping = True
        self.bell.put(None)

    def wait(self) -> None:
        if self._began.wait(RECONNECT_SECONDS) and self.is_alive():
            self.join()

    def run(self) -> None:
        self._transaction.forget()
        while not self.stopping:
            with suppress(queue.Empty):
                self.bell.get(timeout=SYNC_DELAY_SECONDS if self.outage else POST_DELAY_SECONDS)
                while not self.bell.empty():
                    self.bell.get()
            self._retry_keys()
            self._drain()
        self._retry_at = 0
        self._retry_keys()
        self._drain()
        while self.jobs and self._failing_since is not None and not self.outage:
            time.sleep(POST_DELAY_SECONDS)
            self._drain()
        if lost := len(self.jobs) + len(self._unsigned):
            cause = self.outage or " ".join(self._transaction.key_faults.values()) or "They came too late."
            _log_error("%d records were lost at closing. %s", lost, cause)
        self.jobs.clear()
        self._transaction.close()

    def _drain(self) -> None:
        while self.jobs or self._sync_is_due():
            batch = [self.jobs.popleft() for _ in range(min(len(self.jobs), MAX_BATCH_JOBS))]
            began = time.perf_counter()
            try:
                self._commit(batch, began)
            except BaseException as error:  # A host's signer can raise anything, and the thread must live.
                self._on_commit([], time.perf_counter() - began, type(error).__name__)
                self._fail(batch, error)
                return
            self.outage = self._failing_since = None
            # Posted jobs that arrived meanwhile can wait for company, unless they are piling up.
            if len(batch) < MAX_BATCH_JOBS and not self.stopping:
                return

    def _sync_is_due(self) -> bool:
        since = self._unsynced_since
        return since is not None and (self.stopping or time.monotonic() - since >= SYNC_DELAY_SECONDS)

    def _mode(self, batch: list[_Queued]) -> Mode:
        if self._sync_is_due() or any(map(_SYNC, batch)):
            return "synced"
        if all(map(_ONLY_READS, batch)):
            return "read"
        return "synced" if self._transaction.database.syncs_every_commit else "write"

    def _run(self, queued: _Queued) -> _Outcome:
        tx = self._transaction
        tx.database.only_reads = queued.only_reads
        try:
            outcome, tx.written = (queued.job(tx), tx.written), []
        finally:
            tx.database.only_reads = False
        return outcome

    def _commit(self, batch: list[_Queued], began: float) -> None:
        tx, mode, one_by_one = self._transaction, self._mode(batch), False
        while True:
            running = None
            try:
                with tx.open(mode, (query for queued in batch for query in queued.ahead())):
                    # A commit can land although its reply is lost. Its jobs must then not run again.
                    tried = {q: q.attempt for q in batch if q.attempt}
                    landed = self._landed(tried) if tried else {}
                    values, before = {}, tx.last_event
                    for running in tuple(batch):
                        writes = tx.database.writes
                        try:
                            if running not in landed:
                                values[running] = self._run(running)
                        except _REFUSALS as refusal:
                            if tx.database.writes != writes:
                                raise
                            # There is nothing to undo, so one client's bad records make nobody's jobs run again.
                            batch.remove(running)
                            _answer([running], refusal)
                        if one_by_one:
                            tx.database.send()
                    running, last = None, tx.last_event
                    event = (last.seq, last.chain_hash) if last and last is not before else None
                    receipt = _Receipt(event, tx.database.transaction_id)
                    for queued, value in values.items():
                        queued.attempt = None if queued.only_reads else (receipt, value)
                break
            except Exception as error:
                if isinstance(error, Unstorable) and not one_by_one:  # It can be any earlier job's write, sent late.
                    one_by_one = True
                    continue
                if isinstance(error, Unstorable) and running is None and batch:
                    # It went with the reads ahead or the last writes. Only a job that is alone shows whose it is.
                    if len(batch) > 1:
                        while batch:
                            self._commit(batch[:1], began)
                            del batch[0]
                        return
                    running = batch[0]
                if running is None or (
                    isinstance(error, LedgerUnavailable) and not isinstance(error, MissingKey | NotAccepted)
                ):
                    raise
                at = batch.index(running)
                batch[at : at + 1] = self._set_aside(running, _as_ours(error))
        events: list[Written] = []
        for queued, (value, written) in (landed | values).items():
            if queued.waiter:
                queued.result = queued.result or Committed(value, tx.head)
            events += written
        if mode != "read":
            self._unsynced_since = None if mode == "synced" else self._unsynced_since or time.monotonic()
            self._on_commit(events, time.perf_counter() - began, None)
        _answer([queued for queued in batch if queued.waiter])

    def _set_aside(self, failed: _Queued, error: SpansealError) -> list[_Queued]:
        """Returns what takes the job's place in its batch."""
        if (
            isinstance(error, MissingKey)
            and (failed.keep or not failed.waiter)
            and len(self._unsigned) < MAX_QUEUED_JOBS
        ):
            if not self._unsigned and not self._retry_seconds:
                _log_error("Records wait for a retired key. %s", error)
            self._unsigned.append(_Queued(failed.job))
            error = LedgerUnavailable(f"{error} {_KEPT_FOR_KEY}")
            if failed.meanwhile:  # Its caller is told once that is in the ledger.
                return [_Queued(failed.meanwhile, waiter=failed.waiter, keep=True, result=error)]
        _answer([failed], error)
        return []

    def _retry_keys(self) -> None:
        """What waits for a retired key goes first, so that its decision's events keep their order."""
        if not self._transaction.key_faults:
            self._retry_at, self._retry_seconds = None, 0
        elif self._retry_at is None:  # A signer that hangs holds up every call, so it is tried ever less often.
            self._retry_seconds = min(2 * self._retry_seconds or SYNC_DELAY_SECONDS, MAX_KEY_RETRY_SECONDS)
            self._retry_at = time.monotonic() + self._retry_seconds
        elif time.monotonic() >= self._retry_at:
            self._transaction.key_faults.clear()
            self.jobs.extendleft(reversed(self._unsigned))
            self._unsigned, self._retry_at = [], None

    def _landed(self, tried: dict[_Queued, tuple[_Receipt, _Outcome]]) -> dict[_Queued, _Outcome]:
        stored = set(filter(self._has_landed, {receipt for receipt, _ in tried.values()}))
        return {queued: outcome for queued, (receipt, outcome) in tried.items() if receipt in stored}

    def _has_landed(self, receipt: _Receipt) -> bool:
        tx = self._transaction
        if receipt.event:
            seq, chain_hash = receipt.event  # By its leaf, which outlasts an archive.
            return seq <= tx.head.size and tx.records.subtree(0, seq) == leaf_hash(chain_hash)
        return receipt.transaction_id is not None and tx.database.was_committed(receipt.transaction_id)

    def _fail(self, batch: list[_Queued], error: BaseException) -> None:
        self._failing_since = self._failing_since or time.monotonic()
        if isinstance(error, Interrupted) and time.monotonic() - self._failing_since < RECONNECT_SECONDS:
            self.jobs.extendleft(reversed(batch))
            self.outage = None
            return
        reason = str(_as_ours(error))
        if self.outage is None:
            _log_error("%s", reason)
        self.outage = reason
        batch += [self.jobs.popleft() for _ in range(len(self.jobs))]
        kept = (queued for queued in reversed(batch) if queued.keep or not queued.waiter)
        self.jobs.extendleft(_Queued(queued.job, attempt=queued.attempt) for queued in kept)
        for queued in batch:
            if queued.waiter:
                _answer([queued], LedgerUnavailable(f"{reason} {_KEPT}" if queued.keep else reason))


def _stop(workers: dict[int, _Worker]) -> _Worker | None:
    if worker := workers.get(os.getpid()):
        worker.stop()
    return worker


@atexit.register
def _finish_closing() -> None:
    """A writer that was closed without waiting may still be writing."""
    for thread in threading.enumerate():
        if isinstance(thread, _Worker) and thread.stopping:
            thread.wait()


def _log_error(message: str, *values: object) -> None:
    with suppress(Exception):  # A host's handler can raise anything, and the thread must live.
        log.error(message, *values)


def _as_ours(error: BaseException) -> SpansealError:
    if isinstance(error, BadInput | Denied | Impossible | LedgerUnavailable):
        return error
    if isinstance(error, Invalid):
        return LedgerUnavailable(f"The ledger does not verify. {error}")
    unexpected = LedgerUnavailable(f"The ledger could not be written ({type(error).__name__}).")
    unexpected.__cause__ = error
    return unexpected


def _answer(answered: list[_Queued], error: Exception | None = None) -> None:
    """Wakes each event loop once, however many of its callers wait."""
    by_loop: dict[asyncio.AbstractEventLoop, list[_Queued]] = {}
    for queued in answered:
        queued.result = queued.result or error
        if isinstance(queued.waiter, asyncio.Future):
            by_loop.setdefault(queued.waiter.get_loop(), []).append(queued)
        elif queued.waiter:
            _resolve([queued])
        else:
            _log_error("A record was not written. %s", error)
    for loop, group in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            loop.call_soon_threadsafe(_resolve, group)


def _resolve(group: list[_Queued]) -> None:
    for queued in group:
        if queued.waiter:
            with suppress(asyncio.InvalidStateError, concurrent.futures.InvalidStateError):  # It gave up.
                if isinstance(queued.result, Exception):
                    queued.waiter.set_exception(queued.result)
                else:
                    queued.waiter.set_result(queued.result)
