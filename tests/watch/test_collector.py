"""`spanseal watch --otlp` into a real OpenTelemetry Collector."""

import json

import httpx

from support.backends import program, running
from support.postgres import free_port
from support.traces import ALTER_A_VERDICT, support_chat
from support.waiting import until


def is_listening(url):
    try:
        return bool(httpx.get(url))
    except httpx.TransportError:
        return False


async def test_a_collector_takes_each_event_under_its_trace_id_and_the_alarm(world):
    refund, _ = await support_chat(world)
    address, output = f"127.0.0.1:{free_port()}", world.folder / "collector.log"
    settings = {
        "receivers": {"otlp": {"protocols": {"http": {"endpoint": address}}}},
        "exporters": {"debug": {"verbosity": "detailed"}},
        "service": {
            "telemetry": {"metrics": {"level": "none"}},
            "pipelines": {"logs": {"receivers": ["otlp"], "exporters": ["debug"]}},
        },
    }
    (config := world.folder / "collector.yaml").write_text(json.dumps(settings))
    watch = ["watch", "--once", "--state", world.folder / "watch.json", "--otlp", f"http://{address}"]
    with output.open("w") as log, running([program("peers/collector"), f"--config={config}"], stdout=log, stderr=log):
        until(lambda: is_listening(f"http://{address}"))
        assert world.cli(*watch).exit_code == 0
        world.sql(ALTER_A_VERDICT)
        assert world.cli(*watch).exit_code == 1
        until(lambda: "EventName: spanseal.alarm" in output.read_text())

    traced = [body for (body,) in world.sql("SELECT body FROM events") if refund.trace_id in body]
    assert output.read_text().count(f"Trace ID: {refund.trace_id}") == len(traced) > 0
