"""Each page reads the ledger afresh, and says nothing of a decision that it has not just verified."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response

from spanseal.audit.reports.listing import archive_note
from spanseal.audit.reports.policies import facts_from
from spanseal.audit.text import gist
from spanseal.audit.traces.backend import Backend, NoSuchTrace
from spanseal.audit.traces.matching import check_trace
from spanseal.audit.traces.spans import as_trace_id
from spanseal.audit.traces.summary import NO_AGENT, agreement, witness
from spanseal.audit.verifying.ledger import Checked, LedgerAudit, alias_note
from spanseal.audit.verifying.left_by_archive import moved_note
from spanseal.audit.verifying.timeline import doubt, timeline
from spanseal.audit.verifying.trust import Trust, Untrusted
from spanseal.errors import BadInput, Invalid, SpansealError
from spanseal.evidence.states import State
from spanseal.ledger.export import export_bundle_read_only
from spanseal.ledger.keyring import Keyring
from spanseal.ledger.location import Location
from spanseal.ledger.records import Filter
from spanseal.viewer.index import PAGE_ROWS, listing
from spanseal.viewer.overview import overview
from spanseal.viewer.reading import Reader
from spanseal.viewer.rendering import page


class _Archived(HTTPException):
    pass


@dataclass(frozen=True)
class Site:
    location: Location
    trust: Callable[[], Trust]
    keyring: Keyring | None = None
    backend: Backend | None = None  # The one address that is ever fetched.
    trace_url: str | None = None

    @cached_property
    def reader(self) -> Reader:
        """Until it is `following`, each page reads what it can of the log by itself."""
        return Reader(self.location, self.trust)

    def health(self, _: Request) -> Response:
        try:
            with self.reader.audit() as audit:
                return JSONResponse({"status": "ok" if audit.at_head else "reading"})
        except SpansealError as error:
            return JSONResponse({"status": "failed" if isinstance(error, Invalid) else "unavailable"}, 503)

    def index(self, request: Request) -> Response:
        audit, problems, key_id = None, tuple[str, ...](), None
        try:
            with self.reader.audit() as audit:
                values = listing(audit.records, request.query_params)
        except Invalid as error:  # The list claims nothing, and helps whoever looks into the damage.
            audit, problems, key_id = None, error.problems, _unknown_key(error)
            with self.location.read() as records:
                values = listing(records, request.query_params)
        return page(request, "index", audit=audit, problems=problems, key_id=key_id, **values)

    def overview(self, request: Request) -> Response:
        with self.reader.totals() as (audit, tally):
            values = overview(tally, audit, request.query_params) if tally else {"found": None}
        return page(request, "overview", trust=self.trust(), audit=audit, **values)

    def find(self, request: Request) -> Response:
        """Of a pasted link, only the id is used."""
        text = request.query_params.get("id", "").strip()
        if decision_id := re.search(r"\bdec_\w+", text, re.ASCII):
            return RedirectResponse(f"decisions/{decision_id[0]}", 303)
        if trace_id := _trace_in(text):
            return RedirectResponse(f"traces/{trace_id}", 303)
        raise HTTPException(400, "Enter a decision's id, a trace's id, or the link to a trace.")

    def decision(self, request: Request) -> Response:
        trust = self.trust()
        with self.reader.audit() as audit:
            decision_id = _known_id(audit, request)
            checked = audit.by_id(decision_id)
            children, more_children = _children(audit, checked)
            states, archived = _states(audit, [checked, *children]), _archived_children(audit, checked)
        steps = timeline(*checked)
        return page(
            request,
            "decision",
            trust=trust,
            audit=audit,
            decision=checked.decision,
            events=checked.events,
            doubt=doubt(checked.decision),
            alias_note=alias_note(decision_id, checked.decision),
            steps=steps,
            facts_from=facts_from(*checked),
            trace_links={step.trace.trace_id: self._link(step.trace.trace_id) for step in steps if step.trace.trace_id},
            children=children,
            names=_names(children),
            states=states,
            archived=archived,
            more_children=more_children,
            can_export=bool(self.keyring and self.keyring.has_private_key(checked.events[0].key_id)),
        )

    def trace(self, request: Request) -> Response:
        if not (trace_id := as_trace_id(request.path_params["trace_id"])):
            raise HTTPException(404, "A trace's id is up to 32 hex digits.")
        trust, spans, unfetched, answered = self.trust(), None, "The viewer was started without --backend.", True
        if self.backend:  # First, so that the ledger is no older than the spans.
            try:
                spans = self.backend.spans(trace_id)
            except BadInput as error:
                unfetched, answered = str(error), isinstance(error, NoSuchTrace)
        with self.reader.audit() as audit:
            findings = check_trace(audit, trace_id, spans)
            states, archives = _states(audit, findings.decisions), audit.removal() and archive_note(audit.records)
        if findings.archived and not findings.has_evidence:
            told = f"{moved_note(findings.archived)} `spanseal report` reads such a file."
            return _notice(request, 404, "This trace's decisions were archived", told, self._link(trace_id))
        if not findings.has_evidence:
            lacking = f"The ledger holds no evidence of the trace {trace_id}."
            if archives and not spans:
                lacking = f"No decision of the trace {trace_id} is left in the ledger. {archives}"
            if spans:
                told = " ".join(gist(findings.warnings)) or NO_AGENT
                return _notice(request, 404, "This trace has no decisions", f"{lacking} {told}", self._link(trace_id))
            if answered:
                raise HTTPException(404, f"{lacking} {unfetched}" if spans is None else lacking)
            told = f"{lacking} Without its spans, removed evidence looks like a mistyped id. {unfetched}"
            return _notice(request, 502, "The trace backend could not be asked", told, self._link(trace_id))
        steps = [(step, checked.decision) for checked in findings.decisions for step in timeline(*checked)]
        return page(
            request,
            "trace",
            409 if findings.problems else 200,
            trust=trust,
            audit=audit,
            findings=findings,
            names=_names(findings.decisions),
            states=states,
            archive_note=archives,
            agreement=agreement(findings),
            witness=witness(findings, audit),
            unfetched=unfetched if spans is None else None,
            steps=sorted(steps, key=lambda pair: pair[0].seq),
            link=self._link(trace_id),
        )

    def bundle(self, request: Request) -> Response:
        with self.reader.audit() as audit:
            decision, events = audit.by_id(_known_id(audit, request))
            if not (self.keyring and self.keyring.has_private_key(events[0].key_id)):
                raise HTTPException(403, "A bundle is signed, and this viewer was started without the private key.")
            if not audit.at_head:
                raise HTTPException(503, "The viewer signs no bundle until it has read the whole log. Try again soon.")
            bundle = export_bundle_read_only(self.location, audit.records, self.keyring, decision.decision_id)
        disposition = f'attachment; filename="{quote(decision.decision_id, safe="")}.zip"'
        return Response(bundle, media_type="application/zip", headers={"Content-Disposition": disposition})

    def style(self, _: Request) -> Response:
        return Response((files("spanseal.viewer") / "style.css").read_bytes(), media_type="text/css")

    def error(self, request: Request, error: Exception) -> Response:
        if isinstance(error, Invalid):
            return page(request, "failed", 409, problems=error.problems, key_id=_unknown_key(error))
        if isinstance(error, _Archived):
            return _notice(request, 404, "This decision was archived", error.detail)
        status, message = (error.status_code, error.detail) if isinstance(error, HTTPException) else (503, str(error))
        return _notice(request, status, "Nothing was found" if status == 404 else "This could not be done", message)

    def _link(self, trace_id: str) -> str | None:
        return self.trace_url.replace("{trace_id}", quote(trace_id, safe="")) if self.trace_url else None


def _notice(request: Request, status: int, headline: str, message: str, link: str | None = None) -> Response:
    return page(request, "unchecked", status, headline=headline, message=message, link=link)


def _unknown_key(error: Invalid) -> str | None:
    return error.key_id if isinstance(error, Untrusted) else None


def _trace_in(text: str) -> str | None:
    """Any id or link that `verify` takes, and a link to one of these pages."""
    with suppress(BadInput):
        return Backend.from_link(text)[1]
    linked = re.search(r"/traces?/([0-9a-fA-F]+)(?:[/?#]|$)", text)
    return as_trace_id(linked[1] if linked else text)


def _states(audit: LedgerAudit, decisions: Sequence[Checked]) -> dict[str, State]:
    return {decision.decision_id: audit.state(decision) for decision, _ in decisions}


def _archived_children(audit: LedgerAudit, run: Checked) -> Counter[str]:
    """How many of them each archive has."""
    closing = run.decision.closing if run.events[0].seq < audit.seqs.start else None
    return Counter(filter(None, map(audit.records.archive_of, closing.children if closing else ())))


def _names(decisions: Sequence[Checked]) -> dict[str, str]:
    """By id. Those that would read alike are numbered."""
    plain = {decision.decision_id: decision.tool or f"Run of {decision.agent}" for decision, _ in decisions}
    totals, so_far, names = Counter(plain.values()), Counter[str](), {}
    for decision_id, name in plain.items():
        so_far[name] += 1
        names[decision_id] = f"{name} #{so_far[name]}" if totals[name] > 1 else name
    return names


def _known_id(audit: LedgerAudit, request: Request) -> str:
    decision_id: str = request.path_params["decision_id"]
    if audit.records.find(decision_id):
        return decision_id
    if file := audit.archive_of(decision_id):
        raise _Archived(404, f"{decision_id} was moved to the archive {file}. `spanseal report` reads that file.")
    raise HTTPException(
        404,
        f"This ledger has no decision {decision_id}. If a span led you here, it belongs to another ledger, or the "
        "decision was removed. Verify the trace to learn more.",
    )


def _children(audit: LedgerAudit, parent: Checked) -> tuple[list[Checked], bool]:
    """The first page of them, each verified, and whether there are more."""
    wanted = Filter(parent_decision_id=parent.decision.decision_id)
    entries = list(audit.records.entries(wanted, limit=PAGE_ROWS + 1))
    return [audit.decision(entry) for entry in entries[:PAGE_ROWS]], len(entries) > PAGE_ROWS
