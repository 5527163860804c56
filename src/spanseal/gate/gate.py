"""The gate: no tool runs until its decision is signed and on disk."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from opentelemetry.trace import Span

from spanseal.context import trace_of_span
from spanseal.errors import Denied, LedgerUnavailable, NotYet, PolicyError
from spanseal.evidence import refusals
from spanseal.evidence.canonical import Unencodable, is_finite, label
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import Trace
from spanseal.evidence.refusals import Refusal
from spanseal.gate import pins, recalling, span
from spanseal.gate.admission import Admission, Signed, asked_at
from spanseal.gate.admit import Allow, Ask, Attempt, Refuse
from spanseal.gate.defaults import read_within
from spanseal.gate.memory import Memory, Tree
from spanseal.gate.permit import Permit
from spanseal.gate.proposal import Proposal, Tool, Waiting
from spanseal.gate.recorder import UNDER_WAY, Recorder
from spanseal.gate.resuming import Resuming, request_key
from spanseal.gate.scope import Scope
from spanseal.gate.sweeping import Sweeper
from spanseal.ledger.mirror import Opening, unacknowledged
from spanseal.ledger.state.pins import Pin, note
from spanseal.ledger.transaction import Transaction
from spanseal.policy.combined import Policies
from spanseal.policy.own_files import names_own_file
from spanseal.policy.protocol import Call, Ruling

# A call is judged anew each time that another one changes what its rules read.
MAX_RULINGS_PER_CALL = 100
_NO_POLICY_OBJECTS = Ruling("allow", "none", "", "none")


class Gate:
    """All that an adapter uses, with the `Run` and the `Permit` that it gives out."""

    def __init__(
        self, recorder: Recorder, on_answer: Callable[[float, str | None], None], own_paths: Sequence[str]
    ) -> None:
        """`on_answer` is told the seconds that each `authorize` took, and the type of any failure."""
        self.recorder = recorder
        self._on_answer = on_answer
        self.own_paths = own_paths  # The ledger, the keys folder and the policy files, which no call may name.
        self.scopes = recorder.scopes
        self.resuming = Resuming(recorder)
        self._sweeper = Sweeper(recorder.writer)
        self._noted: set[Pin] = set()

    async def authorize(self, proposal: Proposal) -> Permit | Waiting:
        """Raises `Denied`, `PolicyError` or `LedgerUnavailable`. In each case the tool must not run.

        1. Find the decision that the call continues, if there is one.
        2. Recall the history and the facts that the policy reads, and ask it.
        3. In one synced transaction, let `admit` decide, and sign the outcome.
        4. If there is a mirror, wait until it has that too.
        """
        began, failure = time.perf_counter(), None
        try:
            return await self._authorize(proposal)
        except (PolicyError, LedgerUnavailable) as error:
            failure = "PolicyError" if isinstance(error, PolicyError) else "LedgerUnavailable"
            raise
        finally:
            self._on_answer(time.perf_counter() - began, failure)

    async def _authorize(self, proposal: Proposal) -> Permit | Waiting:
        scope = self.scopes.get()
        if scope.run:
            await scope.run.open()
            scope.run.charge_time()
        self._sweeper.sweep_when_due()
        authorizing = span.start(label(proposal.tool.name), proposal.call_id and label(proposal.call_id), scope.run)
        try:
            trace, policies = trace_of_span(authorizing), self.recorder.policies.current
            earlier, claims = await self.resuming.take_up(proposal, scope, trace)
            rulings, opening = 0, None
            while True:
                admission = await self._judge(policies, proposal, scope, trace, earlier, claims)
                if (rulings := rulings + 1) == MAX_RULINGS_PER_CALL:
                    admission.refused = Refuse(refusals.UNSETTLED, "stands")
                if self.recorder.mirror.is_on and not admission.earlier:
                    opening = admission.opening = opening or await self._register(admission)
                if signed := await self._commit(admission, authorizing):
                    return await self._act_on(admission, signed)
        except (PolicyError, LedgerUnavailable) as error:
            span.fail(authorizing, type(error))
            raise
        finally:
            authorizing.end()

    def stops_run(self, denial: Denied) -> bool:
        """Whether the caller gets a denial as an error, or the model gets it as the call's result."""
        on_deny = self.recorder.settings.on_deny or ("raise" if self.scopes.get().host else "tell_model")
        return on_deny == "raise" or isinstance(denial, NotYet)

    def enforces(self) -> bool:
        """Whether a call outside a host's decision would get a signed verdict."""
        settings = self.recorder.settings
        return not settings.observe and (bool(self.recorder.policies.current.members) or settings.require_scope)

    def model_call_refusal(self, scope: Scope, offers_hosted_tools: bool) -> Refusal | None:
        policies = self.recorder.policies.current
        if not policies.members and scope.host is None and self.recorder.settings.require_scope:
            return refusals.MODEL_WITHOUT_POLICY
        return refusals.HOSTED_TOOL if offers_hosted_tools and policies.settings.hosted_tools == "deny" else None

    def notice(self, tools: Iterable[Tool]) -> None:
        """Keeps the definitions that the model is offered, so that a person can review them before any call."""
        recorder, settings = self.recorder, self.recorder.policy_settings
        offered = {pins.pin_of(tool) for tool in tools if pins.applies(settings, tool)}
        if not offered <= self._noted:
            self._noted = offered
            recorder.writer.post(partial(note, workspace_id=recorder.settings.workspace_id, pins=offered))

    async def _judge(
        self,
        policies: Policies,
        proposal: Proposal,
        scope: Scope,
        trace: Trace,
        earlier: Decision | None,
        claims: Mapping[str, Any],
    ) -> Admission:
        recorder, settings, run, tool = self.recorder, self.recorder.settings, scope.run, label(proposal.tool.name)
        tree, conversations = (run.tree, run.conversations) if run else (Tree(None), ())
        memory = Memory(recorder.writer.secret, settings.workspace_id, scope.subject, tree, conversations)
        ruling: Refusal | None = None
        try:
            arguments, encoded = read_within(proposal.tool, proposal.arguments, settings.max_argument_bytes)
        except Unencodable as error:
            arguments, encoded, ruling = {}, None, refusals.unreadable(str(error))
        named = _texts_of(proposal.arguments) if encoded is None else arguments
        if names_own_file(named, self.own_paths, policies.shell_arguments(tool)):
            ruling = refusals.OWN_FILES
        agent = run.known_agent if run else settings.agent_id
        now = policies.settings.fixed_time or recorder.writer.now()
        call = Call(tool, arguments, scope.subject, agent or "", claims=claims, now=now)
        flaw = refusals.unreadable(proposal.flaw) if proposal.flaw else None
        unscoped = not policies.members and scope.host is None
        ungoverned = unscoped and not settings.require_scope
        if not (tree.id or conversations) and policies.needs_run(tool):
            ruling = ruling or refusals.NO_RUN
        ruled = await recalling.rule(recorder.writer, policies, memory, call, asked_at(earlier), ruling)
        attempt = Attempt(
            tool=proposal.tool,
            ruling=ruled.ruling or (refusals.NO_POLICY if unscoped and not ungoverned else _NO_POLICY_OBJECTS),
            workspace_id=settings.workspace_id,
            agent=agent,
            subject=scope.subject,
            flaw=flaw if b'"$number"' not in (encoded or b"") or is_finite(arguments) else refusals.NOT_A_NUMBER,
            always_ask=proposal.always_ask and not proposal.approved_by_application and scope.host is None,
            mode="observe" if settings.observe else "ungoverned" if ungoverned else "enforce",
        )
        if earlier and proposal.approved_by_application and await self.resuming.supersede(earlier, attempt):
            earlier = None
        return Admission(
            recorder=recorder,
            policies=policies,
            proposal=proposal,
            attempt=attempt,
            call=ruled.call,
            encoded=encoded,
            run=run,
            trace=trace,
            request=request_key(run, proposal.request_id),
            earlier=scope.host.decision_id if scope.host else earlier.decision_id if earlier else None,
            memory=memory,
            reads=ruled.reads,
            recalled=ruled.recalled,
            facts_from=ruled.facts_from,
        )

    async def _commit(self, admission: Admission, authorizing: Span) -> Signed | None:
        writer, outcomes = self.recorder.writer, list[Signed | None]()

        def noting(tx: Transaction) -> Signed | None:
            outcomes.append(admission.record(tx))
            return outcomes[-1]

        def taking_back(tx: Transaction, refusal: Refusal) -> None:
            if outcomes and (last := outcomes[-1]):
                admission.take_back(tx, last, refusal)

        try:
            signed, head = await writer.commit(noting, ahead=admission.ahead)
        except asyncio.CancelledError:
            # The job still runs, and may admit the call. This one follows it in the queue.
            writer.post(partial(taking_back, refusal=refusals.CANCELLED))
            raise
        except LedgerUnavailable:
            # The commit may have landed although its reply was lost.
            writer.post(partial(taking_back, refusal=refusals.UNCONFIRMED))
            raise
        if signed:
            refusal = signed.outcome.refusal if isinstance(signed.outcome, Refuse) else None
            span.describe(authorizing, self.recorder, signed.decision, refusal, head)
        return signed

    async def _register(self, admission: Admission) -> Opening:
        """The mirror must have a decision's first event before the ledger can."""
        attempt, outcome = admission.attempt, None
        if attempt.mode != "enforce":
            outcome, _ = await self.recorder.writer.commit(admission.foresee, sync=False)
            admission.refused = outcome if isinstance(outcome, Refuse) else admission.refused
        allowed = isinstance(attempt.ruling, Ruling) and attempt.ruling.effect == "allow" and not attempt.always_ask
        may_run = allowed or isinstance(outcome, Allow)
        return await self.recorder.mirror.register(admission.first_event(outcome), needed=may_run)

    async def _act_on(self, admission: Admission, signed: Signed) -> Permit | Waiting:
        mirror, tool, decision_id = self.recorder.mirror, admission.call.tool, signed.decision.decision_id
        match signed.outcome:
            case Refuse(Refusal(refusals.POLICY_FAILED, reason)):
                raise PolicyError(f"{reason} {tool} did not run.")
            case Refuse(Refusal(refusals.NOT_ACKNOWLEDGED, reason)):
                raise unacknowledged(mirror, tool, reason)
            case Refuse(refusal, decision):
                raise refusal.error(tool, decision_id, not_yet=decision == "waits")
            case Ask():
                await mirror.share(decision_id)
                return Waiting(decision_id)
        if mirror.is_on:
            await self._confirm(admission, signed)
        return Permit(admission, signed)

    async def _confirm(self, admission: Admission, signed: Signed) -> None:
        """Returns once the mirror has the event that admits the call. Otherwise the call is taken back."""
        mirror, post = self.recorder.mirror, self.recorder.writer.post
        UNDER_WAY[signed.request_id] = signed.decision.decision_id
        try:
            await mirror.confirm(signed.decision.decision_id, str(signed.request_id))
        except (asyncio.CancelledError, LedgerUnavailable) as error:
            cause = f"The run was cancelled before {mirror.name} answered."
            cause = str(error) if isinstance(error, LedgerUnavailable) else cause
            post(partial(admission.take_back, signed=signed, refusal=refusals.not_acknowledged(cause)))
            if isinstance(error, LedgerUnavailable):
                raise unacknowledged(mirror, admission.call.tool, cause) from None
            raise
        finally:
            del UNDER_WAY[signed.request_id]


def _texts_of(arguments: Mapping[str, Any]) -> dict[str, str]:
    """What can still be checked of arguments that are too large or odd to be read. An observed call runs with them."""
    try:
        return {str(name): value for name, value in arguments.items() if isinstance(value, str)}
    except Unencodable:
        return {}
