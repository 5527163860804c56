"""The sink that sends each event as an OTLP log record, under its trace's ids.

It speaks the protocol itself. The SDK's log exporter is not public API, and drops what it cannot send.
"""

import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import httpx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped, unused-ignore]
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord, SeverityNumber
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector
from opentelemetry.util.re import parse_env_headers

from spanseal.audit.text import printable
from spanseal.audit.verifying.follower import Batch, Followed
from spanseal.audit.verifying.timeline import doubt, sentence
from spanseal.evidence import attributes
from spanseal.evidence import events as ev
from spanseal.evidence.payloads import trace_of
from spanseal.ledger.records import Entry
from spanseal.watch.replies import body_text, quoted, retry_after
from spanseal.watch.sink import Alarm, Undelivered

RECORDS_PER_REQUEST = 500  # Well under the megabyte at which proxies commonly refuse a request.
TIMEOUT_SECONDS = 10
_SEVERITIES = {
    "INFO": SeverityNumber.SEVERITY_NUMBER_INFO,
    "WARN": SeverityNumber.SEVERITY_NUMBER_WARN,
    "ERROR": SeverityNumber.SEVERITY_NUMBER_ERROR,
}
_RETRYABLE = (429, 502, 503, 504)
# These find fault with the address or the login, and say nothing about the records. So the records are not given up.
_MISDIRECTED = (401, 403, 404, 405, 407, 415)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class OtlpLogs:
    name = "otlp"

    def __init__(self, url: httpx.URL, tell: Callable[[str], None]) -> None:
        path = url.path.rstrip("/").removesuffix("/v1/logs")
        self._url, self._tell = url.copy_with(path=f"{path}/v1/logs"), tell
        self._address = f"{url.scheme}://{url.netloc.decode()}"  # Safe to show.
        given = os.environ.get("OTEL_EXPORTER_OTLP_LOGS_HEADERS") or os.environ.get("OTEL_EXPORTER_OTLP_HEADERS", "")
        login = parse_env_headers(given, liberal=True)
        self._secrets = [url.password, *(value.rpartition(" ")[2] for value in login.values())]
        headers = {**login, "content-type": "application/x-protobuf"}
        self._client = httpx.Client(headers=headers, timeout=TIMEOUT_SECONDS)
        self._resource = {SERVICE_NAME: "spanseal", **OTELResourceDetector().detect().attributes}
        self._most = RECORDS_PER_REQUEST
        self._answered = 0  # The last event that must not be sent again, although its batch may be.
        self.lost = 0  # Records that the receiver refused.

    def take(self, batch: Batch) -> None:
        while due := [each for each in batch.events if each.event.seq > self._answered][: self._most]:
            what = f"events {due[0].event.seq:,} to {due[-1].event.seq:,}"
            if self._send(batch.place.origin, [*map(_event_record, due)], what):
                self._answered = due[-1].event.seq
            else:
                self._most = len(due) // 2

    def alarm(self, alarm: Alarm) -> None:
        about = {"log.record.uid": alarm.alarm_id, "spanseal.result": alarm.result}
        record = _record("alarm", "ERROR", alarm.raised_at, " ".join(alarm.problems), about)
        self._send(alarm.origin, [record], "the alarm")

    def _send(self, origin: str, records: Sequence[LogRecord], what: str) -> bool:
        """False if they must be sent in smaller requests. The protocol forbids repeating what was refused."""
        request = ExportLogsServiceRequest()
        logs = request.resource_logs.add()
        for key, value in (self._resource | {"spanseal.log.origin": origin}).items():
            logs.resource.attributes.add(key=key).value.string_value = str(value)
        logs.scope_logs.add(log_records=records).scope.name = "spanseal"
        try:
            response = self._client.post(self._url, content=request.SerializeToString())
        except httpx.HTTPError as error:  # Its text can quote a header.
            raise Undelivered(f"{self._address} could not be reached ({type(error).__name__}).") from None
        status = response.status_code
        if status == httpx.codes.REQUEST_ENTITY_TOO_LARGE and len(records) > 1:
            return False
        if response.is_success and "html" not in response.headers.get("content-type", ""):
            with suppress(DecodeError):
                partly = ExportLogsServiceResponse.FromString(response.content).partial_success
                self.lost += (rejected := partly.rejected_log_records)
                if rejected or partly.error_message:
                    verdict = f"rejected {rejected:,} of" if rejected else "warned of"
                    self._tell(f"{self._address} {verdict} {what}{quoted(partly.error_message, self._secrets)}.")
            return True
        answer = "with a web page" if response.is_success else f"HTTP {status}"
        answered = f"{self._address} answered {answer}{quoted(_reason(response), self._secrets)}."
        if status in _RETRYABLE:
            raise Undelivered(answered, wait=retry_after(response))
        if status in _MISDIRECTED or not response.is_error:
            advice = "It must take logs over OTLP/HTTP. A login goes in OTEL_EXPORTER_OTLP_HEADERS."
            raise Undelivered(f"{answered} {advice}", until="later")
        self.lost += len(records)
        self._tell(f"{answered} That refuses {what} for good, so the sink goes on.")
        return True


def _reason(response: httpx.Response) -> str:
    """A receiver sends a Status, and a proxy in front of it anything."""
    if "protobuf" in response.headers.get("content-type", ""):
        with suppress(DecodeError):
            return str(Status.FromString(response.content).message)
    return body_text(response)


def _event_record(followed: Followed) -> LogRecord:
    event, decision, body = followed.event, followed.decision, followed.event.body
    entry, trace = Entry.of(followed.first_seq, decision), trace_of(body)
    incident = body.event_type == ev.INCIDENT
    about = {
        "log.record.uid": body.event_id,
        attributes.DECISION_ID: entry.decision_id,
        attributes.WORKSPACE_ID: entry.workspace_id,
        attributes.AGENT_NAME: entry.agent,
        attributes.TOOL_NAME: entry.tool,
        attributes.VERDICT: entry.verdict,
        attributes.RULE_ID: entry.rule_id,
        attributes.WOULD_HAVE: entry.would_have,
        attributes.INCIDENT: body.payload.get("code") if incident else None,
        "spanseal.kind": entry.kind,
        attributes.STATUS: entry.status,
        "spanseal.subject": entry.subject,
        "spanseal.reviewer": entry.reviewer,
    }
    worrying = incident or entry.status in ("denied", "rejected") or (doubt(decision) and entry.status != "started")
    record = _record(body.event_type, "WARN" if worrying else "INFO", body.occurred_at, sentence(decision, body), about)
    record.attributes.add(key="spanseal.seq").value.int_value = event.seq
    if re.fullmatch(r"[0-9a-f]+", f"{trace.trace_id}{trace.span_id or ''}"):
        record.trace_id, record.span_id = bytes.fromhex(trace.trace_id or ""), bytes.fromhex(trace.span_id or "")
    return record


def _record(name: str, severity: str, moment: str, text: str, about: Mapping[str, object]) -> LogRecord:
    record = LogRecord(
        observed_time_unix_nano=time.time_ns(),
        event_name=f"spanseal.{name}",
        severity_number=_SEVERITIES[severity],
        severity_text=severity,
    )
    with suppress(ValueError, TypeError):  # A host can give an event any time. Zero stands for unknown.
        record.time_unix_nano = (datetime.fromisoformat(moment) - _EPOCH) // timedelta(microseconds=1) * 1000
    record.body.string_value = printable(text)
    for key, value in about.items():
        if value is not None:
            record.attributes.add(key=key).value.string_value = printable(value)
    return record
