"""Holds a call until a person answers, where a run cannot be paused and resumed later."""

import asyncio
import inspect
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs

from spanseal.client import threads
from spanseal.client.client import Client
from spanseal.client.permit import Permit
from spanseal.client.proposal import Proposal, Waiting, with_defaults
from spanseal.context import current_trace
from spanseal.errors import BadInput, Denied, NotYet, SpansealError
from spanseal.evidence import refusals
from spanseal.evidence.canonical import label
from spanseal.evidence.events import new_id
from spanseal.evidence.refusals import Refusal
from spanseal.protocol.messages import FOREVER, Approval, GetApproval, Note, OidcToken, Review

_LOOK_SECONDS = 0.1  # How often a wait on a pool's thread checks that the task behind it is still there.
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
    def __init__(self, client: Client, ask: AskCallback | None = None, timeout_seconds: float | None = None) -> None:
        """Without a time-out of its own, it takes the bridge's."""
        if ask is not None and not callable(ask):
            raise BadInput("ask must be a function that takes a Question.")
        self._client = client
        self._gate = client.gate
        self._ask = ask
        self._timeout_seconds = checked_timeout(timeout_seconds) or client.settings.ask_timeout

    async def authorize(self, proposal: Proposal, renew: Propose | None = None) -> Permit:
        """As `Client.authorize`. However a rule's wait ends, it leaves no approval that could be used later.

        `renew` gives the proposal anew after the wait, where the tool can change meanwhile.
        """
        wait_seconds = min((self._timeout_seconds or FOREVER) + _RESUMING_SECONDS, FOREVER)
        proposal = structs.replace(proposal, occurrence_id=new_id("req"), wait_seconds=wait_seconds)

        async def propose() -> Proposal:
            return await renew() if renew else proposal

        try:
            outcome = await self._client.authorize(proposal)
        except NotYet as early:
            if early.rule_id:  # A halt, and not a lacking review.
                raise
            return await self._wait_under_host(str(early.decision_id), proposal, propose)
        return outcome if isinstance(outcome, Permit) else await self._see_through(outcome, proposal, propose)

    async def _see_through(self, waiting: Waiting, proposal: Proposal, propose: Propose) -> Permit:
        """Takes a call that the gate has asked about to its permit, or to its end."""
        decision_id = waiting.decision_id
        gives_up_at = time.monotonic() + (self._timeout_seconds or FOREVER)
        try:
            refusal = await self._wait(decision_id, proposal)
            if refusal is None:
                resumed = await self._resume(decision_id, propose, gives_up_at)
                if isinstance(resumed, Permit):
                    return self._if_wanted(resumed)
                decision_id, refusal = resumed.decision_id, refusals.ABANDONED  # The first one's row was deleted.
            await self._gate.ask(Note(decision_id=decision_id, refusal=refusal, ends=True))
        except BaseException as error:
            self._gate.tell(Note(decision_id=decision_id, refusal=refusals.ABANDONED, ends=True))
            if isinstance(error, NotYet):  # Nobody can resume it, so this is a denial like any other.
                raise Denied(str(error), error.decision_id, error.rule_id) from None
            raise
        raise refusal.error(label(proposal.tool.name), decision_id)

    async def _resume(self, decision_id: str, propose: Propose, gives_up_at: float) -> Permit | Waiting:
        """A halt leaves an approval standing, so the call waits for that to be lifted too."""
        while True:
            try:
                return await self._client.authorize(
                    structs.replace(await propose(), resumed=True, decision_id=decision_id)
                )
            except NotYet as early:
                if not early.rule_id:
                    raise
                # It also ends once the approval has expired or was revoked. The gate then says which.
                async with self._watching(decision_id, "not_halted") as (freed, unwanted):
                    left = max(gives_up_at - time.monotonic(), 0)
                    await asyncio.wait([freed, unwanted], timeout=left, return_when=asyncio.FIRST_COMPLETED)
                    if not freed.done() or not left or self._is_unwanted():
                        raise
                    freed.result()

    async def _wait_under_host(self, decision_id: str, proposal: Proposal, propose: Propose) -> Permit:
        """The decision is the host's, so a wait that fails leaves it as it was."""
        tool, refusal = label(proposal.tool.name), await self._wait(decision_id, proposal)
        if refusal is None and isinstance(outcome := await self._client.authorize(await propose()), Permit):
            return self._if_wanted(outcome)
        refusal = refusal or refusals.ABANDONED
        await self._gate.ask(Note(decision_id=decision_id, refusal=refusal, tool=tool))
        raise refusal.error(tool, decision_id)

    async def _wait(self, decision_id: str, proposal: Proposal) -> Refusal | None:
        """None once the ledger has something to say: a review from any source, or the rule's own expiry."""
        if self._ask is None and self._timeout_seconds is None:
            return refusals.NOBODY_TO_ASK
        asking = asyncio.create_task(self._put_questions(decision_id, proposal))
        try:
            async with (
                self._watching(decision_id, "answered") as (settled, unwanted),
                asyncio.timeout(self._timeout_seconds),
            ):
                await asyncio.wait([asking, settled, unwanted], return_when=asyncio.FIRST_COMPLETED)
                if (
                    asking.done()
                    and (refusal := asking.result())
                    and (await self._get(decision_id)).status == "waiting"
                ):
                    return refusal
                await asyncio.wait([settled, unwanted], return_when=asyncio.FIRST_COMPLETED)
                if settled.done():
                    settled.result()
        except TimeoutError:
            return refusals.TOO_LATE
        finally:
            asking.cancel()
        return refusals.ABANDONED if self._is_unwanted() else None

    @asynccontextmanager
    async def _watching(self, decision_id: str, until: Any) -> AsyncIterator[tuple[asyncio.Task[Any], ...]]:
        """Two tasks: one ends when the approval has come that far, and one when nobody wants the call any more."""
        waits = self._gate.ask(GetApproval(decision_id=decision_id, until=until)), self._until_unwanted()
        tasks = tuple(map(asyncio.create_task, waits))
        try:
            yield tasks
        finally:
            for task in tasks:
                task.cancel()

    async def _get(self, decision_id: str) -> Approval:
        return await self._gate.ask(GetApproval(decision_id=decision_id))

    def _is_unwanted(self) -> bool:
        """Cancelling a run does not reach a tool on a thread, or in a task that the run left behind."""
        run = self._client.scopes.get().run
        return bool(run and any(each.closed for each in run.real_runs())) or bool(threads.caller_has_left())

    async def _until_unwanted(self) -> None:
        run, loop, ended = self._client.scopes.get().run, asyncio.get_running_loop(), asyncio.Event()
        runs = list(run.real_runs()) if run else []

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(ended.set)

        for each in runs:
            each.on_close.add(wake)
        try:
            while not self._is_unwanted():
                with suppress(TimeoutError):
                    await asyncio.wait_for(ended.wait(), None if threads.caller_has_left() is None else _LOOK_SECONDS)
        finally:
            for each in runs:
                each.on_close.discard(wake)

    def _if_wanted(self, permit: Permit) -> Permit:
        if self._is_unwanted():
            permit.close()
            raise refusals.ABANDONED.error(permit.tool, permit.decision_id)
        return permit

    async def _put_questions(self, decision_id: str, proposal: Proposal) -> Refusal | None:
        """Asks again for as long as each answer is one more approval."""
        tool, subject = proposal.tool, self._client.scopes.get().subject
        question = Question(decision_id, tool.name, subject, with_defaults(tool, proposal.arguments))
        while self._ask:
            answer = await _answer_to(question, self._ask)
            if not isinstance(answer, Answer):
                return answer
            try:
                given = {"reviewer": answer.reviewer, "approved": answer.approved, "reason": answer.reason}
                await self._gate.ask(Review(decision_id=decision_id, trace=current_trace(), **given))  # type: ignore[arg-type]
                approval = await self._get(decision_id)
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
