"""Holds a call until a person answers, for frameworks that cannot pause a run and resume it later."""

import asyncio
import inspect
import logging
import math
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from spanseal.errors import BadInput, Denied, LedgerUnavailable, SpansealError
from spanseal.evidence.canonical import label
from spanseal.evidence.events import new_id
from spanseal.evidence.payloads import Trace
from spanseal.gate import approvals, core_reviews
from spanseal.gate.case import Proposal, Refusal, Unreviewed, Waiting
from spanseal.gate.defaults import with_defaults
from spanseal.gate.gate import Gate
from spanseal.gate.permit import Permit
from spanseal.gate.recorder import incident
from spanseal.gate.reviewers import OidcToken
from spanseal.ledger.transaction import Transaction

POLL_SECONDS = 0.25
CORE_POLL_SECONDS = 2
_NOBODY = Refusal("nobody_to_ask", "The call needs a person's approval, and the application has no way to ask.")
_TOO_LATE = Refusal("expired", "Nobody approved the call in time.")
_ABANDONED = Refusal("withdrawn", "The call stopped waiting for its approval.")

log = logging.getLogger("spanseal")


@dataclass(frozen=True, slots=True)
class Question:
    """A call that waits for a person. `arguments` are the values that the tool will get."""

    decision_id: str
    tool: str
    subject: str | None
    arguments: Mapping[str, Any] = field(repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Answer:
    """A person's answer. It counts only if the rule accepts the reviewer."""

    approved: bool
    reviewer: str | OidcToken
    reason: str = ""


Ask = Callable[[Question], Awaitable[Answer | None] | Answer | None]


class Waiter:
    def __init__(self, gate: Gate, ask: Ask | None, timeout_seconds: float | None) -> None:
        if ask is not None and not callable(ask):
            raise BadInput("ask must be a function that takes a Question.")
        if timeout_seconds is not None and not (
            isinstance(timeout_seconds, int | float) and 0 < timeout_seconds < math.inf
        ):
            raise BadInput("ask_timeout must be a positive number of seconds.")
        self._gate = gate
        self._ask = ask
        self._timeout_seconds = timeout_seconds

    async def authorize(self, propose: Callable[[], Awaitable[Proposal]]) -> Permit:
        """As `Gate.authorize`. However a rule's wait ends, it leaves no approval that could be used later.

        `propose` is called again after the wait, since the tool may have changed meanwhile.
        """
        gate, request_id = self._gate, new_id("req")
        proposal = replace(await propose(), request_id=request_id)
        try:
            outcome = await gate.authorize(proposal)
        except Unreviewed as unreviewed:
            return await self._wait_under_host(str(unreviewed.decision_id), proposal, propose)
        except asyncio.CancelledError:
            with suppress(LedgerUnavailable):  # The decision may be written although its id never reached us.
                if unanswered := await gate.find_request(request_id, None):
                    gate.recorder.writer.post(partial(_end, decision_id=unanswered, refusal=_ABANDONED))
            raise
        if isinstance(outcome, Permit):
            return outcome
        decision_id = outcome.decision_id
        try:
            refusal = await self._wait(decision_id, proposal)
            if refusal is None:
                resumed = await gate.authorize(replace(await propose(), resumed=True, decision_id=decision_id))
                if not isinstance(resumed, Waiting):
                    return resumed
                decision_id, refusal = resumed.decision_id, _ABANDONED  # The first one's row was deleted.
            await gate.recorder.writer.commit(partial(_end, decision_id=decision_id, refusal=refusal))
        except BaseException:
            gate.recorder.writer.post(partial(_end, decision_id=decision_id, refusal=_ABANDONED))
            raise
        raise refusal.error(label(proposal.tool.name), decision_id)

    async def _wait_under_host(
        self, decision_id: str, proposal: Proposal, propose: Callable[[], Awaitable[Proposal]]
    ) -> Permit:
        """The decision is the host's, so a wait that fails leaves it as it was."""
        tool, refusal = label(proposal.tool.name), await self._wait(decision_id, proposal)
        if refusal is None and isinstance(outcome := await self._gate.authorize(await propose()), Permit):
            return outcome
        refusal = refusal or _ABANDONED
        draft = incident(Trace(), refusal.code, refusal.reason, tool=tool)
        await self._gate.recorder.writer.commit(lambda tx: tx.append(decision_id, draft))
        raise refusal.error(tool, decision_id)

    async def _wait(self, decision_id: str, proposal: Proposal) -> Refusal | None:
        """None once the ledger has something to say: a review from any source, or the rule's own expiry."""
        if self._ask is None and self._timeout_seconds is None:
            return _NOBODY
        asking = asyncio.create_task(self._put_question(decision_id, proposal))
        watching = asyncio.create_task(self._watch_core(decision_id))
        try:
            async with asyncio.timeout(self._timeout_seconds):
                while not await self._is_settled(decision_id):
                    if not asking.done():
                        await asyncio.wait([asking], timeout=POLL_SECONDS)
                    elif refusal := asking.result():
                        return refusal
                    else:
                        await asyncio.sleep(POLL_SECONDS)
        except TimeoutError:
            return _TOO_LATE
        finally:
            asking.cancel()
            watching.cancel()
        return None

    async def _put_question(self, decision_id: str, proposal: Proposal) -> Refusal | None:
        if self._ask is None:
            return None
        tool, subject = proposal.tool, self._gate.scopes.get().subject
        try:
            asked = self._ask(Question(decision_id, tool.name, subject, with_defaults(tool, proposal.arguments)))
            answer = await asked if inspect.isawaitable(asked) else asked
            if not isinstance(answer, Answer | None):
                return _ask_failed(f"It returned {type(answer).__name__}, not an Answer or None.")
        except (Exception, asyncio.CancelledError) as error:  # Its text could quote the arguments.
            if (task := asyncio.current_task()) and task.cancelling():
                return None
            return _ask_failed(f"It raised {type(error).__name__}.")
        try:
            if answer:
                await self._gate.review(decision_id, answer.approved, answer.reviewer, answer.reason)
        except Denied as denial:
            return Refusal("review_refused", str(denial))
        except SpansealError as error:
            log.error("The answer to %s was not recorded. %s", decision_id, error)
            return _ask_failed("Its answer could not be recorded.")
        except Exception as error:
            return _ask_failed(f"Its answer raised {type(error).__name__}.")
        return None

    async def _watch_core(self, decision_id: str) -> None:
        """Copies into the ledger an answer from LoopGrid Core's own queue."""
        recorder, warned = self._gate.recorder, False
        while recorder.mirror:
            await asyncio.sleep(CORE_POLL_SECONDS)
            try:
                if review := await recorder.mirror.fetch_review(decision_id):
                    await recorder.writer.commit(partial(core_reviews.adopt, decision_id=decision_id, event=review))
            except LedgerUnavailable as error:  # Core may be back before the deadline.
                if not warned:
                    log.warning("Could not look for a review of %s in Core's queue. %s", decision_id, error)
                warned = True

    async def _is_settled(self, decision_id: str) -> bool:
        decision, _ = await self._gate.recorder.writer.commit(lambda tx: tx.decision(decision_id), sync=False)
        return decision.review is not None or decision.status != "pending" or approvals.is_expired(decision)


def _ask_failed(cause: str) -> Refusal:
    log.error("The `ask` callback failed. %s", cause)
    return Refusal("ask_failed", f"Asking for an approval failed. {cause}")


def _end(tx: Transaction, decision_id: str, refusal: Refusal) -> None:
    """Ends a call that has not started, even if it was approved a moment ago."""
    if tx.decision(decision_id).status == "pending":
        tx.append(decision_id, incident(Trace(), refusal.code, refusal.reason, status="denied"))
    approvals.release(tx, decision_id)
