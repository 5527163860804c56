"""LoopGrid Core as the gate's mirror, and the mirror of a bridge that has no Core."""

import asyncio
import logging
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

from msgspec.structs import replace

from spanseal.errors import LedgerUnavailable
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import Header
from spanseal.evidence.refusals import Refusal
from spanseal.ledger.mirror import Opening
from spanseal.ledger.writer import Writer
from spanseal.loopgrid import queue
from spanseal.loopgrid.link import Link

CORE_POLL_SECONDS = 2
MAX_CALLS_PER_POLL = 10  # Core is asked about one call at a time. When more wait, they take turns.

log = logging.getLogger("spanseal")


class NoCore:
    """It does nothing, and will not continue a decision that Core expects to hear of."""

    name = "Core"
    is_on = False

    def mark(self, header: Header) -> Header:
        return header

    async def register(self, opening: Opening, *, needed: bool = False) -> Opening:
        return opening

    def register_keyed(self, opening: Opening, key: str) -> Opening:
        return opening

    def require(self, decision: Decision) -> None:
        if decision.header.core:
            raise LedgerUnavailable(
                f"{decision.decision_id} is written through to LoopGrid Core, and this bridge has none. "
                "Pass base_url or client."
            )

    async def catch_up(self, decision: Decision, run_id: str | None) -> Refusal | None:
        self.require(decision)
        return None

    async def confirm(self, decision_id: str, event_id: str) -> None:
        pass

    async def share(self, decision_id: str) -> None:
        pass

    async def fetch_review(self, decision_id: str, *, only_if_fatal: bool = False, needed: bool = False) -> None:
        pass

    async def watch(self, decision_id: str) -> None:
        pass

    def alone(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()

    def close(self) -> None:
        pass


class Core:
    """`spanseal.ledger.mirror.Mirror` says what each method is for."""

    name = "Core"
    is_on = True

    def __init__(self, link: Link, writer: Writer) -> None:
        self._link = link
        self._commit, self._read = writer.commit, writer.read
        self._last_turn = 0.0

    def mark(self, header: Header) -> Header:
        self._link.start()  # In a forked child, this is the first sign that there will be something to send.
        return replace(header, core=True)

    async def register(self, opening: Opening, *, needed: bool = False) -> Opening:
        try:
            core_id = await self._link.register(opening.draft, None, needed=needed)
        except LedgerUnavailable as error:
            return replace(opening, mirror_error=str(error))
        return replace(opening, decision_id=core_id, mirrored=True)

    def register_keyed(self, opening: Opening, key: str) -> Opening:
        try:
            core_id = self._link.register(opening.draft, key, needed=True).result()
        except LedgerUnavailable as error:
            raise LedgerUnavailable(f"No decision was made: only Core knows if this key was used. {error}") from None
        return replace(opening, decision_id=core_id, mirrored=True)

    def require(self, decision: Decision) -> None:
        pass

    async def catch_up(self, decision: Decision, run_id: str | None) -> Refusal | None:
        link, decision_id = self._link, decision.decision_id
        if not decision.header.core:
            raise LedgerUnavailable(f"{decision_id} began before the bridge wrote to Core, which has no copy.")
        # Nothing of the decision itself may be due. If Core is away, the run's first event is.
        if run_id and run_id != decision_id:
            await link.deliver(run_id, needed=True)
        refused = await link.deliver(decision_id, needed=True)
        approved = decision.review and decision.review.approved
        if decision.is_unanswered:
            await self.fetch_review(decision_id, needed=True)
        elif refused and approved and (first := await link.fetch_review(decision_id)):
            return (await self._commit(partial(queue.overrule, decision_id=decision_id, event=first))).value
        return None

    async def confirm(self, decision_id: str, event_id: str) -> None:
        await self._link.confirm(decision_id, event_id)

    async def share(self, decision_id: str) -> None:
        with suppress(LedgerUnavailable):  # The event is safe in the ledger, and the courier sends it later.
            await self._link.deliver(decision_id, needed=False)

    async def fetch_review(self, decision_id: str, *, only_if_fatal: bool = False, needed: bool = False) -> None:
        if self._link.outage and not needed:
            return
        if not queue.is_awaited(await self._read(lambda tx: tx.decision(decision_id))):
            return
        try:
            review = await self._link.fetch_review(decision_id)
        except LedgerUnavailable as error:
            if needed:
                raise
            log.warning("Could not look for a review in Core's queue. %s", error)
            return
        if review:
            await self._commit(partial(queue.adopt, decision_id=decision_id, event=review, only_if_fatal=only_if_fatal))

    async def watch(self, decision_id: str) -> None:
        warned = False
        while True:
            await asyncio.sleep(CORE_POLL_SECONDS)
            now = time.monotonic()
            self._last_turn = max(now, self._last_turn + CORE_POLL_SECONDS / MAX_CALLS_PER_POLL)
            await asyncio.sleep(self._last_turn - now)
            try:
                await self.fetch_review(decision_id, needed=True)
            except LedgerUnavailable as error:  # Core may be back before the deadline.
                if not warned:
                    log.warning("Could not look for a review of %s in Core's queue. %s", decision_id, error)
                warned = True

    def alone(self, name: str) -> AbstractContextManager[None]:
        return self._link.alone(name)

    def close(self) -> None:
        self._link.close()
