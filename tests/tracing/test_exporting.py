"""What `demo`, `replay` and the telemetry example export. Each runs in its own process, as it sets the provider."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest as Request
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from spanseal.tracing.exporters import otlp_exporter

from support.backends import Scripted
from support.conversations import private_values
from support.world import ROOT, run_program, shared

DEMO_SPANS = 18


@pytest.fixture
def collector():
    with Scripted() as server:
        server.serve("/v1/traces", "")
        yield server


def run(world, *arguments, **variables):
    result = run_program(*arguments, cwd=world.folder, env=world.environment() | variables)
    assert result.returncode == 0, result.stderr
    return result


def spans_in(requests):
    return [s for r in requests for each in r.resource_spans for scope in each.scope_spans for s in scope.spans]


def received(collector):
    return [Request.FromString(body) for _, _, body in collector.requests]


def test_the_flags_send_spans_and_write_a_file_that_verifies(world, collector):
    overridden = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"{collector.url}/unused"}
    run(world, "-m", "spanseal", "demo", "--otlp", collector.url, "--spans", "spans.json", **overridden)

    report = world.cli_json("verify", world.folder / "spans.json", "--strict")
    assert (report["valid"], report["traces"], report["spans"]) == (True, 3, DEMO_SPANS)
    assert (set(collector.paths), len(spans_in(received(collector)))) == ({"/v1/traces"}, DEMO_SPANS)
    written = json.loads((world.folder / "spans.json").read_text())["resourceSpans"][0]["scopeSpans"][0]["spans"][0]
    assert re.fullmatch("[0-9a-f]{32}", written["traceId"])


def test_the_standard_variables_are_honoured(world, collector):
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_EXPORTER_OTLP_HEADERS": "x-team=shop"}
    run(world, "-m", "spanseal", "demo", **variables, OTEL_SERVICE_NAME="refunds")

    assert (len(spans_in(received(collector))), collector.requests[0][1]["x-team"]) == (DEMO_SPANS, "shop")
    resource = received(collector)[0].resource_spans[0].resource
    assert {pair.key: pair.value.string_value for pair in resource.attributes}["service.name"] == "refunds"


def test_spans_go_by_grpc_when_the_variables_say_so(world):
    requests = []

    class Collector(service.TraceServiceServicer):
        def Export(self, request, context):
            requests.append(request)
            return ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(Collector(), server)
    variables = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"}
    server.start()
    try:
        run(world, "-m", "spanseal", "demo", **variables, OTEL_EXPORTER_OTLP_PROTOCOL="grpc")
    finally:
        server.stop(None).wait()
    assert len(spans_in(requests)) == DEMO_SPANS


def test_with_no_flag_and_no_endpoint_there_is_no_exporter(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=shop")
    assert otlp_exporter(None) is None


def test_a_backend_that_refuses_the_spans_costs_no_evidence(world, collector):
    result = run(world, "-m", "spanseal", "demo", "--otlp", f"{collector.url}/wrong")
    assert f"{DEMO_SPANS} spans did not reach the OTLP endpoint" in result.stderr
    world.assert_verifies()


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        (["--otlp", "127.0.0.1:1"], {}, "must begin with http"),
        ([], {"OTEL_EXPORTER_OTLP_ENDPOINT": "127.0.0.1:1"}, "must begin with http"),
        (["--otlp", "http://127.0.0.1:1"], {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "not supported"),
        (["--spans", "absent/spans.json"], {}, "No such file"),
        (["--spans", "notes.txt"], {}, "already exists"),
    ],
)
def test_a_bad_destination_is_refused_before_anything_is_written(world, tmp_path, flags, variables, cause):
    (tmp_path / "notes.txt").write_text("Mine.")
    result = world.cli("demo", *flags, env=variables)
    assert (result.exit_code, cause in result.stderr, list(world.folder.iterdir())) == (2, True, [])


def test_no_customer_data_of_the_airline_conversations_reaches_a_span(world):
    conversations, path = shared("airline/conversations.jsonl"), world.folder / "spans.json"
    flags = ["--policy", shared("airline/policy.yaml"), "--spans", path]
    run(world, "-m", "spanseal", "replay", conversations, *flags, ENABLE_SENSITIVE_DATA="true")

    exported, private = path.read_text(), private_values(conversations)
    assert (len(private) > 100, exported.count('"gen_ai.tool.call.arguments"')) == (True, 611)
    assert [value for value in private if value in exported] == []
    report = world.cli_json("verify", path, "--strict")
    assert (report["problems"], report["decisions"]) == ([], len(world.decisions(kind=None)))


def test_the_example_joins_an_applications_trace_and_sends_no_card_number(world, collector):
    result = run(world, ROOT / "examples" / "existing_telemetry.py", OTEL_EXPORTER_OTLP_ENDPOINT=collector.url)

    spans, sent = spans_in(received(collector)), b"".join(body for _, _, body in collector.requests)
    assert {span.trace_id.hex() for span in spans} == {trace_id := result.stdout.split()[-1]}
    assert [word in sent for word in (b"shop.region", b"gen_ai.input.messages", b"4111-1111")] == [True, True, False]
    assert [each["status"] for each in world.cli_json("verify", trace_id)["calls"]] == ["executed"]
