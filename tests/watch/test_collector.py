"""`spanseal watch --otlp` into a real OpenTelemetry Collector, on the shipped configuration."""

from support import backends
from support.traces import ALTER_A_VERDICT, support_chat
from support.waiting import until


async def test_a_collector_takes_each_event_whole_under_its_trace_id_and_the_alarm(world):
    refund, _ = await support_chat(world)
    with (
        backends.Scripted() as no_jaeger,
        backends.collector(world.folder, f"127.0.0.1:{no_jaeger.server_port}") as collector,
    ):
        watch = ["watch", "--once", "--state", world.folder / "watch.json", "--otlp"]
        wrong = world.cli(*watch, f"{collector.http}/wrong")
        assert (wrong.exit_code, "404 page not found" in wrong.stderr) == (2, True)
        assert world.cli(*watch, collector.http).exit_code == 0
        world.sql(ALTER_A_VERDICT)
        assert world.cli(*watch, collector.http).exit_code == 1
        until(lambda: "EventName: spanseal.alarm" in collector.log.read_text())

    printed = collector.log.read_text()
    traced = [body for (body,) in world.sql("SELECT body FROM events") if refund.trace_id in body]
    assert printed.count(f"Trace ID: {refund.trace_id}") == len(traced) > 0
    for kept in ("Str(The rule no-deleting of support v3 denied it.", "log.record.uid", "spanseal.subject"):
        assert kept in printed
