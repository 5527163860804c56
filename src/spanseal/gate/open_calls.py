"""What the gate keeps of a call between its answer and its end, and how it ends.

For a client in this process that is held in memory. For a remote one it is in the ledger, where any gate finds it.
"""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from spanseal.approvals import reviews
from spanseal.errors import BadInput, Invalid
from spanseal.evidence import refusals
from spanseal.evidence.canonical import encode
from spanseal.evidence.clock import Clock
from spanseal.evidence.commitments import SALTED_DIGEST, SCHEME_KEY
from spanseal.evidence.events import EXECUTED, Actor, Draft, new_id, timestamp
from spanseal.evidence.payloads import Trace
from spanseal.evidence.refusals import Refusal
from spanseal.gate.limits import Share
from spanseal.gate.memory import Memory
from spanseal.gate.session import Session, Work, result_draft
from spanseal.gate.warrants import Promise
from spanseal.ledger.state import history, requests
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Query
from spanseal.policy.conditions import on_another_disk
from spanseal.policy.facts import Lesson, lessons
from spanseal.policy.protocol import Call
from spanseal.protocol.messages import Authorize, Finish, GiveUp, NeverStarted, Verdict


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
    claims: dict[str, Any]  # Only if a fact may read them.
    waits_in_place: bool
    promise: Promise | None = None  # Of a warrant. That itself is kept nowhere.
    call: bytes = b""  # In the ledger: a digest, by which a repeated request is told from another under its id.


@dataclass(slots=True)
class Slot:
    """It is there before the call's job has run, so that a client which gives up meanwhile can be answered in order."""

    held: Held | None = None
    cause: Refusal | None = None  # What to record if the client gives up now.
    has_warrant: bool = False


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
        if found.held is None:
            raise refusals.USED_UP.error("The repeated call", found.decision_id)
        if (held := _HELD.decode(found.held)).call != _digest(request):
            raise BadInput("That id was used for another call. Make a new one for each.")
        return held

    def keep(self, tx: Transaction, request: Authorize, held: Held) -> None:
        if self._is_remote:
            packed = msgspec.msgpack.encode(msgspec.structs.replace(held, call=_digest(request)))
            requests.add(tx, self._key(request.id), held.verdict.decision_id, packed, is_open=bool(held.event_id))

    def end(self, record: Finish | NeverStarted | GiveUp, cause: Refusal | None = None) -> Work:
        """The job ends the call once, however often the record comes."""
        slot, told_at = self._slots.pop(record.call, Slot()), timestamp()
        # A policy is asked outside the ledger's lock wherever that can be done.
        known = self._lessons(slot.held, record) if slot.held else None

        def job(tx: Transaction) -> None:
            if not (held := self._held(tx, record, slot)):
                return
            # Any gate may have given a remote client its warrant.
            is_warranted = slot.has_warrant or (self._is_remote and held.promise is not None)
            if isinstance(record, Finish):
                _finish(tx, held, record, self._lessons(held, record) if known is None else known, told_at)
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
                held.memory.doubt(tx, self._lessons(held, record), held.verdict.decision_id)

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

    def _lessons(self, held: Held, end: Finish | NeverStarted | GiveUp) -> list[Lesson]:
        if not (isinstance(end, Finish) and held.verdict.reads_result and end.status == "executed") or end.withheld:
            return []
        policies, subject = self._session.policies.current, held.memory.account.subject
        if end.too_large:
            return [Lesson(fact.id, None, None, fact.expires) for fact in policies.facts if fact.comes_from(held.tool)]
        arguments = end.arguments.value if end.arguments and type(end.arguments.value) is dict else {}
        now, client = policies.settings.fixed_time or held.at.now, self._session.caller.name or ""
        call = Call(
            held.tool, arguments, subject, held.agent, claims=held.claims, now=now, client=client, server=held.server
        )
        with on_another_disk({} if self._is_remote else None):
            return lessons(policies.facts, call, ([view.value for view in views] for views in end.readings if views))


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


def _finish(tx: Transaction, held: Held, finish: Finish, learned: list[Lesson], told_at: str) -> None:
    decision_id, trace, tool = _require_allowed(held), finish.trace or held.trace, held.tool
    if finish.withheld:
        tx.append(decision_id, refusals.WITHHELD.incident(trace, tool=tool))
    if finish.status == "executed":
        event_id, payload = new_id("evt"), trace.payload(tool=tool)
        if committed := tx.salts_to_commit(decision_id).commit_to_digest(event_id, "result", finish.digest):
            payload |= {"result_commitment": committed, SCHEME_KEY: SALTED_DIGEST}
        draft = Draft(EXECUTED, Actor("tool", tool), payload, event_id)
    else:
        draft = result_draft(trace, tool, finish.status, finish.error_type)
    result = tx.append(decision_id, msgspec.structs.replace(draft, occurred_at=told_at))
    history.started(tx, held.memory.histories, tool)
    held.memory.learn(tx, learned, result)


def _may_have_run(tx: Transaction, held: Held, record: NeverStarted | GiveUp) -> None:
    """Whatever its client says, a warrant that is out can be used. So nothing is given back."""
    if record.because == "changed":
        tx.append(held.verdict.decision_id, refusals.CHANGED_SINCE.incident(held.trace, tool=held.tool))
    tx.append(held.verdict.decision_id, result_draft(held.trace, held.tool, "unknown", "WarrantOut"))


def _never_started(tx: Transaction, held: Held, refusal: Refusal) -> None:
    status = "denied" if refusal == refusals.CHANGED_SINCE and held.verdict.enforced else "skipped"
    tx.append(_require_allowed(held), refusal.incident(held.trace, tool=held.tool, status=status))
    history.never_started(tx, held.memory.histories, held.tool)


def _give_up(tx: Transaction, held: Held, refusal: Refusal) -> None:
    decision_id = held.verdict.decision_id
    if held.event_id and tx.holds(decision_id, held.event_id):  # Else its commit never landed.
        _never_started(tx, held, refusal)
        for share in held.shares:
            share.move(tx, held.at, back=True)
    elif held.verdict.effect == "ask" and held.waits_in_place and tx.exists(decision_id):
        reviews.end(tx, decision_id, refusals.ABANDONED)
