"""`spanseal watch`, as a command."""

import json
import re
import shlex
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse

from spanseal.audit.verifying import follower
from spanseal.testing import call
from spanseal.watch import otlp

from support.backends import Scripted, running
from support.traces import ALTER_A_VERDICT, approved_refund, back_up, support_chat
from support.waiting import until
from support.world import ROOT


def once(world, *flags):
    """The exit status, the lines of JSON, and what the operator was told."""
    result = world.cli("watch", "--once", "--json", "--state", world.folder / "watch.json", *flags)
    return result.exit_code, [json.loads(line) for line in result.stdout.splitlines()], result.stderr


def stored_ids(world):
    return [json.loads(body)["event_id"] for (body,) in world.sql("SELECT body FROM events ORDER BY seq")]


def watching(world, *flags):
    command = [sys.executable, "-m", "spanseal", "watch", "--json", "--state", world.folder / "watch.json", *flags]
    return running(command, env=world.environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def log_records(backend):
    requests = [ExportLogsServiceRequest.FromString(body) for _, _, body in backend.requests]
    return [record for request in requests for record in request.resource_logs[0].scope_logs[0].log_records]


def about(record):
    return {pair.key: pair.value.string_value or pair.value.int_value for pair in record.attributes}


async def test_each_event_is_printed_once_with_its_decision_so_far(any_world):
    refund = await approved_refund(any_world)
    status, first, _ = once(any_world)
    await support_chat(any_world)
    _, second, _ = once(any_world)

    assert (status, once(any_world)[:2]) == (0, (0, []))
    assert [line["event_id"] for line in first + second] == stored_ids(any_world)
    own = [line for line in first if line["decision_id"] == refund.decision_id]
    assert [(line["decision"]["status"], line["decision"]["reviewer"]) for line in own] == [
        *[("pending", None)] * 2,
        *[(status, "user:dana") for status in ("pending", "started", "executed")],
    ]
    assert own[0]["trace_id"] == refund.trace_id != own[-1]["trace_id"]


async def test_a_decision_goes_on_across_restarts_batches_and_a_rotation(world, monkeypatch):
    monkeypatch.setattr(follower, "BATCH_EVENTS", 3)
    monkeypatch.setattr(follower, "MAX_REMEMBERED_DECISIONS", 1)
    await world.agent(world.bridge(), call("refund", order=1, amount=500)).run("Go")
    _, first, _ = once(world)
    assert world.cli("keys", "rotate").exit_code == 0
    world.cli("approvals", "approve", world.decisions()[0].decision_id, "--reviewer", "user:dana")
    await support_chat(world)

    status, second, _ = once(world)

    assert (status, [line["event_id"] for line in first + second]) == (0, stored_ids(world))


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (ALTER_A_VERDICT, "was altered"),
        ("DELETE FROM events WHERE seq = 6", "Event 6 is missing"),
        ("UPDATE events SET decision = 0 WHERE seq = 6", "moved out of its decision"),
        ("UPDATE decisions SET status = 'denied' WHERE status = 'executed'", "disagrees with its signed events"),
        ("DELETE FROM traces WHERE decision = (SELECT min(decision) FROM traces)", "index of traces"),
    ],
)
async def test_an_edit_behind_its_place_is_found_by_reading_everything_again(world, edit, words, archived_first):
    await support_chat(world)
    await support_chat(world)
    if archived_first(world) and "seq = 6" in edit:
        words = "is missing"
    assert once(world)[0] == 0
    world.sql(edit)

    status, (alarm,), told = once(world)

    assert (status, alarm["type"], alarm["result"]) == (1, "alarm", "failed")
    assert (words in " ".join(alarm["problems"]), words in told) == (True, True)
    assert once(world)[1][0]["alarm_id"] == alarm["alarm_id"]
    assert once(world, "--reread", "never")[:2] == (0, [])


@pytest.mark.parametrize("name", ["user:\u2028\u202e\x1b🙂", "user:\x7f\n"])
async def test_a_line_is_printable_ascii_whatever_a_name_holds(world, name):
    bridge = world.bridge()
    with bridge.acting_for(name):
        await world.agent(bridge, "Done.").run("Go")
    lines = world.cli("watch", "--once", "--json").stdout.splitlines()
    assert all(line.isascii() and line.isprintable() for line in lines)
    assert json.loads(lines[-1])["decision"]["subject"] == name


async def test_an_altered_event_is_never_passed_on(any_world):
    await support_chat(any_world)
    any_world.sql(ALTER_A_VERDICT)
    status, lines, _ = once(any_world, "--reread", "never")
    assert (status, [line["type"] for line in lines]) == (1, ["alarm"])


@pytest.mark.parametrize(("refills", "words"), [(0, "cut short"), (2, "rewritten")])
async def test_a_restored_backup_is_found_although_it_verifies(world, refills, words):
    await support_chat(world)
    restore = back_up(world)
    await support_chat(world)
    once(world)
    restore()
    for _ in range(refills):
        await support_chat(world)
    world.assert_verifies()

    status, (alarm,), _ = once(world)

    assert (status, words in alarm["problems"][0]) == (1, True)


async def test_another_ledger_in_its_place_is_an_alarm(make_world):
    first, second = make_world(), make_world()
    for world in (first, second):
        await support_chat(world)
    once(first)
    status, _, told = once(second, "--state", first.folder / "watch.json")
    assert (status, "the one that was followed is" in told) == (1, True)


@pytest.mark.parametrize("flags", [(), ("--tsa", "http://127.0.0.1:{port}")], ids=["alone", "with a time stamp"])
@pytest.mark.parametrize("left", [None, "", "no database" * 100], ids=["deleted", "emptied", "overwritten"])
async def test_a_ledger_that_went_between_two_starts_is_an_alarm(world, left, flags):
    await support_chat(world)
    once(world)
    world.close()
    world.bridges.clear()
    for path in world.folder.glob("evidence.db*"):
        path.unlink()
    if left is not None:
        world.location.path.write_text(left)

    with Scripted() as server:
        status, lines, _ = once(world, *(flag.format(port=server.server_port) for flag in flags))

    assert (status, [(line["type"], line["result"]) for line in lines]) == (2, [("alarm", "could not check")])
    (world.folder / "watch.json").unlink()
    assert once(world)[:2] == (2, [])  # With no place, it is a mistake in the command.


async def test_a_second_outage_is_no_repeat_of_the_first(world):
    ids, away = set(), world.folder / "away"
    for _ in range(2):
        await support_chat(world)
        world.close()
        world.bridges.clear()
        once(world)
        world.location.path.rename(away)
        ids |= {once(world)[1][0]["alarm_id"] for _ in range(2)}
        away.rename(world.location.path)
    assert len(ids) == 2


async def test_a_signer_must_be_trusted(world):
    await support_chat(world)
    assert once(world, "--key-id", "ed25519:0")[0] == 1
    world.close()
    for path in world.keys.iterdir():
        path.unlink()
    assert (once(world)[:2], once(world, "--any-signer")[0]) == ((2, []), 0)
    status, (alarm,), _ = once(world)  # Now that it has a place.
    assert (status, f"{world.keys} holds no public key" in alarm["problems"][0]) == (2, True)


async def test_it_outlasts_a_keys_folder_that_is_being_replaced(world):
    await support_chat(world, bridge := world.bridge())
    with watching(world) as process:
        seen = [process.stdout.readline() for _ in stored_ids(world)]
        world.keys.rename(world.folder / "away")
        for _ in range(2):
            await support_chat(world, bridge)
            seen += [process.stdout.readline() for _ in stored_ids(world)[len(seen) :]]
            world.keys.mkdir(exist_ok=True)
            (world.keys / "half.pem").write_text("-----BEGIN")
    assert [json.loads(line)["event_id"] for line in seen] == stored_ids(world)


@pytest.mark.parametrize("text", ["", "{}", "id: support\n", '{"format": 1, "place": {"size": 3}, "sinks": {}}'])
async def test_a_file_that_is_not_its_state_is_left_alone(world, text):
    await support_chat(world)
    (path := world.folder / "watch.json").write_text(text)
    status, lines, told = once(world)
    assert (status, lines, "is not a state file" in told, path.read_text()) == (2, [], True, text)


async def test_events_become_log_records_under_their_trace_ids(world, monkeypatch):
    _, denied = await support_chat(world)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer%20abc")
    with Scripted() as backend:
        backend.serve("/base/v1/logs", "")
        assert once(world, "--otlp", f"{backend.url}/base/")[0] == 0

    records = log_records(backend)
    assert backend.requests[0][1]["Authorization"] == "Bearer abc"
    assert [about(record)["log.record.uid"] for record in records] == stored_ids(world)
    (warning,) = (record for record in records if record.severity_text == "WARN")
    span = world.spans("authorize_tool delete")[0]
    assert (warning.trace_id.hex(), int.from_bytes(warning.span_id)) == (denied.trace_id, span.context.span_id)
    assert span.start_time <= warning.time_unix_nano + 1000 <= span.end_time
    assert warning.event_name == "spanseal.policy_evaluated"
    assert warning.body.string_value.startswith("The rule no-deleting of support v3 denied it.")
    assert about(warning).items() >= {("spanseal.rule_id", "no-deleting"), ("gen_ai.tool.name", "delete_order")}


async def test_a_sink_that_was_down_gets_its_events_and_its_alarm_later(world):
    await support_chat(world)
    with Scripted() as backend:
        status, lines, told = once(world, "--otlp", backend.url)
        assert (status, len(lines), "answered HTTP 404" in told) == (2, len(stored_ids(world)), True)
        world.sql(ALTER_A_VERDICT)
        assert once(world, "--otlp", backend.url)[0] == 1
        world.sql("UPDATE events SET body = replace(body, 'other-refund', 'small-refund')")
        backend.requests.clear()
        backend.serve("/v1/logs", "")

        assert once(world, "--otlp", backend.url)[:2] == (0, [])

    alarm, *events = log_records(backend)
    assert (alarm.event_name, alarm.severity_text) == ("spanseal.alarm", "ERROR")
    assert [about(record)["log.record.uid"] for record in events] == stored_ids(world)


class Receiver(Scripted):
    """Answers each request with what `answer` makes of its records' seqs, and keeps those that it took."""

    def __init__(self, answer):
        super().__init__()
        self.pages, self._answer, self.taken = self, answer, []

    def get(self, *_):
        request = ExportLogsServiceRequest.FromString(self.requests[-1][2])
        seqs = [about(record)["spanseal.seq"] for record in request.resource_logs[0].scope_logs[0].log_records]
        self.taken += [] if (refusal := self._answer(seqs)) else seqs
        return refusal or (200, {}, "")


def refusal(status, reason="", **headers):
    body = Status(message=reason).SerializeToString().decode()
    return status, {"Content-Type": "application/x-protobuf"} | headers, body


@pytest.mark.parametrize("code", [400, 500])
async def test_records_that_are_refused_are_not_sent_again_and_the_rest_follow(world, monkeypatch, code):
    monkeypatch.setattr(otlp, "RECORDS_PER_REQUEST", 3)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer%20hunter2")
    await support_chat(world)
    with Receiver(lambda seqs: 4 in seqs and refusal(code, "too old for hunter2\x1b[2J")) as receiver:
        status, _, told = once(world, "--otlp", receiver.url)
        assert (status, once(world, "--otlp", receiver.url)[0]) == (2, 0)

    assert receiver.taken == [1, 2, 3, *range(7, len(stored_ids(world)) + 1)]
    assert len(log_records(receiver)) == len(stored_ids(world))
    assert [words in told for words in ("too old", "events 4 to 6", "hunter2", "\x1b")] == [True, True, False, False]


async def test_a_request_that_is_too_large_is_split(world):
    await support_chat(world)
    with Receiver(lambda seqs: len(seqs) > 2 and refusal(413)) as receiver:
        assert once(world, "--otlp", receiver.url)[0] == 0
    assert receiver.taken == list(range(1, len(stored_ids(world)) + 1))


async def test_a_retry_repeats_only_the_request_that_failed(world, monkeypatch):
    monkeypatch.setattr(otlp, "RECORDS_PER_REQUEST", 3)
    await support_chat(world)
    answers = iter([None, refusal(503)])
    with Receiver(lambda _: next(answers, None)) as receiver:
        assert once(world, "--otlp", receiver.url)[0] == 0
    assert receiver.taken == list(range(1, len(stored_ids(world)) + 1))


@pytest.mark.parametrize("as_date", [False, True])
async def test_a_receiver_is_left_alone_for_as_long_as_it_asks(world, skip_ahead, as_date):
    await support_chat(world)
    when = format_datetime(datetime.now(UTC) + timedelta(minutes=10), usegmt=True) if as_date else "600"
    answers = iter([refusal(429, "over quota", **{"Retry-After": when})])
    with Receiver(lambda _: next(answers, None)) as receiver:
        (first, _, told), (second, _, _) = (once(world, "--otlp", receiver.url) for _ in range(2))
        assert (first, second, "over quota" in told, len(receiver.requests)) == (2, 2, True, 1)
        skip_ahead(minutes=11)
        assert (once(world, "--otlp", receiver.url)[0], len(receiver.taken)) == (0, len(stored_ids(world)))


async def test_a_partial_success_is_told_with_its_reason(world):
    await support_chat(world)
    partly = ExportLogsServiceResponse(partial_success={"rejected_log_records": 2, "error_message": "too long"})
    with Receiver(lambda _: (200, {}, partly.SerializeToString().decode())) as receiver:
        status, _, told = once(world, "--otlp", receiver.url)
    assert (status, "rejected 2 of" in told, "too long" in told, len(receiver.requests)) == (2, True, True, 1)


async def test_a_sink_that_archives_overtook_waits_for_their_files(any_world, make_world):
    world, seen = any_world, []
    world.bridge()
    seen += once(world)[1]
    for name in ("1.zip", "2.zip"):
        await support_chat(world)
        assert world.cli("keys", "rotate").exit_code == 0
        assert world.cli("archive", "--before", "0s", "-o", name).exit_code == 0
    await support_chat(world)

    status, lines, told = once(world)
    assert (status, lines, "--archive FILE" in told) == (2, [], True)
    assert once(world, "--archive", "2.zip")[:2] == (2, [])
    status, lines, _ = once(world, "--archive", "2.zip", "--archive", "1.zip")

    every = list(range(1, world.cli_json("status")["events"] + 1))
    assert (status, [line["seq"] for line in seen + lines]) == (0, every)
    for name, flags in (("ledger", ()), ("both", ("--archive", "2.zip"))):  # A new sink begins with what is at hand.
        status, lines, _ = once(world, "--state", f"{name}.json", *flags)
        archives = [line for line in lines if line["decision"]["kind"] == "archive"]
        assert (status, lines[-1]["seq"], len(archives)) == (0, every[-1], 1 + bool(flags))
    await support_chat(other := make_world())
    for wrong in ("1.zip", "missing.zip", other.policy("default: allow")):
        assert once(other, "--any-signer", "--archive", wrong)[:2] == (2, [])


async def test_a_kill_skips_nothing_and_a_stop_repeats_nothing(world):
    bridge = world.bridge()
    await world.agent(bridge, [call("get_order", order=n) for n in range(300)], "Done.").run("Go")
    ids = stored_ids(world)
    with watching(world) as process:  # It is killed with its pipe full.
        seen = [json.loads(process.stdout.readline())["event_id"] for _ in range(1010)]
        until(lambda: '"size": 1000' in (world.folder / "watch.json").read_text().partition('"sinks"')[2])
    with watching(world) as process:
        again = [json.loads(process.stdout.readline())["event_id"] for _ in ids[1000:]]
        assert "Another `spanseal watch`" in once(world)[2]
        await support_chat(world, bridge)
        new = [json.loads(process.stdout.readline())["event_id"] for _ in stored_ids(world)[len(ids) :]]
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0

    assert (seen, again, ids + new) == (ids[:1010], ids[1000:], stored_ids(world))
    assert once(world)[:2] == (0, [])


async def test_it_ends_when_its_reader_does(world):
    await support_chat(world)
    with watching(world) as process:
        process.stdout.close()
        assert (process.wait(), "closed the pipe" in process.stderr.read()) == (2, True)
    assert len(once(world)[1]) == len(stored_ids(world))


def test_the_first_example_of_its_page_runs(world):
    example = re.search(r"```sh\n(.*?)```", (ROOT / "docs" / "watch.md").read_text(), re.DOTALL)[1]
    results = [world.cli(*shlex.split(line, comments=True)[1:]) for line in example.splitlines()]
    assert [result.exit_code for result in results] == [0, 0]
    assert len(results[1].stdout.splitlines()) == len(stored_ids(world))
