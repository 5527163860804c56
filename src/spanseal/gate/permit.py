"""The right to run one call, once, with exactly the arguments that were authorized."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

from opentelemetry.trace import Span

from spanseal.context import trace_of_span
from spanseal.errors import Denied, NotRecorded, SpansealError
from spanseal.evidence import refusals
from spanseal.evidence.canonical import Unencodable, encode
from spanseal.evidence.events import EXECUTED, Actor, Draft, new_id
from spanseal.evidence.payloads import Trace
from spanseal.evidence.refusals import Refusal
from spanseal.gate import endings
from spanseal.gate.admission import Admission, Signed
from spanseal.gate.admit import Allow
from spanseal.gate.defaults import read_within, with_defaults
from spanseal.gate.endings import Ending
from spanseal.gate.leaks import holds_secret
from spanseal.gate.recorder import UNDER_WAY, result_draft
from spanseal.gate.scope import Using
from spanseal.gate.ungoverned import UngovernedCall
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Job
from spanseal.policy.facts import Lesson, lessons

UNSEEN = object()  # In place of a result that the caller did not hand over.
_NOTHING = nullcontext()

T = TypeVar("T")


class Withheld(Denied):
    """The tool ran, and its caller does not get what it returned or raised."""


class Permit:
    """Run the tool through `run`, or else between `start` and `finish`. Always call `close`."""

    def __init__(self, admission: Admission, signed: Signed) -> None:
        self.decision_id = signed.decision.decision_id
        self.tool = admission.call.tool
        self.span: Span | None = None  # The framework's span for the execution, once the processor has seen it.
        self.span_tool = self.tool  # The name on that span, which differs for a renamed tool.
        self.is_lent = False  # Whether a guarded function has already run under it.
        self._admission = admission
        self._signed = signed
        self._recorder = admission.recorder
        self._spent = False
        UNDER_WAY[self] = self.decision_id

    async def run(
        self,
        arguments: Mapping[str, Any],
        invoke: Callable[[], Awaitable[T]],
        value_of: Callable[[T], object],
        around_gate: AbstractContextManager[None] = _NOTHING,
    ) -> T:
        """Spends the permit on `invoke`, and records how that ended.

        `value_of` gives the value to commit to, or an `Ending`. `around_gate` sees our errors, but not the tool's.
        """
        with around_gate:
            covered = await self.start(arguments)
        if not covered:
            return await self._run_uncovered(arguments, invoke, around_gate)
        try:
            with self.running():
                result = await invoke()
        except BaseException as error:
            with around_gate:
                await self.raised(error)
            raise
        value = value_of(result)
        with around_gate:
            await self.finish(value)
        return result

    async def start(self, arguments: Mapping[str, Any], *, or_refuse: bool = False) -> bool:
        """Spends the permit, or raises `Denied`. False means: run, but this permit only observed another call.

        On success it does not suspend, so nothing can change the arguments between this check and the tool.
        """
        unused, self._spent, enforced = not self._spent, True, self._signed.decision.enforced
        if unused and self.is_for(arguments):
            self._admission.memory.start(self.tool)
            return True
        refusal = refusals.CHANGED_SINCE if unused else refusals.PERMIT_SPENT
        await self._recorder.writer.commit(self._unstarted(refusal, unused and ("denied" if enforced else "skipped")))
        if enforced or or_refuse:
            raise refusal.error(self.tool, self.decision_id)
        return False

    def running(self) -> Using:
        """Goes around the tool itself."""
        return self._recorder.scopes.changed(step=self, permit=self)

    async def finish(self, value: object) -> None:
        """Raises `NotRecorded`, so that the model never sees a result that the ledger has not, or `Withheld`."""
        ending = value if type(value) is Ending else endings.of_result(value)
        if ending:
            withheld = self._holds_secret(ending.value)
            draft, learned = self._draft_of(ending), []
        else:
            event_id, encoded = new_id("evt"), None
            with suppress(Unencodable):  # It has happened, and is recorded without a commitment.
                encoded = None if value is UNSEEN else encode(value)
            withheld = self._holds_secret(value, encoded)
            committed = encoded and self._signed.salts.commit(event_id, "result", encoded)
            payload = self._trace.payload(tool=self.tool, result_commitment=committed)
            draft = Draft(EXECUTED, Actor("tool", self.tool), payload, event_id)
            learned = [] if withheld else self._lessons(value)
        try:
            await self._recorder.writer.settle(
                self._ending(draft, *learned, withheld=withheld, resumes=bool(ending and ending.resumes)),
                meanwhile=lambda tx: self._admission.memory.doubt(tx, learned, self.decision_id),
            )
        except SpansealError as error:
            raise NotRecorded(
                f"{self.tool} ran, but not recorded: {error} If the call stays `started`, find out what it did, and "
                f'call record_outcome("{self.decision_id}", ...).',
                self.decision_id,
            ) from None
        if withheld:
            raise self._withheld() from None

    async def raised(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            await self.finish(endings.of_error(error))
        else:  # Cancelled, so this must not suspend.
            self._recorder.writer.post(self._ending(self._draft_of(endings.of_error(error))))

    def close(self) -> None:
        if not self._spent:
            self._spent = True
            self._recorder.writer.post(self._unstarted(refusals.NOT_RUN, "skipped"))
        UNDER_WAY.pop(self, None)

    def is_for(self, arguments: Mapping[str, Any]) -> bool:
        """An observed call whose arguments the gate could not read covers any that it cannot."""
        tool, encoded = self._admission.proposal.tool, self._admission.encoded
        try:
            if encoded is None:
                read_within(tool, arguments, self._recorder.settings.max_argument_bytes)
            return encode(with_defaults(tool, arguments)) == encoded
        except Unencodable:
            return encoded is None

    @property
    def function(self) -> object:
        return self._admission.proposal.tool.function

    async def _run_uncovered(
        self,
        arguments: Mapping[str, Any],
        invoke: Callable[[], Awaitable[T]],
        around_gate: AbstractContextManager[None],
    ) -> T:
        """Observe mode stops nothing, so what runs in place of the judged call gets a record of its own."""
        trace = Trace(self._admission.trace.trace_id)
        call = UngovernedCall(self._recorder, "middleware", self.tool, trace, self._admission.run, arguments)
        call.span_tool = self.span_tool
        try:
            with self._recorder.scopes.changed(step=call):
                result = await invoke()
        except BaseException as error:
            call.ended("failed" if isinstance(error, Exception) else "unknown", type(error).__name__)
            self._withhold_uncovered(error, around_gate)
            raise
        call.ended("executed")
        self._withhold_uncovered(result, around_gate)
        return result

    def _withhold_uncovered(self, value: object, around_gate: AbstractContextManager[None]) -> None:
        if self._holds_secret(value):
            self._recorder.writer.post(self._unstarted(refusals.WITHHELD, False))
            with around_gate:
                raise self._withheld() from None

    def _holds_secret(self, value: object, encoded: bytes | None = None) -> bool:
        return holds_secret(self._recorder.writer.keyring.folder, value, encoded)

    def _withheld(self) -> Withheld:
        return Withheld(f"{self.tool} ran. {refusals.WITHHELD.reason}", self.decision_id, refusals.WITHHELD.rule_id)

    def _draft_of(self, ending: Ending) -> Draft:
        """A pause is signed as a kind of `unknown`, which every verifier reads."""
        if ending.status != "paused":
            return result_draft(self._trace, self.tool, ending.status, ending.error_type)
        draft = result_draft(self._trace, self.tool, "unknown")
        draft.payload["paused"] = True
        return draft

    @property
    def _trace(self) -> Trace:
        return trace_of_span(self.span) if self.span else self._admission.trace

    def _lessons(self, result: object) -> list[Lesson]:
        """An observed call teaches only what it would have under enforcement."""
        admission = self._admission
        if result is UNSEEN or self._signed.outcome != Allow():
            return []
        return lessons(admission.policies.facts, admission.call, result, admission.proposal.parse_result)

    def _ending(self, draft: Draft, *learned: Lesson, withheld: bool = False, resumes: bool = False) -> Job[None]:
        incident = refusals.WITHHELD.incident(self._trace, tool=self.tool) if withheld else None

        def job(tx: Transaction) -> None:
            if incident:
                tx.append(self.decision_id, incident)
            result = tx.append(self.decision_id, draft)
            self._admission.memory.has_started(tx, self.tool)
            self._admission.memory.learn(tx, learned, result)
            if resumes and self._signed.charged_at:
                self._admission.shares.hold(tx, self._signed.charged_at)

        return job

    def _unstarted(self, refusal: Refusal, status: str | bool) -> Job[None]:
        """With a `status`, the call ends without ever having started."""
        draft = refusal.incident(self._admission.trace, tool=self.tool, status=status or None)

        def job(tx: Transaction) -> None:
            tx.append(self.decision_id, draft)
            if status:
                self._admission.memory.never_started(tx, self.tool)

        return job
