"""Holds a call until a person answers, where a run cannot be paused and resumed later."""

import asyncio
import inspect
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from spanseal.approvals import reviews
from spanseal.approvals.desk import POLL_SECONDS
from spanseal.approvals.identity import OidcToken
from spanseal.errors import BadInput, Denied, LedgerUnavailable, NotYet, SpansealError
from spanseal.evidence import refusals
from spanseal.evidence.canonical import label
from spanseal.evidence.events import new_id
from spanseal.evidence.payloads import Trace
from spanseal.evidence.refusals import Refusal
from spanseal.gate.defaults import with_defaults
from spanseal.gate.gate import Gate
from spanseal.gate.permit import Permit
from spanseal.gate.proposal import Proposal, Waiting
from spanseal.gate.runs import ImpliedRun
from spanseal.gate.threads import caller_has_left

_LOOK_SECONDS = 0.1  # How often a wait checks that somebody still wants the call.
_RESUMING_SECONDS = 10  # An answer that comes at the last moment still has time to be used.

log = logging.getLogger("spanseal")


@dataclass(frozen=True, slots=True)
class Question:
    """A call that waits for a person. `arguments` are the values that the tool will get."""

    decision_id: str
    tool: str
    subject: str | None
    arguments: Mapping[str, Any] = field(repr=False)
    approved_by: tuple[str, ...] = ()  # Where a rule needs several approvals, the question is put again after each.


@dataclass(frozen=True, slots=True, kw_only=True)
class Answer:
    """A person's answer. It counts only if the rule accepts the reviewer."""

    approved: bool
    reviewer: str | OidcToken
    reason: str = ""


AskCallback = Callable[[Question], Awaitable[Answer | None] | Answer | None]
Propose = Callable[[], Awaitable[Proposal]]


def checked_timeout(seconds: float | None) -> float | None:
    if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise BadInput("ask_timeout must be a positive number of seconds.")
    return seconds


class Waiter:
    def __init__(self, gate: Gate, ask: AskCallback | None = None, timeout_seconds: float | None = None) -> None:
        """Without a time-out of its own, it takes the bridge's."""
        if ask is not None and not callable(ask):
            raise BadInput("ask must be a function that takes a Question.")
        self._gate = gate
        self._desk = gate.recorder.desk
        self._ask = ask
        self._timeout_seconds = checked_timeout(timeout_seconds) or gate.recorder.settings.ask_timeout

    async def authorize(self, proposal: Proposal, renew: Propose | None = None) -> Permit:
        """As `Gate.authorize`. However a rule's wait ends, it leaves no approval that could be used later.

        `renew` gives the proposal anew after the wait, where the tool can change meanwhile.
        """
        gate, request_id = self._gate, new_id("req")
        wait_seconds = (self._timeout_seconds or math.inf) + _RESUMING_SECONDS
        proposal = replace(proposal, request_id=request_id, wait_seconds=wait_seconds)

        async def propose() -> Proposal:
            return await renew() if renew else proposal

        try:
            outcome = await gate.authorize(proposal)
        except NotYet as early:
            if early.rule_id:  # A halt, and not a lacking review.
                raise
            return await self._wait_under_host(str(early.decision_id), proposal, propose)
        except asyncio.CancelledError:
            with suppress(LedgerUnavailable):  # The decision may be written although its id never reached us.
                if unanswered := await gate.resuming.find(request_id, None):
                    self._abandon(unanswered.decision_id)
            raise
        return outcome if isinstance(outcome, Permit) else await self._see_through(outcome, proposal, propose)

    async def _see_through(self, waiting: Waiting, proposal: Proposal, propose: Propose) -> Permit:
        """Takes a call that the gate has asked about to its permit, or to its end."""
        gate, decision_id = self._gate, waiting.decision_id
        gives_up_at = time.monotonic() + (self._timeout_seconds or math.inf)
        try:
            refusal = await self._wait(decision_id, proposal)
            if refusal is None:
                resumed = await self._resume(decision_id, propose, gives_up_at)
                if isinstance(resumed, Permit):
                    return self._if_wanted(resumed)
                decision_id, refusal = resumed.decision_id, refusals.ABANDONED  # The first one's row was deleted.
            await gate.recorder.writer.commit(partial(reviews.end, decision_id=decision_id, refusal=refusal))
        except BaseException as error:
            self._abandon(decision_id)
            if isinstance(error, NotYet):  # Nobody can resume it, so this is a denial like any other.
                raise Denied(str(error), error.decision_id, error.rule_id) from None
            raise
        raise refusal.error(label(proposal.tool.name), decision_id)

    async def _resume(self, decision_id: str, propose: Propose, gives_up_at: float) -> Permit | Waiting:
        """A halt leaves an approval standing, so the call waits for that to be lifted too."""
        while True:
            try:
                return await self._gate.authorize(replace(await propose(), resumed=True, decision_id=decision_id))
            except NotYet as early:
                is_halted = bool(early.rule_id)
                if not is_halted:
                    raise
                while is_halted:  # Also false once the approval has expired or was revoked. The gate then says which.
                    await asyncio.sleep(POLL_SECONDS)
                    if time.monotonic() >= gives_up_at or self._is_unwanted():
                        raise
                    is_halted = (await self._desk.get(decision_id, with_arguments=False)).halted

    async def _wait_under_host(self, decision_id: str, proposal: Proposal, propose: Propose) -> Permit:
        """The decision is the host's, so a wait that fails leaves it as it was."""
        tool, refusal = label(proposal.tool.name), await self._wait(decision_id, proposal)
        if refusal is None and isinstance(outcome := await self._gate.authorize(await propose()), Permit):
            return self._if_wanted(outcome)
        refusal = refusal or refusals.ABANDONED
        draft = refusal.incident(Trace(), tool=tool)
        await self._gate.recorder.writer.commit(lambda tx: tx.append(decision_id, draft))
        raise refusal.error(tool, decision_id)

    async def _wait(self, decision_id: str, proposal: Proposal) -> Refusal | None:
        """None once the ledger has something to say: a review from any source, or the rule's own expiry."""
        if self._ask is None and self._timeout_seconds is None:
            return refusals.NOBODY_TO_ASK
        asking = asyncio.create_task(self._put_questions(decision_id, proposal))
        settled = asyncio.create_task(self._desk.wait(decision_id))
        unwanted = asyncio.create_task(self._until_unwanted())
        try:
            async with asyncio.timeout(self._timeout_seconds):
                await asyncio.wait([asking, settled, unwanted], return_when=asyncio.FIRST_COMPLETED)
                if asking.done() and (await self._desk.get(decision_id, with_arguments=False)).status == "waiting":
                    if refusal := asking.result():
                        return refusal
                    await asyncio.wait([settled, unwanted], return_when=asyncio.FIRST_COMPLETED)
                if settled.done():
                    settled.result()
        except TimeoutError:
            return refusals.TOO_LATE
        finally:
            asking.cancel()
            settled.cancel()
            unwanted.cancel()
        return refusals.ABANDONED if self._is_unwanted() else None

    def _is_unwanted(self) -> bool:
        """Cancelling a run does not reach a tool on a thread, or in a task that the run left behind."""
        run = self._gate.scopes.get().run
        while run and (isinstance(run, ImpliedRun) or not run.closed):
            run = run.parent
        return run is not None or caller_has_left()

    async def _until_unwanted(self) -> None:
        while not self._is_unwanted():  # noqa: ASYNC110 - a run can end on any thread
            await asyncio.sleep(_LOOK_SECONDS)

    def _if_wanted(self, permit: Permit) -> Permit:
        if self._is_unwanted():
            permit.close()
            raise refusals.ABANDONED.error(permit.tool, permit.decision_id)
        return permit

    async def _put_questions(self, decision_id: str, proposal: Proposal) -> Refusal | None:
        """Asks again for as long as each answer is one more approval."""
        tool, subject = proposal.tool, self._gate.scopes.get().subject
        question = Question(decision_id, tool.name, subject, with_defaults(tool, proposal.arguments))
        while self._ask:
            answer = await _answer_to(question, self._ask)
            if not isinstance(answer, Answer):
                return answer
            try:
                reviewer = await self._desk.identify(answer.reviewer, answer.approved, answer.reason)
                await self._desk.answer(decision_id, reviewer)
                approval = await self._desk.get(decision_id, with_arguments=False)
            except Denied as denial:
                return refusals.review_refused(denial)
            except SpansealError as error:
                log.error("The answer to %s was not recorded. %s", decision_id, error)
                return _ask_failed("Its answer could not be recorded.")
            except Exception as error:
                return _ask_failed(f"Its answer raised {type(error).__name__}.")
            if approval.status != "waiting":
                break
            if approval.approved_by == question.approved_by:
                return None if self._timeout_seconds else refusals.too_few(approval.missing)
            question = replace(question, approved_by=approval.approved_by)
        return None

    def _abandon(self, decision_id: str) -> None:
        self._gate.recorder.writer.post(partial(reviews.end, decision_id=decision_id, refusal=refusals.ABANDONED))


async def _answer_to(question: Question, ask: AskCallback) -> Answer | Refusal | None:
    try:
        asked = ask(question)
        answer = await asked if inspect.isawaitable(asked) else asked
    except (Exception, asyncio.CancelledError) as error:  # Its text could quote the arguments.
        if (task := asyncio.current_task()) and task.cancelling():
            return None
        return _ask_failed(f"It raised {type(error).__name__}.")
    if not isinstance(answer, Answer | None):
        return _ask_failed(f"It returned {type(answer).__name__}, not an Answer or None.")
    return answer


def _ask_failed(cause: str) -> Refusal:
    log.error("The `ask` callback failed. %s", cause)
    return refusals.ask_failed(cause)
