"""A client learns nothing of the gate's machine, and neither crowds out the other clients nor reads their calls."""

import asyncio
import gc
import threading
import tracemalloc

import httpx
import pytest

from spanseal.errors import BadInput
from spanseal.evidence.events import new_id
from spanseal.gate.gate import Gate
from spanseal.protocol import messages, wire
from spanseal.service import app, callers

from support.service import Served
from support.world import POLICY

LARGE = {"tool": {"name": "refund"}, "arguments": {"order": 7, "amount": 250}}


def test_errors_name_no_path_of_the_gate_and_its_log_does(world, caplog):
    identity = (
        f"subject_identity: {{issuer: 'https://a.example', audience: agents, jwks: '{world.folder}/gone.json'}}\n"
    )
    (world.folder / "gone.json").write_text("{}")
    served = Served(world, identity + POLICY)
    credential = served.credential()
    replies = [
        served.post(credential, "get-decision", decision_id=new_id("dec")),
        served.post(credential, "identify", token={"token": "e30.e30.AA"}),
    ]
    world.location.path.rename(world.folder / "moved.db")
    replies += [served.post(each, "authorize", id="1", **LARGE) for each in (credential, "stranger")]
    assert [reply.status_code for reply in replies] == [400, 422, 503, 503]
    assert [reply.text for reply in replies if str(world.folder) in reply.text] == []
    assert ("gone.json" in caplog.text, str(world.location.path) in caplog.text) == (True, True)


def test_the_health_that_a_client_gets_names_no_cause(served, monkeypatch, caplog):
    async def failing(*_):
        return messages.Health(False, ("/srv/ledger.db is locked.",), ("/srv/policy.yaml:3: a typo",), 0)

    monkeypatch.setattr("spanseal.gate.gate.check_health", failing)
    health = served.bridge().health(60)
    assert (health.ok, len(health.problems), len(health.warnings), "/srv" in str(health)) == (False, 1, 1, False)
    assert "/srv/policy.yaml" in caplog.text


async def test_strangers_who_ask_for_health_at_once_share_one_write(served, monkeypatch):
    checks, asked, answer = [], [], app._Probe.answer

    async def counted(self, request):
        asked.append(request)
        return await answer(self, request)

    async def slow(*_):
        checks.append(1)
        while len(asked) < 5:
            await asyncio.sleep(0)
        return messages.Health(True, (), (), 0)

    monkeypatch.setattr(app._Probe, "answer", counted)
    monkeypatch.setattr(app, "check_health", slow)
    transport = httpx.ASGITransport(app.create_app(served.embedded, callers.Callers(served.embedded)))
    async with httpx.AsyncClient(transport=transport, base_url="http://gate") as client:
        replies = await asyncio.gather(*(client.get("/healthz") for _ in range(5)))
    assert ({reply.status_code for reply in replies}, checks) == ({200}, [1])


async def test_jobs_that_are_refused_make_no_other_run_again_unless_they_wrote(any_world):
    writer, runs, has_begun, may_go = Served(any_world).embedded.writer, [], threading.Event(), threading.Event()

    def refused(tx, writes=False):
        if writes:
            tx.database.run("INSERT INTO idempotency VALUES (?, ?)", "key", "dec_1")
        raise BadInput("No.")

    held = writer.submit(lambda _: has_begun.set() or may_go.wait(60), sync=False)
    await asyncio.to_thread(has_begun.wait, 60)
    jobs = [runs.append, *[refused] * 20, lambda tx: refused(tx, writes=True)]
    waiters = [writer.submit(job, sync=False) for job in jobs]
    may_go.set()
    _, _, *errors = await asyncio.gather(held, *waiters, return_exceptions=True)
    assert (len(runs), {type(error) for error in errors}) == (2, {BadInput})
    assert any_world.sql("SELECT count(*) FROM idempotency") == [(0,)]


async def test_one_client_takes_only_a_part_of_the_writers_queue(served, monkeypatch):
    monkeypatch.setattr(callers, "MAX_QUEUED_RECORDS", 10)
    client = await callers.Callers(served.embedded).find(served.credential())
    writer, has_begun, may_go = served.embedded.writer, threading.Event(), threading.Event()
    writer.post(lambda _: has_begun.set() or may_go.wait(60))
    await asyncio.to_thread(has_begun.wait, 60)
    batches = ([{"type": "RunBegan", "decision_id": new_id("dec")} for _ in range(10)] for _ in range(5))
    taking = asyncio.gather(*map(client.take, batches))
    await asyncio.sleep(0)
    queued = writer.queued
    may_go.set()
    await taking
    await client.answer(messages.Flush())
    assert (queued < 20, len(served.world.decisions("run"))) == (True, 50)


def test_the_gate_keeps_no_schema_and_takes_no_endless_list(served):
    credential = served.credential()

    def propose(number, **more):
        tool = {"name": f"tool{number}", "schema": {"description": "x" * 500_000}}
        return served.post(credential, "authorize", id=str(number), tool=tool, arguments={}, **more).status_code

    assert propose(0, run={"conversations": list(map(str, range(101)))}) == 400
    assert propose(0) == 200
    tracemalloc.start()
    try:
        assert {propose(number) for number in range(1, 25)} == {200}
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 8_000_000  # They add up to 12 MB.
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("subjects", "status"), [("user:bob", 200), ("*", 200), ("user:alice", 403)])
def test_an_embedded_gates_call_is_open_only_to_clients_that_may_name_its_subject(served, subjects, status):
    embedded = served.world.bridge()
    with embedded.acting_for("user:bob"), pytest.raises(Exception, match="waits for a person") as pending:
        embedded.authorize("refund", LARGE["arguments"], on_ask="defer").__enter__()
    credential, asked = served.credential("bot", "--subjects", subjects), pending.value.decision_id
    assert served.post(credential, "get-approval", decision_id=asked, with_arguments=True).status_code == status
    served.post(credential, "find-asked", decision_id=asked, withdraw=True)
    assert served.world.statuses() == ["rejected" if status == 200 else "pending"]


def test_time_and_notes_that_are_sent_again_count_once(any_world):
    served = Served(any_world, POLICY + "limits: [{id: patience, per: run, measure: seconds, max: 300}]\n")
    credential, run = served.credential(), {"id": "r"}
    asked = served.post(credential, "authorize", id="1", run=run, **LARGE).json()["answer"]["decision_id"]
    note = {"type": "Note", "id": "n", "decision_id": asked, "refusal": {"code": "ask_failed", "reason": "Zorkmid."}}
    time = {"type": "TimePassed", "id": "t", "run": run, "seconds": 200}

    def effect(*records):
        reply = served.post(credential, "authorize", records, id=new_id("req"), run=run, **LARGE)
        return reply.json()["answer"]["effect"]

    assert [effect(note, time), effect(note, time), effect(time | {"id": "later"})] == ["ask", "ask", "refuse"]
    assert any_world.sql("SELECT count(*) FROM events WHERE body LIKE '%Zorkmid%'") == [(1,)]


def test_a_check_before_resuming_that_is_sent_again_is_recorded_once(served):
    credential = served.credential()
    asked = served.post(credential, "authorize", id="1", **LARGE).json()["answer"]["decision_id"]
    check = wire.parse(wire.dump(messages.CheckResuming(decision_id=asked)))
    assert [served.post(credential, "check-resuming", **check).json()["error"] for _ in range(2)] == ["NotYet"] * 2
    assert served.world.sql("SELECT count(*) FROM events WHERE body LIKE '%incident%'") == [(1,)]


def test_records_are_written_before_a_question_about_paths_acknowledges_them(world, monkeypatch):
    served = Served(world, "rules: [{id: in, when: \"path_inside(args.path, '/srv')\", effect: allow}]")
    credential, asked, ask = served.credential(), [], Gate.ask
    monkeypatch.setattr(Gate, "ask", lambda self, request: asked.append(type(request)) or ask(self, request))
    call = {"id": "1", "tool": {"name": "read"}, "arguments": {"path": "a"}, "resolves_paths": True}
    reply = served.post(credential, "authorize", [{"type": "RunBegan", "decision_id": new_id("dec")}], **call)
    assert (reply.json()["answer"]["effect"], asked, len(world.decisions("run"))) == ("resolve", [messages.Flush], 1)
