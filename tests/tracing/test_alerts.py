"""The shipped alert rules and dashboard on a real Prometheus, and the page for whoever gets an alert."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import pytest
import yaml
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

from spanseal import Denied, LedgerUnavailable
from spanseal.testing import call

from support import backends
from support.backends import Scripted, fetch_when, program, run_with, running
from support.faults import locked
from support.meters import Meters
from support.postgres import free_port
from support.traces import approved_refund, support_chat
from support.waiting import until
from support.world import POLICY, ROOT

FOLDER = ROOT / "collector-config"
RULES = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]
ALERTS = {rule["alert"] for rule in RULES if "alert" in rule}
ON_CALL, MONITORING = ((ROOT / "docs" / f"{name}.md").read_text() for name in ("on-call", "monitoring"))


def installed(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


@contextmanager
def prometheus(folder, target):
    """On the shipped file, with another target and a faster pace. Yields a function that asks its API."""
    settings, address = yaml.safe_load((FOLDER / "prometheus.yaml").read_text()), f"127.0.0.1:{free_port()}"
    settings["global"] = dict.fromkeys(settings["global"], "1s")
    settings["scrape_configs"][0]["static_configs"][0]["targets"] = [target.removeprefix("http://")]
    (folder / "prometheus.yml").write_text(json.dumps(settings))
    shutil.copy(FOLDER / "alerts.yaml", folder)

    def ask(path, **parameters):
        return httpx.get(f"http://{address}/api/v1/{path}", params=parameters).raise_for_status().json()["data"]

    # Debian's build would otherwise take the machine's own file and data folder.
    own = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    with running([installed("prometheus"), *own, f"--web.listen-address={address}", "--log.level=error"]):
        fetch_when(f"http://{address}/-/ready")
        yield ask


async def many_denials(world, bridge):
    with bridge.acting_for("user:alice"):
        script = call("refund", order=7, amount=25), [call("delete_order", order=n) for n in range(12)], "Done."
        await world.agent(bridge, *script).run("Go")


def test_promtool_sees_each_alert_fire_and_stay_quiet():
    result = subprocess.run(
        [installed("promtool"), "test", "rules", "alerts.test.yaml"], cwd=FOLDER, capture_output=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    cases = yaml.safe_load((FOLDER / "alerts.test.yaml").read_text())["tests"]
    checks = {(check["alertname"], "exp_alerts" in check) for case in cases for check in case["alert_rule_test"]}
    assert checks == {(name, fires) for name in ALERTS for fires in (True, False)}


async def test_a_bridge_feeds_every_panel_and_rule_through_the_collector(world, monkeypatch):
    with (
        Scripted() as no_jaeger,
        backends.collector(world.folder, f"127.0.0.1:{no_jaeger.server_port}") as collector,
        prometheus(world.folder, collector.metrics) as ask,
    ):
        meters = Meters(monkeypatch, PeriodicExportingMetricReader(OTLPMetricExporter(f"{collector.http}/v1/metrics")))
        await approved_refund(world, resumed_for="user:mallory")
        await support_chat(world, world.bridge(mode="observe", traced=False))
        await many_denials(world, bridge := world.bridge(lock_timeout=0.05, traced=False))
        await world.agent(None, call("get_order", order=1), "Done.").run("Go")
        world.flush()
        with pytest.raises(Denied), bridge.authorize("refund", {"amount": 250}):
            pass
        with locked(world), pytest.raises(LedgerUnavailable), bridge.authorize("get_order"):
            pass
        panels = json.loads((FOLDER / "dashboard.json").read_text())["panels"]
        queries = [target["expr"] for panel in panels for target in panel["targets"]]
        queries = [each.replace("$workspace", "default").replace("$__rate_interval", "1m") for each in queries]
        # Each rule without its threshold, so that it must find series under these very names.
        queries += [re.sub(r"^absent| > \d+$", "", rule["expr"]) for rule in RULES]

        def all_have_values():
            with bridge.authorize("get_order"):
                meters.provider.force_flush()
            for query in queries.copy():
                if any(each["value"][1] != "NaN" for each in ask("query", query=query)["result"]):
                    queries.remove(query)
            return not queries

        with suppress(AssertionError):
            until(all_have_values)
        meters.provider.shutdown()
        assert queries == []

        def firing():
            found = {each["labels"].pop("alertname"): each for each in ask("alerts")["alerts"]}
            return {name: each["labels"] for name, each in found.items() if each["state"] == "firing"}

        expected = {"CannotAuthorize", "UngovernedCalls", "ManyDenials", "ApprovalMisused", "NobodyToAsk"}
        until(lambda: firing().keys() == {f"Spanseal{name}" for name in expected})
        name, *labels = re.search(r"```text\n(.*)", ON_CALL)[1].split()
        assert firing()[name] == dict(label.split("=") for label in labels) | {"severity": "warning"}


async def test_the_page_leads_from_the_alert_to_the_call_its_rule_and_a_halt(any_world):
    world, bridge = any_world, any_world.bridge()
    await many_denials(world, bridge)
    steps = iter(re.findall(r"^ +spanseal (.*)", ON_CALL, re.MULTILINE))

    def step(**ids):
        result = world.cli(*(ids.get(word, word) for word in shlex.split(next(steps))))
        assert result.exit_code == 0, result.output
        return result.stdout

    def refund_for(subject):
        with bridge.acting_for(subject), suppress(Denied), bridge.authorize("refund", {"amount": 1}):
            return "ran"

    denied = re.findall(r"dec_\w+", listed := step())
    assert (len(denied), listed.count("user:alice")) == (12, 12)
    shown, trace_id = step(DECISION=denied[0]), world.decisions()[1].trace_id
    assert [
        word for word in ("user:alice", "no-deleting", "Nothing is ever deleted.", trace_id) if word not in shown
    ] == []
    assert step(DECISION=denied[0]) == POLICY
    assert ("support" in step(), re.findall(" (refund|delete_order) ", step())) == (True, ["refund"])
    halt_id = re.search(r"dec_\w+", step())[0]
    assert (halt_id in step(), refund_for("user:alice"), refund_for("user:bob")) == (True, None, "ran")
    step(HALT=halt_id)
    assert (refund_for("user:alice"), list(steps)) == ("ran", [])


def test_the_page_has_each_alert_and_its_first_steps_run(world):
    world.bridge()
    assert set(re.findall(r"Spanseal\w+", ON_CALL)) == ALERTS
    commands = re.findall(r"`spanseal ((?:log|approvals|status)[^`]*)`", ON_CALL)
    assert [world.cli(*command.split()).exit_code for command in commands] == [0] * 4
    assert world.cli("policy", "check", world.policy(POLICY), locate=False).exit_code == 0


def exported_by(python, world, source):
    """The program's result, and the names of the metrics that it sent."""
    world.policy(POLICY)
    with Scripted() as backend:
        for signal in ("traces", "logs", "metrics"):
            backend.serve(f"/v1/{signal}", "")
        where = {"OTEL_EXPORTER_OTLP_ENDPOINT": backend.url, "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
        result = run_with(python, world, "-c", source, **where)
    assert result.returncode == 0, result.stderr
    sent = [ExportMetricsServiceRequest.FromString(body) for at, _, body in backend.requests if at == "/v1/metrics"]
    scopes = [scope for request in sent for each in request.resource_metrics for scope in each.scope_metrics]
    return result, {metric.name for scope in scopes for metric in scope.metrics}


def test_the_first_example_of_the_monitoring_page_runs(world):
    result, names = exported_by(sys.executable, world, re.search(r"```python\n(.*?)```", MONITORING, re.DOTALL)[1])
    assert re.fullmatch(r"INFO:spanseal:get_order was allowed by look-ups \(dec_\w+\)\.\n", result.stderr)
    assert (result.stdout, "spanseal.calls" in names) == ("True\n", True)


@pytest.mark.parametrize(("views", "arrives"), [("", True), ("views=create_metric_views()", False), (None, True)])
def test_the_frameworks_own_providers_export_the_metrics_unless_its_views_drop_them(world, views, arrives):
    documented = re.search(r"^configure_otel_providers\((.*)\)$", MONITORING, re.MULTILINE)[1]
    source = f"""
from agent_framework.observability import configure_otel_providers, create_metric_views
from opentelemetry import metrics
from opentelemetry.sdk.metrics.view import View
from spanseal import Bridge

with Bridge("policy.yaml") as bridge:
    configure_otel_providers({documented if views is None else views})
    with bridge.authorize("get_order"):
        metrics.get_meter_provider().force_flush()
"""
    _, names = exported_by(program("older-sdk/bin/python"), world, source)
    assert ("spanseal.calls" in names, "spanseal.approvals.waiting" in names) == (arrives, arrives)
