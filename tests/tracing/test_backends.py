"""From a span in a real backend to verified evidence."""

import httpx
import pytest
from agent_framework.observability import OBSERVABILITY_SETTINGS
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.exporter.zipkin.json import ZipkinExporter
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from playwright.async_api import async_playwright, expect

from spanseal import scrubbed
from spanseal.testing import call

from support import backends
from support.browser import installed_chromium
from support.postgres import free_port
from support.traces import ALTER_A_VERDICT, support_chat


@pytest.fixture
async def browser():
    chromium = installed_chromium()
    async with async_playwright() as playwright:
        # Jaeger's page must reach nothing but loopback.
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = await playwright.chromium.launch(executable_path=chromium, args=[rules])
        yield await browser.new_context()
        await browser.close()


async def follow(browser, link):
    async with browser.expect_page() as opened:
        await link.click()
    return await opened.value


async def test_a_span_in_jaeger_leads_to_verified_evidence_and_an_alteration_shows(world, browser):
    bridge, port = world.bridge(), free_port()
    with (
        backends.viewer(world, f"--backend=http://127.0.0.1:{port}/jaeger") as viewer,
        backends.jaeger(world.folder, port, viewer) as (jaeger, zipkin),
    ):
        world.provider.add_span_processor(BatchSpanProcessor(scrubbed(ZipkinExporter(endpoint=zipkin))))
        refund, _ = await support_chat(world, bridge)
        world.provider.shutdown()
        stored = backends.fetch_when(
            f"{jaeger}/api/traces/{refund.trace_id}", lambda found: len(found.json()["data"][0]["spans"]) == 7
        )

        spans = await browser.new_page()
        await spans.goto(f"{jaeger}/trace/{refund.trace_id}?from=search")
        await spans.locator("a.span-name", has_text="execute_tool refund").click()
        await spans.locator(".AccordianKeyValues--header", has_text="Tags").click()
        decision = await follow(browser, spans.get_by_title("Verify this decision"))
        await expect(decision.locator("h1")).to_have_text("This record is verified")
        await expect(decision.locator(".lead")).to_contain_text("The rule small-refund of support v3 allowed it.")
        await expect(decision.locator(".out")).to_have_attribute("href", f"{jaeger}/trace/{refund.trace_id}")
        whole = await follow(browser, spans.locator(f'a[href^="{viewer}/traces/"]'))
        await expect(whole.locator("h1")).to_have_text("This trace is verified")
        (download := world.folder / "download.json").write_bytes(stored.content)
        (v3 := world.folder / "v3.json").write_bytes(httpx.get(f"{jaeger}/api/v3/traces/{refund.trace_id}").content)
        for target in (spans.url, download, v3):
            report = world.cli_json("verify", target, "--strict")
            assert (report["problems"], report.get("spans")) == ([], 7)
        assert world.cli("verify", f"{jaeger}/trace/abc").exit_code == 2

        world.sql(ALTER_A_VERDICT)

        for page in (decision, whole):
            await page.reload()
            await expect(page.locator("h1")).to_have_text("Verification failed")
        result = world.cli("verify", spans.url)
        assert (result.exit_code, refund.decision_id in result.stdout) == (1, True)


async def test_mlflow_gets_the_ids_and_no_raw_data_and_its_trace_verifies(world, monkeypatch):
    def get_card(owner: str) -> str:
        return "SECRET result"

    monkeypatch.setattr(OBSERVABILITY_SETTINGS, "enable_sensitive_data", True)
    with backends.mlflow(world.folder) as url:
        exporter = OTLPSpanExporter(f"{url}/v1/traces", headers={"x-mlflow-experiment-id": "0"}, timeout=60)
        world.provider.add_span_processor(BatchSpanProcessor(scrubbed(exporter)))
        script = call("get_card", owner="SECRET argument"), "SECRET reply"
        await world.agent(world.bridge(), *script, tools=[get_card]).run("SECRET prompt")
        world.provider.shutdown()
        (entry,) = world.decisions()
        stored = backends.fetch_when(f"{url}/api/3.0/mlflow/traces/get?trace_id=tr-{entry.trace_id}")
        get = ("-m", "mlflow", "traces", "get", f"--trace-id=tr-{entry.trace_id}")
        saved = backends.run_with(
            backends.program("mlflow/bin/python"), world, *get, MLFLOW_TRACKING_URI=url, **backends.MLFLOW_OFFLINE
        )
        (path := world.folder / "saved.json").write_text(saved.stdout)
        page = f"{url}/#/experiments/0/traces?selectedEvaluationId=tr-"
        for target in (
            [page + entry.trace_id],
            [stored.url],
            [path],
            [entry.trace_id, f"--backend={page}{{trace_id}}"],
        ):
            report = world.cli_json("verify", *target, "--strict")
            assert (report["problems"], report.get("spans")) == ([], 5), saved.stderr
        assert world.cli("verify", page + "1" * 32).exit_code == 2

    spans = {
        span["name"]: {a["key"]: a["value"] for a in span["attributes"]} for span in stored.json()["trace"]["spans"]
    }
    for name in ("authorize_tool get_card", "execute_tool get_card"):
        assert spans[name]["loopgrid.decision_id"] == {"string_value": entry.decision_id}
    assert spans["invoke_agent support"]["loopgrid.decision_id"] == {"string_value": entry.parent_decision_id}
    assert spans["execute_tool get_card"]["gen_ai.tool.call.arguments"]["string_value"].startswith("hmac-sha256:")
    assert "SECRET" in world.spans("execute_tool")[0].to_json()
    assert b"SECRET" not in stored.content + b"".join(path.read_bytes() for path in world.folder.glob("mlflow.db*"))


async def test_a_trace_in_zipkin_verifies_though_its_names_are_in_lower_case(world):
    def get_Card() -> str:
        return "4111"

    with backends.zipkin(world.folder) as url:
        exporter = ZipkinExporter(endpoint=f"{url}/api/v2/spans", timeout=60)
        world.provider.add_span_processor(BatchSpanProcessor(scrubbed(exporter)))
        script = call("get_Card"), call("refund", order=7, amount=25), "Done."
        await world.agent(world.bridge(), *script, tools=[get_Card, world.refund]).run("Go")
        world.provider.shutdown()
        trace = world.decisions()[0].trace_id
        stored = backends.fetch_when(f"{url}/api/v2/trace/{trace}", lambda found: len(found.json()) == 8)
        (search := world.folder / "search.json").write_bytes(httpx.get(f"{url}/api/v2/traces").content)
        assert "execute_tool get_card" in stored.text

        for target in (f"{url}/zipkin/traces/{trace}", stored.url, search):
            report = world.cli_json("verify", target, "--strict")
            assert (report["problems"], report.get("spans")) == ([], 8)
        with backends.viewer(world, f"--backend={url}/zipkin/traces/{{trace_id}}") as viewer:
            page = backends.fetch_when(f"{viewer}/traces/{trace}").text
        assert ("8 spans agree" in page, f'href="{url}/zipkin/traces/{trace}"' in page) == (True, True)
        world.sql(ALTER_A_VERDICT)
        assert world.cli("verify", f"{url}/zipkin/traces/{trace}").exit_code == 1
