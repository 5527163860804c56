"""Each page reads the ledger afresh, and says nothing of a decision that it has not just verified."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from importlib.resources import files
from typing import Any, get_args
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from spanseal.audit.jaeger import Jaeger
from spanseal.audit.ledger import Checked, LedgerAudit, alias_note
from spanseal.audit.spans import as_trace_id
from spanseal.audit.text import counted, printable
from spanseal.audit.timeline import authority, doubt, timeline
from spanseal.audit.trace import check_trace
from spanseal.audit.trace_report import agreement, witness
from spanseal.audit.trust import Trust
from spanseal.errors import BadInput, Invalid
from spanseal.evidence.canonical import label
from spanseal.evidence.lifecycle import STATUSES
from spanseal.evidence.payloads import Kind
from spanseal.ledger.export import export_bundle_read_only
from spanseal.ledger.keyring import Keyring
from spanseal.ledger.location import Location
from spanseal.ledger.records import Filter, Records

PAGE_ROWS = 50
_TEXT_FILTERS = ("tool", "subject", "status", "kind", "workspace_id", "parent_decision_id")

_TEMPLATES = Environment(
    loader=PackageLoader("spanseal.viewer"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    # Escaping keeps markup out. This keeps out the characters that would reorder or hide text.
    finalize=lambda value: value if isinstance(value, Markup) else printable(value),
)
_TEMPLATES.globals |= {"authority": authority, "counted": counted}
_TEMPLATES.filters |= {
    "segment": lambda value: quote(label(value), safe=""),
    "moment": lambda value: str(value)[:19].replace("T", " "),
    "json_lines": lambda value: json.dumps(value, indent=2, ensure_ascii=False).split("\n"),
}


@dataclass(frozen=True)
class Site:
    location: Location
    trust: Callable[[], Trust]
    keyring: Keyring | None = None
    jaeger: Jaeger | None = None  # The one address that is ever fetched.
    trace_url: str | None = None

    def index(self, request: Request) -> Response:
        query = request.query_params
        chosen = {name: label(query[name]) for name in (*_TEXT_FILTERS, "from", "to") if query.get(name)}
        before = query.get("before")
        if before and not re.fullmatch(r"[0-9]{1,18}", before):
            raise HTTPException(400, 'The parameter "before" must be the number of an event.')
        wanted = Filter(
            **{name: chosen.get(name) for name in _TEXT_FILTERS},
            since=_day(chosen.get("from")),
            until=_day(chosen.get("to"), later=1),
            before_seq=int(before) if before else None,
        )
        with self.location.read() as records:
            entries = list(records.entries(wanted, newest_first=True, limit=PAGE_ROWS + 1))
        older = urlencode(chosen | {"before": entries[PAGE_ROWS - 1].seq}) if len(entries) > PAGE_ROWS else None
        return _page(
            request,
            "index",
            entries=entries[:PAGE_ROWS],
            chosen=chosen,
            choices={"status": STATUSES, "kind": get_args(Kind)},
            older=older,
            newest=urlencode(chosen) if before else None,
        )

    def find(self, request: Request) -> Response:
        """Of a pasted link, only the id is used."""
        text = request.query_params.get("id", "").strip()
        if decision_id := re.search(r"\bdec_\w+", text, re.ASCII):
            return RedirectResponse(f"decisions/{decision_id[0]}", 303)
        linked = re.search(r"/traces?/([0-9a-fA-F]+)\b", text)
        if trace_id := as_trace_id(linked[1] if linked else text):
            return RedirectResponse(f"traces/{trace_id}", 303)
        raise HTTPException(400, "Enter a decision's id, a trace's id, or the link to a trace.")

    def decision(self, request: Request) -> Response:
        trust = self.trust()
        with self.location.read() as records:
            decision_id = _known_id(records, request)
            audit = LedgerAudit(records, trust)
            checked = audit.by_id(decision_id)
            children, more_children = _children(audit, checked)
        steps = timeline(*checked)
        return _page(
            request,
            "decision",
            trust=trust,
            audit=audit,
            decision=checked.decision,
            events=checked.events,
            doubt=doubt(checked.decision),
            alias_note=alias_note(decision_id, checked.decision),
            steps=steps,
            trace_links={step.trace.trace_id: self._link(step.trace.trace_id) for step in steps if step.trace.trace_id},
            children=children,
            more_children=more_children,
            can_export=bool(self.keyring and self.keyring.has_private_key(checked.events[0].key_id)),
        )

    def trace(self, request: Request) -> Response:
        if not (trace_id := as_trace_id(request.path_params["trace_id"])):
            raise HTTPException(404, "A trace's id is up to 32 hex digits.")
        trust, spans, unfetched = self.trust(), None, "The viewer was started without --jaeger."
        if self.jaeger:  # First, so that the ledger is no older than the spans.
            try:
                spans = self.jaeger.spans(trace_id)
            except BadInput as error:
                unfetched = str(error)
        with self.location.read() as records:
            audit = LedgerAudit(records, trust)
            findings = check_trace(audit, trace_id, spans)
        if not findings.has_evidence:
            raise HTTPException(404, f"The ledger holds no evidence of the trace {trace_id}.")
        steps = [(step, checked.decision) for checked in findings.decisions for step in timeline(*checked)]
        return _page(
            request,
            "trace",
            409 if findings.problems else 200,
            trust=trust,
            audit=audit,
            findings=findings,
            agreement=agreement(findings),
            witness=witness(findings, audit),
            unfetched=unfetched if spans is None else None,
            steps=sorted(steps, key=lambda pair: pair[0].seq),
            link=self._link(trace_id),
        )

    def bundle(self, request: Request) -> Response:
        with self.location.read() as records:
            decision, events = LedgerAudit(records, self.trust()).by_id(_known_id(records, request))
        if not (self.keyring and self.keyring.has_private_key(events[0].key_id)):
            raise HTTPException(403, "A bundle is signed, and this viewer was started without the private key.")
        bundle = export_bundle_read_only(self.location, self.keyring, decision.decision_id)
        disposition = f'attachment; filename="{quote(decision.decision_id, safe="")}.zip"'
        return Response(bundle, media_type="application/zip", headers={"Content-Disposition": disposition})

    def style(self, _: Request) -> Response:
        return Response((files("spanseal.viewer") / "style.css").read_bytes(), media_type="text/css")

    def error(self, request: Request, error: Exception) -> Response:
        if isinstance(error, Invalid):
            return _page(request, "failed", 409, problems=error.problems)
        status, message = (error.status_code, error.detail) if isinstance(error, HTTPException) else (503, str(error))
        return _page(request, "unchecked", status, message=message, missing=status == 404)

    def _link(self, trace_id: str) -> str | None:
        return self.trace_url.replace("{trace_id}", quote(trace_id, safe="")) if self.trace_url else None


def _page(request: Request, name: str, status: int = 200, **values: Any) -> Response:
    root = "../" * (request.scope["path"].count("/") - 1) or "./"  # Relative, so that any proxy's prefix works.
    html = _TEMPLATES.get_template(f"{name}.html").render(values, root=root, now=datetime.now(UTC))
    return HTMLResponse(html, status)


def _known_id(records: Records, request: Request) -> str:
    decision_id: str = request.path_params["decision_id"]
    if records.find(decision_id):
        return decision_id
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


def _day(text: str | None, later: int = 0) -> datetime | None:
    try:
        return datetime.strptime(text, "%Y-%m-%d").replace(tzinfo=UTC) + timedelta(days=later) if text else None
    except (ValueError, OverflowError):
        raise HTTPException(400, "A date must be written as 2026-03-01.") from None
