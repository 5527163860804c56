"""Where `spanseal verify` gets a trace from: a file, a link or an id."""

import base64
import json
import zipfile
from urllib.parse import quote

import pytest
from google.protobuf.json_format import MessageToJson
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from spanseal.audit.traces.backend import Backend, NoSuchTrace
from spanseal.audit.traces.spans import read_spans
from spanseal.audit.verifying import unpacking as packed
from spanseal.errors import BadInput

from support import shapes
from support.backends import Scripted
from support.postgres import free_port
from support.traces import as_jaeger, jaeger_json, otlp_json, support_chat

SHORT_ID = "a1b2c3d4e5f60718"
TRACE_ID = SHORT_ID.zfill(32)


@pytest.fixture
async def traced(world, monkeypatch):
    monkeypatch.setattr(world.provider.id_generator, "generate_trace_id", lambda: int(TRACE_ID, 16))
    await support_chat(world)
    return world


@pytest.fixture
def backend(traced):
    with Scripted() as server:
        for base in ("", "/tools/jaeger"):
            server.serve(f"{base}/api/traces/{TRACE_ID}", jaeger_json(as_jaeger(traced.spans())))
        yield server


def assert_whole_trace_verifies(world, target, *flags):
    report = world.cli_json("verify", target, "--strict", *flags)
    assert (report["problems"], report.get("trace_id"), report.get("spans")) == ([], TRACE_ID, 7)


def lines(world):
    return "".join(otlp_json(world, [span]) for span in world.spans())


FORMATS = {
    "Jaeger's download": lambda world: jaeger_json(as_jaeger(world.spans())),
    "Jaeger's short ids": lambda world: jaeger_json(as_jaeger(world.spans())).replace(TRACE_ID, SHORT_ID),
    "one Jaeger trace": lambda world: json.dumps(json.loads(jaeger_json(as_jaeger(world.spans())))["data"][0]),
    "Jaeger's API v3": lambda world: f'{{"result": {otlp_json(world, world.spans())}}}',
    "OTLP": lambda world: otlp_json(world, world.spans()),
    "OTLP, indented": lambda world: json.dumps(json.loads(otlp_json(world, world.spans())), indent=2),
    "OTLP lines": lines,
    "OTLP lines as an array": lambda world: f"[{','.join(lines(world).splitlines())}]",
    "OTLP lines among other signals": lambda world: '{"resourceLogs": []}\n' + lines(world),
    "OTLP lines from Windows": lambda world: "\ufeff" + lines(world).replace("\n", "\r\n\r\n"),
    "protobuf's JSON": lambda world: MessageToJson(encode_spans(world.spans())),
}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_saved_trace_reads_the_same_in_each_format(traced, kind):
    (path := traced.folder / "saved").write_bytes(FORMATS[kind](traced).encode())
    assert_whole_trace_verifies(traced, path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", ": it holds no spans"),
        (b'{"resourceSpans": []}\n{"resourceSpans": [', ":2: this is not JSON"),
        (b'\n{"messages": []}', ":2: this is not a trace"),
        (b'{"data": [{"spans": [{"traceID": "1"}]}]}', "missing required field `spanID`"),
        (b'{"spans": [{"traceID": "xyz", "spanID": "1", "operationName": ""}]}', "trace id is not up to 32 hex"),
        (b'{"data": "caf\xe9"}', ":1: this is not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_trace_exits_2_with_the_cause(traced, content, cause):
    (path := traced.folder / "saved").write_bytes(content)
    result = traced.cli("verify", path)
    assert (result.exit_code, str(path) in result.stderr, cause in result.stderr) == (2, True, True), result.stderr


@pytest.mark.parametrize(
    "path",
    [
        f"/trace/{TRACE_ID}",
        f"/trace/{SHORT_ID}",
        f"/trace/{TRACE_ID.upper()}/",
        f"/tools/jaeger/trace/{SHORT_ID}?uiFind=00f067aa0ba902b7&uiEmbed=v0#span",
        f"/api/traces/{TRACE_ID}?prettyPrint=true",
    ],
)
def test_a_link_works_as_copied(traced, backend, path):
    assert_whole_trace_verifies(traced, backend.url + path)


def test_a_jaeger_with_only_its_v3_api_works(traced, backend):
    backend.pages.clear()
    backend.serve(f"/api/v3/traces/{TRACE_ID}", FORMATS["Jaeger's API v3"](traced))
    assert_whole_trace_verifies(traced, f"{backend.url}/trace/{TRACE_ID}")


def test_a_bare_id_is_fetched_from_the_named_jaeger(traced, backend, monkeypatch):
    assert_whole_trace_verifies(traced, SHORT_ID, "--backend", f"{backend.url}/tools/jaeger/search?service=shop")
    monkeypatch.setenv("SPANSEAL_BACKEND_URL", backend.url)
    assert_whole_trace_verifies(traced, TRACE_ID)


def test_a_bare_id_without_a_backend_says_that_no_spans_were_compared(traced):
    report = traced.cli_json("verify", TRACE_ID)
    assert (report["valid"], report["decisions"], report["witnessed_events"]) == (True, 3, 0)
    assert report["warnings"][0].startswith("No spans were compared")
    assert (traced.cli("verify", TRACE_ID, "--strict").exit_code, traced.cli("verify", "abc").exit_code) == (2, 2)


def test_headers_reach_the_backend(traced, backend):
    headers = ["--header", "Authorization: Bearer a=b:c", "--header", "X-Tenant=shop"]
    assert_whole_trace_verifies(traced, f"{backend.url}/trace/{TRACE_ID}", *headers)
    ((_, sent, _),) = backend.requests
    assert (sent["Authorization"], sent["X-Tenant"]) == ("Bearer a=b:c", "shop")


def test_a_header_cannot_carry_a_second_line_and_is_not_echoed(traced, backend):
    result = traced.cli("verify", f"{backend.url}/trace/{TRACE_ID}", "--header", "A: hunter2\r\nB: c")
    assert (result.exit_code, backend.requests, "hunter2" in result.output) == (2, [], False)


def test_a_password_in_a_link_is_sent_and_never_shown(traced, backend):
    result = traced.cli("verify", backend.url.replace("//", "//ana:hunter2@") + "/trace/abc")
    assert (result.exit_code, "hunter2" in result.output) == (2, False)
    assert backend.requests[0][1]["Authorization"] == "Basic " + base64.b64encode(b"ana:hunter2").decode()


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((404, {}, ""), "dropped or have expired"),
        ((401, {}, ""), "pass --header"),
        ((302, {"Location": "/login"}, ""), "pass --header"),
        ((500, {}, ""), "HTTP 500"),
        ((200, {"Content-Type": "text/html"}, "<p>Sign in"), "a web page"),
        ((200, {}, '{"data": []}'), "no spans"),
        ((200, {}, '{"spans": [{"traceID": "1", "spanID": "1", "operationName": ""}]}'), "another trace"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_backend_that_gives_no_trace_exits_2(traced, backend, answer, cause):
    backend.pages[f"/api/traces/{TRACE_ID}"] = answer
    result = traced.cli("verify", f"{backend.url}/trace/{TRACE_ID}")
    assert (result.exit_code, cause in result.stderr, "/login" in backend.paths) == (2, True, False), result.stderr


def test_an_unreachable_backend_exits_2(traced):
    result = traced.cli("verify", f"http://127.0.0.1:{free_port()}/trace/{TRACE_ID}")
    assert (result.exit_code, "could not be reached" in result.stderr) == (2, True)


@pytest.mark.parametrize("link", ["{url}/search?service=shop", "{url}/trace/abc...def", "file:///trace/abc", "http://"])
def test_what_is_not_a_link_to_one_trace_is_not_fetched(traced, backend, link):
    assert (traced.cli("verify", link.format(url=backend.url)).exit_code, backend.requests) == (2, [])


SHAPES = {
    "Tempo's API v1": shapes.tempo_v1,
    "Tempo's API v2": shapes.tempo_v2,
    "Tempo's API v2, with its status": lambda spans: shapes.tempo_v2(spans) | {"status": "COMPLETE"},
    "Grafana's download": shapes.grafana_download,
    "Aspire's API": shapes.aspire,
    "Aspire's export": shapes.aspire_export,
    "Application Insights' API": lambda spans: shapes.insights_tables(shapes.insights_rows(spans)),
    "a workspace's API": lambda spans: shapes.insights_tables(shapes.insights_rows(spans, shapes.WORKSPACE_COLUMNS)),
    "a workspace's rows": lambda spans: shapes.insights_rows(spans, shapes.WORKSPACE_COLUMNS),
    "the portal's CSV": lambda spans: shapes.insights_csv(shapes.insights_rows(spans)),
    "the portal's CSV with spaces": lambda spans: SHAPES["the portal's CSV"](spans).replace(",id,", ", id ,") + " \n",
    "the portal's CSV from Excel": lambda spans: shapes.insights_csv(shapes.insights_rows(spans), delimiter=";") + ";;",
}


def save(world, content):
    text = content if isinstance(content, str | bytes) else json.dumps(content)
    path = world.folder / ("saved.zip" if isinstance(text, bytes) else "saved")
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


@pytest.mark.parametrize("kind", SHAPES)
def test_each_backends_export_gives_the_spans_that_were_sent_and_shows_a_cut_ledger(traced, kind):
    def essentials(path):
        return {
            (span.span_id, span.parent_id, span.name, *sorted((k, v) for k, v in span.attributes.items() if ours(k)))
            for span in read_spans(path)
        }

    def ours(name):
        return name.startswith(("loopgrid.", "spanseal.", "gen_ai.tool.name", "gen_ai.operation"))

    sent = essentials(save(traced, otlp_json(traced, traced.spans())))
    path = save(traced, SHAPES[kind](traced.spans()))

    assert essentials(path) == sent
    assert_whole_trace_verifies(traced, path)
    traced.sql("DELETE FROM events WHERE body LIKE '%no-deleting%'")
    assert traced.cli("verify", path).exit_code == 1


def edited_rows(spans, **changes):
    *rows, last = shapes.insights_rows(spans)
    return [*rows, {name: value for name, value in (last | changes).items() if value is not None}]


NOT_UNDERSTOOD = {
    "Tempo says that it left spans out": lambda spans: shapes.tempo_v2(spans) | {"status": "PARTIAL"},
    "Aspire says that it left spans out": lambda spans: shapes.aspire(spans) | {"totalCount": 201},
    "Jaeger says that": lambda spans: json.loads(jaeger_json(as_jaeger(spans))) | {"errors": [{"code": 404}]},
    "Insights says that": lambda spans: shapes.insights_tables(edited_rows(spans)) | {"error": {"code": "Partial"}},
    "where `scopeSpans` belongs": lambda spans: [shapes.tempo_v1(spans), {"batches": [{"scope_spans": [{}]}]}],
    "where `spans` belongs": lambda spans: [shapes.tempo_v1(spans), {"batches": [{"scopeSpans": [{"items": []}]}]}],
    "not a trace in a format that is read": lambda spans: [shapes.aspire(spans), {"span": "execute_tool refund"}],
    "traces/more.json:1: this is not": lambda spans: shapes.aspire_export(spans, **{"traces/more.json": {"a": 1}}),
    "must also give customDimensions": lambda spans: edited_rows(spans, customDimensions=None),
    "not a whole JSON object": lambda spans: edited_rows(spans, customDimensions='{"loopgrid.decision_id": "dec'),
    ":9: this is not a trace as Appl": lambda spans: shapes.insights_csv(edited_rows(spans, id="1.23457E+15")),
    "span id is not": lambda spans: edited_rows(spans, id=""),
    "does not fit the columns": lambda spans: shapes.insights_csv(edited_rows(spans)) + f"now,{TRACE_ID},1,2,run",
    "not CSV after line 8": lambda spans: shapes.insights_csv(edited_rows(spans))[:-16],
    "the same key twice": lambda spans: '{"batches": [], ' + json.dumps(shapes.tempo_v1(spans))[1:],
    "first line names the column": lambda spans: "My query\n" + shapes.insights_csv(edited_rows(spans)),
    "only v2 is read": lambda _: [{"traceId": TRACE_ID, "id": "1", "binaryAnnotations": []}],
    "holds no spans": lambda _: {"trace": {}, "metrics": {}},
}


@pytest.mark.parametrize("cause", NOT_UNDERSTOOD)
def test_an_export_that_is_partial_or_partly_understood_exits_2(traced, cause):
    result = traced.cli("verify", save(traced, NOT_UNDERSTOOD[cause](traced.spans())))
    assert (result.exit_code, cause in result.stderr) == (2, True), result.output


def test_an_archive_past_the_limit_is_not_unpacked(traced, monkeypatch):
    monkeypatch.setattr(packed, "MAX_UNPACKED_BYTES", 1000)
    result = traced.cli("verify", save(traced, shapes.aspire_export(traced.spans())))
    assert (result.exit_code, "larger than the limit" in result.stderr) == (2, True)


def test_a_bundle_with_a_trace_put_into_it_is_still_checked_as_a_bundle(traced):
    with zipfile.ZipFile(path := traced.export(traced.decisions()[0]), "a") as bundle:
        bundle.writestr("traces/shop.json", otlp_json(traced, traced.spans()))
    assert traced.cli("verify", path).exit_code == 1


PROXY = "/grafana/api/datasources/proxy/uid/tempo-1"
PANE, LOGS = shapes.grafana_pane(TRACE_ID), {"datasource": "loki", "queries": [{"expr": '{app="shop"}'}]}
LINKS = {
    "Tempo's API v1": (f"/tempo/api/traces/{TRACE_ID}", "/tempo/api/traces", shapes.tempo_v1),
    "Tempo's API v2": (f"/tempo/api/v2/traces/{TRACE_ID}", "/tempo/api/v2/traces", shapes.tempo_v2),
    "Grafana": (shapes.grafana_link(PANE), f"{PROXY}/api/v2/traces", shapes.tempo_v2),
    "Grafana, beside logs": (shapes.grafana_link(LOGS, PANE), f"{PROXY}/api/v2/traces", shapes.tempo_v2),
    "older Grafana": (f"/grafana/explore?left={quote(json.dumps(PANE))}", f"{PROXY}/api/traces", shapes.tempo_v1),
    "Aspire": (f"/traces/detail/{TRACE_ID}?spanId=1", "/api/telemetry/traces", shapes.aspire),
}


@pytest.mark.parametrize("kind", LINKS)
def test_each_backends_link_works_as_copied_and_as_a_pattern_for_any_id(traced, kind):
    link, api, shape = LINKS[kind]
    with Scripted() as backend:
        backend.serve(f"{api}/{TRACE_ID}", json.dumps(shape(traced.spans())))
        pattern = backend.url + link.replace(TRACE_ID, "{trace_id}")

        assert_whole_trace_verifies(traced, backend.url + link)
        assert_whole_trace_verifies(traced, SHORT_ID, "--backend", pattern)
        assert Backend(pattern.replace("//", "//ana:hunter2@")).page == pattern


@pytest.mark.parametrize(
    "link",
    [
        shapes.grafana_link(LOGS),
        shapes.grafana_link(shapes.grafana_pane("{ status = error }")),
        shapes.grafana_link(PANE, shapes.grafana_pane("abc")),
        shapes.grafana_link(shapes.grafana_pane(TRACE_ID, uid="../../admin")),
        "/explore?panes=%7B",
        "/goto/abc",
        "/#/experiments/0/traces",
    ],
    ids=["logs", "a search", "two traces", "a path for a uid", "cut short", "shortened", "MLflow's list"],
)
def test_a_page_that_shows_no_single_trace_is_not_fetched(traced, backend, link):
    result = traced.cli("verify", backend.url + link)
    assert (result.exit_code, "not a link to one trace" in result.stderr, backend.requests) == (2, True, [])


@pytest.mark.parametrize(
    ("answer", "absent"),
    [
        ((404, {}, ""), True),
        ((200, {}, '{"trace": {}}'), True),
        ((200, {"Content-Type": "text/html"}, "Log in"), False),
    ],
)
def test_only_a_backend_that_answered_is_said_to_lack_the_trace(backend, answer, absent):
    backend.pages[f"/api/traces/{TRACE_ID}"] = answer
    with pytest.raises(BadInput) as raised:
        Backend(backend.url).spans(TRACE_ID)
    assert isinstance(raised.value, NoSuchTrace) is absent
