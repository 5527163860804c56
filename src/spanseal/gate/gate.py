"""The gate: no tool runs until its decision is signed and on disk."""

import asyncio
import inspect
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from opentelemetry.trace import Span, get_current_span

from spanseal.errors import Denied, LedgerUnavailable, PolicyError
from spanseal.evidence.canonical import Unencodable, encode, is_finite, label
from spanseal.evidence.payloads import BLOCKED, Trace
from spanseal.gate import admission, approvals, core_steps, history, limits, pins, span
from spanseal.gate.admission import Answer
from spanseal.gate.case import Account, Case, Proposal, Refusal, Tool, Unreviewed, Waiting
from spanseal.gate.defaults import with_defaults
from spanseal.gate.permit import Permit
from spanseal.gate.recorder import Opening, Recorder, trace_of_span
from spanseal.gate.reviewers import OidcToken, review_by
from spanseal.gate.runs import Run
from spanseal.gate.scope import Scope
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Job
from spanseal.loopgrid.api import CoreUnavailable
from spanseal.policy.protocol import Call, Policy, Ruling

SWEEP_INTERVAL_SECONDS = 60
NO_SCOPE = Refusal(
    "no_policy", "The bridge has no policy, so the call must be inside a `decision_context`.", "no-policy"
)
_POLICY_FAILED = "policy-error"
_CANCELLED = "The run was cancelled first."
_UNCONFIRMED = "The ledger did not confirm the decision, so the tool was not run."


class Gate:
    def __init__(self, recorder: Recorder, policy: Policy | None) -> None:
        self.recorder = recorder
        self.scopes = recorder.scopes
        self.policy = policy
        self._next_sweep = 0.0
        self._noted: set[pins.Pin] = set()

    async def authorize(self, proposal: Proposal) -> Permit | Waiting:
        """Raises `Denied`, `PolicyError` or `LedgerUnavailable`. In each case the tool must not run.

        1. Ask the policy.
        2. In one synced transaction, check pins, limits and approvals, and sign the answer.
        3. If evidence goes to LoopGrid Core, wait until Core has it.
        """
        scope = self.scopes.get()
        if scope.run:
            await scope.run.open()
            scope.run.charge_time()
        self._sweep_when_due()
        authorizing = span.start(label(proposal.tool.name), proposal.call_id and label(proposal.call_id), scope.run)
        try:
            case = await self._weigh(proposal, scope, trace_of_span(authorizing))
            answer = await self._commit(await self._job(case, scope), case, authorizing)
            decision = answer.decision
            if case.ruling.rule_id == _POLICY_FAILED:
                raise PolicyError(f"{case.ruling.reason} {case.call.tool} did not run.")
            if answer.refusal and answer.refusal.code == admission.NOT_ACKNOWLEDGED:
                raise core_steps.unacknowledged(case, answer.refusal.reason)
            if answer.refusal:
                raise answer.refusal.error(case.call.tool, decision.decision_id)
            if answer.request is None:
                await core_steps.queue_for_review(self.recorder, decision.decision_id)
                return Waiting(decision.decision_id)
            await core_steps.confirm(self.recorder, case, answer, answer.request.event_id)
            return Permit(self.recorder, case, decision.decision_id, answer.salts, scope.run, decision.enforced)
        except (PolicyError, LedgerUnavailable) as error:
            span.fail(authorizing, error)
            raise
        finally:
            authorizing.end()

    def stops_run(self, denial: Denied) -> bool:
        """Whether the caller gets a denial as an error, or the model gets it as the call's result."""
        on_deny = self.recorder.settings.on_deny or ("raise" if self.scopes.get().host else "tell_model")
        return on_deny == "raise" or isinstance(denial, Unreviewed)

    def enforces(self) -> bool:
        """Whether a call outside a host's decision would get a signed verdict."""
        settings = self.recorder.settings
        return not settings.observe and (self.policy is not None or settings.require_scope)

    def model_call_refusal(self, scope: Scope, offers_hosted_tools: bool) -> Refusal | None:
        if self.policy is None and scope.host is None and self.recorder.settings.require_scope:
            return NO_SCOPE
        if offers_hosted_tools and self.recorder.policy_settings.hosted_tools == "deny":
            reason = "The run offers a tool that the provider or the application runs itself, where no gate can see it."
            return Refusal("hosted_tool", reason, "hosted_tools")
        return None

    def notice(self, tools: Iterable[Tool]) -> None:
        """Keeps the definitions that the model is offered, so that a person can review them before any call."""
        recorder = self.recorder
        offered = {pins.Pin.of(tool) for tool in tools if pins.applies(recorder.policy_settings, tool)}
        if not offered <= self._noted:
            self._noted = offered
            recorder.writer.post(partial(pins.note, workspace_id=recorder.settings.workspace_id, pins=offered))

    async def find_request(self, request_id: str | None, decision_id: str | None) -> str | None:
        """The decision that already asked about a call of the current run."""
        request, workspace_id = (_request_key(self.scopes.get().run, request_id), self.recorder.settings.workspace_id)
        found = await self.recorder.writer.commit(
            lambda tx: approvals.find(tx, workspace_id, decision_id, request), sync=False
        )
        return found.value

    async def withdraw(self, request_id: str | None, decision_id: str | None) -> None:
        """The host told the framework that the call is rejected."""
        if found := await self.find_request(request_id, decision_id):
            await self.recorder.writer.commit(lambda tx: approvals.withdraw(tx, found, Trace()))

    async def review(self, decision_id: str, approved: bool, reviewer: str | OidcToken, reason: str) -> None:
        """Raises `Denied` if this person cannot give this answer, or the time for it is up."""
        review = await asyncio.to_thread(review_by, reviewer, approved, reason, self.recorder.policy_settings.identity)
        trace = trace_of_span(get_current_span())

        def job(tx: Transaction) -> object:
            # The framework asks about some tools before any policy can say no. Resuming tells the model why.
            if tx.decision(decision_id).verdict == BLOCKED:
                return None
            return approvals.record_review(tx, decision_id, review, trace)

        outcome, _ = await self.recorder.writer.commit(job)
        if isinstance(outcome, Refusal):
            raise outcome.error("The review", decision_id)

    async def _weigh(self, proposal: Proposal, scope: Scope, trace: Trace) -> Case:
        recorder, run = self.recorder, scope.run
        conversations, started = (run.conversations, run.tree.history) if run else ((), set[str]())
        if conversations and self.policy and recorder.policy_settings.reads_history:
            recalled = await recorder.writer.commit(lambda tx: history.recall(tx, conversations), sync=False)
            started = started | recalled.value
        agent = run.agent if run else label(recorder.settings.agent_id or "agent")
        try:
            arguments = with_defaults(proposal.tool, proposal.arguments)
            encoded, ruling = encode(arguments), None
        except Unencodable as error:
            arguments, encoded, ruling = {}, None, _own_ruling("unreadable-arguments", str(error))
        call = Call(label(proposal.tool.name), arguments, scope.subject, agent, tuple(sorted(started)))
        ruling = ruling or await self._rule(call, proposal, scope)
        return Case(
            proposal,
            call,
            encoded,
            ruling,
            recorder.policy_settings,
            Account(recorder.settings.workspace_id, scope.subject, run.tree.id if run else None),
            conversations,
            _request_key(run, proposal.request_id),
            trace,
            recorder.settings.observe and ruling.rule_id != _POLICY_FAILED,
        )

    async def _rule(self, call: Call, proposal: Proposal, scope: Scope) -> Ruling:
        finite = is_finite(call.args)
        if self.policy is None:
            unscoped = scope.host is None and self.recorder.settings.require_scope
            ruling = _own_ruling("no-policy", NO_SCOPE.reason) if unscoped else Ruling("allow", "none", "", "none")
        else:
            try:
                decided = self.policy.decide(call)
                ruling = await decided if inspect.isawaitable(decided) else decided
                if not isinstance(ruling, Ruling):
                    raise TypeError
            except CoreUnavailable as error:
                return _own_ruling(_POLICY_FAILED, f"The policy could not be evaluated. {error}")
            except Exception as error:  # Its text could quote the arguments.
                return _own_ruling(_POLICY_FAILED, f"The policy failed with {type(error).__name__}.")
        if ruling.effect != "deny" and not finite:
            return ruling.not_a_number()
        if ruling.effect != "deny" and proposal.flaw:
            return _own_ruling("unreadable-arguments", proposal.flaw)
        if (
            ruling.effect == "allow"
            and proposal.always_ask
            and scope.host is None
            and not proposal.approved_by_application
        ):
            return replace(ruling, effect="ask", rule_id="always-require", reason="The tool always needs approval.")
        return ruling

    async def _job(self, case: Case, scope: Scope) -> Job[Answer]:
        recorder, proposal = self.recorder, case.proposal
        asked = (
            proposal.resumed and not scope.host and await self.find_request(proposal.request_id, proposal.decision_id)
        )
        if asked and proposal.approved_by_application and case.ruling.effect == "allow":
            superseded, _ = await recorder.writer.commit(partial(approvals.supersede, decision_id=asked), sync=False)
            asked = None if superseded else asked
        if earlier := scope.host.decision_id if scope.host else asked:
            await core_steps.catch_up(recorder, case, earlier, scope.run)
            return partial(
                admission.host_call if scope.host else admission.resumed_call, case=case, decision_id=earlier
            )
        if case.observe:
            return await self._observed_job(case, scope)
        if self.policy is None and not recorder.settings.require_scope:
            opening = await recorder.register(self._opening(case, scope, ungoverned="no_policy"), needed=True)
            return partial(admission.unenforced_call, case=case, opening=opening)
        opening = await recorder.register(self._opening(case, scope), needed=case.ruling.effect == "allow")
        return partial(admission.new_call, case=case, opening=opening)

    async def _observed_job(self, case: Case, scope: Scope) -> Job[Answer]:
        def opening(tx: Transaction) -> Opening:
            return self._opening(case, scope, would_have=admission.verdict(case, admission.obstacle(tx, case)))

        if self.recorder.mirror is None:
            return lambda tx: admission.unenforced_call(tx, case, opening(tx))
        # Core must have the first event before the ledger can, so here the limits are read a moment earlier.
        drafted, _ = await self.recorder.writer.commit(opening, sync=False)
        return partial(admission.unenforced_call, case=case, opening=await self.recorder.register(drafted, needed=True))

    def _opening(self, case: Case, scope: Scope, **more: object) -> Opening:
        recorder, run, call = self.recorder, scope.run, case.call
        proposer = run.last_reply if run else None
        header = recorder.header(
            "tool",
            subject=call.subject,
            parent_decision_id=run.decision_id if run else None,
            proposed_by=proposer.event_id if proposer else None,
            **more,
        )
        model = proposer.model if proposer else None
        return recorder.opening(
            header, call.agent, case.trace, recorder.new_salts(), model=model, tool=call.tool, arguments=case.encoded
        )

    async def _commit(self, job: Job[Answer], case: Case, authorizing: Span) -> Answer:
        writer = self.recorder.writer
        answers: list[Answer] = []

        def noting(tx: Transaction) -> Answer:
            answers.append(job(tx))
            return answers[-1]

        def taking_back(tx: Transaction, reason: str) -> None:
            if answers:
                admission.take_back(tx, case, answers[-1], "not_run", reason)

        try:
            answer, head = await writer.commit(noting)
        except asyncio.CancelledError:
            # The job still runs, and may admit the call. This one follows it in the queue.
            writer.post(partial(taking_back, reason=_CANCELLED))
            raise
        except LedgerUnavailable:
            # The commit may have landed although its reply was lost.
            writer.post(partial(taking_back, reason=_UNCONFIRMED))
            raise
        span.describe(authorizing, self.recorder, answer, head)
        return answer

    def _sweep_when_due(self) -> None:
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + SWEEP_INTERVAL_SECONDS
            self.recorder.writer.post(approvals.sweep)
            self.recorder.writer.post(limits.sweep)


def _own_ruling(rule_id: str, reason: str) -> Ruling:
    return Ruling("deny", rule_id, reason, "spanseal")


def _request_key(run: Run | None, request_id: str | None) -> str | None:
    """Some providers choose the request's id, so it is unique only within its conversation."""
    return f"{run.conversations[-1]}/{label(request_id)}" if run and run.conversations and request_id else None
