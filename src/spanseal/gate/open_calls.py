"""What the gate keeps of a call between its answer and its end, and how it ends.

For a client in this process that is held in memory. For a remote one it is in the ledger, where any gate finds it.
"""

import asyncio
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from spanseal.approvals import reviews
from spanseal.errors import BadInput, Invalid
from spanseal.evidence import refusals
from spanseal.evidence.canonical import Json, Value, encode
from spanseal.evidence.clock import Clock
from spanseal.evidence.commitments import SALTED_DIGEST, SCHEME_KEY, digest_of
from spanseal.evidence.events import EXECUTED, Actor, Draft, timestamp
from spanseal.evidence.payloads import Trace
from spanseal.evidence.refusals import Refusal
from spanseal.gate.limits import Share
from spanseal.gate.memory import Memory
from spanseal.gate.session import Session, Work, result_draft
from spanseal.gate.warrants import Promise
from spanseal.ledger.state import history, requests
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Query
from spanseal.policy import results
from spanseal.policy.conditions import on_another_disk
from spanseal.policy.facts import Lesson, Vouching, lessons, vouchings
from spanseal.policy.protocol import Call
from spanseal.protocol.messages import Authorize, Finish, GiveUp, NeverStarted, Screen, Shown, Verdict


class Held(Struct, frozen=True, kw_only=True):
    verdict: Verdict
    event_id: str | None  # The event that admits the call.
    tool: str
    server: str = ""
    agent: str
    trace: Trace
    memory: Memory
    at: Clock
    shares: tuple[Share, ...]
    claims: dict[str, Any] | None  # Only if a fact may read them. None if there were some, and they were erased.
    waits_in_place: bool
    teaches: bool = False
    due: tuple[results.Due, ...] = ()
    marks: tuple[str, ...] = ()  # They are assumed until it ends.
    promise: Promise | None = None  # Of a warrant. That itself is kept nowhere.
    call: bytes = b""  # In the ledger: a digest, by which a repeated request is told from another under its id.


class Slot(Struct):
    """It is there before the call's job has run, so that a client which gives up meanwhile can be answered in order."""

    held: Held | None = None
    cause: Refusal | None = None  # What to record if the client gives up now.
    has_warrant: bool = False


class Learned(Struct, frozen=True):
    lessons: Sequence[Lesson] = ()
    vouchings: Sequence[Vouching] = ()


class Screening(NamedTuple):
    """What the rules on results made of one. An observed call's result stays as it is."""

    screened: results.Screened
    withheld: Refusal | None = None
    shown: str | None = None  # The digest of what the model gets in its place.


_HELD = msgspec.msgpack.Decoder(Held)


class OpenCalls:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._is_remote = session.caller.is_remote
        self._slots: dict[str, Slot] = {}

    def expect(self, request: Authorize) -> Slot:
        return Slot() if self._is_remote else self._slots.setdefault(request.id, Slot())

    def forget(self, call: str) -> None:
        self._slots.pop(call, None)

    def ahead(self, call: str) -> list[Query]:
        return requests.ahead(self._key(call)) if self._is_remote else []

    def answered(self, tx: Transaction, request: Authorize) -> Held | None:
        """What the same request was told before. Raises `Denied` if that call is over."""
        if not self._is_remote or not (found := requests.find(tx, self._key(request.id))):
            return None
        if found.held is None or not (held := _HELD.decode(found.held)).call:  # It has ended, or was erased.
            raise refusals.USED_UP.error("The repeated call", found.decision_id)
        if held.call != _digest(request):
            raise BadInput("That id was used for another call. Make a new one for each.")
        return held

    def keep(self, tx: Transaction, request: Authorize, held: Held) -> None:
        if self._is_remote:
            packed = msgspec.msgpack.encode(replace(held, call=_digest(request)))
            requests.add(tx, self._key(request.id), held.verdict.decision_id, packed, is_open=bool(held.event_id))

    def once(self, record_id: str, work: Work) -> Work:
        """For a record that leaves nothing else by which to know it when a remote client sends it again."""

        def job(tx: Transaction) -> None:
            if not requests.find(tx, key := self._key(record_id)):
                work.job(tx)
                requests.add(tx, key, None, None)

        return Work(job, lambda: [*self.ahead(record_id), *work.ahead()]) if self._is_remote else work

    async def screen(self, request: Screen) -> Shown:
        """Ends a call as `Finish` does, and says what the model may see."""
        finish, writer, slot = request.finish, self._session.writer, self._slots.get(request.finish.call, Slot())
        held = await writer.read(partial(self._held, record=finish, slot=slot)) if self._is_remote else slot.held
        if held is None:
            return Shown(withheld="The tool ran. Its result is withheld, because the call had ended already.")
        shown, screening = await asyncio.to_thread(self._screen, held, request)
        work = self.end(finish, screening=screening)
        await writer.settle(work.job, work.meanwhile, work.ahead)
        return shown

    def _screen(self, held: Held, request: Screen) -> tuple[Shown, Screening]:
        rules, call = self._session.policies.current.results, self._call(held, request.finish)
        value = request.result.value if request.result else results.UNREADABLE
        if held.claims is None:  # Without them, a condition could let through what it would have stopped.
            rules = [rule for rule in rules if not (rule.selector.when and "claims" in rule.selector.when.reads)]
        with on_another_disk({} if self._is_remote else None):
            screened = results.screen(rules, held.due, call, _readings(request.finish), value)
        if held.verdict.enforced and screened.withheld:
            refusal = refusals.withheld(*screened.withheld)
            text = f"{held.tool} {'failed' if request.finish.status == 'failed' else 'ran'}. {refusal.reason}"
            return Shown(withheld=text, rule_id=refusal.rule_id), Screening(screened, refusal, digest_of(encode(text)))
        if held.verdict.enforced and screened.value is not value:
            masked = Value(screened.value)
            return Shown(result=masked), Screening(screened, None, digest_of(masked.encoded))
        return Shown(), Screening(screened)

    def end(
        self, record: Finish | NeverStarted | GiveUp, cause: Refusal | None = None, screening: Screening | None = None
    ) -> Work:
        """The job ends the call once, however often the record comes."""
        slot, told_at = self._slots.pop(record.call, None) or Slot(), timestamp()
        # A policy is asked outside the ledger's lock wherever that can be done.
        known = slot.held and self._learned(slot.held, record)

        def job(tx: Transaction) -> None:
            if not (held := self._held(tx, record, slot)):
                return
            # Any gate may have given a remote client its warrant.
            is_warranted = slot.has_warrant or (self._is_remote and held.promise is not None)
            if isinstance(record, Finish):
                _finish(tx, held, record, known or self._learned(held, record), screening, told_at)
                for share in held.shares if record.status == "paused" and record.resumes and not is_warranted else ():
                    share.hold(tx, held.at)
            elif is_warranted:
                _may_have_run(tx, held, record)
            elif isinstance(record, NeverStarted):
                _never_started(tx, held, refusals.CHANGED_SINCE if record.because == "changed" else refusals.NOT_RUN)
            else:
                usual = refusals.CANCELLED if record.because == "cancelled" else refusals.UNCONFIRMED
                _give_up(tx, held, cause or slot.cause or usual)
            if self._is_remote:
                requests.close(tx, self._key(record.call))

        def meanwhile(tx: Transaction) -> None:
            """While the result cannot be signed, the facts that it would teach are unknown."""
            if held := self._held(tx, record, slot):
                held.memory.doubt(tx, self._learned(held, record).lessons, held.verdict.decision_id)

        return Work(job, partial(self.ahead, record.call), meanwhile)

    def _held(self, tx: Transaction, record: Finish | NeverStarted | GiveUp, slot: Slot) -> Held | None:
        """None if the call has ended already."""
        if not self._is_remote:
            return slot.held
        if found := requests.find(tx, self._key(record.call)):
            return _HELD.decode(found.held) if found.held else None
        if not isinstance(record, GiveUp):
            raise BadInput("The gate knows no call with that id.")
        requests.add(tx, self._key(record.call), None, None)  # The request itself may still come.
        return None

    def _key(self, call: str) -> str:
        caller = self._session.caller
        return self._session.writer.secret.derive(f"request/{(caller.workspace_id, caller.name, call)!r}").hex()[:32]

    def _learned(self, held: Held, end: Finish | NeverStarted | GiveUp) -> Learned:
        if not (isinstance(end, Finish) and held.teaches and end.status == "executed") or end.withheld:
            return Learned()
        policies = self._session.policies.current
        if end.too_large:
            return Learned([Lesson(f.id, None, None, f.expires) for f in policies.facts if f.comes_from(held.tool)])
        call, readings = self._call(held, end), _readings(end)
        with on_another_disk({} if self._is_remote else None):
            return Learned(lessons(policies.facts, call, readings), vouchings(policies.vouchers, call, readings))

    def _call(self, held: Held, end: Finish) -> Call:
        policies, subject = self._session.policies.current, held.memory.account.subject
        arguments = end.arguments.value if end.arguments and type(end.arguments.value) is dict else {}
        now, client = policies.settings.fixed_time or held.at.now, self._session.caller.name or ""
        claims = held.claims or {}
        return Call(
            held.tool, arguments, subject, held.agent, claims=claims, now=now, client=client, server=held.server
        )


def _readings(finish: Finish) -> list[list[object]]:
    return [[view.value for view in views] for views in finish.readings if views]


def sweep(tx: Transaction, passed: str, most: int) -> int:
    """Ends the calls that were never reported."""
    unreported, seen = requests.overdue(tx, passed, most)
    for decision_id in unreported:
        with suppress(Invalid, BadInput):  # One altered decision must not hold up the rest.
            if tx.can_extend(decision_id) and (decision := tx.decision(decision_id)).open_requests:
                tx.append(decision_id, result_draft(Trace(), str(decision.tool), "unknown", "LeaseEnded"))
    return seen


def _digest(request: Authorize) -> bytes:
    arguments = request.arguments.encoded if request.arguments else b""
    return hashlib.sha256(encode([request.tool.name, request.subject, request.agent]) + arguments).digest()


def _require_allowed(held: Held) -> str:
    if not held.event_id:
        raise BadInput("That call was not allowed, so it has no end to report.")
    return held.verdict.decision_id


def _finish(
    tx: Transaction, held: Held, finish: Finish, learned: Learned, screening: Screening | None, told_at: str
) -> None:
    decision_id, trace, tool = _require_allowed(held), finish.trace or held.trace, held.tool
    if withheld := refusals.WITHHELD if finish.withheld else screening and screening.withheld:
        tx.append(decision_id, withheld.incident(trace, tool=tool))
    if finish.status == "executed":
        draft = Draft(EXECUTED, Actor("tool", tool), trace.payload(tool=tool), occurred_at=told_at)
    else:
        draft = replace(result_draft(trace, tool, finish.status, finish.error_type), occurred_at=told_at)
    shown = screening and screening.shown
    if finish.status == "executed" or shown:
        for field, digest in (("result", finish.digest), ("shown", shown)):
            if digest and (made := tx.salts_to_commit(decision_id).commit_to_digest(draft.event_id, field, digest)):
                draft.payload.update({f"{field}_commitment": made, SCHEME_KEY: SALTED_DIGEST})
    if held.due or held.marks:
        draft.payload.update(_settle_marks(tx, held, finish, screening))
    result = tx.append(decision_id, draft)
    history.started(tx, held.memory.histories, tool)
    held.memory.learn(tx, learned.lessons, result)
    held.memory.vouch(tx, () if withheld else learned.vouchings, decision_id)


def _settle_marks(tx: Transaction, held: Held, finish: Finish, screening: Screening | None) -> Json:
    """Returns what is signed of the rules on results. A paused call has no result that a rule could read."""
    unseen = (each for each in held.due if finish.status != "paused" or each.state != "reads result")
    screened = screening.screened if screening else results.unseen(unseen)
    held.memory.settle_marks(tx, held.marks, screened.marks)
    signed = {"result_rules": msgspec.to_builtins(screened.applied), "marks": sorted(screened.marks)}
    return {key: value for key, value in signed.items() if value}


def _may_have_run(tx: Transaction, held: Held, record: NeverStarted | GiveUp) -> None:
    """Whatever its client says, a warrant that is out can be used. So nothing is given back."""
    if record.because == "changed":
        tx.append(held.verdict.decision_id, refusals.CHANGED_SINCE.incident(held.trace, tool=held.tool))
    tx.append(held.verdict.decision_id, result_draft(held.trace, held.tool, "unknown", "WarrantOut"))


def _never_started(tx: Transaction, held: Held, refusal: Refusal) -> None:
    status = "denied" if refusal == refusals.CHANGED_SINCE and held.verdict.enforced else "skipped"
    tx.append(_require_allowed(held), refusal.incident(held.trace, tool=held.tool, status=status))
    history.never_started(tx, held.memory.histories, held.tool)
    held.memory.settle_marks(tx, held.marks, ())


def _give_up(tx: Transaction, held: Held, refusal: Refusal) -> None:
    decision_id = held.verdict.decision_id
    if held.event_id and tx.holds(decision_id, held.event_id):  # Else its commit never landed.
        _never_started(tx, held, refusal)
        for share in held.shares:
            share.move(tx, held.at, back=True)
    elif held.verdict.effect == "ask" and held.waits_in_place and tx.exists(decision_id):
        reviews.end(tx, decision_id, refusals.ABANDONED)
