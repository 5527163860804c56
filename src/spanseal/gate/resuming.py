"""Finds the decision that a call continues, and takes people's answers and the client's own."""

from functools import partial

from msgspec.structs import replace

from spanseal.approvals import reviews
from spanseal.approvals.identity import Reviewer, checked_reason
from spanseal.errors import BadInput, LedgerUnavailable
from spanseal.evidence import payloads, refusals
from spanseal.evidence.canonical import Json, label
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import APPROVAL_REQUIRED, BLOCKED
from spanseal.evidence.refusals import Refusal
from spanseal.gate import host
from spanseal.gate.admission import occurrence_key, verdict_on
from spanseal.gate.admit import Attempt, State, halted, is_superseded, too_early
from spanseal.gate.memory import Memory
from spanseal.gate.session import Session, Work
from spanseal.ledger.state import approvals, halts
from spanseal.ledger.transaction import Transaction
from spanseal.protocol import messages
from spanseal.protocol.messages import Approval, Asked, Authorize, CheckResuming, FindAsked, Verdict


async def take_up(
    session: Session, request: Authorize, memory: Memory, deferred_as: tuple[str, ...]
) -> tuple[Decision | None, Json]:
    """The approval that a call resumes, and its claims: those that it is given, else those held for it."""
    claims = request.claims.value if request.claims else None
    if deferred_as:
        earlier = await session.writer.read(partial(approvals.deferred, keys=deferred_as))
    else:
        earlier = await _find(session, request, memory) if request.resumed and not request.under else None
    if earlier:
        await _catch_up(session, earlier, request)
        if claims is None and request.subject == earlier.header.subject:
            claims = (
                await session.writer.read(partial(approvals.circumstances, decision_id=earlier.decision_id))
            ).claims
    elif request.under and (session.mirror.is_on or session.caller.is_remote):  # Else `EnterDecision` has checked it.
        await _catch_up(session, await session.writer.read(partial(host.hosts, session, request.under)), request)
    return earlier, claims or {}


async def supersede(session: Session, earlier: Decision, attempt: Attempt) -> bool:
    def job(tx: Transaction) -> bool:
        if ends := is_superseded(tx.decision(earlier.decision_id), attempt):
            reviews.end(tx, earlier.decision_id, refusals.SUPERSEDED)
        return ends

    return is_superseded(earlier, attempt) and (await session.writer.commit(job, sync=False)).value


async def find_asked(session: Session, request: FindAsked) -> Asked | None:
    def withdraw(tx: Transaction, decision_id: str) -> Decision:
        reviews.withdraw(tx, tx.decision(decision_id))
        return tx.decision(decision_id)

    if not (found := await _find(session, request, Memory.of(session, None, request.run))):
        return None
    if request.withdraw:
        found = (await session.writer.commit(partial(withdraw, decision_id=found.decision_id))).value
    return Asked(
        decision_id=found.decision_id,
        proposed_in=found.header.parent_decision_id,
        tool=str(found.tool),
        call_id=found.action.get("call_id"),
        is_rejected=found.status == "rejected",
    )


async def check_resuming(session: Session, request: CheckResuming) -> None:
    if request.by_host:
        earlier: Decision | None = await session.writer.read(partial(host.hosts, session, str(request.decision_id)))
    else:
        earlier = await _find(session, request, Memory.of(session, None, request.run))
    if earlier is None:
        return
    decision_id, tool = earlier.decision_id, str(earlier.tool)
    if earlier.is_unanswered:
        try:
            await session.mirror.fetch_review(decision_id, needed=True)
        except LedgerUnavailable:
            return  # The call itself records the outage.

    def look(tx: Transaction) -> Refusal | None:
        state = State(clock=tx.clock, halts=halts.in_force(tx))
        return too_early(tx.decision(decision_id), state, request.agent, request.subject)

    if refusal := await session.writer.read(look):
        draft = replace(refusal.incident(request.trace, tool=tool), event_id=request.event_id)
        await session.writer.commit(
            lambda tx: tx.holds(decision_id, draft.event_id) or tx.append(decision_id, draft), sync=False
        )
        raise refusal.error(tool, decision_id, not_yet=True)


async def check_halts(session: Session, request: messages.CheckHalts) -> Refusal | None:
    def look(tx: Transaction) -> Refusal | None:
        call = session.own(tx, request.decision_id)
        about = call.opening.workspace_id, str(call.tool), call.agent, call.header.subject
        return halted(halts.in_force(tx), tx.clock.now, *about)

    return await session.writer.read(look)


async def show_rejection(session: Session, request: messages.ShowRejection) -> Verdict:
    def job(tx: Transaction) -> Verdict:
        decision = session.own(tx, request.decision_id)
        if decision.status != "rejected" or decision.review is None:
            raise BadInput(f"{decision.decision_id} was not rejected.")
        refusal = refusals.rejected(decision.review.reason)
        tx.append(decision.decision_id, refusal.incident(request.trace, tool=decision.tool))
        return verdict_on(decision, refusal, effect="refuse")

    verdict, head = await session.writer.commit(job)
    return replace(verdict, log_size=head.size, log_root=head.root.hex())


def note(session: Session, record: messages.Note) -> Work:
    def job(tx: Transaction) -> None:
        decision, refusal = session.own(tx, record.decision_id), refusals.told_by_client(record.refusal)
        if not record.ends:
            tx.append(decision.decision_id, refusal.incident(record.trace, tool=record.tool and label(record.tool)))
        elif decision.verdict == APPROVAL_REQUIRED:
            reviews.end(tx, decision.decision_id, refusal)

    return Work(job)


async def get_approval(session: Session, request: messages.GetApproval) -> Approval:
    if request.until:
        return await session.desk.wait(request.decision_id, for_halt=request.until == "not_halted")
    return await session.desk.get(request.decision_id, with_arguments=request.with_arguments)


async def list_approvals(session: Session, request: messages.ListApprovals) -> list[Approval]:
    who = None if request.reviewer is None else await session.desk.identify(request.reviewer, True, "")
    return await session.desk.pending(who)


async def review(session: Session, request: messages.Review) -> Json | None:
    desk = session.desk
    reviewer = await desk.identify(request.reviewer, request.approved, request.reason)
    # A framework can ask about a tool before any policy can say no. Resuming tells the model why.
    if request.optional and (await desk.find(request.decision_id)).verdict == BLOCKED:
        return None
    return host.document(session, await desk.answer(request.decision_id, reviewer, request.trace))


async def revoke(session: Session, request: messages.Revoke) -> Approval:
    desk, who = session.desk, Reviewer(payloads.Review(False, None, checked_reason(request.reason)))
    if request.reviewer is not None:
        who = await desk.identify(request.reviewer, False, request.reason)
    await desk.revoke(request.decision_id, who, request.trace)
    return await desk.get(request.decision_id)


async def _find(session: Session, request: Authorize | FindAsked | CheckResuming, memory: Memory) -> Decision | None:
    key, workspace_id = occurrence_key(memory, request.occurrence_id), session.caller.workspace_id
    found = await session.writer.read(lambda tx: approvals.find(tx, workspace_id, request.decision_id, key))
    return found if found and session.owns(found) else None


async def _catch_up(session: Session, earlier: Decision, request: Authorize) -> None:
    mirror, decision_id, tool = session.mirror, earlier.decision_id, label(request.tool.name)
    try:
        refusal = await mirror.catch_up(earlier, request.run.decision_id)
    except LedgerUnavailable as error:
        draft = refusals.not_acknowledged(str(error)).incident(request.trace, tool=tool)
        session.writer.post(lambda tx: tx.append(decision_id, draft))
        raise refusals.not_acknowledged(str(error)).error(tool, decision_id) from None
    if refusal:
        raise refusal.error(tool, decision_id)
