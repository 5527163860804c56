"""Answers `Authorize`: no tool runs until its decision is signed and on disk.

1. Find the decision that the call continues, if there is one.
2. Recall the history and the facts that the policy reads, and ask it.
3. In one synced transaction, let `admit` decide, and sign the outcome.
4. If there is a mirror, wait until it has that too.
5. Only then sign its warrant, if it needs one.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from spanseal.errors import BadInput, LedgerUnavailable
from spanseal.evidence import refusals
from spanseal.evidence.canonical import label
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.refusals import Refusal
from spanseal.gate import resuming, warrants
from spanseal.gate.admission import Admission, asked_at, deferral_keys
from spanseal.gate.admit import Allow, Refuse, attempt_of, unjudged
from spanseal.gate.memory import Memory
from spanseal.gate.open_calls import Held, OpenCalls, Slot
from spanseal.gate.session import Session
from spanseal.ledger.mirror import Opening
from spanseal.ledger.state import clients, conversations, warrant_key
from spanseal.ledger.state.history import conversation_key
from spanseal.ledger.transaction import Transaction
from spanseal.policy import results
from spanseal.policy.combined import Policies
from spanseal.policy.conditions import on_another_disk
from spanseal.policy.protocol import Call, Ruling
from spanseal.protocol.messages import OF_THE_SUBJECT, THE_CONVERSATION, Authorize, GiveUp, PathInside, Verdict

# A call is judged anew each time that another one changes what its rules read.
MAX_RULINGS_PER_CALL = 100


async def authorize(
    session: Session, calls: OpenCalls, request: Authorize, forbidden: Refusal | None = None
) -> Verdict:
    """After an error the call may have been admitted all the same, so the client must `GiveUp`.

    A call that its credential has `forbidden` is recorded as refused.
    """
    if request.arguments and type(request.arguments.value) is not dict:
        raise BadInput("arguments must be an object.")
    slot, policies, mirror = calls.expect(request), session.policies.current, session.mirror
    # A gateway's call is first taken for a new one, in the conversation last seen. Its job checks both guesses.
    guesses = request.run.id == OF_THE_SUBJECT and not (mirror.is_on or request.resumed or request.under)
    memory, deferred_as, earlier, claims = await _situate(session, request, forbidden, guesses)
    repeated = None
    if mirror.is_on and session.caller.is_remote:  # The mirror must not get a second decision for it.
        repeated = await session.writer.read(partial(calls.answered, request=request))
    answers = {(e.path, e.root, e.base): e.answer for e in request.paths} if session.caller.is_remote else None
    notes_tool = not forbidden and not session.knows_schema(request)
    held, rulings, opening = None, 0, None
    while held is None:
        if rulings and (deferred_as or request.run.id == OF_THE_SUBJECT):
            memory, deferred_as, earlier, claims = await _situate(session, request, forbidden, False)
        with on_another_disk(answers) as unanswered:
            admission = await _judge(session, policies, request, memory, earlier, claims, forbidden)
        if unanswered and request.resolves_paths:
            questions = (PathInside(path=path, root=root, base=base) for path, root, base in sorted(unanswered))
            return Verdict(effect="resolve", decision_id="", paths=tuple(questions))
        admission.deferred_as, admission.notes_tool = deferred_as, notes_tool
        if (rulings := rulings + 1) == MAX_RULINGS_PER_CALL:
            admission.refused = Refuse(refusals.UNSETTLED, "stands")
        if mirror.is_on and not admission.earlier and not repeated:
            opening = admission.opening = opening or await _register(admission)
        job, ahead = partial(_record, admission, calls, slot), partial(_ahead, admission, calls)
        held, head = await session.writer.commit(job, ahead=ahead)
    if notes_tool:
        session.remember_schema(request)
    verdict = replace(held.verdict, log_size=head.size, log_root=head.root.hex())
    if held.event_id:
        verdict = await _confirmed(session, calls, request, slot, held, verdict) if mirror.is_on else verdict
        if held.promise and admission.warrant_key and verdict.effect == "allow":
            slot.has_warrant = True
            warrant = warrants.issue(held.promise, admission.warrant_key, session.writer.secret, request)
            return replace(verdict, warrant=warrant)
        return verdict
    if verdict.effect == "ask":
        await mirror.share(verdict.decision_id)
    calls.forget(request.id)
    return verdict


async def _situate(
    session: Session, request: Authorize, forbidden: Refusal | None, guesses: bool
) -> tuple[Memory, tuple[str, ...], Decision | None, Mapping[str, Any]]:
    """Where the call is remembered, its keys if it is deferred, the decision that it continues, and its claims."""
    place = request.run
    if place.id == OF_THE_SUBJECT:
        owner = _owner(session, request)
        if not guesses and (reset := await session.writer.read(partial(conversations.last_reset, owner=owner))):
            session.resets[owner] = reset
        elif not guesses:
            session.resets.pop(owner, None)
        conversation = conversations.name(owner, session.resets.get(owner))
        place = replace(place, id=THE_CONVERSATION, conversations=(conversation,), owns_facts=False)
    memory = Memory.of(session, request.subject, place, request.agent)
    deferred_as = () if forbidden else deferral_keys(session, request, memory)
    return memory, deferred_as, *await resuming.take_up(session, request, memory, () if guesses else deferred_as)


def _owner(session: Session, request: Authorize) -> str:
    return conversations.owner_of(session.writer.secret, session.caller.workspace_id, request.subject)


def _was_reset(admission: Admission, tx: Transaction) -> bool:
    if admission.request.run.id != OF_THE_SUBJECT or admission.refused:
        return False
    owner, session = _owner(admission.session, admission.request), admission.session
    current = conversations.name(owner, conversations.last_reset(tx, owner))
    return conversation_key(tx.secret, session.caller.workspace_id, current) not in admission.memory.conversations


async def _judge(
    session: Session,
    policies: Policies,
    request: Authorize,
    memory: Memory,
    earlier: Decision | None,
    claims: Mapping[str, Any],
    forbidden: Refusal | None,
) -> Admission:
    arguments, now = (
        request.arguments.value if request.arguments else {},
        policies.settings.fixed_time or session.writer.now(),
    )
    call = Call(
        label(request.tool.name),
        arguments,
        request.subject,
        label(request.agent or ""),
        claims=claims,
        now=now,
        client=session.caller.name or "",
        server=label(request.tool.server or ""),
    )
    ruled = await memory.rule(
        session.writer, policies, call, asked_at(earlier), forbidden or unjudged(request, policies), request.labels
    )
    attempt = attempt_of(request, session.caller, ruled.ruling, policies)
    if earlier and request.approved_by_application and await resuming.supersede(session, earlier, attempt):
        earlier = None
    continued = request.under or (earlier.decision_id if earlier else None)
    return Admission(
        session=session,
        policies=policies,
        request=request,
        attempt=attempt,
        ruled=ruled,
        due=results.due(policies.results, call) if policies.results else (),
        memory=memory,
        earlier=continued,
    )


def _ahead(admission: Admission, calls: OpenCalls) -> list[Any]:
    is_of_the_subject = admission.request.run.id == OF_THE_SUBJECT
    return [
        *(conversations.ahead(_owner(admission.session, admission.request)) if is_of_the_subject else ()),
        *(clients.AHEAD if admission.session.caller.name else ()),
        *calls.ahead(admission.request.id),
        *admission.ahead(),
    ]


def _record(admission: Admission, calls: OpenCalls, slot: Slot, tx: Transaction) -> Held | None:
    admission.session.require_credential(tx)
    admission.session.require_links(tx, admission.request.run.decision_id)
    if repeated := calls.answered(tx, admission.request):
        admission.warrant_key = warrant_key.take(tx.records, tx.keyring) if repeated.promise else None
        return repeated
    if held := None if _was_reset(admission, tx) else admission.record(tx):
        calls.keep(tx, admission.request, held)
    slot.held = held
    return held


async def _register(admission: Admission) -> Opening:
    """The mirror must have a decision's first event before the ledger can."""
    attempt, session, outcome = admission.attempt, admission.session, None
    if attempt.mode != "enforce":
        outcome, _ = await session.writer.commit(admission.foresee, sync=False)
        admission.refused = outcome if isinstance(outcome, Refuse) else admission.refused
    allowed = isinstance(attempt.ruling, Ruling) and attempt.ruling.effect == "allow" and not attempt.always_ask
    return await session.mirror.register(admission.first_event(outcome), needed=allowed or isinstance(outcome, Allow))


async def _confirmed(
    session: Session, calls: OpenCalls, request: Authorize, slot: Slot, held: Held, verdict: Verdict
) -> Verdict:
    """Returns once the mirror has the event that admits the call. Otherwise the call is taken back."""
    slot.cause = refusals.not_acknowledged(f"The run was cancelled before {session.mirror.name} answered.")
    try:
        await session.mirror.confirm(verdict.decision_id, str(held.event_id))
    except LedgerUnavailable as error:
        refusal = refusals.not_acknowledged(str(error))
        session.writer.post(*calls.end(GiveUp(call=request.id, because="failed"), refusal))
        return replace(verdict, effect="refuse", refusal=refusal)
    return verdict
