"""All that an adapter uses, with the `Run` and the `Permit` that it gives out."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from msgspec.structs import replace
from opentelemetry.trace import Span

from spanseal.client import spans
from spanseal.client.permit import UNDER_WAY, Permit
from spanseal.client.proposal import Proposal, Tool, Waiting, read_within, with_defaults
from spanseal.client.runs import Run
from spanseal.client.scope import Scope, Scopes
from spanseal.context import current_trace, trace_of_span
from spanseal.errors import Denied, LedgerUnavailable, NotYet, Pending, PolicyError
from spanseal.evidence import attributes
from spanseal.evidence.canonical import Json, Unencodable, Value, label, plain
from spanseal.evidence.events import new_id
from spanseal.evidence.payloads import Trace
from spanseal.protocol import messages
from spanseal.protocol.messages import NOWHERE, Asked, Authority, Authorize, OidcToken, PathInside, Verdict
from spanseal.protocol.paths import path_inside

MAX_ARGUMENT_BYTES = 10_000_000  # A model's whole reply is seldom a tenth of this.
_MAX_ROUNDS_OF_PATHS = 8  # One answer can lead a condition to its next question.


@dataclass(frozen=True)
class Settings:
    agent_id: str | None = None
    on_deny: Literal["tell_model", "raise"] | None = None
    viewer_url: str | None = None
    ask_timeout: float | None = None
    max_argument_bytes: int = MAX_ARGUMENT_BYTES


class OwnFiles(Protocol):
    """What this process holds of the gate, which no tool may name or return."""

    def are_named_by(self, tool: str, arguments: Mapping[str, Any]) -> bool: ...

    def are_shown_by(self, value: object, encoded: bytes | None) -> bool: ...


class Client:
    def __init__(
        self, gate: Authority, settings: Settings, own_files: OwnFiles, on_answer: Callable[[float, str | None], None]
    ) -> None:
        """`on_answer` is told the seconds that each `authorize` took, and the type of any failure."""
        self.gate = gate
        self.settings = settings
        self.own_files = own_files
        self.scopes = Scopes()
        self._on_answer = on_answer
        self._offered: tuple[Tool, ...] = ()

    async def authorize(self, proposal: Proposal) -> Permit | Waiting:
        """Raises `Denied`, `PolicyError` or `LedgerUnavailable`. In each case the tool must not run."""
        began, failure, scope = time.perf_counter(), None, self.scopes.get()
        tool, authorizing = label(proposal.tool.name), None
        try:
            if scope.run:
                await scope.run.open()
                scope.run.tell_request()
                scope.run.charge_time()
            authorizing = spans.start(tool, proposal.call_id and label(proposal.call_id), scope.run)
            request = self._request(proposal, scope, trace_of_span(authorizing))
            verdict = await self._ask_or_give_up(request)
            if scope.run and verdict.resumed_from is not None:
                scope.run.note_resumed(verdict.decision_id, verdict.resumed_from)
            self._describe(authorizing, verdict)
            if verdict.refusal:
                raise verdict.refusal.error(tool, verdict.decision_id, not_yet=verdict.can_still_run)
        except (PolicyError, LedgerUnavailable) as error:
            failure = "PolicyError" if isinstance(error, PolicyError) else "LedgerUnavailable"
            if authorizing:
                spans.fail(authorizing, type(error))
            raise
        finally:
            if authorizing:
                authorizing.end()
            self._on_answer(time.perf_counter() - began, failure)
        if verdict.effect == "ask":
            return Waiting(verdict.decision_id, verdict.unvouched)
        return Permit(self, proposal, request, verdict)

    async def authorize_or_defer(self, proposal: Proposal) -> Permit:
        """Raises `Pending` while the call waits for a person."""
        try:
            outcome = await self.authorize(replace(proposal, defer=True))
        except NotYet as early:
            if early.rule_id:  # A halt, and not a host's decision that lacks its review.
                raise
            outcome = Waiting(str(early.decision_id))
        if isinstance(outcome, Permit):
            return outcome
        viewer_url, decision_id = self.settings.viewer_url, outcome.decision_id
        where = f"{viewer_url.rstrip('/')}/approvals/{decision_id}" if viewer_url else decision_id
        reason = f"{label(proposal.tool.name)} did not run: it waits for a person's approval ({where})."
        reason += f" Nobody vouched for: {', '.join(outcome.unvouched)}." if outcome.unvouched else ""
        raise Pending(f"{reason} Once that is given, make the very same call again.", decision_id)

    def stops_run(self, denial: Denied) -> bool:
        """Whether the caller gets a denial as an error, or the model gets it as the call's result."""
        on_deny = self.settings.on_deny or ("raise" if self.scopes.get().host else "tell_model")
        return on_deny == "raise" or isinstance(denial, NotYet)

    def enforces(self) -> bool:
        """Whether a call outside a host's decision would get a signed verdict."""
        outline = self.gate.outline
        return not outline.observe and (outline.has_policy or outline.requires_scope)

    def notice(self, tools: Iterable[Tool]) -> None:
        """Lets a person review the definitions that the model is offered, before any call. `tools` may stay unread."""
        if self.gate.outline.has_pins and (offered := tuple(tools)) != self._offered:
            self._offered = offered
            self.gate.tell(messages.Offered(tools=tuple(tool.definition for tool in offered)))

    def stamp(self, span: Span, decision_id: str, more: Json | None = None) -> None:
        """Puts a decision's ids on a span."""
        if not span.is_recording():
            return
        stamps = {attributes.DECISION_ID: decision_id, attributes.WORKSPACE_ID: self.gate.outline.workspace_id}
        if self.settings.viewer_url:
            stamps[attributes.EVIDENCE_URL] = f"{self.settings.viewer_url.rstrip('/')}/decisions/{decision_id}"
        span.set_attributes(stamps | more if more else stamps)

    # The answers that a framework takes without making a call. `claimed` is the decision id that came back with one.

    async def find_asked(self, occurrence_id: str | None, claimed: str | None, withdraw: bool = False) -> Asked | None:
        """The decision that already asked about a call of the current run."""
        run = self.scopes.get().run
        place = run.place if run else NOWHERE
        request = messages.FindAsked(run=place, occurrence_id=occurrence_id, decision_id=claimed, withdraw=withdraw)
        return await self.gate.ask(request)

    async def withdraw(self, occurrence_id: str | None, claimed: str | None) -> None:
        """The host told the framework that the call is rejected."""
        asked, run = await self.find_asked(occurrence_id, claimed, withdraw=True), self.scopes.get().run
        if asked and run:
            run.note_resumed(asked.decision_id, asked.proposed_in, lambda: self._show_rejection(asked, run))

    async def refuse_if_early(self, occurrence_id: str | None, claimed: str | None) -> None:
        scope = self.scopes.get()
        request = messages.CheckResuming(
            run=scope.run.place if scope.run else NOWHERE,
            occurrence_id=occurrence_id,
            decision_id=claimed,
            by_host=scope.host is not None and claimed == scope.host,
            subject=scope.subject,
            agent=scope.run.known_agent if scope.run else None,
            trace=Trace(current_trace().trace_id),
        )
        await self.gate.ask(request)

    async def _show_rejection(self, asked: Asked, run: Run) -> None:
        """Gives a rejected call a span in the trace that resumes it, as an approved one has."""
        if not asked.is_rejected:
            return
        showing = spans.start(asked.tool, asked.call_id, run)
        try:
            if showing.is_recording():
                request = messages.ShowRejection(decision_id=asked.decision_id, trace=trace_of_span(showing))
                self._describe(showing, await self.gate.ask(request))
        finally:
            showing.end()

    def _request(self, proposal: Proposal, scope: Scope, trace: Trace) -> Authorize:
        tool, run, flaw, arguments = proposal.tool, scope.run, proposal.flaw, None
        try:
            arguments = read_within(tool, proposal.arguments, self.settings.max_argument_bytes)
        except Unencodable as error:
            flaw = str(error)
        named = arguments.value if arguments else _texts_of(proposal.arguments)
        proposer = run.last_reply if run else None
        request = Authorize(
            id=new_id("req"),
            tool=tool.definition,
            arguments=arguments,
            flaw=flaw,
            names_own_file=self.own_files.are_named_by(label(tool.name), named),
            resolves_paths=True,
            subject=scope.subject,
            claims=Value(scope.claims) if isinstance(scope.claims, dict) else None,
            # A token can expire while its call waits in place. The gate has held its claims.
            token=scope.claims
            if isinstance(scope.claims, OidcToken) and not (proposal.resumed and proposal.wait_seconds)
            else None,
            agent=run.known_agent if run else self.settings.agent_id,
            run=run.place if run else NOWHERE,
            trace=trace,
            call_id=proposal.call_id,
            model=proposer.model if proposer else None,
            proposed_by=proposer.event_id if proposer else None,
            always_ask=proposal.always_ask,
            approved_by_application=proposal.approved_by_application,
            occurrence_id=proposal.occurrence_id,
            resumed=proposal.resumed,
            decision_id=proposal.decision_id,
            wait_seconds=proposal.wait_seconds,
            defer=proposal.defer,
            labels=proposal.labels,
            blocked_by=proposal.blocked_by,
            under=scope.host,
        )
        if scope.host and arguments:
            return replace(request, as_given=Value(plain(proposal.arguments)), defaults=Value(with_defaults(tool, {})))
        return request

    async def _ask_or_give_up(self, request: Authorize) -> Verdict:
        UNDER_WAY[request.id] = request.under or request.decision_id or ""
        try:
            rounds = 1
            while (verdict := await self.gate.ask(request)).effect == "resolve":
                answered, rounds = (*request.paths, *map(_resolved, verdict.paths)), rounds + 1
                request = replace(request, paths=answered, resolves_paths=rounds < _MAX_ROUNDS_OF_PATHS)
                if rounds > _MAX_ROUNDS_OF_PATHS:
                    raise LedgerUnavailable("The gate keeps asking about paths.")
            return verdict
        except BaseException as error:  # The call may have been admitted all the same.
            because: Any = "cancelled" if isinstance(error, asyncio.CancelledError) else "failed"
            self.gate.tell(messages.GiveUp(call=request.id, because=because))
            raise
        finally:
            del UNDER_WAY[request.id]

    def _describe(self, span: Span, verdict: Verdict) -> None:
        if span.is_recording():
            self.stamp(span, verdict.decision_id, spans.described(verdict))


def _resolved(question: PathInside) -> PathInside:
    try:
        return replace(question, answer=path_inside(question.path, question.root, question.base))
    except (ValueError, OSError, RuntimeError):
        return question


def _texts_of(arguments: Mapping[str, Any]) -> dict[str, str]:
    """What can still be checked of arguments that are too large or odd to be read. An observed call runs with them."""
    try:
        return {str(name): value for name, value in arguments.items() if isinstance(value, str)}
    except Unencodable:
        return {}
