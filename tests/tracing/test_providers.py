"""`spanseal.join_providers`, for providers whose exporters cannot be wrapped."""

import pytest
from opentelemetry import trace
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from spanseal import SpansealError, join_providers
from spanseal.tracing import providers

from support.backends import Scripted
from support.content import FRAMEWORK_CANARIES, canaries, run_under_framework_providers
from support.traces import support_chat, verify_spans


def exported(world, how):
    """The bytes that were sent as spans, and as log records."""
    with Scripted() as backend:
        for signal in ("traces", "logs", "metrics"):
            backend.serve(f"/v1/{signal}", "")
        where = {"OTEL_EXPORTER_OTLP_ENDPOINT": backend.url, "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
        run_under_framework_providers(world, how, **where)
    return [b"".join(body for at, _, body in backend.requests if at == path) for path in ("/v1/traces", "/v1/logs")]


def test_the_frameworks_own_providers_send_ids_and_no_content(world):
    assert [canaries(sent) for sent in exported(world, "plain")] == [FRAMEWORK_CANARIES] * 2

    spans, logs = exported(world, "joined")

    assert (canaries(spans), canaries(logs)) == (set(), set())
    assert (b"gen_ai.tool.call.arguments" in spans, b"gen_ai.user.message" in logs) == (True, True)
    allowed, _, denied = world.decisions()[-3:]
    assert [spans.count(entry.decision_id.encode()) for entry in (allowed, denied)] == [2, 1]


def test_joining_before_there_is_a_provider_warns_and_the_gate_still_works(world):
    assert "after configure_otel_providers()" in run_under_framework_providers(world, "early").stderr
    assert world.statuses() == ["executed", "failed", "denied"]


async def test_earlier_and_later_exporters_are_scrubbed_and_the_trace_verifies(world):
    bridge, later = world.bridge(traced=False), InMemorySpanExporter()
    join_providers(bridge, keep=["region"])
    world.provider.add_span_processor(SimpleSpanProcessor(later))

    await support_chat(world, bridge)
    assert verify_spans(world, "--strict")[0] == 0
    world.provider.get_tracer("shop").start_span("pay", attributes={"shop.card": "4111", "region": "eu"}).end()

    for span in (world.spans()[-1], later.get_finished_spans()[-1]):
        assert (span.attributes["shop.card"][:12], span.attributes["region"]) == ("hmac-sha256:", "eu")


@pytest.mark.parametrize(
    ("scope", "record", "kept"),
    [
        ("shop", {"body": "Paid.", "attributes": {"order": 7, "exception.message": "SECRET"}}, ["Paid.", 7]),
        ("shop", {"body": "Paid."}, ["Paid."]),
        ("other", {"body": {"content": ["SECRET"]}, "event_name": "gen_ai.user.message"}, []),
        ("other", {"body": "SECRET", "event_name": "nextlib.turn", "attributes": {"q": "SECRET"}}, []),
        ("shop", {"body": "Paid.", "event_name": "shop.paid"}, ["Paid."]),
        ("other", {"attributes": {"event.name": "gen_ai.choice", "text": "SECRET"}}, ["gen_ai.choice"]),
        ("autogen_core.events", {"body": "SECRET\ud800", "attributes": {"payload": "SECRET"}}, []),
    ],
)
def test_a_log_record_loses_its_content_and_nothing_else(world, monkeypatch, scope, record, kept):
    provider, exporter = LoggerProvider(shutdown_on_exit=False), InMemoryLogRecordExporter()
    provider.add_log_record_processor(SimpleLogRecordProcessor(exporter))
    monkeypatch.setattr(providers, "get_logger_provider", lambda: provider)
    join_providers(world.bridge(traced=False), keep=["order", "shop.*"])

    provider.get_logger(scope).emit(**record)

    (sent,) = (each.log_record for each in exporter.get_finished_logs())
    assert [v for v in (sent.body, *sent.attributes.values()) if not str(v).startswith("hmac-sha256:")] == kept


def test_another_makers_tracer_provider_is_refused_and_not_taken_for_none(world, monkeypatch):
    class Wrapping(trace.TracerProvider):
        get_tracer = world.provider.get_tracer

    bridge = world.bridge(traced=False)
    monkeypatch.setattr(trace, "get_tracer_provider", Wrapping)
    with pytest.raises(SpansealError, match="cannot scrub"):
        join_providers(bridge)


def test_an_sdk_that_cannot_be_scrubbed_is_refused(world, monkeypatch):
    bridge = world.bridge(traced=False)
    monkeypatch.delattr(world.provider, "_active_span_processor")
    with pytest.raises(SpansealError, match="cannot scrub"):
        join_providers(bridge)
