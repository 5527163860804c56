"""The gate for any Python code: `bridge.run`, `bridge.authorize` and `bridge.guard`. See docs/any-code.md."""

import inspect
import os
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import TracebackType
from typing import Any, Self

from opentelemetry.trace import use_span

from spanseal.adapters.signature import Signature
from spanseal.client import spans
from spanseal.client.client import Client
from spanseal.client.permit import UNDER_WAY, UNSEEN, Permit, Withheld
from spanseal.client.proposal import Proposal, Tool
from spanseal.client.runs import ImpliedRun, Run
from spanseal.client.waiting import Waiter
from spanseal.context import blocking
from spanseal.errors import BadInput, Denied, NotRecorded
from spanseal.evidence.attributes import INVOKE_AGENT
from spanseal.evidence.names import checked_name
from spanseal.tracing.processor import EvidenceProcessor

# Gives a call's arguments as they are now. Their owner can change them while the call waits.
Read = Callable[[], Mapping[str, Any]]
Authorize = Callable[[Proposal], Awaitable[Permit]]


def on_asking(client: Client, on_ask: str, ask_timeout: float | None) -> Authorize:
    """What gets a call its permit, or raises."""
    if on_ask not in ("wait", "defer"):
        raise BadInput('on_ask must be "wait" or "defer".')
    if on_ask == "defer" and ask_timeout is not None:
        raise BadInput('A call with on_ask="defer" does not wait, so it takes no ask_timeout.')
    return client.authorize_or_defer if on_ask == "defer" else Waiter(client, None, ask_timeout).authorize


class RunBlock:
    """The calls inside it share `history`, facts and the limits per run."""

    def __init__(self, client: Client, agent: str | None, conversation: str | None, request: str | None = None) -> None:
        self._client = client
        if not isinstance(request, str | None):
            raise BadInput(f"request must be a string, not {type(request).__name__}.")
        self._request = request
        self._agent = None if agent is None else checked_name("agent", agent)
        if not isinstance(conversation, str | None):
            raise BadInput(f"conversation must be a string, not {type(conversation).__name__}.")
        self._conversation = None if conversation is None else checked_name("conversation", conversation)
        self._entered: ExitStack | None = None

    def __enter__(self) -> None:
        with self._beginning() as run:
            if self._client.gate.outline.mirror:
                blocking(run.open())
            run.open_locally()

    async def __aenter__(self) -> None:
        with self._beginning() as run:
            await run.open()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._process != os.getpid():  # A child that was forked inside the block. The run is its parent's.
            return
        self._run.close(kind.__name__ if kind else None)
        if kind and self._run.span:
            spans.fail(self._run.span, kind)
        if self._entered:
            self._entered.close()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.__exit__(kind)

    @contextmanager
    def _beginning(self) -> Iterator[Run]:
        """The run is opened before its block starts, where calls on several threads would race to open it."""
        if self._entered:
            raise BadInput("This `bridge.run(...)` was entered before. Call it anew for each run.")
        scopes, stack = self._client.scopes, ExitStack()
        scope = scopes.get()
        agent = self._agent or (scope.run.known_agent if scope.run else None)
        run = self._run = Run(self._client, agent, scope, self._conversation)
        self._process, run.request = os.getpid(), self._request
        run.span_name, self._entered = f"{INVOKE_AGENT} {run.agent}", stack
        stack.enter_context(scopes.using(run.scope))
        started = spans.start_run(run.span_name, run.agent)
        stack.enter_context(use_span(started, end_on_exit=True, record_exception=False, set_status_on_exception=False))
        run.adopt(started)
        try:
            yield run
        except BaseException as error:
            self.__exit__(type(error))
            raise


class Authorization:
    """Entering it authorizes one call, and leaving it records the end. Set `result` to commit to what it returned.

    After the block, `result` is what the model may see.
    """

    def __init__(
        self, client: Client, processor: EvidenceProcessor, tool: Tool, read: Read, authorize: Authorize
    ) -> None:
        self.result: object = UNSEEN
        self.error: BaseException | None = None  # What the block raised.
        self._client = client
        self._processor = processor
        self._tool = tool
        self._read = read
        self._authorize = authorize
        self._entered: ExitStack | None = None

    @property
    def decision_id(self) -> str:
        """A ready idempotency key."""
        return self._permit.decision_id

    @property
    def warrant(self) -> str | None:
        """For the service that does the work, if the policy's `warrants` name this tool."""
        return self._permit.warrant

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
        client, proposal, scope = self._client, Proposal(self._tool, self._read()), self._client.scopes.get()

        # A library's spans say where the call belongs. They can be sampled away, so they have no say in its verdict.
        enclosing, claimed = self._processor.current_run(), self._processor.claim(proposal.tool.name)
        run = scope.run if enclosing is scope.run else ImpliedRun.within(client, scope, enclosing)
        with client.scopes.changed(run=run):
            try:
                self._permit = await self._authorize(proposal)
            except Denied as denial:
                if denial.decision_id:
                    for span in claimed:
                        client.stamp(span, denial.decision_id)
                raise
        self._permit.is_lent = True
        for span in claimed:
            self._permit.span = span  # The result names the outermost.
            client.stamp(span, self._permit.decision_id)
        try:
            await self._permit.start(self._read(), or_refuse=True)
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
        self.error = error
        try:
            if error is None:
                self.result = await self._permit.finish(self.result)
            else:
                await self._permit.raised(error)
        except (Withheld, NotRecorded) as refused:
            if isinstance(refused, Withheld) or self._permit.is_screened:
                self.result = self.error = None
            raise
        finally:
            self._permit.close()


def guarded(
    client: Client,
    processor: EvidenceProcessor,
    function: Callable[..., Any],
    signature: Signature,
    authorize: Authorize,
    on_deny: Callable[[Denied], Any] | None,
) -> Callable[..., Any]:
    """Without `on_deny`, a denial is raised. One that the function itself raises always is."""
    tool, is_async = signature.tool, inspect.iscoroutinefunction(function)
    if inspect.iscoroutinefunction(on_deny) and not is_async:
        raise BadInput(f"on_deny is async, and {function.__name__} is not. Give it a plain function.")

    def borrows_permit(read: Read) -> bool:
        """Whether this is the very call that an adapter has authorized, and is now making."""
        permit = client.scopes.get().step
        # A task that a tool leaves behind still has that tool's permit in its context.
        if not isinstance(permit, Permit) or permit.is_lent or permit not in UNDER_WAY:
            return False
        is_this = getattr(permit.function, "__func__", permit.function) is wrapper
        permit.is_lent = is_this or (permit.tool == tool.name and permit.is_for(read()))
        return permit.is_lent

    @wraps(function)
    def call(*positional: Any, **named: Any) -> Any:
        read = partial(signature.arguments, positional, named)
        if borrows_permit(read):
            return function(*positional, **named)
        authorization = Authorization(client, processor, tool, read, authorize)
        try:
            with authorization:
                authorization.result = function(*positional, **named)
        except Denied as denial:
            if on_deny is None or denial is authorization.error:
                raise
            return on_deny(denial)
        return authorization.result

    @wraps(function)
    async def call_async(*positional: Any, **named: Any) -> Any:
        read = partial(signature.arguments, positional, named)
        if borrows_permit(read):
            return await function(*positional, **named)
        authorization = Authorization(client, processor, tool, read, authorize)
        try:
            async with authorization:
                authorization.result = await function(*positional, **named)
        except Denied as denial:
            if on_deny is None or denial is authorization.error:
                raise
            return await answer if inspect.iscoroutine(answer := on_deny(denial)) else answer
        return authorization.result

    processor.expect_guard(tool.name)
    wrapper = call_async if is_async else call
    return wrapper
