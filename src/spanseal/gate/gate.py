"""The gate, as one caller has it. It hands each request to the module that answers it."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol, TypeVar, cast

from msgspec.structs import replace

from spanseal.approvals.identity import subject_of
from spanseal.errors import Denied, SpansealError
from spanseal.evidence import refusals
from spanseal.evidence.canonical import Json, Value, plain
from spanseal.evidence.names import checked_name
from spanseal.evidence.refusals import Refusal
from spanseal.gate import authorizing, host, pins, resuming, runs
from spanseal.gate.open_calls import OpenCalls
from spanseal.gate.session import Session, Work
from spanseal.gate.sweeping import Sweeper
from spanseal.ledger.state import halts
from spanseal.ledger.state.pins import Pin, note
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Writer
from spanseal.policy.combined import Policies
from spanseal.policy.live import LivePolicies
from spanseal.protocol import messages as m

A = TypeVar("A")


class Library(Protocol):
    """Reads whole decisions out of the ledger. Both block."""

    def view(self, decision_id: str) -> Json: ...

    def bundle(self, decision_id: str, include_payloads: bool) -> bytes: ...


_ANSWERS: dict[type, Callable[[Session, Any], Awaitable[Any]]] = {
    m.BeginRun: runs.begin_with_mirror,
    m.CheckModelCall: runs.check_model_call,
    m.FindAsked: resuming.find_asked,
    m.CheckResuming: resuming.check_resuming,
    m.CheckHalts: resuming.check_halts,
    m.ShowRejection: resuming.show_rejection,
    m.GetApproval: resuming.get_approval,
    m.ListApprovals: resuming.list_approvals,
    m.Review: resuming.review,
    m.Revoke: resuming.revoke,
    m.StartDecision: host.start,
    m.RecordPolicy: host.record_policy,
    m.EnterDecision: host.enter,
    m.RecordOutcome: host.record_outcome,
}
_RECORDS: dict[type, Callable[[Session, Any], Work]] = {
    m.RunBegan: runs.began,
    m.ModelReplied: runs.replied,
    m.ReplyBrokeOff: runs.broke_off,
    m.UserSaid: runs.user_said,
    m.TimePassed: runs.time_passed,
    m.RunEnded: runs.ended,
    m.RanUngoverned: runs.ran_ungoverned,
    m.UngovernedEnded: runs.ungoverned_ended,
    m.Note: resuming.note,
}


class Gate:
    """It implements `protocol.messages.Authority`."""

    def __init__(self, session: Session, sweeper: Sweeper, library: Library) -> None:
        self.session = session
        self.room, self.room_blocking, self.flush = (
            session.writer.room,
            session.writer.room_blocking,
            session.writer.flush,
        )
        self._sweeper = sweeper
        self._library = library
        self._calls = OpenCalls(session)
        self._outlined: tuple[Policies, m.Outline] | None = None
        self._noted: set[Pin] = set()

    @property
    def closed(self) -> bool:
        return self.session.writer.closed

    @property
    def outline(self) -> m.Outline:
        policies, caller, mirror = self.session.policies.current, self.session.caller, self.session.mirror
        if self._outlined is None or self._outlined[0] is not policies:
            users = policies.settings.subject_identity
            self._outlined = (
                policies,
                m.Outline(
                    workspace_id=caller.workspace_id,
                    observe=caller.observe,
                    has_policy=bool(policies.members),
                    requires_scope=caller.require_scope,
                    meters=tuple((meter.id, meter.measure) for meter in policies.settings.meters),
                    user_tokens=(users.issuer, users.audience) if users else None,
                    has_pins=policies.settings.pins != "off",
                    vouches_for_user=policies.user_vouches is not None,
                    mirror=mirror.name if mirror.is_on else None,
                ),
            )
        return self._outlined[1]

    async def ask(self, request: m.Request[A]) -> A:
        return cast(A, await self._answer(request))

    async def identified(self, request: m.Authorize) -> tuple[m.Authorize, Refusal | None]:
        """With the subject and the claims of its token, if it has one. Otherwise with why that is refused."""
        if request.token is None:
            return request, None
        try:
            subject, claims = await self._user_of(request.token)
        except Denied as denial:
            return replace(request, subject=None, claims=None, resumed=False, under=None), refusals.token_refused(
                str(denial)
            )
        return replace(request, subject=subject, claims=Value(plain(claims))), None

    async def authorize(self, request: m.Authorize, forbidden: Refusal | None = None) -> m.Verdict:
        self._sweeper.sweep_when_due()
        return await authorizing.authorize(self.session, self._calls, request, forbidden)

    def tell(self, record: m.Record) -> None:
        if work := self._work(record):
            self.session.writer.post(*work)

    async def _answer(self, request: m.Request[Any]) -> object:
        session = self.session
        match request:
            case m.Authorize():
                return await self.authorize(*await self.identified(request))
            case m.Identify():
                return (await self._user_of(request.token))[0]
            case m.Finish():
                work = self._calls.end(request)
                await session.writer.settle(work.job, work.meanwhile, work.ahead)
                return None
            case m.Screen():
                return await self._calls.screen(request)
            case m.Flush():
                await session.writer.commit(lambda _: None, sync=request.sync)
                return None
            case m.Record():
                if asked := self._work(request):
                    await session.writer.commit(asked.job, ahead=asked.ahead)
                return None
            case m.GetDecision():
                return await asyncio.to_thread(self._library.view, checked_name("decision_id", request.decision_id))
            case m.ExportEvidence():
                decision_id = checked_name("decision_id", request.decision_id)
                return await asyncio.to_thread(self._library.bundle, decision_id, request.include_payloads)
            case m.CheckHealth():
                return await check_health(session.writer, session.policies, request.timeout)
        return await _ANSWERS[type(request)](session, request)

    async def _user_of(self, token: m.OidcToken) -> tuple[str, Json]:
        return await asyncio.to_thread(subject_of, token, self.session.policies.current.settings.subject_identity)

    def _work(self, record: m.Record) -> Work | None:
        if isinstance(record, m.Finish | m.NeverStarted | m.GiveUp):
            return self._calls.end(record)
        if not isinstance(record, m.Offered):
            work = _RECORDS[type(record)](self.session, record)
            return self._calls.once(record.id, work) if isinstance(record, m.Note | m.TimePassed) else work
        settings = self.session.policies.current.settings
        if (offered := {pins.pin_of(tool) for tool in record.tools if pins.applies(settings, tool)}) <= self._noted:
            return None
        self._noted = offered
        return Work(partial(note, workspace_id=self.session.caller.workspace_id, pins=offered))


async def check_health(writer: Writer, policies: LivePolicies, seconds: float) -> m.Health:
    """It tries a synced write each time. Going by the last call would keep a worker that gets none out for good."""
    queued, problems = writer.queued, tuple[str, ...]()
    try:
        await asyncio.wait_for(writer.submit(_probe, sync=True), seconds)
    except TimeoutError:
        problems = (f"The ledger took no write within {seconds:g} seconds. It may be locked, or far behind.",)
    except SpansealError as error:
        problems = (str(error),)
    return m.Health(not problems, problems, tuple(policies.errors), queued)


def _probe(tx: Transaction) -> None:
    tx.touch()
    halts.in_force(tx)  # Each call reads them too.
