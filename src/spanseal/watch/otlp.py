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
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord, SeverityNumber
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector
from opentelemetry.util.re import parse_env_headers

from spanseal.audit.follower import Batch, Followed
from spanseal.audit.text import printable
from spanseal.audit.timeline import doubt, sentence
from spanseal.evidence import attributes
from spanseal.evidence import events as ev
from spanseal.evidence.payloads import trace_of
from spanseal.ledger.records import Entry
from spanseal.watch.sink import Alarm, Undelivered

RECORDS_PER_REQUEST = 500  # Well under the megabyte at which proxies commonly refuse a request.
TIMEOUT_SECONDS = 10
_SEVERITIES = {
    "INFO": SeverityNumber.SEVERITY_NUMBER_INFO,
    "WARN": SeverityNumber.SEVERITY_NUMBER_WARN,
    "ERROR": SeverityNumber.SEVERITY_NUMBER_ERROR,
}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class OtlpLogs:
    name = "otlp"

    def __init__(self, url: httpx.URL, tell: Callable[[str], None]) -> None:
        path = url.path.rstrip("/").removesuffix("/v1/logs")
        self._url, self._tell = url.copy_with(path=f"{path}/v1/logs"), tell
        self._address = f"{url.scheme}://{url.netloc.decode()}"  # Safe to show.
        given = os.environ.get("OTEL_EXPORTER_OTLP_LOGS_HEADERS") or os.environ.get("OTEL_EXPORTER_OTLP_HEADERS", "")
        headers = {**parse_env_headers(given, liberal=True), "content-type": "application/x-protobuf"}
        self._client = httpx.Client(headers=headers, timeout=TIMEOUT_SECONDS)
        self._resource = {SERVICE_NAME: "spanseal", **OTELResourceDetector().detect().attributes}

    def take(self, batch: Batch) -> None:
        for start in range(0, len(batch.events), RECORDS_PER_REQUEST):
            self._send(batch.place.origin, [*map(_event_record, batch.events[start : start + RECORDS_PER_REQUEST])])

    def alarm(self, alarm: Alarm) -> None:
        about = {"log.record.uid": alarm.alarm_id, "spanseal.result": alarm.result}
        record = _record("alarm", "ERROR", alarm.raised_at, " ".join(alarm.problems), about)
        self._send(alarm.origin, [record])

    def _send(self, origin: str, records: Sequence[LogRecord]) -> None:
        request = ExportLogsServiceRequest()
        logs = request.resource_logs.add()
        for key, value in (self._resource | {"spanseal.log.origin": origin}).items():
            logs.resource.attributes.add(key=key).value.string_value = str(value)
        logs.scope_logs.add(log_records=records).scope.name = "spanseal"
        try:
            response = self._client.post(self._url, content=request.SerializeToString())
        except httpx.HTTPError as error:  # Its text can quote a header.
            raise Undelivered(f"{self._address} could not be reached ({type(error).__name__}).") from None
        if not response.is_success or "html" in response.headers.get("content-type", ""):
            answer = "with a web page" if response.is_success else f"HTTP {response.status_code}"
            raise Undelivered(
                f"{self._address} answered {answer}. It must take logs over OTLP/HTTP. A login goes in "
                "OTEL_EXPORTER_OTLP_HEADERS."
            )
        with suppress(DecodeError):
            # The protocol forbids sending these again.
            if rejected := ExportLogsServiceResponse.FromString(response.content).partial_success.rejected_log_records:
                self._tell(f"{self._address} rejected {rejected:,} of {len(records):,} records. See its own log.")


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
