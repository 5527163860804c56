"""The list of a person's calls, one call, and their answer to it."""

import hmac
from contextlib import aclosing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from spanseal.approvals.desk import Desk
from spanseal.approvals.identity import MAX_REASON_CHARACTERS, checked_reason
from spanseal.audit.text import counted
from spanseal.errors import BadInput, Denied, LedgerUnavailable
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.states import ApprovalStatus
from spanseal.ledger.transaction import Transaction
from spanseal.viewer.inbox.access import Case, answered_lately, bare_status, case_for, is_for_nobody
from spanseal.viewer.inbox.sessions import Door, Session
from spanseal.viewer.inbox.values import hides_something, laid_out, preview, visible
from spanseal.viewer.rendering import page

MAX_LISTED_CALLS = 100
MAX_FORM_BYTES = 100_000
_NOT_RECORDED = "Your answer was not recorded."
_NAME_REVIEWERS = "Whoever keeps the policy can answer it on the command line, and add `reviewers` for later calls."


class _ForNobody:
    """A call that waits, and whose policy did not say for whom."""


@dataclass(frozen=True)
class Inbox:
    desk: Desk
    door: Door

    @property
    def routes(self) -> list[Route]:
        return [
            *self.door.routes,
            Route("/approvals", self.index),
            Route("/approvals/style.css", self.style),
            Route("/approvals/sign-out", self.sign_out, methods=["POST"]),
            Route("/approvals/{decision_id}", self.call),
            Route("/approvals/{decision_id}", self.answer, methods=["POST"]),
        ]

    async def index(self, request: Request) -> Response:
        if not (session := self.door.session(request)):
            return self._to_sign_in(request)

        def look(tx: Transaction, decision: Decision) -> Case | _ForNobody | None:
            return (
                _ForNobody() if is_for_nobody(decision, session.reviewer) else case_for(tx, decision, session.reviewer)
            )

        cases, stranded = list[Case](), False
        async with aclosing(self.desk.each_waiting(look)) as waiting:
            async for found in waiting:
                stranded |= isinstance(found, _ForNobody)
                cases += [found] if isinstance(found, Case) and found.call.status == "waiting" else []
                if len(cases) > MAX_LISTED_CALLS:
                    break
        more = len(cases) > MAX_LISTED_CALLS
        job = partial(answered_lately, reviewer=session.reviewer, workspace_id=self.desk.workspace_id)
        answered = await self.desk.writer.read(job)
        values: dict[str, Any] = {"cases": cases[:MAX_LISTED_CALLS], "more": more, "answered": answered}
        return self._page(request, session, "index", stranded=stranded, advice=_NAME_REVIEWERS, **values)

    async def call(self, request: Request) -> Response:
        if not (session := self.door.session(request)):
            return self._to_sign_in(request)
        return await self._show(request, session)

    async def answer(self, request: Request) -> Response:
        form, session = await _form(request), self.door.session(request)
        if not session or not _is_from_our_page(form, session):
            return self._stale(request, session, form)
        choice, reason = form.get("answer"), form.get("reason", "").replace("\r\n", "\n").strip()
        if choice not in ("approve", "reject", "revoke"):
            raise HTTPException(400, "Choose Approve or Reject.")
        outcome = _NOT_RECORDED
        try:
            # A stranger's attempt is not written down, or anyone who can sign in could fill the ledger.
            case = await self._look(request, session)
            if not isinstance(case, Case):
                return await self._show(request, session, _NOT_RECORDED, reason)
            outcome = "Your answer may not have been recorded."  # A commit can land although its reply is lost.
            if problem := await self._record(case, session, choice, reason):
                outcome = _NOT_RECORDED
                return await self._show(request, session, problem, reason, objects=choice == "reject")
        except LedgerUnavailable as error:
            return self._lost(request, session, 503, outcome, str(error), reason)
        return RedirectResponse(quote(case.call.decision_id, safe=""), 303)

    async def _record(self, case: Case, session: Session, choice: str, reason: str) -> str | None:
        """What to tell the person, if it was not recorded."""
        if choice == "approve" and case.call.status == "waiting" and case.call.arguments is None:
            return _NOT_RECORDED
        try:
            review = msgspec.structs.replace(
                session.reviewer.review, approved=choice == "approve", reason=checked_reason(reason)
            )
        except BadInput as error:
            return f"{_NOT_RECORDED} {error}"
        try:
            record = self.desk.revoke if choice == "revoke" else self.desk.answer
            await record(case.call.decision_id, replace(session.reviewer, review=review))
        except (BadInput, Denied):  # The page that follows tells how the call stands now, which is why.
            return _NOT_RECORDED
        return None

    async def sign_out(self, request: Request) -> Response:
        form, session = await _form(request), self.door.session(request)
        # A page that has outlived its session has no valid key, and its button must work all the same.
        site = request.headers.get("sec-fetch-site")
        if site != "same-origin" and (not _is_from_our_page(form, session) if session else site):
            raise HTTPException(403, "That form was not the inbox's own, so you were not signed out.")
        done = self._page(request, None, "notice", headline="You are signed out", message="", link="Sign in again")
        self.door.sign_out(request, done)
        return done

    def style(self, _: Request) -> Response:
        sheets = (files("spanseal.viewer") / name for name in ("style.css", "inbox/style.css"))
        return Response(b"\n".join(sheet.read_bytes() for sheet in sheets), media_type="text/css")

    def error(self, request: Request, error: Exception) -> Response:
        status, message = (error.status_code, error.detail) if isinstance(error, HTTPException) else (503, str(error))
        headline = "Nothing was found" if status == 404 else "This could not be done"
        return self._page(request, None, "notice", status, headline=headline, message=message, link="Open the inbox")

    async def _look(self, request: Request, session: Session) -> Case | ApprovalStatus | _ForNobody | None:
        def job(tx: Transaction) -> Case | ApprovalStatus | _ForNobody | None:
            try:
                decision = self.desk.own(tx, request.path_params["decision_id"])
            except BadInput:
                return None
            if tx.records.archive_of(decision.decision_id):  # The writer can still remember it.
                return None
            if is_for_nobody(decision, session.reviewer):
                return _ForNobody()
            return case_for(tx, decision, session.reviewer) or bare_status(tx, decision, session.reviewer)

        return await self.desk.writer.read(job)

    async def _show(
        self, request: Request, session: Session, problem: str = "", reason: str = "", *, objects: bool = False
    ) -> Response:
        """`objects` is for a person whose rejection came too late."""
        found, status = await self._look(request, session), 409 if problem else 200
        if isinstance(found, _ForNobody):
            headline, message = "Nobody can answer this call here", f"Its policy names no reviewers. {_NAME_REVIEWERS}"
            return self._page(request, session, "notice", 403, headline=headline, message=message, link="Your calls")
        if found is None:  # The same for a call that does not exist.
            headline = "This call is not yours to answer"
            message = "Its rule names other people, it was made for you, it was archived, or the link is wrong."
            return self._page(request, session, "notice", 404, headline=headline, message=message, link="Your calls")
        case = found if isinstance(found, Case) else None
        values = {"case": case, "state": case.call.status if case else found, "problem": problem, "reason": reason}
        return self._page(request, session, "call", status, objects=objects, **values)

    def _stale(self, request: Request, session: Session | None, form: dict[str, str]) -> Response:
        # Only the person's own words are shown back: a browser says when a form came from another site.
        typed = form.get("reason", "") if request.headers.get("sec-fetch-site") == "same-origin" else ""
        return self._lost(
            request, session, 403, _NOT_RECORDED, "That page was out of date, or your sign-in had ended.", typed
        )

    def _lost(
        self, request: Request, session: Session | None, status: int, outcome: str, cause: str, typed: str
    ) -> Response:
        message = f"{cause} Open the call, and answer again if it still waits."
        values = {"headline": outcome.rstrip("."), "message": message, "link": "Open the call", "typed": typed}
        return self._page(request, session, "notice", status, back_to=request.path_params["decision_id"], **values)

    def _to_sign_in(self, request: Request) -> Response:
        query = f"?{urlencode({'call': wanted})}" if (wanted := request.path_params.get("decision_id")) else ""
        return RedirectResponse(f"{self.door.sign_in_url}{query}", 303)

    def _page(self, request: Request, session: Session | None, name: str, status: int = 200, **values: Any) -> Response:
        helpers = {each.__name__: each for each in (hides_something, laid_out, preview, visible)} | {"left": _time_left}
        about = {"session": session, "signs_in": bool(self.door.sign_in_url), "max_reason": MAX_REASON_CHARACTERS}
        return page(request, f"inbox/{name}", status, **helpers, **about, **values)


async def _form(request: Request) -> dict[str, str]:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_FORM_BYTES:
            raise HTTPException(413, f"A reason has at most {MAX_REASON_CHARACTERS:,} characters. Go back and cut it.")
    return dict(parse_qsl(body.decode(errors="replace")))


def _is_from_our_page(form: dict[str, str], session: Session) -> bool:
    return hmac.compare_digest(form.get("key", "").encode(), session.form_key.encode())


def _time_left(until: datetime) -> str:
    """Rounded down, so that nobody counts on time that is not there."""
    seconds = (until - datetime.now(UTC)).total_seconds()
    for unit, length, least in (("day", 86_400, 2), ("hour", 3600, 2), ("minute", 60, 1)):
        if seconds >= least * length:
            return f"{counted(int(seconds // length), unit)} left"
    return "less than a minute left"
