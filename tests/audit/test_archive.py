import json
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime

import psycopg
import pytest

from spanseal import Denied
from spanseal.audit.periods import archiving
from spanseal.audit.periods import writing as extracting
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.trust import Trust
from spanseal.errors import BadInput
from spanseal.evidence.extracts import DISCLOSURES, EVENTS
from spanseal.testing import call

from support import outsiders
from support.books import FEBRUARY, RETAINING, lines_of
from support.core import stand_in
from support.manual import blocks
from support.pages import browse, words
from support.paused import Paused
from support.plain import denial
from support.postgres import PASSWORD
from support.world import ALLOW_ALL, ROOT

__all__ = ["stand_in"]  # A fixture.

MARCH = "2030-03-01"


def archive(books, before=MARCH):
    result = books.world.cli("archive", "--before", before, "-o", path := books.file())
    assert result.exit_code == 0, result.output
    books.world.assert_verifies()
    return path


def calls(world):
    return [entry.decision_id for entry in world.decisions()]


def reported(books, path):
    return [json.loads(line) for line in books.audit("report", path, "--json").stdout.splitlines()]


def test_old_events_move_to_a_file_that_verifies_and_joins_the_rest(any_books):
    books, world = any_books.open(), any_books.world
    ids = books.months()
    first = archive(books, "2030-02-01")
    assert calls(world) == ids[2] + ids[3]
    second = archive(books)
    assert calls(world) == ids[3]
    assert [row["decision_id"] for path in (first, second) for row in reported(books, path)] == ids[1] + ids[2]
    later = books.call()
    assert f"moved to {second.name} and the archives before it" in world.cli("verify", "--strict").output
    joined = books.audit("verify", first, second, books.extract("--since", MARCH), "--json")
    assert (joined.exit_code, json.loads(joined.stdout)["first"]) == (0, 1)
    assert len(world.decisions("archive")) == 2
    world.assert_bundle_verifies(world.export(later))


def test_a_period_that_ends_where_the_archive_does_is_whole_together_with_the_next_extract(books):
    books.open().months()
    february, rest = books.extract("--from", archive(books), *FEBRUARY), books.extract("--since", MARCH)
    alone = books.audit("verify", february, "--strict")
    assert (alone.exit_code, "its end may be missing" in alone.output) == (1, True)
    together = books.audit("verify", february, rest, "--strict")
    assert (together.exit_code, "reach past the period's end" in together.output) == (0, True), together.output


async def test_an_archived_id_is_answered_with_the_archives_name(books):
    world = books.open().world
    await world.agent(books.bridge, call("get_order", order=1), "Done.").run("Hello.")
    (entry,) = world.decisions()
    ids = books.months()
    names = {entry.decision_id: archive(books, "2030-02-01").name, ids[2][0]: archive(books).name}
    for decision_id, name in names.items():
        for command in (["show"], ["verify"], ["export", "-o", "out.zip"], ["approvals", "show"]):
            result = world.cli(*command, decision_id)
            assert (result.exit_code, f"moved to the archive {name}" in result.output) == (2, True), result.output
        assert name in words(browse(world).get(f"/decisions/{decision_id}"))
        with pytest.raises(BadInput, match=name):
            books.bridge.record_outcome(decision_id, {"status": "paid"}, observer="bank")
    assert "were moved to" in world.cli("verify", entry.trace_id).output
    assert "may be in an archive" in world.cli("log").output
    assert "has no decision" in world.cli("show", "dec_unknown").output


def test_every_old_checkpoint_still_verifies(any_books):
    books, options = any_books.open(), []
    for _ in range(3):
        books.call()
        options += ["--checkpoint", books.file(".txt")]
        assert books.world.cli("checkpoint", "-o", options[-1]).exit_code == 0
    books.months()
    archive(books)
    assert books.world.cli("verify", *options).output.count("extends the checkpoint") == 3
    books.world.sql("UPDATE archived_leaves SET chain_hash = ?, subtrees = ?", bytes(32), bytes(320))
    assert books.world.cli("verify", *options).exit_code == 1


def test_witnesses_go_on_from_a_head_that_was_archived(world):
    with outsiders.witnesses("ash") as witnesses:
        policy, bridge = outsiders.enrolled(world, witnesses), world.bridge()
        for name in ("first.zip", "second.zip"):
            assert denial(bridge, "get_order") is None
            assert world.cli("checkpoint", "--witnesses", policy).exit_code == 0
            assert world.cli("archive", "--before", "0s", "-o", name).exit_code == 0
        assert world.cli("checkpoint", "--witnesses", policy).exit_code == 0
        assert world.cli("verify", "--strict", "--witnesses", policy).exit_code == 0
    assert calls(world) == []
    assert world.cli("verify", "first.zip", "second.zip", "--witnesses", policy).exit_code == 0


@pytest.mark.parametrize(
    "edits",
    [
        ["DELETE FROM archives"],
        ["UPDATE archives SET last_seq = last_seq + 1"],
        ["UPDATE archives SET decision_id = (SELECT decision_id FROM decisions WHERE kind = 'policy')"],
        ["DELETE FROM events WHERE decision = {kept}", "DELETE FROM decisions WHERE seq = {kept}"],
        ["DELETE FROM events WHERE seq = {kept} + 1"],
        ["DELETE FROM decisions WHERE seq = {kept}"],
        ["UPDATE archives SET kept = x''", "DELETE FROM events WHERE seq <= (SELECT last_seq FROM archives)"],
        ["UPDATE events SET body = replace(body, 'support', 'someone') WHERE seq = {kept}"],
        [
            "INSERT INTO archived SELECT decision_id, 1 FROM decisions WHERE seq = {recent}",
            "INSERT INTO archived_leaves SELECT seq, chain_hash, subtrees FROM events WHERE decision = {recent}",
            "DELETE FROM events WHERE decision = {recent}",
            "DELETE FROM decisions WHERE seq = {recent}",
        ],
    ],
)
def test_a_removal_that_nobody_signed_fails(books, edits):
    books.open().declare("human_approval_required")
    books.months()
    archive(books)
    kept, *_, recent = books.world.decisions()
    for edit in edits:
        books.world.sql(edit.format(kept=kept.seq, recent=recent.seq))
    result = books.world.cli_json("verify")
    assert (result["result"], bool(result["problems"])) == ("failed", True)
    books.on("2030-04-01")
    assert (
        books.world.cli("archive", "--before", "2030-04-01", "-o", "next.zip").exit_code != 0
    )  # Nor is it signed now.
    assert books.world.cli("verify").exit_code == 1


async def test_a_call_that_waits_stays_and_runs_once_even_after_it_is_archived_too(books, run):
    world = books.world
    books.on("2030-01-01")
    await (paused := Paused(world, run)).start()
    books.on("2030-01-01T00:05")
    archive(books, "2030-01-01T00:04")
    assert (calls(world), world.statuses("run")) == ([paused.id], ["completed"])
    assert world.cli("verify", world.decisions()[0].trace_id).exit_code == 0
    assert browse(world).get(f"/decisions/{paused.id}").status_code == 200
    await paused.approve()
    await paused.resume()
    world.assert_bundles_verify()
    books.on("2030-01-01T00:10")
    (row,) = reported(books, last := archive(books, "2030-01-01T00:09"))
    assert (row["reviewers"], row["status"], calls(world)) == (["user:dana"], "executed", [])
    with pytest.raises(Denied, match=last.name):
        await paused.resume()
    assert len(world.ran) == 1
    world.assert_verifies()


def test_unfinished_decisions_stay(books):
    world = books.open().world
    unused, half_used = books.declare(), books.declare(max_tool_calls=2)
    assert books.use(half_used)
    with suppress(KeyboardInterrupt), books.bridge.authorize("get_order"):
        raise KeyboardInterrupt
    with books.bridge.run("support"):
        assert denial(books.bridge, "get_order") is None
        with books.bridge.authorize("get_order"):
            before = calls(world)
            books.on(MARCH)
            archive(books)
    assert calls(world) == before
    assert [books.use(decision_id) for decision_id in (unused, half_used, half_used)] == [True, True, False]
    books.bridge.record_outcome(before[2], {"status": "not paid"}, observer="bank")
    world.assert_bundles_verify()
    books.on("2030-04-01")
    archive(books, "2030-04-01")
    assert calls(world) == []


def test_halts_policies_keys_limits_and_facts_stay_in_force(any_books):
    policy = ALLOW_ALL + (
        "facts: [{id: orders, tools: [get_order], key: result.id, value: result.id, expires: 400d}]\n"
        "rules: [{id: unknown, tools: [refund], when: '!(args.order in facts.orders)', effect: deny}]\n"
        "limits: [{id: cap, tools: [refund], per: workspace, max: 2}]\n"
    )
    books, world = any_books.open(policy), any_books.world

    def told(tool, *result, **arguments):
        with (bridge := world.bridge(policy)).acting_for("user:alice"), bridge.run(conversation="ticket-7"):
            return denial(bridge, tool, *result, **arguments)

    assert (told("get_order", {"id": 7}), told("refund", order=7)) == (None, None)
    halt = world.cli_json("halt", "--tool", "send_*", "--reason", "Mail is paused")["decision_id"]
    assert world.cli("keys", "rotate").exit_code == 0
    books.on(MARCH)
    archive(books)
    assert [entry.tool for entry in world.decisions()] == ["get_order"]
    assert "Mail is paused" in told("send_email")
    assert (told("refund", order=7), "cap" in told("refund", order=7)) == (None, True)
    assert world.cli("policy", "show", "--at", "2030-01-15").stdout.strip() == policy.strip()
    assert world.cli("halt", "--lift", halt).exit_code == 0
    assert told("send_email") is None
    assert world.cli("status").exit_code == 0
    world.assert_bundles_verify()


def test_a_verifier_still_knows_of_a_halt_whose_events_were_archived(books):
    world = books.open(ALLOW_ALL).world
    assert world.cli("halt", "--reason", "Stop").exit_code == 0
    for date in ("2030-02-01", MARCH):
        books.on(date)
        archive(books, date)
    world.sql("DELETE FROM halts")
    assert denial(world.bridge(ALLOW_ALL), "refund") is None
    assert "while the halt" in world.cli("verify").output


async def test_an_accepted_pin_stays(books):
    world = books.open(ALLOW_ALL + "pins: all").world

    async def look_up():
        await world.agent(books.bridge, call("get_order", order=1), "Done.").run("Hello.")

    await look_up()
    assert world.cli("pins", "accept", "(local)", "--reviewer", "user:dana", "--yes").exit_code == 0
    books.on(MARCH)
    archive(books)
    await look_up()
    assert (world.statuses(), len(world.ran)) == (["executed"], 1)


def test_what_core_has_not_yet_taken_stays_until_it_has(books, stand_in):
    world = books.open(client=stand_in.client(timeout=30)).world
    fault = stand_in.fail(500, "tool_executed")
    undelivered = books.call()
    books.on("2030-02-01")
    archive(books, "2030-02-01")
    assert calls(world) == [undelivered]
    fault.end()
    assert world.cli("sync", "--core", stand_in.url, env=stand_in.environment).exit_code == 0
    [(core_id,)] = world.sql("SELECT coalesce(max(core_id), ?) FROM core_ids WHERE decision_id = ?", *[undelivered] * 2)
    assert stand_in.types(core_id) == world.types(undelivered)
    books.on(MARCH)
    archive(books)
    assert (calls(world), "moved to the archive" in world.cli("show", core_id).output) == ([], True)


def test_a_retained_value_stays_until_its_time_is_up_and_can_be_disclosed_from_the_archive(any_books):
    books = any_books.open(RETAINING)
    ids = books.months()
    path = archive(books)
    assert calls(books.world) == [ids[1][0], ids[2][0], *ids[3]]
    extract = books.extract("--from", path, *FEBRUARY, "--disclose")
    assert [row["args"] for row in reported(books, extract)] == [{"order": 2, "amount": 21}, None]
    assert books.world.cli("erase", "--decision", ids[2][0]).exit_code == 0
    assert lines_of(books.extract("--from", path, *FEBRUARY, "--disclose"), DISCLOSURES) == []
    books.on("2031-06-01")
    archive(books, "2031-06-01")
    assert calls(books.world) == []
    assert path.name in books.world.cli("show", ids[1][0]).output


def test_an_archived_idempotency_key_never_pays_again(any_books):
    books = any_books.open()
    paid = books.declare(idempotency_key="order-7")
    assert books.use(paid)
    assert books.declare(idempotency_key="order-7") == paid  # The worker now has it in memory.
    books.on(MARCH)
    path = archive(books)
    for bridge in (books.bridge, books.world.bridge()):
        books.bridge = bridge
        with pytest.raises(BadInput, match=f"already used, by {paid}, which is in the archive {path.name}"):
            books.declare(idempotency_key="order-7")
        with pytest.raises(BadInput, match=path.name):
            books.use(paid)
    assert calls(books.world) == []
    books.world.assert_verifies()


@pytest.mark.parametrize("step", ["plan", "remove"])
def test_a_decision_that_goes_on_while_it_is_being_archived_stays_whole(books, monkeypatch, step):
    ids, real = books.open().months(), getattr(archiving, step)

    def late(*arguments):
        books.bridge.record_outcome(ids[1][0], {"status": "paid"}, observer="bank")
        return real(*arguments)

    monkeypatch.setattr(archiving, step, late)
    archive(books)
    assert calls(books.world) == [ids[1][0], *ids[3]]
    assert reported(books, books.extract("--since", MARCH))[0]["outcome"] == {"status": "paid"}


def test_workers_carry_on_meanwhile(any_books, monkeypatch):
    monkeypatch.setattr(archiving, "DECISIONS_PER_COMMIT", 2)
    books, made, real = any_books.open(), [], archiving.remove

    def in_turns(*arguments):
        for removed in real(*arguments):
            made.append(books.call())
            books.world.assert_verifies()
            yield removed

    def work():
        while not done.is_set():
            made.append(books.call("get_order"))
            done.wait(0.02)

    ids, done = books.months(), threading.Event()
    monkeypatch.setattr(archiving, "remove", in_turns)
    (worker := threading.Thread(target=work)).start()
    try:
        archive(books)
    finally:
        done.set()
        worker.join()
    assert len(made) > 4
    assert sorted(calls(books.world)) == sorted(ids[3] + made)
    assert set(books.world.statuses()[2:]) == {"executed"}


def test_the_space_is_used_again(books):
    def fill():
        for _ in range(60):
            books.call()
        return books.world.sql("PRAGMA page_count")[0][0]

    [(empty,)] = books.open().world.sql("PRAGMA page_count")
    first = fill()
    books.on(MARCH)
    archive(books)
    assert fill() - first < (first - empty) / 3


def test_a_kill_at_any_step_loses_nothing_and_the_same_command_finishes(any_world):
    world, places = any_world, set()
    steps = ["remove", "run", *(["fsync", "replace", "plan"] if world.location.path else [])]  # Files are all alike.
    bridge, paths, made = world.bridge(), [], []
    program = [sys.executable, ROOT / "tests" / "programs" / "killed_archive.py", *steps]
    with subprocess.Popen(
        program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=world.environment()
    ) as killer:
        for step in range(1, 100):
            for _ in range(5):
                with bridge.authorize("get_order"):
                    made.append(bridge.current_decision_id)
            world.flush()
            paths.append(world.folder / f"{step}.zip")
            options = ["--before", datetime.now(UTC).isoformat(), "-o", str(paths[-1])]
            print(json.dumps([step, options]), file=killer.stdin, flush=True)
            place, status = killer.stdout.readline().strip(), int(killer.stdout.readline())
            if status == 0:
                break
            assert status == -signal.SIGKILL
            places.add(place)
            world.assert_verifies()
            if gone := set(made[-5:]) - set(calls(world)):
                assert gone <= {line["decision_id"] for line in lines_of(paths[-1])}
            result = world.cli("archive", *options)
            assert (result.exit_code, calls(world)) == (0, []), result.output
    assert places == set(steps)
    assert world.cli_json("verify", *paths)["first"] == 1
    assert set(made) <= {line["decision_id"] for path in paths for line in lines_of(path)}


def test_nothing_is_removed_unless_the_file_verifies(books, monkeypatch):
    books.open().months()
    before, real = calls(books.world), extracting.event_line
    monkeypatch.setattr(extracting, "event_line", lambda *parts: real(*parts).replace(b"alice", b"carol"))
    assert books.world.cli("archive", "--before", MARCH, "-o", "bad.zip").exit_code == 1
    assert (calls(books.world), books.world.decisions("archive")) == (before, [])


def test_an_interrupted_removal_goes_on_only_beside_its_file(books, monkeypatch):
    ids, world = books.open().months(), books.world
    with monkeypatch.context() as patch:
        patch.setattr(archiving, "remove", lambda *_: ())
        path = archive(books)
    moved = books.changed(path, lambda files: None, signed=False)
    damaged = books.changed(path, lambda files: files.update({EVENTS: files[EVENTS][:-9]}), signed=False)
    path.unlink()
    assert "Put it back" in world.cli("archive", "--before", MARCH, "-o", "new.zip").output
    assert world.cli("archive", "--before", MARCH, "-o", damaged).exit_code == 1
    assert len(calls(world)) == 6
    assert world.cli("archive", "--before", MARCH, "-o", moved).exit_code == 0
    assert calls(world) == ids[3]


def test_a_mistaken_command_removes_nothing_and_replaces_no_file(books):
    books.open().months()
    (notes := books.file(".txt")).write_text("Mine.")
    for before, path, status, said in (
        ("2031-01-01", "new.zip", 2, "in the future"),
        ("2029-01-01", "new.zip", 0, "No file was written"),
        (MARCH, notes, 2, "is not an archive"),
        (MARCH, books.extract(*FEBRUARY), 2, "not this ledger's next archive"),
        (MARCH, "missing/new.zip", 2, "No such file"),
    ):
        result = books.world.cli("archive", "--before", before, "-o", path)
        assert (result.exit_code, said in result.output) == (status, True), result.output
    assert (len(calls(books.world)), notes.read_text()) == (6, "Mine.")


def test_a_role_that_may_not_delete_signs_no_removal(make_world, postgres_server):
    world = make_world(postgres_server.new_database())
    assert denial(world.bridge(), "get_order") is None
    database = world.ledger.rpartition("/")[2]
    with psycopg.connect(world.ledger) as owner:
        owner.execute(blocks("storage", "sql")[0].replace("'...'", f"'{PASSWORD}'").replace("spanseal_", database))
    world.ledger = postgres_server.url(database, f"{database}worker")
    result = world.cli("archive", "--before", "0s", "-o", "old.zip")
    assert (result.exit_code, "takes the ledger's owner" in result.output) == (2, True)
    assert world.decisions("archive") == []


@pytest.mark.parametrize("step", ["old_events", "plan", "remove"])
def test_a_key_that_is_rotated_meanwhile_is_trusted(any_books, monkeypatch, step):
    any_books.open().months()
    real = getattr(archiving, step)

    def rotate_first(*arguments):
        assert any_books.world.cli("keys", "rotate").exit_code == 0
        return real(*arguments)

    monkeypatch.setattr(archiving, step, rotate_first)
    assert any_books.audit("verify", archive(any_books)).exit_code == 0


def test_erasing_an_archived_subject_leaves_none_of_its_seeds_in_the_files(books):
    world = books.open().world
    ids = [books.call(subject="user:bob") for _ in range(40)]
    seeds = [seed for (seed,) in world.sql("SELECT seed FROM decisions WHERE subject = 'user:bob'")]
    books.on(MARCH)
    archive(books)
    for options, status in ((("--subject", "user:bob"), 2), (("--decision", ids[0]), 0)):
        result = world.cli("erase", *options)
        assert (result.exit_code, "were archived lost their seeds" in result.output) == (status, True)
        stored = world.stored_bytes()
        assert [seed for seed in seeds if seed in stored] == []


def test_of_two_archives_at_once_only_one_is_signed(books, monkeypatch):
    ids, real = books.open().months(), archiving.plan

    def overtaken(*arguments):
        monkeypatch.setattr(archiving, "plan", real)
        archive(books, "2030-02-01")
        return real(*arguments)

    monkeypatch.setattr(archiving, "plan", overtaken)
    result = books.world.cli("archive", "--before", MARCH, "-o", "second.zip")
    assert (result.exit_code, "Another `archive` came first" in result.output) == (2, True)
    assert calls(books.world) == ids[2] + ids[3]
    books.world.assert_verifies()


@pytest.mark.parametrize("step", ["old_events", "plan"])
def test_two_archives_at_once_under_one_name_do_not_lose_its_file(books, monkeypatch, step):
    ids, real, world = books.open().months(), getattr(archiving, step), books.world

    def overtaken(*arguments):
        monkeypatch.setattr(archiving, step, real)
        assert world.cli("archive", "--before", "2030-02-01" if step == "old_events" else MARCH, *name).exit_code == 0
        with world.location.read() as records:
            return real(arguments[0] if step == "plan" else LedgerAudit(records, Trust()), *arguments[1:])

    name = ("-o", path := books.file())
    monkeypatch.setattr(archiving, step, overtaken)
    result = world.cli("archive", "--before", MARCH, *name)
    assert ids[1][0] in {line["decision_id"] for line in lines_of(path)}
    assert (result.exit_code, "Delete" in result.output) == (2, False), result.output


def test_no_archive_promises_to_keep_what_the_last_one_is_still_removing(books, monkeypatch):
    ids, real, removals = books.open().months(), archiving.old_events, []

    def overtaken(*arguments):
        monkeypatch.setattr(archiving, "old_events", real)
        with monkeypatch.context() as patch:
            patch.setattr(archiving, "remove", lambda _, stored: removals.append(stored) or ())
            archive(books, "2030-02-01")
        books.bridge.record_outcome(ids[1][0], {"status": "paid"}, observer="bank")
        with books.world.location.read() as records:
            return real(LedgerAudit(records, Trust()), *arguments[1:])

    monkeypatch.setattr(archiving, "old_events", overtaken)
    result = books.world.cli("archive", "--before", MARCH, "-o", books.file())
    assert sum(archiving.remove(books.bridge._embedded.writer, *removals))
    books.world.assert_verifies()
    assert (result.exit_code, "still removing" in result.output) == (2, True)


def test_erasing_a_run_reaches_what_an_archive_kept_of_it(any_books):
    books, world = any_books.open(RETAINING), any_books.world
    with books.bridge.run("support"):
        assert denial(books.bridge, "get_order") is None
        with books.bridge.authorize("get_help"), books.bridge.run("clerk"):
            assert denial(books.bridge, "refund", order=1, amount=5) is None
    run = world.decisions("run")[0].decision_id
    books.on(MARCH)
    archive(books)
    assert world.cli("erase", "--decision", run).exit_code == 0
    assert world.sql("SELECT count(*) FROM retained") == [(0,)]
    books.on("2030-04-01")
    archive(books, "2030-04-01")
    assert world.decisions(kind=None) == []


def test_the_spans_of_archived_calls_are_not_taken_for_tampering(world):
    assert world.cli("demo", "--spans", "spans.json").exit_code == 0
    assert world.cli("archive", "--before", "0s", "-o", "old.zip").exit_code == 0
    result = world.cli("verify", "spans.json")
    assert (result.exit_code, "old.zip" in result.output) == (2, True), result.output
