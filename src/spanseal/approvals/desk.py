"""Takes people's answers to the ledger, and tells how a call that asked stands."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import TypeVar

from spanseal.approvals import reviews, watcher
from spanseal.approvals.identity import Reviewer, identified
from spanseal.errors import BadInput, Invalid
from spanseal.evidence import terms
from spanseal.evidence.canonical import decode
from spanseal.evidence.events import Event
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.names import checked_name
from spanseal.evidence.payloads import Trace
from spanseal.evidence.refusals import Refusal
from spanseal.evidence.states import state_of
from spanseal.ledger.keyring import MissingKey
from spanseal.ledger.mirror import Mirror
from spanseal.ledger.state import approvals, halts
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Writer
from spanseal.policy.protocol import Identity
from spanseal.protocol.messages import Approval, OidcToken

_NO_TRACE = Trace()
_DESCRIBED_AT_ONCE = 32  # This process's writes wait meanwhile.

log = logging.getLogger("spanseal")

T = TypeVar("T")


def describe(tx: Transaction, decision: Decision, *, with_arguments: bool = True) -> Approval:
    decision_id, ruling = decision.decision_id, decision.ruling or {}
    state = state_of(decision, tx.now, halts.in_force(tx), erased=tx.records.is_erased(decision_id))
    if (status := state.approval) is None:
        raise BadInput(f"{decision_id} never asked for an approval.")
    can_run = status in ("waiting", "approved")
    held = approvals.arguments(tx, decision) if with_arguments and can_run else None
    return Approval(
        decision_id=decision_id,
        workspace_id=decision.opening.workspace_id,
        status=status,
        tool=str(decision.tool),
        subject=decision.header.subject,
        agent=decision.agent,
        rule_id=ruling.get("rule_id"),
        reason=str(ruling.get("reason") or ""),
        expires_at=datetime.fromisoformat(decision.terms.expires_at) if decision.terms else None,
        needs=decision.needs,
        approved_by=terms.people(decision.approvals),
        missing=terms.shortfall(decision.needs, decision.approvals),
        rejected_by=state.answer.reviewer if state.answer and status in ("rejected", "revoked") else None,
        cause=state.cause.reason if state.cause else None,
        halted=can_run and state.halt_id is not None,
        halt_id=state.halt_id,
        erased=state.erased,
        arguments=decode(held) if held else None,
        unvouched=tuple(ruling.get("unvouched") or ()),
    )


@dataclass(frozen=True)
class Desk:
    """`workspace_id` is None where every workspace is served, as on the command line."""

    writer: Writer
    mirror: Mirror
    workspace_id: str | None
    identity: Callable[[], Identity | None]

    async def identify(self, who: str | OidcToken, approved: bool, reason: str) -> Reviewer:
        if isinstance(who, OidcToken):  # The issuer's keys may have to be fetched.
            return await asyncio.to_thread(identified, who, approved, reason, self.identity())
        return identified(who, approved, reason, None)

    async def answer(self, decision_id: str, reviewer: Reviewer, trace: Trace = _NO_TRACE) -> Event:
        """Raises `Denied` if this person cannot give this answer, or the time for it is up."""
        if reviewer.review.approved and self.mirror.is_on:
            await self.mirror.fetch_review((await self.find(decision_id)).decision_id, only_if_fatal=True)
        return await self._record(reviews.record, decision_id, reviewer, trace)

    async def revoke(self, decision_id: str, reviewer: Reviewer, trace: Trace = _NO_TRACE) -> Event:
        await self.mirror.fetch_review((await self.find(decision_id)).decision_id)
        return await self._record(reviews.revoke, decision_id, reviewer, trace)

    async def find(self, decision_id: str) -> Decision:
        return await self.writer.read(lambda tx: self.own(tx, decision_id))

    async def get(self, decision_id: str, *, with_arguments: bool = True) -> Approval:
        def job(tx: Transaction) -> Approval:
            return describe(tx, self.own(tx, decision_id), with_arguments=with_arguments)

        return await self.writer.read(job)

    async def pending(self, reviewer: Reviewer | None = None) -> list[Approval]:
        """With a `reviewer`, only the calls that a rule lets that person answer."""

        def look(tx: Transaction, decision: Decision) -> Approval | None:
            review = reviews.weighed(tx, decision, reviewer) if reviewer else None
            theirs = review is None or terms.is_reviewer(decision.needs, review, decision.parties)
            return describe(tx, decision) if theirs else None

        return [approval async for approval in self.each_waiting(look) if approval.status == "waiting"]

    async def each_waiting(self, look: Callable[[Transaction, Decision], T | None]) -> AsyncGenerator[T, None]:
        """What `look` finds in the unanswered calls, soonest to expire first."""

        def job(tx: Transaction, decision_id: str) -> T | None:
            try:
                return look(tx, self.own(tx, decision_id))
            except (Invalid, BadInput, MissingKey) as error:  # One altered call must not hide the rest.
                log.error("%s is left out of the calls that wait. %s", decision_id, error)
                return None

        listed = await self.writer.read(lambda tx: approvals.waiting(tx.records, self.workspace_id))
        for start in range(0, len(listed), _DESCRIBED_AT_ONCE):
            jobs = (partial(job, decision_id=each) for each, _ in listed[start : start + _DESCRIBED_AT_ONCE])
            for found in await asyncio.gather(*map(self.writer.read, jobs)):
                if found is not None:
                    yield found

    async def wait(self, decision_id: str, *, for_halt: bool = False) -> Approval:
        """Until the call no longer waits for a review, or else no longer `for_halt`."""

        def look(tx: Transaction) -> tuple[Approval, watcher.Interest | None]:
            approval = describe(tx, decision := self.own(tx, decision_id), with_arguments=False)
            if not (approval.halted if for_halt else approval.status == "waiting"):
                return approval, None
            halt_ends = halts.in_force(tx)[str(approval.halt_id)].until if for_halt else None
            until = min(filter(None, [decision.terms.expires_at if decision.terms else None, halt_ends]), default=None)
            return approval, watcher.Interest(decision.decision_id, tx.head.size, until, for_halt)

        watching = asyncio.create_task(self.mirror.watch(decision_id))
        try:
            while True:
                approval, interest = await self.writer.read(look)
                if interest is None:
                    return approval
                await watcher.change(self.writer, interest)
        finally:
            watching.cancel()

    async def _record(
        self,
        step: Callable[[Transaction, Decision, Reviewer, Trace], Event | Refusal],
        decision_id: str,
        who: Reviewer,
        trace: Trace,
    ) -> Event:
        outcome, _ = await self.writer.commit(lambda tx: step(tx, self.own(tx, decision_id), who, trace))
        if isinstance(outcome, Refusal):
            raise outcome.error("The review", decision_id)
        await self.mirror.share(outcome.body.decision_id)
        return outcome

    def own(self, tx: Transaction, decision_id: str) -> Decision:
        return reviews.in_workspace(tx, checked_name("decision_id", decision_id), self.workspace_id)
