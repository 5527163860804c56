"""Times a decision page, the overview and a trace check on ledgers of different sizes."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import httpx
from click.testing import CliRunner

from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.trust import Trust
from spanseal.cli.main import main
from spanseal.evidence import attributes
from spanseal.evidence import events as ev
from spanseal.evidence.payloads import trace_of
from spanseal.ledger.location import Location
from spanseal.ledger.records import Filter

SAMPLES = 200
_OPERATIONS = {
    ev.CLOSED: attributes.INVOKE_AGENT,
    ev.MODEL_COMPLETED: attributes.CHAT,
    ev.POLICY_EVALUATED: attributes.AUTHORIZE_TOOL,
    ev.EXECUTED: attributes.EXECUTE_TOOL,
}


def medians(*ledgers):
    """Seconds on each ledger, by what was timed.

    Each sample is another decision or trace, drawn from the whole ledger. The ledgers take turns, so that a busy
    machine slows both alike. The pages come over HTTP from `spanseal serve`. The check is
    `spanseal verify FILE --strict` in this process, so that Python's start does not hide a difference.
    """
    times = {name: [[] for _ in ledgers] for name in ("decision page", "view of the overview", "trace check")}
    with ExitStack() as stack:
        scratch, work = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for side, location in enumerate(map(Location.of, ledgers)):
            client = stack.enter_context(_viewer(location))
            for turn, (decision_id, spans) in enumerate(_draw(location, SAMPLES)):
                path = scratch / f"{side}-{turn}.json"
                path.write_text(json.dumps({"data": [{"spans": spans}]}))
                work.append((turn, "decision page", side, partial(_page, client, decision_id)))
                work.append((turn, "view of the overview", side, partial(_overview, client)))
                work.append((turn, "trace check", side, partial(_check, location, path)))
        for _, name, side, task in sorted(work, key=lambda item: item[:3]):
            began = time.perf_counter()
            task()
            times[name][side].append(time.perf_counter() - began)
    return {name: [statistics.median(side) for side in sides] for name, sides in times.items()}


def _page(client, decision_id):
    assert "This record is verified" in client.get(f"/decisions/{decision_id}").text


def _overview(client):
    assert "Most denials" in client.get("/overview").text


def _check(location, path):
    result = CliRunner().invoke(main, ["verify", str(path), "--strict", "--ledger", location.ledger])
    assert result.exit_code == 0, result.output


@contextmanager
def _viewer(location):
    command = [sys.executable, "-m", "spanseal", "serve", "--port", "0", "--ledger", location.ledger]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            with httpx.Client(base_url=server.stdout.readline().split()[1], trust_env=False, timeout=60) as client:
                while client.get("/healthz").json()["status"] == "reading":
                    time.sleep(1)
                yield client
        finally:
            server.terminate()


def _draw(location, samples):
    """Tool calls at random places in the log, each with the spans that its run would have exported."""
    with location.read() as records:
        audit = LedgerAudit(records, Trust())
        for _ in range(samples):
            wanted = Filter(kind="tool", before_seq=random.randrange(10, audit.head.size))
            (call,) = records.entries(wanted, newest_first=True, limit=1)
            entries = list(records.entries(Filter(trace_id=call.trace_id)))
            events = [(entry, event) for entry in entries for event in records.events(entry)]
            yield call.decision_id, [_span(audit, *pair) for pair in events if pair[1].body.event_type in _OPERATIONS]


def _span(audit, entry, event):
    operation, trace = _OPERATIONS[event.body.event_type], trace_of(event.body)
    tags = {attributes.DECISION_ID: entry.decision_id, attributes.WORKSPACE_ID: entry.workspace_id}
    if operation == attributes.AUTHORIZE_TOOL:
        head = {attributes.LOG_SIZE: event.seq, attributes.LOG_ROOT: audit.root_at(event.seq).hex()}
        tags |= {attributes.VERDICT: entry.verdict, **head}
    return {
        "traceID": trace.trace_id,
        "spanID": trace.span_id,
        "operationName": f"{operation} {entry.tool or entry.agent}",
        "tags": [{"key": key, "value": value} for key, value in tags.items()],
    }
