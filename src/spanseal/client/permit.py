"""The right to run one call, once, with exactly the arguments that were authorized."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace
from opentelemetry.trace import Span

from spanseal.client import endings, rewriting
from spanseal.client.endings import Ending
from spanseal.client.proposal import Proposal, read_within, with_defaults
from spanseal.client.scope import Using
from spanseal.client.ungoverned import UngovernedCall
from spanseal.context import trace_of_span
from spanseal.errors import Denied, NotRecorded, SpansealError
from spanseal.evidence import refusals
from spanseal.evidence.canonical import Unencodable, Value, encode, label, plain
from spanseal.evidence.commitments import digest_of
from spanseal.evidence.payloads import Trace
from spanseal.evidence.refusals import Refusal
from spanseal.protocol.messages import Authorize, Finish, NeverStarted, Note, Screen, Shown, Verdict
from spanseal.protocol.readings import readings

if TYPE_CHECKING:
    from spanseal.client.client import Client

UNSEEN = object()  # In place of a result that the caller did not hand over.
# The decision of each call that this process is making, under any bridge.
UNDER_WAY: dict[object, str] = {}
_NOTHING = nullcontext()

T = TypeVar("T")


class Withheld(Denied):
    """The tool ran, and its caller does not get what it returned or raised."""


def _inside(value: object) -> Any:
    return value.value if type(value) is Ending else value


class Permit:
    """Run the tool through `run`, or else between `start` and `finish`. Always call `close`."""

    def __init__(self, client: "Client", proposal: Proposal, request: Authorize, verdict: Verdict) -> None:
        self.decision_id = verdict.decision_id
        self.tool = label(proposal.tool.name)
        self.function = proposal.tool.function
        self.span: Span | None = None  # The framework's span for the execution, once the processor has seen it.
        self.span_tool = self.tool  # The name on that span, which differs for a renamed tool.
        self.is_screened = verdict.screens_result  # Whether a rule may mask or withhold its result.
        self.is_lent = False  # Whether a guarded function has already run under it.
        self._client = client
        self._run = client.scopes.get().run
        self._proposal = proposal
        self._request = request
        self._verdict = verdict
        self._spent = self._reported = False
        UNDER_WAY[self] = self.decision_id

    @property
    def warrant(self) -> str | None:
        return self._verdict.warrant

    async def run(
        self,
        arguments: Mapping[str, Any],
        invoke: Callable[[], Awaitable[T]],
        value_of: Callable[[T], object],
        around_gate: AbstractContextManager[None] = _NOTHING,
    ) -> T:
        """Spends the permit on `invoke`, and records how that ended.

        `value_of` gives the value to commit to, or an `Ending`. `around_gate` sees our errors, but not the tool's.
        What comes back is the result as the model may see it.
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
            return await self._end(result, value, value_of)

    async def start(self, arguments: Mapping[str, Any], *, or_refuse: bool = False) -> bool:
        """Spends the permit, or raises `Denied`. False means: run, but this permit only observed another call.

        On success it does not suspend, so nothing can change the arguments between this check and the tool.
        """
        unused, self._spent = not self._spent, True
        if unused and self.is_for(arguments):
            if self._run:
                self._run.tree.started.add(self.tool)
            return True
        if unused:
            self._reported = True
            await self._client.gate.ask(NeverStarted(call=self._request.id, because="changed"))
        else:
            await self._client.gate.ask(self._note(refusals.PERMIT_SPENT))
        if self._verdict.enforced or or_refuse:
            raise (refusals.CHANGED_SINCE if unused else refusals.PERMIT_SPENT).error(self.tool, self.decision_id)
        return False

    def running(self) -> Using:
        """Goes around the tool itself."""
        return self._client.scopes.changed(step=self, permit=self)

    async def finish(self, value: object) -> Any:
        """Returns the value, or an `Ending`'s, as the model may see it.

        Raises `NotRecorded`, so that the model never sees a result that the ledger has not, or `Withheld`.
        """
        return await self._end(_inside(value), value, lambda shown: shown)

    async def _end(self, result: T, value: object, value_of: Callable[[T], object]) -> T:
        ending = value if type(value) is Ending else endings.of_result(value)
        finish = self._ended(ending) if ending else self._executed(value)
        is_shown = value is not UNSEEN and finish.status != "paused" and not finish.withheld
        screen = self._screen(finish, _inside(value)) if self.is_screened and is_shown else None
        self._reported, shown = True, None
        try:
            if screen:
                shown = await self._client.gate.ask(screen)
            else:
                await self._client.gate.ask(finish)
        except asyncio.CancelledError:
            if screen:  # Unlike `Finish`, it may not have been queued yet.
                self._client.gate.tell(screen.given_up)
            raise
        except SpansealError as error:
            raise NotRecorded(
                f"{self.tool} ran, but not recorded: {error} If the call stays `started`, find out what it did, and "
                f'have the host call record_outcome("{self.decision_id}", ...).',
                self.decision_id,
            ) from None
        if finish.withheld:
            raise self._withheld() from None
        return self._rewritten(result, screen.result, shown, value_of) if screen and shown else result

    def _screen(self, finish: Finish, value: object) -> Screen:
        try:
            if finish.status == "unknown":  # Such as a generator, which has yet to give its result.
                raise Unencodable
            result = Value(plain(rewriting.as_told(value)))
        except Exception:  # Also from an exception's own code.
            return Screen(finish=finish)
        if finish.status == "failed":
            finish = replace(finish, digest=digest_of(result.encoded), arguments=self._request.arguments)
        return Screen(finish=finish, result=result)

    def _rewritten(self, result: Any, before: Value | None, shown: Shown, value_of: Callable[[Any], object]) -> Any:
        """It is handed on only if it is exactly what the gate has committed to."""
        if shown.withheld is not None:
            raise Withheld(shown.withheld, self.decision_id, shown.rule_id) from None
        if not (before and shown.result):
            return result
        masked = shown.result.value
        as_plain = RuntimeError(masked) if isinstance(result, BaseException) else masked
        for each in (rewriting.swapped(result, dict(rewriting.swaps(before.value, masked))), as_plain):
            with suppress(Exception):  # An adapter may not know the plain form.
                if encode(rewriting.as_told(_inside(value_of(each)))) == shown.result.encoded:
                    return each
        raise Withheld(f"{self.tool} ran. Its result is withheld, as it cannot be masked.", self.decision_id) from None

    async def raised(self, error: BaseException) -> None:
        """Raises another error in its place, if its text was masked."""
        if isinstance(error, Exception):
            if (shown := await self.finish(endings.of_error(error))) is not error:
                raise shown from None
        else:  # Cancelled, so this must not suspend.
            self._reported = True
            self._client.gate.tell(self._ended(endings.of_error(error)))

    def close(self) -> None:
        if not self._reported:
            not_run = NeverStarted(call=self._request.id, because="not_run")
            self._client.gate.tell(self._ended(Ending("unknown")) if self._spent else not_run)
        self._spent = self._reported = True
        UNDER_WAY.pop(self, None)

    def is_for(self, arguments: Mapping[str, Any]) -> bool:
        """An observed call whose arguments the gate could not read covers any that it cannot."""
        tool, authorized = self._proposal.tool, self._request.arguments
        try:
            if authorized is None:
                read_within(tool, arguments, self._client.settings.max_argument_bytes)
                return False
            return encode(with_defaults(tool, arguments)) == authorized.encoded
        except Unencodable:
            return authorized is None

    async def _run_uncovered(
        self,
        arguments: Mapping[str, Any],
        invoke: Callable[[], Awaitable[T]],
        around_gate: AbstractContextManager[None],
    ) -> T:
        """Observe mode stops nothing, so what runs in place of the judged call gets a record of its own."""
        trace = Trace(self._request.trace.trace_id)
        call = UngovernedCall(self._client, "middleware", self.tool, trace, self._run, arguments)
        call.span_tool = self.span_tool
        try:
            with self._client.scopes.changed(step=call):
                result = await invoke()
        except BaseException as error:
            call.ended("failed" if isinstance(error, Exception) else "unknown", type(error).__name__)
            self._withhold_uncovered(error, around_gate)
            raise
        call.ended("executed")
        self._withhold_uncovered(result, around_gate)
        return result

    def _withhold_uncovered(self, value: object, around_gate: AbstractContextManager[None]) -> None:
        if self._client.own_files.are_shown_by(value, None):
            self._client.gate.tell(self._note(refusals.WITHHELD))
            with around_gate:
                raise self._withheld() from None

    def _withheld(self) -> Withheld:
        return Withheld(f"{self.tool} ran. {refusals.WITHHELD.reason}", self.decision_id, refusals.WITHHELD.rule_id)

    def _note(self, refusal: Refusal) -> Note:
        return Note(decision_id=self.decision_id, refusal=refusal, tool=self.tool, trace=self._request.trace)

    def _ended(self, ending: Ending) -> Finish:
        return Finish(
            call=self._request.id,
            status=ending.status,
            error_type=ending.error_type,
            withheld=self._client.own_files.are_shown_by(ending.value, None),
            resumes=ending.resumes,
            trace=trace_of_span(self.span) if self.span else None,
        )

    def _executed(self, value: object) -> Finish:
        encoded = None
        with suppress(Unencodable):  # It has happened, and is recorded without a commitment.
            encoded = None if value is UNSEEN else encode(value)
        finish = Finish(
            call=self._request.id,
            status="executed",
            digest=digest_of(encoded) if encoded else None,
            withheld=self._client.own_files.are_shown_by(value, encoded),
            trace=trace_of_span(self.span) if self.span else None,
        )
        if value is UNSEEN or finish.withheld or not self._verdict.reads_result:
            return finish
        found = tuple(tuple(map(Value, views)) for views in readings(value, self._proposal.parse_result))
        return replace(finish, arguments=self._request.arguments, readings=found)
