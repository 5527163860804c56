"""Tells what kind of evidence a user has named, and makes the checks that go with that kind."""

import json
import os
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from spanseal.audit.periods.checking import verify_extracts
from spanseal.audit.periods.reading import open_extract
from spanseal.audit.progress import Meter, unmetered
from spanseal.audit.traces.backend import Backend
from spanseal.audit.traces.spans import Span, as_trace_id, is_trace_archive, read_spans
from spanseal.audit.traces.summary import by_trace, verify_traces
from spanseal.audit.verifying.bundle import verify_bundle
from spanseal.audit.verifying.checkpoint import check_checkpoint
from spanseal.audit.verifying.disclosure import check_disclosure, read_disclosure
from spanseal.audit.verifying.ledger import LedgerAudit, verify_decision
from spanseal.audit.verifying.trust import Trust, Verified
from spanseal.audit.verifying.unpacking import is_extract, read_bundle
from spanseal.audit.verifying.whole_log import verify_everything
from spanseal.audit.witnesses.asking import latest_seen
from spanseal.audit.witnesses.checking import Outsiders, Witnessing, require_held
from spanseal.errors import BadInput, Invalid
from spanseal.evidence.events import Event
from spanseal.ledger.location import Location


@dataclass(frozen=True)
class Verifier:
    """What to hold the evidence to, whatever its kind."""

    location: Location
    trust: Trust
    checkpoints: Sequence[Path] = ()
    disclosures: Sequence[Path] = ()
    outsiders: Outsiders = field(default_factory=Outsiders)
    backend_url: str | None = None
    headers: Mapping[str, str] | None = None
    needs_spans: bool = False
    meter: Meter = unmetered

    def verify(self, target: str | None = None, more: Sequence[Path] = ()) -> Verified:
        """Without a `target`, the whole ledger. `more` are extracts that must join it."""
        if target and (more or (_is_bundle(Path(target)) and is_extract(Path(target)))):
            return self._extracts([Path(target), *more])
        if target and _is_bundle(Path(target)) and not is_trace_archive(Path(target)):
            return self._bundle(Path(target))
        if target and re.fullmatch(r"dec_\w+", target) and not _exists(target):
            return self._in_ledger(lambda audit: self._decision(audit, target))
        if self.disclosures:
            raise BadInput("A disclosure is checked against its decision: name the bundle or the decision's id.")
        return self._everything() if target is None else self._traces(target)

    def _extracts(self, paths: Sequence[Path]) -> Verified:
        if self.disclosures:
            raise BadInput("An extract carries its own disclosures. Check this one against a bundle.")
        if self.checkpoints and len(paths) > 1:
            raise BadInput("A checkpoint is checked against one extract. Name only the one whose range holds it.")
        with ExitStack() as stack:
            extracts = [stack.enter_context(open_extract(path, self.trust, self.meter)) for path in paths]
            sizes = [check_checkpoint(extracts[0], path).size for path in self.checkpoints]
            verified = verify_extracts(extracts, self.outsiders, self.meter)
        notes = (f"The extract agrees with the checkpoint at event {size:,}." for size in sizes)
        return replace(verified, notes=(*verified.notes, *notes), details=verified.details | {"checkpoints": sizes})

    def _bundle(self, path: Path) -> Verified:
        if self.checkpoints:
            raise BadInput("A checkpoint is checked against the ledger, not against a bundle.")
        bundle = verify_bundle(files := read_bundle(path), self.trust)
        verified = _with_disclosures(bundle.verified, bundle.events, self.disclosures)
        if bundle.head:
            return _dated(verified, bundle.events, Witnessing.of_files(files, bundle.head, self.outsiders))
        if any(self.outsiders):
            raise Invalid("LoopGrid Core's bundle has no log that outsiders vouch for. Ask for the ledger's own.")
        return verified

    def _decision(self, audit: LedgerAudit, decision_id: str) -> Verified:
        verified, events = verify_decision(audit, decision_id), audit.by_id(decision_id).events
        seen = Witnessing.of_ledger(audit, self.outsiders, [event.seq for event in events])
        return _dated(_with_disclosures(verified, events, self.disclosures), events, seen)

    def _everything(self) -> Verified:
        def check(audit: LedgerAudit, seen: Witnessing) -> Verified:
            with self.meter("Verifying", len(audit.seqs)) as advance:
                return verify_everything(audit, advance, seen.add)

        if (path := self.location.path) and not path.exists():
            raise BadInput(f"There is no ledger at {path}. Name one with --ledger, or a file to verify.")
        return self._in_live_ledger(check)

    def _traces(self, target: str) -> Verified:
        def check(audit: LedgerAudit, _seen: Witnessing) -> Verified:
            with self.meter("Verifying", len(traces)) as advance:
                return verify_traces(audit, traces, advance)

        traces = self._spans(target)  # First, so that the ledger is no older than the spans.
        if self.needs_spans and None in traces.values():
            raise BadInput("--strict needs the trace's spans. Give its link or file, or pass --backend URL.")
        return self._in_live_ledger(check)

    def _spans(self, target: str) -> dict[str, Sequence[Span] | None]:
        if "://" in target:
            backend, linked = Backend.from_link(target.strip(), self.headers)
            return {linked: backend.spans(linked)}
        if (trace_id := as_trace_id(target)) and not _exists(target):
            return {trace_id: Backend(self.backend_url, self.headers).spans(trace_id) if self.backend_url else None}
        return by_trace(read_spans(Path(target)))

    def _in_live_ledger(self, check: Callable[[LedgerAudit, Witnessing], Verified]) -> Verified:
        policy = self.outsiders.witnesses
        latest = latest_seen(self.location, policy) if policy else {}  # First, so that the ledger is no older.

        def witnessed(audit: LedgerAudit) -> Verified:
            for attested in latest.values():
                require_held(audit, attested)
            seen = Witnessing.of_ledger(audit, self.outsiders, range(1, audit.head.size + 1))
            heard = bool(policy and policy.is_met_by(latest))
            return seen.conclude(check(audit, seen), audit.head.size, live=True, heard=heard)

        return self._in_ledger(witnessed)

    def _in_ledger(self, check: Callable[[LedgerAudit], Verified]) -> Verified:
        with self.location.read() as records:
            audit = LedgerAudit(records, self.trust)
            sizes = [check_checkpoint(audit, path).size for path in self.checkpoints]
            verified = check(audit)
        if not sizes:
            return verified
        notes = (f"The ledger extends the checkpoint at event {size:,} of {audit.head.size:,}." for size in sizes)
        return replace(verified, notes=(*verified.notes, *notes), details=verified.details | {"checkpoints": sizes})


def _exists(target: str | Path) -> bool:
    return os.path.exists(target)  # noqa: PTH110 - `Path.exists` raises for a text too long to be a file's name


def _is_bundle(path: Path) -> bool:
    if path.suffix.lower() == ".zip":
        return True
    return _exists(path) and (path.is_dir() or (path.is_file() and zipfile.is_zipfile(path)))


def _dated(verified: Verified, events: Sequence[Event], seen: Witnessing) -> Verified:
    for event in events:
        seen.add(event)
    return seen.conclude(verified, events[-1].seq)


def _with_disclosures(verified: Verified, events: Sequence[Event], paths: Sequence[Path]) -> Verified:
    notes, shown = [], []
    for disclosure in map(read_disclosure, paths):
        meaning = check_disclosure(disclosure, events)
        notes.append(f"Disclosed, {meaning}: {json.dumps(disclosure.value, ensure_ascii=False, sort_keys=True)}")
        shown.append({"event_id": disclosure.event_id, "field": disclosure.field, "value": disclosure.value})
    details = verified.details | {"disclosures": shown} if shown else verified.details
    return replace(verified, notes=(*verified.notes, *notes), details=details)
