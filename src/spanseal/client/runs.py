"""Agent runs and their model calls. Their records are told to the gate, and reach the disk before any tool runs."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Struct, field
from opentelemetry.trace import Span, get_current_span

from spanseal.client.scope import Scope
from spanseal.context import current_trace, trace_of_span
from spanseal.evidence.canonical import Unencodable, encode, label
from spanseal.evidence.commitments import digest_of
from spanseal.evidence.events import new_id
from spanseal.evidence.names import UNKNOWN_AGENT
from spanseal.evidence.payloads import Trace
from spanseal.protocol import messages
from spanseal.protocol.messages import Place, RunBegan

if TYPE_CHECKING:
    from spanseal.client.client import Client


class Reply(Struct, frozen=True, kw_only=True):
    """A model's finished reply. `value` is what gets committed to, and is None if only a span was seen."""

    value: object = None
    model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None


class Tree(Struct):
    """What a run shares with all its sub-agents."""

    id: str | None  # None if no run can be told, so that a limit per run refuses.
    has_conversation: bool = False  # Whether its first run has one. If not, the tree itself owns the facts.
    started: set[str] = field(default_factory=set)
    suspected: dict[object, str] = field(default_factory=dict)  # The tool of each call that may be ungoverned.
    charged_until: float = field(default_factory=time.monotonic)


class Run:
    """One agent run. Under a host's decision it has no decision of its own, and its model calls join the host's."""

    def __init__(self, client: "Client", agent: str | None, scope: Scope, session_id: str | None = None) -> None:
        self.client = client
        self.known_agent = label(agent) if agent else client.settings.agent_id
        self.agent = self.known_agent or UNKNOWN_AGENT
        self.subject, self.claims, self.host, self.parent = scope.subject, scope.claims, scope.host, scope.run
        self.decision_id = self.host or new_id("dec")
        self.tree: Tree = self.parent.tree if self.parent else Tree(new_id("run"), bool(session_id))
        # Where its history is kept. Its own conversation comes last.
        self.conversations: tuple[str, ...] = self.parent.passed_down() if self.parent else ()
        if session_id:
            self.conversations = (*(each for each in self.conversations if each != str(session_id)), str(session_id))
        self.span: Span | None = None
        self.span_name: str | None = None  # The span that the processor should hand to `adopt`.
        self.model: str | None = None  # The agent's own, for a run that begins with a tool call and not a model call.
        self.last_reply: ModelCall | None = None
        self.broken_off: str | None = None  # Why the last model call gave no complete reply.
        self.request: str | None = None  # The user's own words, until the gate is told of them.
        self.closed = False
        self.on_close: set[Callable[[], object]] = set()  # Each is called on the thread that closes the run.
        self._called_by = scope.permit.decision_id if scope.permit else None
        self._opened = self.host is not None
        self._registering = asyncio.Lock() if client.gate.outline.mirror else None
        self._resumed: dict[str, None] = {}
        self._once_open: list[Callable[[], Awaitable[None]]] = []
        self._trace = Trace()
        self._tokens = [0, 0]

    @property
    def scope(self) -> Scope:
        return Scope(self.subject, self.host, self, self, claims=self.claims)

    @property
    def place(self) -> Place:
        tree = self.tree
        return Place(
            id=tree.id,
            decision_id=self.decision_id,
            conversations=self.conversations,
            owns_facts=not tree.has_conversation,
            started=tuple(tree.started),
            suspected=tuple(tree.suspected.values()),
        )

    def passed_down(self) -> tuple[str, ...]:
        """The conversations that a sub-agent's run joins."""
        return self.conversations

    def real_runs(self) -> Iterator["Run"]:
        """This one and those round it, apart from any that is only implied."""
        if not isinstance(self, ImpliedRun):
            yield self
        if self.parent:
            yield from self.parent.real_runs()

    def adopt(self, span: Span) -> None:
        self.span = self.span or span
        if self._opened or not self._registering:  # Else the id is still to come from the mirror.
            self.client.stamp(span, self.decision_id)

    def note_resumed(
        self, decision_id: str, proposed_in: str | None, once_open: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """The run has taken up a call that asked. `once_open` runs inside the run's span."""
        if proposed_in != self.decision_id:
            self._resumed[decision_id] = None
        if once_open:
            self._once_open.append(once_open)

    async def open(self, model: str | None = None, *, inside_span: bool = True) -> None:
        """Records its beginning. That is put off until the run's span exists and its subject is settled."""
        if self._opened:
            return
        if self.parent:
            await self.parent.open(inside_span=False)
        if inside_span and self.span is None:
            self.span = get_current_span()
        if not self._registering:
            self.open_locally(model)
        else:
            async with self._registering:
                if not self._opened:
                    self._opened_as(await self.client.gate.ask(messages.BeginRun(run=self._beginning(model))))
        while self._once_open:
            await self._once_open.pop(0)()

    def open_locally(self, model: str | None = None) -> None:
        """As `open`, for callers that cannot wait for a mirror."""
        if not self._opened:
            if self.parent:
                self.parent.open_locally()
            beginning = self._beginning(model)
            if self._opened_as(self.decision_id):
                self.client.gate.tell(beginning)

    async def begin_model_call(self, model: str | None, prompt: object, offers_hosted_tools: bool) -> "ModelCall":
        """Raises `Denied` if the policy refuses it, as when a limit on tokens, cost or time is reached."""
        gate, model = self.client.gate, label(model) if model else None
        await gate.room()
        await self.open(model)
        outline, under_host = gate.outline, self.client.scopes.get().host is not None
        if outline.meters or offers_hosted_tools or not (outline.has_policy or under_host):
            self.charge_time()
            request = messages.CheckModelCall(
                run=self.place,
                agent=self.agent,
                subject=self.subject,
                model=model,
                offers_hosted_tools=offers_hosted_tools,
                under_host=under_host,
                trace=trace_of_span(self.span),
            )
            if refusal := await gate.ask(request):
                raise refusal.error("The model call", self.decision_id)
        return ModelCall(self, model, prompt)

    def tell_request(self) -> None:
        """Once the run is open. A sub-agent's prompt comes from a model, so only the outermost run's counts."""
        if self.parent:
            self.parent.tell_request()
        elif (text := self.request) and not self._called_by and self.client.gate.outline.vouches_for_user:
            self.request = None
            if len(text) > messages.MAX_USER_CHARACTERS:  # Half a word would be another value.
                text = text[: messages.MAX_USER_CHARACTERS].rpartition(" ")[0]
            self.client.gate.tell(messages.UserSaid(run=self.place, subject=self.subject, text=text))

    def charge_time(self) -> None:
        if (meters := self.client.gate.outline.meters) and any(measure == "seconds" for _, measure in meters):
            now = time.monotonic()
            seconds, self.tree.charged_until = now - self.tree.charged_until, now
            self.client.gate.tell(
                messages.TimePassed(run=self.place, agent=self.agent, subject=self.subject, seconds=max(seconds, 0))
            )

    def count_tokens(self, reply: Reply) -> None:
        self._tokens[0] += max(reply.input_tokens or 0, 0)
        self._tokens[1] += max(reply.output_tokens or 0, 0)

    def close(self, error_type: str | None = None) -> None:
        if self.closed:
            return
        self.closed = True
        for callback in tuple(self.on_close):
            callback()
        self.charge_time()
        self.open_locally()
        self.tell_request()
        if self.host:
            return
        ended = messages.RunEnded(
            decision_id=self.decision_id,
            error_type=error_type,
            input_tokens=self._tokens[0],
            output_tokens=self._tokens[1],
            resumed=tuple(self._resumed),
            trace=self._trace,
        )
        self.client.gate.tell(ended)

    def _beginning(self, model: str | None) -> RunBegan:
        # Without a span of its own, a run still names the trace that it happened in.
        self._trace = trace_of_span(self.span) if self.span else Trace(current_trace().trace_id)
        return RunBegan(
            decision_id=self.decision_id,
            agent=self.agent,
            subject=self.subject,
            model=model or self.model,
            parent_decision_id=self.parent.decision_id if self.parent else None,
            called_by=self._called_by,
            trace=self._trace,
        )

    def _opened_as(self, decision_id: str) -> bool:
        """False if it was opened meanwhile."""
        if self._opened:
            return False
        self._opened, self.decision_id = True, decision_id
        if self._registering and self.span and self.span_name == getattr(self.span, "name", None):
            self.client.stamp(self.span, decision_id)
        return True


class ImpliedRun(Run):
    """The run behind one call, for an adapter that sees calls but not where runs begin and end.

    It carries the budgets and the history. It has no decision, since nobody could say how that ended: the
    call becomes a child of `enclosing`, if there is one.
    """

    def __init__(
        self, client: "Client", agent: str | None, scope: Scope, session_id: str | None, enclosing: Run | None = None
    ) -> None:
        super().__init__(client, agent, scope, session_id)
        self._opened = self.closed = True
        if enclosing:
            enclosing.open_locally()
        if not self.host:
            self.decision_id = enclosing.decision_id if enclosing else None  # type: ignore[assignment]

    @classmethod
    def within(cls, client: "Client", scope: Scope, enclosing: Run | None) -> "ImpliedRun":
        """Judged exactly as in `scope`, and recorded as a child of `enclosing`."""
        run = cls(client, scope.run.known_agent if scope.run else None, scope, None, enclosing)
        run.tree = scope.run.tree if scope.run else Tree(None)
        run.last_reply = enclosing.last_reply if enclosing else None
        return run


class ModelCall:
    def __init__(self, run: Run, model: str | None, prompt: object = None) -> None:
        self.run = run
        self.model = model
        self.event_id = new_id("evt")
        self.span: Span | None = None
        self._ended = False
        self._prompt = _digest(prompt)

    def complete(self, reply: Reply) -> None:
        if self._ended:
            return
        self._ended, run = True, self.run
        run.open_locally(self.model)
        run.count_tokens(reply)
        replied = messages.ModelReplied(
            event_id=self.event_id,
            run=run.place,
            agent=run.agent,
            subject=run.subject,
            requested_model=self.model,
            model=label(reply.model) if reply.model else None,
            input_tokens=reply.input_tokens,
            output_tokens=reply.output_tokens,
            prompt=self._prompt,
            reply=_digest(reply.value),
            trace=trace_of_span(self.span or run.span),
        )
        run.client.gate.tell(replied)
        run.last_reply, run.broken_off = self, None

    def abandon(self, error_type: str | None) -> None:
        """The call failed, or its stream was not read to the end."""
        if self._ended:
            return
        self._ended, run = True, self.run
        run.broken_off = error_type
        run.open_locally()
        broke_off = messages.ReplyBrokeOff(
            event_id=self.event_id,
            decision_id=run.decision_id,
            model=self.model,
            error_type=error_type,
            trace=trace_of_span(self.span or run.span),
        )
        run.client.gate.tell(broke_off)


def _digest(value: object) -> str | None:
    """It has already happened, and cannot be refused. So a value with no canonical form gets no commitment."""
    with suppress(Unencodable):
        return None if value is None else digest_of(encode(value))
    return None
