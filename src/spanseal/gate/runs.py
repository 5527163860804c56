"""Writes what a client tells of its runs, its model calls, and the calls that passed the gate by."""

from decimal import Decimal

from msgspec.structs import replace

from spanseal.errors import BadInput
from spanseal.evidence.canonical import label
from spanseal.evidence.commitments import SALTED_DIGEST, SCHEME_KEY
from spanseal.evidence.events import CLOSED, EXECUTED, MODEL_COMPLETED, Actor, Draft, timestamp
from spanseal.evidence.names import UNKNOWN_AGENT
from spanseal.evidence.payloads import SPANSEAL, incident
from spanseal.evidence.refusals import Refusal
from spanseal.gate import limits
from spanseal.gate.admit import admit_model_call
from spanseal.gate.memory import Memory
from spanseal.gate.session import Session, Work, result_draft
from spanseal.ledger.mirror import Opening
from spanseal.ledger.state import facts, history
from spanseal.ledger.transaction import SELECT_CHILDREN, SELECT_MADE, Transaction
from spanseal.policy.facts import VOUCHED
from spanseal.policy.protocol import Charge
from spanseal.policy.vouching import phrases
from spanseal.protocol import messages


def began(session: Session, record: messages.RunBegan) -> Work:
    return _begin(session, _opening(session, record))


async def begin_with_mirror(session: Session, request: messages.BeginRun) -> str:
    opening = await session.mirror.register(_opening(session, request.run))
    session.writer.post(*_begin(session, opening))
    return opening.decision_id


async def check_model_call(session: Session, request: messages.CheckModelCall) -> Refusal | None:
    """What is only observed is recorded, and not refused."""
    policies, caller = session.policies.current, session.caller
    account = Memory.of(session, request.subject, request.run, request.agent).account

    def job(tx: Transaction) -> Refusal | None:
        budgets = limits.look(tx, account, (), policies.settings.meters)
        if refusal := admit_model_call(request, caller, policies, budgets):
            decision_id = session.own(tx, str(request.run.decision_id)).decision_id
            tx.append(decision_id, refusal.incident(request.trace, only_observed=caller.observe or None))
        return None if caller.observe else refusal

    if not policies.settings.meters and not admit_model_call(request, caller, policies, ()):
        return None
    return (await session.writer.commit(job, sync=False)).value


def replied(session: Session, record: messages.ModelReplied) -> Work:
    settings, told_at, model = session.policies.current.settings, timestamp(), record.model or record.requested_model
    charges = []
    if settings.meters:
        price = settings.price_of(record.requested_model) or settings.price_of(record.model)
        used = max(record.input_tokens or 0, 0), max(record.output_tokens or 0, 0)
        charges = limits.usage_charges(settings, price, *used)

    def job(tx: Transaction) -> None:
        decision_id = session.own(tx, str(record.run.decision_id)).decision_id
        if session.caller.is_remote and tx.holds(decision_id, record.event_id):
            return
        salts = tx.salts_to_commit(decision_id)
        payload = record.trace.payload(
            model=model and label(model),
            usage={"input": record.input_tokens, "output": record.output_tokens},
            input_commitment=salts.commit_to_digest(record.event_id, "prompt", record.prompt),
            reply_commitment=salts.commit_to_digest(record.event_id, "reply", record.reply),
            **{SCHEME_KEY: SALTED_DIGEST if record.prompt or record.reply else None},
        )
        actor = Actor("agent", label(record.agent or UNKNOWN_AGENT))
        tx.append(decision_id, Draft(MODEL_COMPLETED, actor, payload, record.event_id, told_at))
        if charges:
            limits.charge(tx, Memory.of(session, record.subject, record.run, record.agent).account, charges)

    return Work(job)


def broke_off(session: Session, record: messages.ReplyBrokeOff) -> Work:
    about = {
        "model": record.model and label(record.model),
        "error_type": record.error_type and label(record.error_type),
    }
    draft = replace(
        incident(record.trace, "reply_incomplete", "No complete reply was seen.", **about), event_id=record.event_id
    )

    def job(tx: Transaction) -> None:
        if not tx.holds(decision_id := session.own(tx, record.decision_id).decision_id, record.event_id):
            tx.append(decision_id, draft)

    return Work(job)


def user_said(session: Session, record: messages.UserSaid) -> Work:
    secret, lifetime = session.writer.secret, session.policies.current.user_vouches
    scopes = Memory.of(session, record.subject, record.run).scopes(secret, [VOUCHED])
    values = facts.digests(secret, phrases(record.text) if lifetime else ())

    def job(tx: Transaction) -> None:
        if lifetime and values and record.run.decision_id:
            facts.vouch(tx, scopes, values, session.own(tx, record.run.decision_id).decision_id, lifetime)

    return Work(job)


def time_passed(session: Session, record: messages.TimePassed) -> Work:
    account = Memory.of(session, record.subject, record.run, record.agent).account
    seconds = Decimal(f"{record.seconds:.6f}")
    timers = [
        Charge(meter, seconds) for meter in session.policies.current.settings.meters if meter.measure == "seconds"
    ]
    return Work(lambda tx: limits.charge(tx, account, timers))


def ended(session: Session, record: messages.RunEnded) -> Work:
    payload = record.trace.payload(
        status="failed" if record.error_type else "completed",
        error_type=record.error_type and label(record.error_type),
        usage={"input": record.input_tokens, "output": record.output_tokens},
        resumed=list(record.resumed) or None,
    )
    draft = Draft(CLOSED, SPANSEAL, payload)

    def job(tx: Transaction) -> None:
        session.require_links(tx, *record.resumed)
        payload["children"] = tx.children(decision_id := session.own(tx, record.decision_id).decision_id)
        tx.append(decision_id, draft)

    return Work(job, lambda: [(SELECT_CHILDREN, (label(record.decision_id),))])


def ran_ungoverned(session: Session, record: messages.RanUngoverned) -> Work:
    tool, histories = label(record.tool), Memory.of(session, record.subject, record.run).histories
    about = {"subject": record.subject, "parent_decision_id": record.run.decision_id, "ungoverned": record.seen_by}
    opening = session.opening(
        session.header("tool", **about),
        record.agent,
        record.trace,
        action={"tool": tool},
        committed={"arguments": record.arguments.encoded if record.arguments else None},
        decision_id=record.decision_id,
    )
    marks = {rule.mark for rule in session.policies.current.results if rule.mark and rule.selector.covers(tool)}

    def job(tx: Transaction) -> None:
        _begin(session, opening).job(tx)
        for mark in marks:
            history.claimed(tx, history.marks_of(histories), mark)
        (history.claimed if session.caller.name else history.started)(tx, histories, tool)

    return Work(job)


def ungoverned_ended(session: Session, record: messages.UngovernedEnded) -> Work:
    tool = label(record.tool)
    draft = Draft(EXECUTED, Actor("tool", tool), record.trace.payload(tool=tool))
    if record.status != "executed":
        draft = result_draft(record.trace, tool, record.status, record.error_type)

    def job(tx: Transaction) -> None:
        if not (decision := session.own(tx, record.decision_id)).header.ungoverned:
            raise BadInput(f"{decision.decision_id} passed the gate, and ends with `Finish`.")
        tx.append(decision.decision_id, draft)

    return Work(job)


def _opening(session: Session, run: messages.RunBegan) -> Opening:
    about = {"subject": run.subject, "parent_decision_id": run.parent_decision_id, "called_by": run.called_by}
    return session.opening(
        session.header("run", **about), run.agent, run.trace, model=run.model, decision_id=run.decision_id
    )


def _begin(session: Session, opening: Opening) -> Work:
    """The client chose the id, and may have told it before."""
    may_exist = session.caller.is_remote or session.mirror.is_on

    def job(tx: Transaction) -> None:
        if not (may_exist and tx.was_made(opening.decision_id)):
            header = opening.draft.payload["metadata"]["spanseal"]
            session.require_links(tx, header.get("parent_decision_id"), header.get("called_by"))
            opening.write(tx)

    return Work(job, lambda: [(SELECT_MADE, (opening.decision_id,) * 2)] if may_exist else [])
