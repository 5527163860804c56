"""Finds the decision that a call continues, and handles the answers that a framework takes without making a call."""

from functools import partial

from spanseal.approvals import reviews
from spanseal.approvals.identity import OidcToken
from spanseal.context import current_trace, trace_of_span
from spanseal.errors import LedgerUnavailable
from spanseal.evidence import refusals
from spanseal.evidence.canonical import Json, label
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import BLOCKED, Trace
from spanseal.evidence.refusals import Refusal
from spanseal.gate import span
from spanseal.gate.admit import ALWAYS_REQUIRE, Attempt, Refuse, halted, standing
from spanseal.gate.proposal import Proposal
from spanseal.gate.recorder import Recorder
from spanseal.gate.runs import Run
from spanseal.gate.scope import Scope
from spanseal.ledger.mirror import unacknowledged
from spanseal.ledger.state import approvals, halts
from spanseal.ledger.transaction import Transaction
from spanseal.policy.protocol import Ruling


def request_key(run: Run | None, request_id: str | None) -> str | None:
    """Some providers choose the request's id, so it is unique only within its conversation."""
    return f"{run.conversations[-1]}/{label(request_id)}" if run and run.conversations and request_id else None


class Resuming:
    """A `request_id` is the framework's id for a call, and `claimed` the decision id that came back with it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._commit = recorder.writer.commit

    async def find(self, request_id: str | None, claimed: str | None) -> Decision | None:
        """The decision that already asked about a call of the current run."""
        request = request_key(self._recorder.scopes.get().run, request_id)
        workspace_id = self._recorder.settings.workspace_id
        return (await self._commit(lambda tx: approvals.find(tx, workspace_id, claimed, request), sync=False)).value

    async def take_up(self, proposal: Proposal, scope: Scope, trace: Trace) -> tuple[Decision | None, Json]:
        """The approval that a call resumes, and its claims: those that it is given, else those held for it."""
        run, host, claims, tool = scope.run, scope.host, scope.claims, label(proposal.tool.name)
        earlier = await self.find(proposal.request_id, proposal.decision_id) if proposal.resumed and not host else None
        if earlier:
            if run:
                run.note_resumed(earlier)
            await self._catch_up(earlier, tool, run, trace)
            if claims is None and scope.subject == earlier.header.subject:
                held = partial(approvals.circumstances, decision_id=earlier.decision_id)
                claims = (await self._commit(held, sync=False)).value.claims
        elif host and self._recorder.mirror.is_on:  # Without one, `decision_context` has checked that none is needed.
            await self._catch_up(await self._recorder.desk.find(host.decision_id), tool, run, trace)
        return earlier, claims or {}

    async def supersede(self, earlier: Decision, attempt: Attempt) -> bool:
        """Ends a request that only the tool's own setting raised, once the application has answered it."""
        allowed = isinstance(attempt.ruling, Ruling) and attempt.ruling.effect == "allow" and not attempt.flaw

        def job(tx: Transaction) -> bool:
            decision = tx.decision(earlier.decision_id)
            if decision.is_unanswered and (decision.ruling or {}).get("rule_id") == ALWAYS_REQUIRE:
                reviews.end(tx, decision.decision_id, refusals.SUPERSEDED)
                return True
            return False

        return allowed and (await self._commit(job, sync=False)).value

    async def refuse_if_early(self, request_id: str | None, claimed: str | None) -> None:
        """Raises `NotYet` while a session that is resumed too soon can still be resumed again.

        Passing grants nothing: the gate checks again at the call.
        """
        recorder, scope = self._recorder, self._recorder.scopes.get()
        by_host = scope.host and claimed == scope.host.decision_id
        earlier = await (recorder.desk.find(str(claimed)) if by_host else self.find(request_id, claimed))
        if earlier is None:
            return
        if earlier.is_unanswered:
            try:
                await recorder.mirror.fetch_review(earlier.decision_id, needed=True)
            except LedgerUnavailable:
                return  # The gate records the outage.
        trace, agent = Trace(current_trace().trace_id), scope.run.known_agent if scope.run else None

        def job(tx: Transaction) -> Refusal | None:
            decision, now, tool = tx.decision(earlier.decision_id), tx.clock.now, str(earlier.tool)
            if outcome := standing(decision, tx.clock):
                refusal = outcome.refusal if isinstance(outcome, Refuse) and outcome.decision == "waits" else None
            else:
                workspace_id, subject = decision.opening.workspace_id, decision.header.subject or scope.subject
                refusal = halted(halts.in_force(tx), now, workspace_id, tool, agent, subject)
            if refusal:
                tx.append(decision.decision_id, refusal.incident(trace, tool=tool))
            return refusal

        if refusal := (await self._commit(job, sync=False)).value:
            raise refusal.error(earlier.tool or "The call", earlier.decision_id, not_yet=True)

    async def review(self, decision_id: str, approved: bool, who: str | OidcToken, reason: str) -> None:
        desk = self._recorder.desk
        reviewer = await desk.identify(who, approved, reason)
        # A framework can ask about a tool before any policy can say no. Resuming tells the model why.
        if (await desk.find(decision_id)).verdict != BLOCKED:
            await desk.answer(decision_id, reviewer)

    async def withdraw(self, request_id: str | None, claimed: str | None) -> None:
        """The host told the framework that the call is rejected."""
        if earlier := await self.find(request_id, claimed):
            await self._commit(lambda tx: reviews.withdraw(tx, tx.decision(earlier.decision_id)))
            if run := self._recorder.scopes.get().run:
                run.note_resumed(earlier, partial(self._show_rejection, earlier.decision_id, run))

    async def give_up(self, decision_id: str) -> None:
        """The framework has dropped the call, so an approval could never be used."""
        await self._commit(partial(reviews.end, decision_id=decision_id, refusal=refusals.CANNOT_PAUSE))

    async def _show_rejection(self, decision_id: str, run: Run) -> None:
        """Gives a rejected call a span in the trace that resumes it, as an approved one has."""
        decision = await self._recorder.desk.find(decision_id)
        if decision.status != "rejected" or decision.review is None:
            return
        refusal, tool = refusals.rejected(decision.review.reason), str(decision.tool)
        showing = span.start(tool, decision.action.get("call_id"), run)
        try:
            if showing.is_recording():
                draft = refusal.incident(trace_of_span(showing), tool=tool)
                _, head = await self._commit(lambda tx: tx.append(decision_id, draft))
                span.describe(showing, self._recorder, decision, refusal, head)
        finally:
            showing.end()

    async def _catch_up(self, earlier: Decision, tool: str, run: Run | None, trace: Trace) -> None:
        mirror, decision_id = self._recorder.mirror, earlier.decision_id
        try:
            refusal = await mirror.catch_up(earlier, run.decision_id if run else None)
        except LedgerUnavailable as error:
            draft = refusals.not_acknowledged(str(error)).incident(trace, tool=tool)
            self._recorder.writer.post(lambda tx: tx.append(decision_id, draft))
            raise unacknowledged(mirror, tool, str(error)) from None
        if refusal:
            raise refusal.error(tool, decision_id)
