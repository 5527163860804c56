"""The right to run one call, once, with exactly the arguments that were authorized."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

from opentelemetry.trace import Span

from spanseal.errors import NotRecorded, SpansealError
from spanseal.evidence.canonical import Unencodable, encode
from spanseal.evidence.commitments import Salts
from spanseal.evidence.events import EXECUTED, Actor, Draft, new_id
from spanseal.evidence.payloads import Trace
from spanseal.gate.case import Case, Refusal
from spanseal.gate.defaults import with_defaults
from spanseal.gate.recorder import UNDER_WAY, Recorder, commit_if_possible, incident, trace_of_span
from spanseal.gate.runs import Run
from spanseal.gate.ungoverned import UngovernedCall, result_draft

_CHANGED = Refusal("call_changed", "The arguments were changed after they were authorized.")
_USED = Refusal("already_used", "The call was authorized to run once, and cannot run again.")
_NOTHING = nullcontext()

T = TypeVar("T")


class Failure(NamedTuple):
    """A tool's error that its framework returns as a value."""

    error_type: str


class Permit:
    """An adapter runs the tool through `run`, and always calls `close`."""

    def __init__(
        self, recorder: Recorder, case: Case, decision_id: str, salts: Salts, run: Run | None, enforced: bool
    ) -> None:
        self.decision_id = decision_id
        self.tool = case.call.tool
        self.span: Span | None = None  # The framework's span for the execution, once the processor has seen it.
        self.span_tool = self.tool  # The name on that span, which differs for a renamed tool.
        self._recorder = recorder
        self._case = case
        self._salts = salts
        self._run = run
        self._enforced = enforced
        self._spent = False
        UNDER_WAY[self] = decision_id

    async def run(
        self,
        arguments: Mapping[str, Any],
        invoke: Callable[[], Awaitable[T]],
        value_of: Callable[[T], object],
        around_gate: AbstractContextManager[None] = _NOTHING,
    ) -> T:
        """Spends the permit on `invoke`, and records how that ended.

        `value_of` gives the value to commit to, or a `Failure`. `around_gate` sees our errors, but not the tool's.
        """
        with around_gate:
            covered = await self._start(arguments)
        if not covered:
            return await self._run_uncovered(arguments, invoke)
        try:
            with self._recorder.scopes.changed(step=self, permit=self):
                result = await invoke()
        except Exception as error:
            with around_gate:
                await self._failed(type(error).__name__)
            raise
        except BaseException:  # Cancelled. A tool in a thread carries on, so nobody knows what it did.
            self._post(result_draft(self._trace, self.tool, "unknown"))
            raise
        value = value_of(result)
        with around_gate:
            await (self._failed(value.error_type) if isinstance(value, Failure) else self._returned(value))
        return result

    def close(self) -> None:
        if not self._spent:
            self._spent = True
            reason = "The call was authorized, but something else answered it or it was cancelled first."
            self._post(incident(self._case.trace, "not_run", reason, tool=self.tool, status="skipped"))
        UNDER_WAY.pop(self, None)

    async def _start(self, arguments: Mapping[str, Any]) -> bool:
        """Spends the permit, or raises `Denied`. False means: run, but this permit does not cover it.

        On success it does not suspend, so nothing can change the arguments between this check and the tool.
        """
        unused, self._spent = not self._spent, True
        if unused and self._encoded(arguments) == self._case.encoded:
            if self._run:
                self._run.tree.history.add(self.tool)
            return True
        refusal, status = (_CHANGED, "denied" if self._enforced else "skipped") if unused else (_USED, None)
        draft = incident(self._case.trace, refusal.code, refusal.reason, tool=self.tool, status=status)
        await self._recorder.writer.commit(lambda tx: tx.append(self.decision_id, draft))
        if self._enforced:
            raise refusal.error(self.tool, self.decision_id)
        return False

    async def _run_uncovered(self, arguments: Mapping[str, Any], invoke: Callable[[], Awaitable[T]]) -> T:
        """Observe mode stops nothing, so what runs in place of the judged call gets a record of its own."""
        trace = Trace(self._case.trace.trace_id)
        call = UngovernedCall(self._recorder, "middleware", self.tool, trace, self._run, arguments)
        call.span_tool = self.span_tool
        try:
            with self._recorder.scopes.changed(step=call):
                result = await invoke()
        except BaseException as error:
            call.ended("failed" if isinstance(error, Exception) else "unknown", type(error).__name__)
            raise
        call.ended("executed")
        return result

    async def _returned(self, result: object) -> None:
        """Raises `NotRecorded`, so that the model never sees a result that the ledger has not."""
        event_id = new_id("evt")
        committed = commit_if_possible(self._salts, event_id, "result", result)
        payload = self._trace.payload(tool=self.tool, result_commitment=committed)
        await self._settle(Draft(EXECUTED, Actor("tool", self.tool), payload, event_id))

    async def _failed(self, error_type: str) -> None:
        await self._settle(result_draft(self._trace, self.tool, "failed", error_type))

    @property
    def _trace(self) -> Trace:
        return trace_of_span(self.span) if self.span else self._case.trace

    def _encoded(self, arguments: Mapping[str, Any]) -> bytes | None:
        try:
            return encode(with_defaults(self._case.proposal.tool, arguments))
        except Unencodable:
            return None

    async def _settle(self, draft: Draft) -> None:
        try:
            await self._recorder.writer.settle(lambda tx: tx.append(self.decision_id, draft))
        except SpansealError as error:
            raise NotRecorded(
                f"{self.tool} ran, but not recorded: {error} Once you know what it did, call "
                f'record_outcome("{self.decision_id}", ...).',
                self.decision_id,
            ) from None

    def _post(self, draft: Draft) -> None:
        self._recorder.writer.post(lambda tx: tx.append(self.decision_id, draft))
