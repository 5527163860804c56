"""Where `spanseal verify` gets a trace from: a file, a link or an id."""

import base64
import json

import pytest
from google.protobuf.json_format import MessageToJson
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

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
    assert_whole_trace_verifies(traced, SHORT_ID, "--jaeger", f"{backend.url}/tools/jaeger/search?service=shop")
    monkeypatch.setenv("SPANSEAL_JAEGER_URL", backend.url)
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
