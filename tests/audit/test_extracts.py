import json
import re
import shutil
import zipfile
from contextlib import suppress

import pytest
from msgspec.structs import replace

from spanseal import Denied
from spanseal.audit.verifying import follower
from spanseal.evidence.canonical import canonical
from spanseal.evidence.commitments import commitment
from spanseal.evidence.events import OUTCOME, Actor, Body, Draft
from spanseal.evidence.extracts import DISCLOSURES, EARLIER, EVENTS, MANIFEST, TREE, event_line
from spanseal.evidence.merkle import inclusion_proof

from support.books import FEBRUARY, RETAINING, files_of, lines_of
from support.world import POLICY


@pytest.fixture
def february(books):
    """Its extract. A call that was approved in January runs in it."""
    books.open(RETAINING)
    books.approved = books.declare("human_approval_required")
    books.bridge.record_human_review(books.approved, reviewer="user:dana", approved=True)
    books.on("2030-01-20")
    books.call()
    books.on("2030-02-05")
    assert books.use(books.approved)
    books.refund = books.call(order=2, amount=21)
    books.on("2030-03-05")
    books.call()
    return books.extract(*FEBRUARY, "--disclose")


def edit_lines(name, edit):
    def change(files):
        files[name] = b"".join(edit(files[name].splitlines(keepends=True)))

    return change


def renumbered(lines, first):
    return [re.sub(rb'"seq":\d+', b'"seq":%d' % seq, line) for seq, line in enumerate(lines, first)]


def test_an_extract_holds_its_period_and_verifies_with_public_keys_alone(any_books):
    ids = any_books.open().months()
    result = any_books.world.cli("export", *FEBRUARY, "-o", path := any_books.file())
    assert "every workspace's events" in result.output
    events = lines_of(path)
    assert [event["occurred_at"][:7] for event in events] == ["2030-01", *["2030-02"] * (len(events) - 2), "2030-03"]
    assert set(ids[2]) < {event["decision_id"] for event in events}
    verified = any_books.audit("verify", path, "--strict")
    assert verified.exit_code == 0, verified.output
    for words in ("before the period begins", "when the period was over", "Dates are the operator's word"):
        assert words in verified.output
    assert any_books.world.cli("verify", path, locate=False).exit_code == 2
    assert any_books.world.cli("verify", path, "--key-id", "ed25519:0000000000000000", locate=False).exit_code == 1


def test_a_decision_that_reaches_in_brings_its_earlier_events(books, february):
    earlier = [event["event_type"] for event in lines_of(february, EARLIER) if event["decision_id"] == books.approved]
    assert earlier == ["decision_created", "policy_evaluated", "human_approved"]
    assert books.audit("verify", february, "--strict").exit_code == 0


@pytest.mark.parametrize("name", [EVENTS, EARLIER])
def test_not_even_the_keys_holder_can_leave_out_repeat_or_move_an_event(books, february, name):
    count, first = len(lines_of(february, name)), lines_of(february)[0]["seq"]
    assert books.audit("verify", books.changed(february, edit_lines(name, list))).exit_code == 0
    for n in range(count):
        edits = [lambda old, n=n: old[:n] + old[n + 1 :], lambda old, n=n: old[: n + 1] + old[n:]]
        if n:
            edits.append(lambda old, n=n: [*old[: n - 1], old[n], old[n - 1], *old[n + 1 :]])
        if name == EVENTS:
            edits += [lambda old, edit=edit: renumbered(edit(old), first) for edit in edits]
        for edit in edits:
            assert books.audit("verify", books.changed(february, edit_lines(name, edit))).exit_code == 1


def test_a_whole_call_cannot_be_cut_out_under_a_shorter_range(books, february):
    def cut(files):
        manifest = json.loads(files[MANIFEST])
        kept = [line for line in files[EVENTS].splitlines(True) if json.loads(line)["decision_id"] != books.refund]
        files[EVENTS], files[DISCLOSURES] = b"".join(renumbered(kept, manifest["first"])), b""
        files[MANIFEST] = json.dumps(manifest | {"last": manifest["first"] + len(kept) - 1}).encode()

    result = books.audit("verify", books.changed(february, cut))
    assert (result.exit_code, "not the ones that the checkpoint was signed over" in result.output) == (1, True)


def test_an_earlier_event_of_an_unrelated_decision_cannot_be_added(books, february):
    march = books.extract("--since", "2030-02-06")
    added = books.changed(
        march, edit_lines(EARLIER, lambda old: [files_of(february)[EARLIER].splitlines(True)[0], *old])
    )
    assert "out of place" in books.audit("verify", added).output


def test_a_forged_earlier_event_cannot_lend_a_call_other_arguments(books, february):
    call = next(event for event in lines_of(february) if event["decision_id"] == books.refund)
    told = next(line for line in lines_of(february, DISCLOSURES) if line["seq"] == call["seq"])
    told |= {"seq": 1, "disclosure": told["disclosure"] | {"value": (value := {"order": 2, "amount": 2})}}
    digest = commitment(bytes.fromhex(told["disclosure"]["salt"]), canonical(value))
    call["payload"]["proposed_action"]["arguments_commitment"] = digest
    with books.world.location.read() as records:  # The body is forged, under the hash of the log's first event.
        path = tuple(node.hex() for node in inclusion_proof(0, records.seal().size, records.subtree))
        event = replace(records.event(1), signed=canonical({name: call[name] for name in Body.__struct_fields__}))

    def forge(files):
        files[EARLIER] = event_line(event, call["seq"], path) + files[EARLIER]
        files[DISCLOSURES] = json.dumps(told).encode()

    result = books.audit("report", books.changed(february, forge), "--json")
    assert (result.exit_code, "out of place" in result.output) == (1, True), result.output


def test_a_change_to_any_file_fails_and_none_gives_a_traceback(books, february):
    for name, data in files_of(february).items():
        middle = len(data) // 3
        for mangled in (None, b"", b"\xff" + data, data[:middle] + b"~" + data[middle + 1 :], b"[" * 50_000):

            def change(files, name=name, mangled=mangled):
                files.pop(name) if mangled is None else files.update({name: mangled})

            assert books.audit("verify", books.changed(february, change, signed=False)).exit_code in (1, 2), name
            if name in (EVENTS, EARLIER, TREE, "log/checkpoint"):
                assert books.audit("verify", books.changed(february, change)).exit_code == 1, name
    added = books.changed(february, lambda files: files.update({"notes.txt": b"Trust me."}), signed=False)
    assert "notes.txt was added" in books.audit("verify", added).output


def test_an_altered_event_fails_although_its_hashes_are_in_the_log(books, february):
    altered = edit_lines(EVENTS, lambda old: [line.replace(b"user:alice", b"user:carol") for line in old])
    assert "was altered" in books.audit("verify", books.changed(february, altered)).output


def test_a_later_format_asks_for_an_upgrade(books, february):
    later = books.changed(february, lambda files: files.update({MANIFEST: files[MANIFEST].replace(b"t/1", b"t/2")}))
    result = books.audit("verify", later)
    assert (result.exit_code, "Upgrade spanseal" in result.output) == (2, True)


def test_an_extract_that_was_unpacked_or_packed_again_verifies(books, february):
    folder = books.world.folder / "received"
    with zipfile.ZipFile(february) as archive:
        archive.extractall(folder / "february")
    (folder / "february" / ".DS_Store").write_bytes(b"\0")
    for target in (folder, shutil.make_archive(books.world.folder / "again", "zip", folder)):
        assert books.audit("verify", target).exit_code == 0


def test_a_file_that_is_not_the_extract_itself_gets_the_next_step(books, february):
    folder = books.world.folder
    with zipfile.ZipFile(folder / "mail.zip", "w") as archive:
        archive.write(february, "february.zip")
    (folder / "cut.zip").write_bytes(february.read_bytes()[:-100])
    assert books.audit("report", february, "-o", folder / "calls.csv").exit_code == 0
    for name, step in {"mail.zip": "Unpack it", "cut.zip": "ask for it again", "calls.csv": "name the extract"}.items():
        result = books.audit("verify", folder / name)
        assert (result.exit_code, step in result.output) == (2, True), result.output


def test_an_end_of_the_period_that_the_events_do_not_reach_is_a_warning(books):
    books.open().months()
    unfinished = books.extract("--since", "2030-03-01", "--until", "2030-04-01")
    result = books.audit("verify", unfinished)
    assert (result.exit_code, "its end may be missing" in result.output) == (0, True)
    assert books.audit("verify", unfinished, "--strict").exit_code == 1

    def widen(files):
        files[MANIFEST] = files[MANIFEST].replace(b"2030-02-01", b"2030-01-01").replace(b"2030-03-01", b"2030-04-01")

    told = json.loads(books.audit("verify", books.changed(books.extract(*FEBRUARY), widen), "--json").stdout)
    assert len(told["warnings"]) == 2
    assert (told["extracts"][0]["reaches_start"], told["extracts"][0]["reaches_end"]) == (False, False)


def test_a_period_without_events_is_shown_to_be_empty(books):
    books.open().months()
    quiet = books.extract("--since", "2030-02-15", "--until", "2030-02-20")
    assert [event["occurred_at"][:10] for event in lines_of(quiet)] == ["2030-02-10", "2030-03-10"]
    assert books.audit("verify", quiet, "--strict").exit_code == 0
    for outside in (("--since", "2031-01-01"), ("--until", "2029-01-01")):
        assert len(lines_of(path := books.extract(*outside))) == 1
        assert books.audit("verify", path).exit_code == 0


def test_an_event_that_is_dated_out_of_order_is_still_covered(books):
    books.open().months()
    before = books.extract(*FEBRUARY)
    books.on("2030-02-27")
    late = books.call()
    books.on("2030-04-01")
    books.call()
    assert late in {event["decision_id"] for event in lines_of(books.extract(*FEBRUARY))}
    assert (
        "which is dated in its period" in books.audit("verify", before, books.extract("--since", "2030-03-01")).output
    )


def test_consecutive_extracts_join_in_any_order_and_a_gap_fails(books):
    books.open().months()
    january, february, march = (
        books.extract(*p) for p in (("--until", "2030-02-01"), FEBRUARY, ("--since", "2030-03-01"))
    )
    result = books.audit("verify", march, january, february, "--strict")
    assert (result.exit_code, result.output.count(" joins ")) == (0, 2), result.output
    assert "Events 1 to" in result.output
    result = books.audit("verify", january, march)
    assert (result.exit_code, "are in neither" in result.output) == (1, True)


def test_a_halt_in_one_extract_binds_the_next(books):
    world = books.open().world
    assert world.cli("halt", "--tool", "refund", "--reason", "Stop").exit_code == 0
    books.on("2030-01-10")
    books.call("get_order")
    january = books.extract("--until", "2030-02-01")
    world.sql("DELETE FROM halts")
    books.on("2030-02-10")
    books.call(bridge=world.bridge())
    result = books.audit("verify", books.extract("--since", "2030-02-01"), january)
    assert (result.exit_code, "while the halt" in result.output) == (1, True), result.output


def test_a_date_that_does_not_sort_as_text_cannot_hide_an_event_from_its_period(books):
    call = books.open().months()[3][0]
    draft = Draft(OUTCOME, Actor("system", "bank"), {"status": "paid"}, occurred_at="20300311T000000+00:00")
    books.bridge._embedded.writer.commit_blocking(lambda tx: tx.append(call, draft))
    result = books.audit("verify", books.extract("--since", "2030-03-01", "--until", "2030-04-01"), "--strict")
    assert (result.exit_code, "has no date that can be read" in result.output) == (1, True), result.output


def test_extracts_of_a_log_that_was_rewritten_between_them_do_not_join(books):
    world = books.open().world
    books.call()
    world.close()
    shutil.copy(world.ledger, backup := world.folder / "backup.db")
    world.bridges.clear()
    extracts = []
    for _ in range(2):
        books.open().months()
        extracts.append(books.extract("--since", "2030-02-01"))
        world.cli("checkpoint", "-o", world.folder / "kept.txt")  # The second time, it is there already.
        world.close()
        world.bridges.clear()
        shutil.copy(backup, world.ledger)
        for note in world.keys.glob("seen-*"):  # Whoever rewrites the log holds the keys folder too.
            note.unlink()
    assert "the log was rewritten" in books.audit("verify", *extracts).output
    statuses = [books.audit("verify", path, "--checkpoint", world.folder / "kept.txt").exit_code for path in extracts]
    assert statuses == [0, 1]


def test_an_extract_spans_a_key_rotation_and_many_batches(books, monkeypatch):
    monkeypatch.setattr(follower, "BATCH_EVENTS", 3)
    monkeypatch.setattr(follower, "MAX_REMEMBERED_DECISIONS", 1)
    books.open().months()
    assert books.world.cli("keys", "rotate").exit_code == 0
    books.call()
    path = books.extract("--since", "2030-02-01")
    assert len(json.loads(books.audit("verify", path, "--json").stdout)["signers"]) == 2
    only_new = books.world.cli("verify", path, "--key", books.world.keys / "public-key.pem", locate=False)
    assert (only_new.exit_code, "is not trusted" in only_new.output) == (1, True)


def test_a_checkpoint_by_a_key_that_was_retired_before_the_extract_is_not_taken_for_tampering(books):
    books.open().call()
    kept = books.world.folder / "kept.txt"
    assert books.world.cli("checkpoint", "-o", kept).exit_code == 0
    assert books.world.cli("keys", "rotate").exit_code == 0
    books.open().months()
    result = books.audit("verify", books.extract(*FEBRUARY), "--checkpoint", kept)
    assert (result.exit_code, "and not event" in result.output) == (2, True), result.output


def test_an_altered_ledger_is_not_signed_and_leaves_no_file(books, archived_first):
    books.open().call()
    archived_first(books.world)
    books.months()
    books.world.sql("UPDATE events SET body = replace(body, 'user:alice', 'user:carol')")
    result = books.world.cli("export", *FEBRUARY, "-o", "out.zip")
    assert (result.exit_code, list(books.world.folder.parent.glob("out.zip*"))) == (1, [])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ((), "--since or --until"),
        (("dec_1", "--since", "2d"), "Leave it out"),
        (("--since", "2030-03-01", "--until", "2030-03-01"), "must be before"),
        (("--since", "01/02/2030"), "such as 2026-03-01"),
        (("--since", "2d", "--workspace", "acme"), "every workspace"),
        (("--since", "2d", "-o", "world0/policy.yaml"), "already exists"),
        (("--since", "2d", "-o", "nowhere/out.zip"), "No such file"),
    ],
)
def test_a_mistaken_export_says_what_to_do(books, options, words):
    result = books.open().world.cli("export", "-o", "out.zip", *options)
    assert (result.exit_code, words in result.output) == (2, True), result.output


def disclosed(path):
    return [line["disclosure"]["value"] for line in lines_of(path, DISCLOSURES)]


def test_only_retained_arguments_of_the_period_are_disclosed_and_only_when_asked(any_books):
    books = any_books.open(RETAINING)
    books.months()
    assert disclosed(books.extract(*FEBRUARY)) == []
    path = books.extract(*FEBRUARY, "--disclose")
    assert disclosed(path) == [{"order": 2, "amount": 21}]
    assert path.stat().st_mode & 0o077 == 0
    assert "all match their commitments" in books.audit("verify", path).output


def test_disclosing_can_be_held_to_a_workspace_and_a_tool(books):
    books.open(everything := POLICY + "retain:\n  - {tools: ['*'], for: 400d}\n")
    other = books.world.bridge(everything, workspace_id="acme")
    books.on("2030-02-02")
    for order, (tool, bridge) in enumerate([("refund", None), ("get_order", None), ("refund", other)]):
        books.call(tool, bridge, order=order, amount=5)
    for options, orders in (((), [0, 1, 2]), (("--tool", "ref*"), [0, 2]), (("--workspace", "acme"), [2])):
        assert [value["order"] for value in disclosed(books.extract(*FEBRUARY, "--disclose", *options))] == orders


def test_a_disclosed_value_cannot_be_changed_or_moved(books, february):
    assert disclosed(february) == [{"order": 7, "amount": 25}, {"order": 2, "amount": 21}]
    for old, new in ((b'"amount": 21', b'"amount": 12'), (b'{"seq": ', b'{"seq": 1')):
        edit = edit_lines(DISCLOSURES, lambda lines, old=old, new=new: [line.replace(old, new) for line in lines])
        assert books.audit("verify", books.changed(february, edit)).exit_code == 1


def test_the_arguments_of_a_refused_attempt_cannot_pass_for_those_of_the_call(books):
    decision_id, value = books.open(RETAINING).declare(), {"order": 7, "amount": 1}
    with suppress(Denied), books.bridge.decision_context(decision_id), books.bridge.authorize("refund", value):
        pytest.fail("It ran.")
    assert books.use(decision_id)
    books.world.cli("disclose", decision_id, "arguments", "--value", json.dumps(value), "-o", told := books.file(""))
    path, disclosure = books.extract("--since", "2030-01-01", "--disclose"), json.loads(told.read_text())
    (seq,) = (event["seq"] for event in lines_of(path) if event["event_id"] == disclosure["event_id"])
    line = json.dumps({"seq": seq, "disclosure": disclosure}).encode()
    result = books.audit("report", books.changed(path, lambda files: files.update({DISCLOSURES: line})), "--json")
    assert (result.exit_code, "is not the arguments of its call" in result.output) == (1, True), result.output


def test_without_retain_nothing_is_kept(books):
    books.open().months()
    assert books.world.sql("SELECT count(*) FROM retained") == [(0,)]
    result = books.world.cli("export", *FEBRUARY, "--disclose", "-o", "out.zip")
    assert "No arguments of these calls are kept" in result.output


def test_retained_arguments_are_encrypted_and_end_with_their_time_or_their_seed(books):
    books.open(RETAINING).on("2030-02-02")
    erased = books.call(order="first-customer", amount=1)
    books.call(order="second-customer", amount=2)
    assert b"-customer" not in books.world.stored_bytes()
    books.world.sql("UPDATE decisions SET seed = NULL WHERE decision_id = ?", erased)
    assert disclosed(books.extract(*FEBRUARY, "--disclose")) == [{"order": "second-customer", "amount": 2}]
    books.on("2031-06-01")
    assert disclosed(books.extract(*FEBRUARY, "--disclose")) == []
    books.bridge = books.world.bridge(RETAINING)  # A bridge sweeps at its first call.
    books.call("get_order", order=1)
    assert books.world.sql("SELECT count(*) FROM retained") == [(0,)]
