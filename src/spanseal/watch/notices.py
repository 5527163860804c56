"""Decides what someone should be told of, and tells it once. A `Channel` does the carrying.

The ledger's past is not news: of what happened before the first start, only the calls that still wait are told.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Protocol

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from spanseal.audit.verifying.follower import Batch, Followed, Place
from spanseal.audit.verifying.ledger import Checked, LedgerAudit
from spanseal.audit.verifying.trust import Trust
from spanseal.errors import BadInput
from spanseal.evidence import events as ev
from spanseal.evidence import refusals, terms
from spanseal.evidence.canonical import Json
from spanseal.evidence.events import Body, timestamp
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import APPROVAL_REQUIRED, is_partial_approval
from spanseal.ledger import log
from spanseal.ledger.location import Location
from spanseal.ledger.state import approvals
from spanseal.replay import is_replay
from spanseal.watch.sink import Alarm

# An answer that was given just in time may take a moment to be committed.
EXPIRY_GRACE = timedelta(seconds=5)
_EXPIRIES_AT_ONCE = 100
_ENDINGS = {refusals.EXPIRED.code: "expired", refusals.REVOKED: "revoked"}


class Notice(Struct, frozen=True):
    """docs/watch.md lists the types and their data. None holds an argument or a reviewer's reason."""

    id: str  # The same whenever it is sent again.
    type: str
    timestamp: str
    data: Json
    overtaken: bool = False  # It asks for an answer that the call no longer waits for.
    has_arguments: bool = False  # It asks about a call whose arguments are held for its reviewers.


class Channel(Protocol):
    @property
    def name(self) -> str: ...

    def send(self, notice: Notice) -> None:
        """Raises `Undelivered`."""


def channel_name(kind: str, url: str) -> str:
    """It tells addresses apart, shows none, and outlasts a change of password."""
    without_password = re.sub(r"^([^/]*//[^/?:]*):[^/?]*@|(?<=[?&])pass(?:word)?=[^&]*", r"\1", url)
    return f"{kind}-{hashlib.sha256(without_password.encode(errors='replace')).hexdigest()[:8]}"


class _Told(Struct, frozen=True):
    seq: int  # No event up to this one is still to be told.
    expiry: tuple[str, str]  # Nor any expiry up to this time and decision id.
    owed: tuple[str, ...]  # The calls that waited at the first start, and are still to be told.


class Notifier:
    """A `TimelySink`. With a `workspace`, it tells only what bears on that one."""

    needs_every_event = True

    def __init__(
        self,
        channel: Channel,
        location: Location,
        trust: Callable[[], Trust],
        *,
        workspace: str | None = None,
        public_url: str | None = None,
    ) -> None:
        self.name = channel.name
        self._channel, self._location, self._trust = channel, location, trust
        self._workspace, self._public_url = workspace, public_url

    def memo(self) -> object:
        return self._told

    def resume(self, memo: object) -> None:
        if memo is not None:
            try:
                self._told = msgspec.convert(memo, _Told)
            except msgspec.ValidationError:
                raise BadInput(f"The state of {self.name} is damaged. Restore the file, or name a new one.") from None
            return
        with self._location.read() as records:
            now, waiting = timestamp(), approvals.waiting(records, self._workspace)
            self._told = _Told(log.last_seq(records), (now, ""), tuple(decision_id for decision_id, _ in waiting))

    def take(self, batch: Batch) -> None:
        self._tell_owed(batch.place)
        for followed in batch.events:
            if followed.event.seq > self._told.seq and (notice := self._notice_of(followed)):
                self._channel.send(notice)
                self._told = replace(self._told, seq=followed.event.seq)

    def tick(self, place: Place) -> None:
        """No event marks an expiry until a bridge sweeps, and none may be running."""
        self._tell_owed(place)
        while expired := self._newly_expired(place):
            for position, decision in expired:
                if decision.status == "pending" and decision.is_expired(timestamp()) and self._covers(decision):
                    self._channel.send(self._expiry(decision))
                self._told = replace(self._told, expiry=position)

    def alarm(self, alarm: Alarm) -> None:
        data = {"result": alarm.result, "problems": alarm.problems, "origin": alarm.origin}
        self._channel.send(Notice(alarm.alarm_id, "ledger.alarm", alarm.raised_at, data))

    def _tell_owed(self, place: Place) -> None:
        while self._told.owed and place.size >= self._told.seq:
            found = self._find(self._told.owed[0])
            if found and found.decision.is_unanswered and self._covers(found.decision):
                verdict = next(each.body for each in found.events if each.body.event_type == ev.POLICY_EVALUATED)
                self._channel.send(self._asking("requested", found.decision, verdict))
            self._told = replace(self._told, owed=self._told.owed[1:])

    def _newly_expired(self, place: Place) -> list[tuple[tuple[str, str], Decision]]:
        with self._audit() as audit:
            if audit.head.size != place.size:  # The events in between come first, and may hold an expiry.
                return []
            until = timestamp(datetime.now(UTC) - EXPIRY_GRACE)
            rows = approvals.unswept(audit.records, self._told.expiry, until, _EXPIRIES_AT_ONCE)
            return [(row, audit.by_id(row[1]).decision) for row in rows]

    def _notice_of(self, followed: Followed) -> Notice | None:
        decision, body = followed.decision, followed.event.body
        if decision.header.kind == "halt" and body.event_type == ev.CREATED:
            return self._about_halt(decision)
        if decision.verdict != APPROVAL_REQUIRED or not self._covers(decision):
            return None
        match body.event_type:
            case ev.POLICY_EVALUATED:
                return self._asking("requested", decision, body)
            case ev.APPROVED | ev.REJECTED:
                return self._about_call("approved" if body.event_type == ev.APPROVED else "rejected", decision, body)
            case ev.INCIDENT if is_partial_approval(body):
                return self._asking("partly_approved", decision, body)
            case ev.INCIDENT if "status" in body.payload and decision.ended_by and not decision.requests:
                ending = _ENDINGS.get(decision.ended_by.code, "ended")
                if ending != "expired" or not decision.terms or not decision.is_expired(body.occurred_at):
                    return self._about_call(ending, decision, body)
                if (decision.terms.expires_at, decision.decision_id) > self._told.expiry:
                    return self._expiry(decision)
        return None

    def _covers(self, decision: Decision) -> bool:
        workspace = decision.opening.workspace_id
        return self._workspace in (None, workspace) and not is_replay(workspace)

    def _expiry(self, decision: Decision) -> Notice:
        data = self._call_data(decision, None)
        return Notice(f"{decision.decision_id}_expired", "approval.expired", data["expires_at"], data)

    def _asking(self, what: str, decision: Decision, body: Body) -> Notice:
        found = self._find(decision.decision_id)
        waits = found and found.decision.is_unanswered and not found.decision.is_expired(timestamp())
        return replace(self._about_call(what, decision, body), overtaken=not waits, has_arguments=not decision.by_host)

    def _about_call(self, what: str, decision: Decision, body: Body) -> Notice:
        data = self._call_data(decision, body.payload.get("reviewer"))
        return Notice(body.event_id, f"approval.{what}", body.occurred_at, data)

    def _call_data(self, decision: Decision, reviewer: object) -> Json:
        return {
            "decision_id": decision.decision_id,
            "workspace_id": decision.opening.workspace_id,
            "trace_id": decision.trace_id,
            "tool": decision.tool,
            "agent": decision.agent,
            "subject": decision.header.subject,
            "rule_id": (decision.ruling or {}).get("rule_id"),
            "expires_at": decision.terms.expires_at if decision.terms else None,
            "reviewer": reviewer,
            "approved_by": list(terms.people(decision.approvals)),
            "missing": terms.shortfall(decision.needs, decision.approvals),
            "url": self._link("decisions" if decision.by_host else "approvals", decision),  # As the inbox lacks those.
        }

    def _about_halt(self, decision: Decision) -> Notice | None:
        opening, halt, lifted = decision.opening, decision.halt, decision.action.get("lifts")
        if lifted and (found := self._find(str(lifted))):
            halt = found.decision.halt
        if halt and self._workspace and halt.workspace not in (None, self._workspace):
            return None
        data = (msgspec.structs.asdict(halt) if halt else {}) | {
            "decision_id": decision.decision_id,
            "halt_id": lifted or decision.decision_id,
            "by": opening.actor.id,
            "reason": decision.action.get("reason"),
            "url": self._link("decisions", decision),
        }
        return Notice(opening.event_id, "halt.lifted" if lifted else "halt.imposed", opening.occurred_at, data)

    def _link(self, pages: str, decision: Decision) -> str | None:
        return self._public_url and f"{self._public_url}/{pages}/{decision.decision_id}"

    def _find(self, decision_id: str) -> Checked | None:
        """None if it was archived."""
        with self._audit() as audit:
            return audit.by_id(decision_id) if audit.records.find(decision_id) else None

    @contextmanager
    def _audit(self) -> Iterator[LedgerAudit]:
        with self._location.read() as records:
            yield LedgerAudit(records, self._trust())
