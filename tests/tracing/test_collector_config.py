"""collector-config/, run: an agent's telemetry goes through a real Collector into a real Jaeger 2."""

import base64
import json
from urllib.parse import quote

import httpx
import pytest
import yaml
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.metrics import AlwaysOnExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.metrics.view import View
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.trace import Status, StatusCode

from spanseal.cli.serve import DEFAULT_PORT, TOKEN_VARIABLE, serve
from spanseal.evidence import attributes
from spanseal.testing import call
from spanseal.tracing import content

from support import backends
from support.backends import Scripted, fetch_when
from support.content import (
    CONTENT_NAMES,
    KEPT_NAMES,
    OPENINFERENCE_SCOPES,
    OTHER_NAMES,
    canaries,
    run_adk_and_openllmetry,
    run_openinference,
    run_pydantic_ai,
    run_under_framework_providers,
)
from support.traces import ALTER_A_VERDICT, approved_refund, support_chat, trace_id
from support.waiting import until
from support.world import ROOT

FOLDER = ROOT / "collector-config"
KEPT = [*KEPT_NAMES, "shop.region"]
KNOWN_NAMES = dict.fromkeys(CONTENT_NAMES, "SECRET-named-") | dict.fromkeys(KEPT, "kept")
EVERY_NAME = KNOWN_NAMES | dict.fromkeys(OTHER_NAMES, "SECRET-other-")


@pytest.fixture(scope="module")
def jaeger2(tmp_path_factory):
    with backends.jaeger2(tmp_path_factory.mktemp("jaeger")) as addresses:
        yield addresses


@pytest.fixture
def jaeger(jaeger2):
    return jaeger2[0]


@pytest.fixture
def collector(tmp_path, jaeger2):
    with backends.collector(tmp_path, jaeger2[1], DECISION_WAIT="1s", KEEP_ATTRIBUTES="shop[.].*") as collector:
        yield collector


@pytest.fixture(scope="module")
def strict_collector(tmp_path_factory, jaeger2):
    folder = tmp_path_factory.mktemp("collector")
    with backends.collector(folder, jaeger2[1], DECISION_WAIT="1s", KEEP_PERCENT="0") as collector:
        yield collector


def send(collector, spans):
    assert OTLPSpanExporter(f"{collector.http}/v1/traces", timeout=60).export(spans) is SpanExportResult.SUCCESS


def stored(jaeger, trace, count):
    """Jaeger's answer, once it holds that many spans."""
    return fetch_when(f"{jaeger}/api/traces/{trace}", lambda found: len(spans_in(found)) == count, seconds=60)


def spans_in(response):
    return response.json()["data"][0]["spans"]


def test_an_agents_raw_telemetry_arrives_without_content_and_verifies_from_its_link(world, collector, jaeger):
    where = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.grpc}
    trace = run_under_framework_providers(world, "plain", **where).stdout.strip()

    spans = stored(jaeger, trace, 11)
    metrics = fetch_when(f"{collector.metrics}/metrics", lambda page: "shop_errors_total" in page.text)
    until(lambda: "gen_ai.choice" in collector.log.read_text())

    assert canaries(spans.content + metrics.content + collector.log.read_bytes()) == set()
    assert "gen_ai_client_operation_duration_seconds_count" in metrics.text
    (v3 := world.folder / "v3.json").write_bytes(httpx.get(f"{jaeger}/api/v3/traces/{trace}").content)
    in_base64 = quote(base64.b64encode(bytes.fromhex(trace)), safe="")
    for target in (f"{jaeger}/trace/{trace}", f"{jaeger}/trace/{in_base64}", v3):
        report = world.cli_json("verify", target, "--strict")
        assert (report["problems"], report.get("spans")) == ([], 11)
        assert [each["status"] for each in report["calls"]] == ["executed", "failed", "denied"]
    assert world.cli("verify", f"{jaeger}/trace/abc").exit_code == 2
    world.sql(ALTER_A_VERDICT.replace("small-refund", "look-ups"))
    assert world.cli("verify", f"{jaeger}/trace/{trace}").exit_code == 1


def test_no_content_that_other_libraries_record_arrives(world, collector, jaeger):
    for run in (run_openinference, run_pydantic_ai, run_adk_and_openllmetry):
        run(world, raw=f"{collector.http}/v1/traces")
    (last := world.provider.get_tracer("shop").start_span("last")).end()
    send(collector, world.spans())
    stored(jaeger, trace_id(last), 1)

    services = httpx.get(f"{jaeger}/api/services").json()["data"]
    found = b"".join(httpx.get(f"{jaeger}/api/traces", params={"service": name}).content for name in services)
    scopes = (*OPENINFERENCE_SCOPES, b"pydantic-ai", b"gcp.vertex.agent", b"instrumentation.langchain")
    assert (canaries(found), [scope in found for scope in scopes]) == (set(), [True] * 5)


def test_spans_and_their_events_lose_what_the_scrubber_digests(world, collector, jaeger):
    with world.provider.get_tracer("shop").start_as_current_span("chat", attributes=EVERY_NAME) as span:
        span.add_event("note", EVERY_NAME)
        span.add_event("gen_ai.user.message", {"content": "SECRET-event-"})
        span.set_status(Status(StatusCode.ERROR, "SECRET-status-"))
        world.provider.get_tracer("autogen Runtime").start_span("send", attributes={"message": "SECRET-sent-"}).end()
    send(collector, world.spans())

    found = stored(jaeger, trace_id(span), 2)

    assert canaries(found.content) == set()
    (chat,) = (each for each in spans_in(found) if each["operationName"] == "chat")
    for pairs in (chat["tags"], chat["logs"][0]["fields"]):
        assert {pair["key"] for pair in pairs if pair["value"] == "kept"} == set(KEPT)


def test_logs_and_metrics_lose_what_the_scrubber_digests(collector):
    logs = LoggerProvider(shutdown_on_exit=False)
    logs.add_log_record_processor(BatchLogRecordProcessor(OTLPLogExporter(f"{collector.http}/v1/logs")))
    logs.get_logger("shop").emit(body="SECRET-event-", event_name="nextlib.turn", attributes={"a": "SECRET-event-"})
    logs.get_logger("shop").emit(body="SECRET-older-", attributes={"event.name": "gen_ai.user.message"})
    logs.get_logger("autogen_core.events").emit(body="SECRET-line-")
    logs.get_logger("shop").emit(body="Order paid.", attributes=EVERY_NAME)
    logs.shutdown()
    reader = PeriodicExportingMetricReader(OTLPMetricExporter(f"{collector.http}/v1/metrics"))
    meters = MeterProvider([reader], shutdown_on_exit=False)
    meters.get_meter("shop").create_counter("shop.orders").add(1, KNOWN_NAMES)
    meters.shutdown()

    page = fetch_when(f"{collector.metrics}/metrics", lambda page: "shop_orders_total" in page.text)
    until(lambda: collector.log.read_text().count("Str(kept)") == len(KEPT))

    assert canaries(page.content + collector.log.read_bytes()) == set()
    assert (page.text.count('="kept"'), "Order paid." in collector.log.read_text()) == (len(KEPT), True)


@pytest.fixture
def printing_collector(tmp_path):
    """Prometheus's format has no room for an exemplar's attributes, but another backend's has."""
    pipelines = {"metrics": {"exporters": ["debug"]}}
    with (
        Scripted() as no_jaeger,
        backends.collector(tmp_path, f"127.0.0.1:{no_jaeger.server_port}", pipelines) as collector,
    ):
        yield collector


def test_an_exemplar_loses_the_attributes_that_a_view_took_off_its_metric(printing_collector):
    collector = printing_collector
    reader = PeriodicExportingMetricReader(OTLPMetricExporter(f"{collector.http}/v1/metrics"))
    views, always = [View(instrument_name="*", attribute_keys=set())], AlwaysOnExemplarFilter()
    meters = MeterProvider([reader], exemplar_filter=always, views=views, shutdown_on_exit=False)
    meters.get_meter("shop").create_counter("shop.orders").add(1, {"error.message": "SECRET-exemplar-"})
    meters.shutdown()

    until(lambda: "Exemplar #0" in collector.log.read_text())

    assert canaries(collector.log.read_bytes()) == set()


async def test_only_traces_that_need_a_look_survive_keeping_none(make_world, strict_collector, jaeger):
    def get_broken() -> str:
        raise ValueError

    def allowed(world):
        return world.agent(world.bridge(), call("refund", order=7, amount=25), "Done.").run("Go")

    async def refused_alone(world):
        """A real refusal may be kept for its verdict or its error, whether or not its own policy works."""
        world.provider.get_tracer("spanseal").start_span("authorize_tool", attributes={attributes.REFUSED: "a"}).end()

    # Each with whether its traces are kept. The one to drop goes first, so it has been judged when the others arrive.
    scenarios = {
        "allowed": (allowed, False),
        "denied": (support_chat, True),
        "approved": (approved_refund, True),
        "refused": (lambda world: approved_refund(world, "user:mallory"), True),
        "refused alone": (refused_alone, True),
        "observed": (lambda world: support_chat(world, world.bridge(mode="observe")), True),
        "ungoverned": (lambda world: support_chat(world, world.bridge(None, require_scope=False)), True),
        "failed": (lambda w: w.agent(w.bridge(), call("get_broken"), "Sorry.", tools=[get_broken]).run("Go"), True),
    }
    sent = {}
    for name, (scenario, _) in scenarios.items():
        await scenario(world := make_world())
        sent[name] = [trace_id(span) for span in world.spans()]
        send(strict_collector, world.spans())

    for name, ids in reversed(sent.items()):
        for trace in set(ids):
            if scenarios[name][1]:
                stored(jaeger, trace, ids.count(trace))
            else:
                assert httpx.get(f"{jaeger}/api/traces/{trace}").status_code == 404


async def test_a_kept_traces_later_spans_follow_it(world, strict_collector, jaeger):
    _, denied = await support_chat(world)
    *early, late = world.spans()
    send(strict_collector, early)
    stored(jaeger, denied.trace_id, len(early))

    send(strict_collector, [late])

    stored(jaeger, denied.trace_id, len(early) + 1)
    assert world.cli("verify", f"{jaeger}/trace/{denied.trace_id}", "--strict").exit_code == 0


def test_the_collector_keeps_the_names_that_the_scrubber_keeps():
    processor = yaml.safe_load((FOLDER / "collector.yaml").read_text())["processors"]["transform/drop_content"]
    assert f"^({'|'.join(content.KEPT_PATTERNS)}|${{env:" in processor["trace_statements"][0]["statements"][0]


def test_jaegers_links_and_the_compose_file_fit_the_viewer():
    by_tag, _ = json.loads((FOLDER / "jaeger-ui.json").read_text())["linkPatterns"]
    key = attributes.DECISION_ID
    assert (by_tag["key"], by_tag["url"]) == (key, f"http://localhost:{DEFAULT_PORT}/decisions/#{{{key}}}")
    services = yaml.safe_load((FOLDER / "compose.yaml").read_text())["services"]
    assert serve.make_context("serve", services["viewer"]["command"][1:]).params["port"] == DEFAULT_PORT
    assert TOKEN_VARIABLE in services["viewer"]["environment"]
    assert services["viewer"]["ports"] == [f"127.0.0.1:{DEFAULT_PORT}:{DEFAULT_PORT}"]
    assert {port.split(":")[0] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
