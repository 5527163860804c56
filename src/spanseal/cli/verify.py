"""`spanseal verify`."""

import json
import os
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import click

from spanseal.audit.periods.checking import verify_extracts
from spanseal.audit.periods.reading import open_extract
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
from spanseal.cli.core import Comparison, comparison_options
from spanseal.cli.options import FILE, json_option, location_options, trust_options
from spanseal.cli.output import progress, say, say_json
from spanseal.cli.peers import backend_options, outsider_options
from spanseal.errors import BadInput, Invalid, SpansealError
from spanseal.evidence.events import Event
from spanseal.ledger.location import Location

MAX_WARNINGS_SHOWN = 20
_NOBODY = Outsiders()
_SIGNER_NOT_CHECKED = (
    "Anyone could have signed this. Name the signer that you trust with --key or --key-id, or pass --any-signer."
)


@click.command()
@click.argument("target", required=False)
@click.argument("more", type=FILE, nargs=-1, metavar="[EXTRACT]...")
@click.option("--strict", is_flag=True, help="Fail on warnings, such as a missing span or an ungoverned call.")
@click.option("--checkpoint", "checkpoints", type=FILE, multiple=True, help="The ledger must extend it. Repeatable.")
@click.option("--disclosure", "disclosures", type=FILE, multiple=True, help="A disclosed value to check. Repeatable.")
@outsider_options
@backend_options
@comparison_options
@location_options
@trust_options
@json_option
def verify(
    target: str | None,
    more: Sequence[Path],
    strict: bool,
    checkpoints: Sequence[Path],
    disclosures: Sequence[Path],
    outsiders: Outsiders,
    backend_url: str | None,
    headers: Mapping[str, str],
    comparison: Comparison | None,
    location: Location,
    trust: Trust,
    any_signer: bool,
    as_json: bool,
) -> None:
    """Check the ledger, a decision, a bundle, extracts or a trace.

    TARGET is a decision id, a bundle, an extract, a trace id, or a trace's link or saved file from Jaeger, Tempo,
    Grafana, Aspire, Zipkin, MLflow or Application Insights, or in OTLP JSON. Without it, the whole ledger is checked.
    Several extracts must also join.

    Exits 0 when the evidence holds, 1 when it does not, and 2 when it could not be checked. The trusted
    signers are those named by --key and --key-id, else those in the keys folder.

    With --witnesses or --tsa-cert, it fails unless those outsiders vouch for the events. For a whole ledger, the
    witnesses that have a URL are also asked for the newest head that they saw.
    """

    def of_target() -> Verified:
        if target and (more or (_is_bundle(Path(target)) and is_extract(Path(target)))):
            if disclosures:
                raise BadInput("An extract carries its own disclosures. Check this one against a bundle.")
            return _extracts([Path(target), *more], trust, checkpoints, outsiders)
        if target and _is_bundle(Path(target)) and not is_trace_archive(Path(target)):
            if checkpoints:
                raise BadInput("A checkpoint is checked against the ledger, not against a bundle.")
            bundle = verify_bundle(files := read_bundle(Path(target)), trust)
            verified = _with_disclosures(bundle.verified, bundle.events, disclosures)
            if bundle.head:
                return _dated(verified, bundle.events, Witnessing.of_files(files, bundle.head, outsiders))
            if any(outsiders):
                raise Invalid("LoopGrid Core's bundle has no log that outsiders vouch for. Ask for the ledger's own.")
            return verified
        if target and re.fullmatch(r"dec_\w+", target) and not _exists(target):
            return _in_ledger(
                location, trust, checkpoints, lambda audit: _decision(audit, target, disclosures, outsiders)
            )
        if disclosures:
            raise BadInput("A disclosure is checked against its decision: name the bundle or the decision's id.")
        if target is None and location.path and not location.path.exists():
            raise BadInput(f"There is no ledger at {location.path}. Name one with --ledger, or a file to verify.")
        if target is None:
            return verify_ledger(location, trust, checkpoints, outsiders)
        traces = _traces(target, backend_url, headers)  # First, so that the ledger is no older than the spans.
        if strict and None in traces.values():
            raise BadInput("--strict needs the trace's spans. Give its link or file, or pass --backend URL.")
        return _in_live_ledger(location, trust, checkpoints, outsiders, lambda audit, _: _compare(audit, traces))

    def check() -> Verified:
        verified = comparison.verify(of_target, location, trust, target) if comparison else of_target()
        if strict and verified.warnings:
            raise Invalid(*verified.warnings)
        return verified

    raise SystemExit(report(check, trust, any_signer, as_json))


def verify_ledger(
    location: Location, trust: Trust, checkpoints: Sequence[Path] = (), outsiders: Outsiders = _NOBODY
) -> Verified:
    def everything(audit: LedgerAudit, seen: Witnessing) -> Verified:
        with progress("Verifying", len(audit.seqs)) as advance:
            return verify_everything(audit, advance, seen.add)

    return _in_live_ledger(location, trust, checkpoints, outsiders, everything)


def _in_live_ledger(
    location: Location,
    trust: Trust,
    checkpoints: Sequence[Path],
    outsiders: Outsiders,
    check: Callable[[LedgerAudit, Witnessing], Verified],
) -> Verified:
    policy = outsiders.witnesses
    latest = latest_seen(location, policy) if policy else {}  # First, so that the ledger is no older than these.

    def witnessed(audit: LedgerAudit) -> Verified:
        for attested in latest.values():
            require_held(audit, attested)
        seen = Witnessing.of_ledger(audit, outsiders, range(1, audit.head.size + 1))
        heard = bool(policy and policy.is_met_by(latest))
        return seen.conclude(check(audit, seen), audit.head.size, live=True, heard=heard)

    return _in_ledger(location, trust, checkpoints, witnessed)


def _in_ledger(
    location: Location, trust: Trust, checkpoints: Sequence[Path], check: Callable[[LedgerAudit], Verified]
) -> Verified:
    with location.read() as records:
        audit = LedgerAudit(records, trust)
        sizes = [check_checkpoint(audit, path).size for path in checkpoints]
        verified = check(audit)
    if not sizes:
        return verified
    notes = (f"The ledger extends the checkpoint at event {size:,} of {audit.head.size:,}." for size in sizes)
    return replace(verified, notes=(*verified.notes, *notes), details=verified.details | {"checkpoints": sizes})


def _extracts(paths: Sequence[Path], trust: Trust, checkpoints: Sequence[Path], outsiders: Outsiders) -> Verified:
    if checkpoints and len(paths) > 1:
        raise BadInput("A checkpoint is checked against one extract. Name only the one whose range holds it.")
    with ExitStack() as stack:
        extracts = [stack.enter_context(open_extract(path, trust, progress)) for path in paths]
        sizes = [check_checkpoint(extracts[0], path).size for path in checkpoints]
        verified = verify_extracts(extracts, outsiders, progress)
    notes = (f"The extract agrees with the checkpoint at event {size:,}." for size in sizes)
    return replace(verified, notes=(*verified.notes, *notes), details=verified.details | {"checkpoints": sizes})


def _exists(target: str | Path) -> bool:
    return os.path.exists(target)  # noqa: PTH110 - `Path.exists` raises for a text too long to be a file's name


def _is_bundle(path: Path) -> bool:
    if path.suffix.lower() == ".zip":
        return True
    return _exists(path) and (path.is_dir() or (path.is_file() and zipfile.is_zipfile(path)))


def _decision(audit: LedgerAudit, decision_id: str, disclosures: Sequence[Path], outsiders: Outsiders) -> Verified:
    verified, events = verify_decision(audit, decision_id), audit.by_id(decision_id).events
    seen = Witnessing.of_ledger(audit, outsiders, [event.seq for event in events])
    return _dated(_with_disclosures(verified, events, disclosures), events, seen)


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


def _traces(target: str, backend_url: str | None, headers: Mapping[str, str]) -> dict[str, Sequence[Span] | None]:
    if "://" in target:
        backend, linked = Backend.from_link(target.strip(), headers)
        return {linked: backend.spans(linked)}
    if (trace_id := as_trace_id(target)) and not _exists(target):
        return {trace_id: Backend(backend_url, headers).spans(trace_id) if backend_url else None}
    return by_trace(read_spans(Path(target)))


def _compare(audit: LedgerAudit, traces: dict[str, Sequence[Span] | None]) -> Verified:
    with progress("Verifying", len(traces)) as advance:
        return verify_traces(audit, traces, advance)


def report(check: Callable[[], Verified], trust: Trust, any_signer: bool = False, as_json: bool = False) -> int:
    """Prints how `check` went, and returns the exit status."""
    try:
        verified = check()
    except SpansealError as error:
        problems = error.problems if isinstance(error, Invalid) else (str(error),)
        result, status = ("failed", 1) if isinstance(error, Invalid) else ("could not check", 2)
        if as_json:
            say_json({"valid": False, "result": result, "problems": problems, "warnings": []})
        elif status == 2:
            raise
        else:
            say("FAILED: the evidence does not hold.", colour="red", bold=True)
            for problem in problems:
                say(f"  - {problem}")
        return status
    valid = trust.checked or any_signer
    if as_json:
        outcome = {"valid": valid, "result": "verified" if valid else "signer not checked", "problems": ()}
        signers = {"signers": verified.signers, "signer_checked": trust.checked}
        say_json(outcome | {"warnings": verified.warnings, "summary": verified.summary} | signers | verified.details)
        return 0 if valid else 2
    headline = "Verified" if valid else "Intact, but signer not checked"
    say(f"{headline}: {verified.summary}", colour="green" if valid else "yellow", bold=True)
    say(f"Signed by {', '.join(verified.signers)} ({'trusted' if trust.checked else 'signer not checked'}).")
    for note in verified.notes:
        say(note)
    for warning in verified.warnings[:MAX_WARNINGS_SHOWN]:
        say(f"Warning: {warning}", colour="yellow")
    if len(verified.warnings) > MAX_WARNINGS_SHOWN:
        say(f"--json lists all {len(verified.warnings):,} warnings.", colour="yellow")
    if not valid:
        say(_SIGNER_NOT_CHECKED)
    return 0 if valid else 2
