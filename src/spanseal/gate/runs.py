"""Agent runs and their model calls. Their events are posted, and reach the disk before any tool runs."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from decimal import Decimal

from msgspec import Struct
from opentelemetry.trace import Span, get_current_span

from spanseal.context import current_trace, trace_of_span
from spanseal.evidence.canonical import label
from spanseal.evidence.events import CLOSED, MODEL_COMPLETED, Actor, Draft, new_id
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.names import UNKNOWN_AGENT
from spanseal.evidence.payloads import SPANSEAL, Trace, incident
from spanseal.evidence.refusals import Refusal
from spanseal.gate import limits
from spanseal.gate.admit import over_budget
from spanseal.gate.limits import Account
from spanseal.gate.memory import Tree
from spanseal.gate.recorder import Recorder, commit_if_possible
from spanseal.gate.scope import Scope
from spanseal.ledger.mirror import Opening
from spanseal.ledger.state import history
from spanseal.ledger.transaction import SELECT_CHILDREN, Transaction
from spanseal.policy.protocol import Charge, PolicySettings


class Reply(Struct, frozen=True, kw_only=True):
    """A model's finished reply. `value` is what gets committed to, and is None if only a span was seen."""

    value: object = None
    model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None


class Run:
    """One agent run. Under a host's decision it has no decision of its own, and its model calls join the host's."""

    def __init__(self, recorder: Recorder, agent: str | None, scope: Scope, session_id: str | None = None) -> None:
        self.recorder = recorder
        self.known_agent = label(agent) if agent else recorder.settings.agent_id
        self.agent = self.known_agent or UNKNOWN_AGENT
        self.subject, self.claims, self.host, self.parent = scope.subject, scope.claims, scope.host, scope.run
        self.decision_id = self.host.decision_id if self.host else new_id("dec")
        self.salts = self.host.salts if self.host else recorder.new_salts()
        self.tree: Tree = self.parent.tree if self.parent else Tree(new_id("run"), bool(session_id))
        # Where its history is kept. Its own conversation comes last.
        self.conversations: tuple[str, ...] = self.parent.passed_down() if self.parent else ()
        if session_id:
            own = self._conversation(session_id)
            self.conversations = (*(key for key in self.conversations if key != own), own)
        self.span: Span | None = None
        self.span_name: str | None = None  # The span that the processor should hand to `adopt`.
        self.model: str | None = None  # The agent's own, for a run that begins with a tool call and not a model call.
        self.last_reply: ModelCall | None = None
        self.broken_off: str | None = None  # Why the last model call gave no complete reply.
        self.closed = False
        self._called_by = scope.permit.decision_id if scope.permit else None
        self._opened = self.host is not None
        self._registering = asyncio.Lock() if recorder.mirror.is_on else None
        self._resumed: dict[str, None] = {}
        self._once_open: list[Callable[[], Awaitable[None]]] = []
        self._trace = Trace()
        self._tokens = [0, 0]

    @property
    def scope(self) -> Scope:
        return Scope(self.subject, self.host, self, self, claims=self.claims)

    @property
    def account(self) -> Account:
        return Account(self.recorder.settings.workspace_id, self.subject, self.tree.id)

    def passed_down(self) -> tuple[str, ...]:
        """The conversations that a sub-agent's run joins."""
        return self.conversations

    def adopt(self, span: Span) -> None:
        self.span = self.span or span
        if self._opened or not self._registering:  # Else the id is still to come from the mirror.
            self.recorder.stamp(span, self.decision_id)

    def note_resumed(self, call: Decision, once_open: Callable[[], Awaitable[None]] | None = None) -> None:
        """The run has taken up a call that an earlier one proposed. `once_open` runs inside the run's span."""
        if call.header.parent_decision_id != self.decision_id:
            self._resumed[call.decision_id] = None
        if once_open:
            self._once_open.append(once_open)

    async def open(self, model: str | None = None, *, inside_span: bool = True) -> None:
        """Writes the first event. It is put off until the run's span exists and its subject is settled."""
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
                    self._write(await self.recorder.mirror.register(self._opening(model)))
        while self._once_open:
            await self._once_open.pop(0)()

    def open_locally(self, model: str | None = None) -> None:
        """As `open`, for callers that cannot wait for a mirror."""
        if not self._opened:
            if self.parent:
                self.parent.open_locally()
            self._write(self._opening(model))

    async def begin_model_call(self, model: str | None, prompt: object, refusal: Refusal | None) -> "ModelCall":
        """Raises `Denied` for the caller's own `refusal`, or when a limit on tokens, cost or time is reached."""
        recorder, model = self.recorder, label(model) if model else None
        await recorder.writer.room()
        await self.open(model)
        settings = recorder.policy_settings
        if refusal or settings.meters:
            self.charge_time()
            refusal = refusal or limits.unpriced(settings, self.account, model)
            refusal, _ = await recorder.writer.commit(lambda tx: self._stop(tx, settings, refusal), sync=False)
            if refusal and not recorder.settings.observe:
                raise refusal.error("The model call", self.decision_id)
        return ModelCall(self, model, prompt)

    def charge_time(self) -> None:
        timers = [meter for meter in self.recorder.policy_settings.meters if meter.measure == "seconds"]
        if timers:
            now = time.monotonic()
            seconds, self.tree.charged_until = Decimal(f"{now - self.tree.charged_until:.6f}"), now
            account, charges = self.account, [Charge(timer, seconds) for timer in timers]
            self.recorder.writer.post(lambda tx: limits.charge(tx, account, charges))

    def record_reply(self, draft: Draft, reply: Reply, requested_model: str | None) -> None:
        self.open_locally(requested_model)
        policy_settings, account, charges = self.recorder.policy_settings, self.account, []
        used = max(reply.input_tokens or 0, 0), max(reply.output_tokens or 0, 0)
        self._tokens = [total + count for total, count in zip(self._tokens, used, strict=True)]
        if policy_settings.meters:
            price = policy_settings.price_of(requested_model) or policy_settings.price_of(reply.model)
            charges = limits.usage_charges(policy_settings, price, *used)

        def write(tx: Transaction) -> None:
            tx.append(self.decision_id, draft)
            if charges:
                limits.charge(tx, account, charges)

        self.recorder.writer.post(write)

    def record(self, draft: Draft) -> None:
        self.open_locally()
        self.recorder.writer.post(lambda tx: tx.append(self.decision_id, draft))

    def close(self, error_type: str | None = None) -> None:
        if self.closed:
            return
        self.closed = True
        self.charge_time()
        if self.host:
            return
        self.open_locally()
        payload = self._trace.payload(
            status="failed" if error_type else "completed",
            error_type=error_type,
            usage={"input": self._tokens[0], "output": self._tokens[1]},
            resumed=list(self._resumed) or None,
        )
        draft, decision_id = Draft(CLOSED, SPANSEAL, payload), self.decision_id

        def write(tx: Transaction) -> None:
            payload["children"] = tx.children(decision_id)
            tx.append(decision_id, draft)

        self.recorder.writer.post(write, lambda: [(SELECT_CHILDREN, (decision_id,))])

    def _conversation(self, session_id: str) -> str:
        return history.conversation_key(self.recorder.writer.secret, self.recorder.settings.workspace_id, session_id)

    def _opening(self, model: str | None) -> Opening:
        # Without a span of its own, a run still names the trace that it happened in.
        self._trace = trace_of_span(self.span) if self.span else Trace(current_trace().trace_id)
        header = self.recorder.header(
            "run",
            subject=self.subject,
            parent_decision_id=self.parent.decision_id if self.parent else None,
            called_by=self._called_by,
        )
        return self.recorder.opening(
            header, self.agent, self._trace, self.salts, model=model or self.model, decision_id=self.decision_id
        )

    def _write(self, opening: Opening) -> None:
        if self._opened:
            return
        self._opened, self.decision_id = True, opening.decision_id
        self.recorder.writer.post(opening.write)
        if self._registering and self.span and self.span_name == getattr(self.span, "name", None):
            self.recorder.stamp(self.span, self.decision_id)

    def _stop(self, tx: Transaction, settings: PolicySettings, refusal: Refusal | None) -> Refusal | None:
        refusal = refusal or over_budget(limits.look(tx, self.account, (), settings.meters))
        if refusal:
            observed = self.recorder.settings.observe or None
            tx.append(self.decision_id, refusal.incident(trace_of_span(self.span), only_observed=observed))
        return refusal


class ImpliedRun(Run):
    """The run behind one call, for an adapter that sees calls but not where runs begin and end.

    It carries the budgets and the history. It has no decision, since nobody could say how that ended: the
    call becomes a child of `enclosing`, if there is one.
    """

    def __init__(
        self, recorder: Recorder, agent: str | None, scope: Scope, session_id: str | None, enclosing: Run | None = None
    ) -> None:
        super().__init__(recorder, agent, scope, session_id)
        self._opened = self.closed = True
        if enclosing:
            enclosing.open_locally()
        if not self.host:
            self.decision_id = enclosing.decision_id if enclosing else None  # type: ignore[assignment]

    @classmethod
    def within(cls, recorder: Recorder, scope: Scope, enclosing: Run | None) -> "ImpliedRun":
        """Judged exactly as in `scope`, and recorded as a child of `enclosing`."""
        run = cls(recorder, scope.run.known_agent if scope.run else None, scope, None, enclosing)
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
        self._prompt = None if prompt is None else commit_if_possible(run.salts, self.event_id, "prompt", prompt)

    def complete(self, reply: Reply) -> None:
        if self._ended:
            return
        self._ended, run = True, self.run
        usage = {"input": reply.input_tokens, "output": reply.output_tokens}
        committed = reply.value is not None and commit_if_possible(run.salts, self.event_id, "reply", reply.value)
        payload = trace_of_span(self.span or run.span).payload(
            model=label(reply.model) if reply.model else self.model,
            usage=usage,
            input_commitment=self._prompt,
            reply_commitment=committed or None,
        )
        run.record_reply(Draft(MODEL_COMPLETED, Actor("agent", run.agent), payload, self.event_id), reply, self.model)
        run.last_reply, run.broken_off = self, None

    def abandon(self, error_type: str | None) -> None:
        """The call failed, or its stream was not read to the end."""
        if not self._ended:
            self._ended, self.run.broken_off = True, error_type
            trace = trace_of_span(self.span or self.run.span)
            reason = "No complete reply was seen."
            self.run.record(incident(trace, "reply_incomplete", reason, model=self.model, error_type=error_type))
