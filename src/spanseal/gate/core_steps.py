"""The steps that a call takes when evidence is written through to LoopGrid Core."""

import asyncio
from contextlib import suppress

from spanseal.errors import LedgerUnavailable
from spanseal.evidence.events import REJECTED
from spanseal.evidence.lifecycle import Decision
from spanseal.gate import admission, core_reviews
from spanseal.gate.admission import NOT_ACKNOWLEDGED, Answer
from spanseal.gate.case import Case
from spanseal.gate.recorder import UNDER_WAY, Recorder, incident
from spanseal.gate.runs import Run


def require_core(recorder: Recorder, decision: Decision) -> None:
    if decision.header.core and recorder.mirror is None:
        raise LedgerUnavailable(
            f"{decision.decision_id} is written through to LoopGrid Core, and this bridge has none. "
            "Pass base_url or client."
        )


async def catch_up(recorder: Recorder, case: Case, decision_id: str, run: Run | None) -> None:
    """Levels an earlier decision with Core's copy, so that an outage is met before its one use is spent."""
    mirror, writer = recorder.mirror, recorder.writer
    if mirror is None and recorder.scopes.get().host:
        return  # `decision_context` has checked that it needs no Core.
    decision, _ = await writer.commit(lambda tx: tx.decision(decision_id), sync=False)
    try:
        require_core(recorder, decision)
        if mirror is None:
            return
        if not decision.header.core:
            raise LedgerUnavailable(f"{decision_id} began before the bridge wrote to Core, which has no copy.")
        # Nothing of the decision itself may be due. If Core is away, the run's first event is.
        if run and run.decision_id and run.decision_id != decision_id:
            await mirror.deliver(run.decision_id, needed=True)
        refused = await mirror.deliver(decision_id, needed=True)
        if core_reviews.is_awaited(decision) and (review := await mirror.fetch_review(decision_id)):
            await writer.commit(lambda tx: core_reviews.adopt(tx, decision_id, review))
    except LedgerUnavailable as error:
        draft = incident(case.trace, NOT_ACKNOWLEDGED, str(error), tool=case.call.tool)
        writer.post(lambda tx: tx.append(decision_id, draft))
        raise unacknowledged(case, str(error)) from None
    if refused and decision.review and decision.review.approved:
        with suppress(LedgerUnavailable):  # If Core holds a rejection, it will not acknowledge the call anyway.
            if (first := await mirror.fetch_review(decision_id)) and first.event_type == REJECTED:
                refusal, _ = await writer.commit(lambda tx: core_reviews.overrule(tx, decision_id, first))
                raise refusal.error(case.call.tool, decision_id)


async def queue_for_review(recorder: Recorder, decision_id: str) -> None:
    """A call that waits is in Core's review queue by the time that its run returns, if Core is there."""
    if recorder.mirror:
        with suppress(LedgerUnavailable):
            await recorder.mirror.deliver(decision_id, needed=False)


async def confirm(recorder: Recorder, case: Case, answer: Answer, request_id: str) -> None:
    """Returns once Core has the event that admits the call. Otherwise the call is taken back."""
    if recorder.mirror is None:
        return

    def take_back(reason: str) -> None:
        recorder.writer.post(lambda tx: admission.take_back(tx, case, answer, NOT_ACKNOWLEDGED, reason))

    UNDER_WAY[request_id] = answer.decision.decision_id
    try:
        await recorder.mirror.confirm(answer.decision.decision_id, request_id)
    except asyncio.CancelledError:
        take_back("The run was cancelled before Core answered.")
        raise
    except LedgerUnavailable as error:
        take_back(str(error))
        raise unacknowledged(case, str(error)) from None
    finally:
        del UNDER_WAY[request_id]


def unacknowledged(case: Case, reason: str) -> LedgerUnavailable:
    return LedgerUnavailable(f"{case.call.tool} did not run, as Core has not acknowledged it. {reason}")
