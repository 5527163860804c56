"""The gate for any Python code: `bridge.run`, `bridge.authorize` and `bridge.guard`. See docs/any-code.md."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack, contextmanager
from functools import wraps
from types import TracebackType
from typing import Any, Self

from opentelemetry.trace import use_span

from spanseal.context import blocking
from spanseal.errors import BadInput, Denied
from spanseal.evidence.attributes import INVOKE_AGENT
from spanseal.evidence.canonical import Json
from spanseal.evidence.names import checked_name
from spanseal.gate import span
from spanseal.gate.gate import Gate
from spanseal.gate.permit import UNSEEN, Permit
from spanseal.gate.proposal import Proposal, Tool
from spanseal.gate.recorder import UNDER_WAY
from spanseal.gate.runs import ImpliedRun, Run
from spanseal.gate.waiting import Waiter
from spanseal.tracing.processor import EvidenceProcessor


class RunBlock:
    """The calls inside it share `history`, facts and the limits per run."""

    def __init__(self, gate: Gate, agent: str | None, conversation: str | None) -> None:
        self._gate = gate
        self._agent = None if agent is None else checked_name("agent", agent)
        if not isinstance(conversation, str | None):
            raise BadInput(f"conversation must be a string, not {type(conversation).__name__}.")
        self._conversation = None if conversation is None else checked_name("conversation", conversation)
        self._entered: ExitStack | None = None

    def __enter__(self) -> None:
        with self._beginning() as run:
            if self._gate.recorder.mirror.is_on:
                blocking(run.open())
            run.open_locally()

    async def __aenter__(self) -> None:
        with self._beginning() as run:
            await run.open()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._run.close(kind.__name__ if kind else None)
        if kind and self._run.span:
            span.fail(self._run.span, kind)
        if self._entered:
            self._entered.close()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.__exit__(kind)

    @contextmanager
    def _beginning(self) -> Iterator[Run]:
        """The run is opened before its block starts, where calls on several threads would race to open it."""
        if self._entered:
            raise BadInput("This `bridge.run(...)` was entered before. Call it anew for each run.")
        scopes, stack = self._gate.scopes, ExitStack()
        scope = scopes.get()
        agent = self._agent or (scope.run.known_agent if scope.run else None)
        run = self._run = Run(self._gate.recorder, agent, scope, self._conversation)
        run.span_name, self._entered = f"{INVOKE_AGENT} {run.agent}", stack
        stack.enter_context(scopes.using(run.scope))
        started = span.start_run(run.span_name, run.agent)
        stack.enter_context(use_span(started, end_on_exit=True, record_exception=False, set_status_on_exception=False))
        run.adopt(started)
        try:
            yield run
        except BaseException as error:
            self.__exit__(type(error))
            raise


class Authorization:
    """Entering it authorizes one call, and leaving it records the end. Set `result` to commit to what it returned."""

    def __init__(self, gate: Gate, processor: EvidenceProcessor, proposal: Proposal, ask_timeout: float | None) -> None:
        self.result: object = UNSEEN
        self._gate = gate
        self._processor = processor
        self._proposal = proposal
        self._waiter = Waiter(gate, None, ask_timeout)
        self._entered: ExitStack | None = None

    @property
    def decision_id(self) -> str:
        """A ready idempotency key."""
        return self._permit.decision_id

    def __enter__(self) -> Self:
        blocking(self._start())
        return self._running()

    async def __aenter__(self) -> Self:
        await self._start()
        return self._running()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._stop_running()
        blocking(self._end(error))

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._stop_running()
        await self._end(error)

    async def _start(self) -> None:
        if self._entered:
            raise BadInput("A permit is for one call. Call `bridge.authorize(...)` anew for each.")
        self._entered = ExitStack()
        gate, proposal, scope = self._gate, self._proposal, self._gate.scopes.get()

        # A library's spans say where the call belongs. They can be sampled away, so they have no say in its verdict.
        enclosing, claimed = self._processor.current_run(), self._processor.claim(proposal.tool.name)
        run = scope.run if enclosing is scope.run else ImpliedRun.within(gate.recorder, scope, enclosing)
        with gate.scopes.changed(run=run):
            try:
                self._permit = await self._waiter.authorize(proposal)
            except Denied as denial:
                if claimed and denial.decision_id:
                    gate.recorder.stamp(claimed, denial.decision_id)
                raise
        self._permit.is_lent = True
        if claimed:
            self._permit.span = claimed
            gate.recorder.stamp(claimed, self._permit.decision_id)
        try:
            await self._permit.start(proposal.arguments, or_refuse=True)
        except BaseException:
            self._permit.close()
            raise

    def _running(self) -> Self:
        if self._entered:
            self._entered.enter_context(self._permit.running())
        return self

    def _stop_running(self) -> None:
        if self._entered:
            self._entered.close()

    async def _end(self, error: BaseException | None) -> None:
        try:
            await (self._permit.raised(error) if error else self._permit.finish(self.result))
        finally:
            self._permit.close()


class Guard:
    """Turns a function's call into a proposal."""

    def __init__(self, function: Callable[..., Any], name: str | None, exclude: Collection[str]) -> None:
        if not inspect.isroutine(function) or isinstance(function, staticmethod | classmethod):
            raise BadInput("guard takes a function. Put it directly above the `def`, below any tool decorator.")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise BadInput("A generator runs after its call has returned. Use `bridge.authorize` inside it.")
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters
        if isinstance(exclude, str):
            raise BadInput(f'exclude is a list of parameters. Write exclude=["{exclude}"].')
        if unknown := sorted(set(exclude) - parameters.keys()):
            raise BadInput(f"exclude: {function.__name__} has {', '.join(parameters)}, and has no {unknown[0]}.")
        self._excluded = {*exclude, *({"self", "cls"} & set(list(parameters)[:1]))}
        declared: Json = {key: {} for key in parameters if key not in self._excluded}
        name = function.__name__ if name is None else checked_name("name", name)
        self.tool = Tool(name, inspect.getdoc(function) or "", {"type": "object", "properties": declared})

    def proposal(self, positional: tuple[Any, ...], named: Mapping[str, Any]) -> Proposal:
        bound = self._signature.bind(*positional, **named)
        bound.apply_defaults()
        arguments = {key: value for key, value in bound.arguments.items() if key not in self._excluded}
        for key, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD and key in arguments:
                extra = arguments.pop(key)
                if not arguments.keys().isdisjoint(extra):
                    raise TypeError(f"{self.tool.name}() got a keyword with the name of a positional parameter.")
                arguments |= extra
        return Proposal(self.tool, arguments)


def guarded(
    gate: Gate,
    processor: EvidenceProcessor,
    function: Callable[..., Any],
    guard: Guard,
    ask_timeout: float | None,
    tells_model: bool,
) -> Callable[..., Any]:
    def borrows_permit(proposal: Proposal) -> bool:
        """Whether this is the very call that an adapter has authorized, and is now making."""
        permit = gate.scopes.get().step
        # A task that a tool leaves behind still has that tool's permit in its context.
        if not isinstance(permit, Permit) or permit.is_lent or permit not in UNDER_WAY:
            return False
        is_this = getattr(permit.function, "__func__", permit.function) is wrapper
        permit.is_lent = is_this or (permit.tool == guard.tool.name and permit.is_for(proposal.arguments))
        return permit.is_lent

    @wraps(function)
    def call(*positional: Any, **named: Any) -> Any:
        proposal = guard.proposal(positional, named)
        if borrows_permit(proposal):
            return function(*positional, **named)
        with ExitStack() as stack:
            try:
                permit = stack.enter_context(Authorization(gate, processor, proposal, ask_timeout))
            except Denied as denial:
                if tells_model:
                    return str(denial)
                raise
            permit.result = function(*positional, **named)
            if inspect.iscoroutine(permit.result):  # It would run after its end was recorded.
                permit.result.close()
                raise BadInput(f"{guard.tool.name} returned a coroutine. Guard the `async def` itself.")
        return permit.result

    @wraps(function)
    async def call_async(*positional: Any, **named: Any) -> Any:
        proposal = guard.proposal(positional, named)
        if borrows_permit(proposal):
            return await function(*positional, **named)
        async with AsyncExitStack() as stack:
            try:
                permit = await stack.enter_async_context(Authorization(gate, processor, proposal, ask_timeout))
            except Denied as denial:
                if tells_model:
                    return str(denial)
                raise
            permit.result = await function(*positional, **named)
        return permit.result

    processor.expect_guard(guard.tool.name)
    wrapper = call_async if inspect.iscoroutinefunction(function) else call
    return wrapper
