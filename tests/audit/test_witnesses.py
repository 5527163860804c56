"""Witnesses and time stamps, against real servers."""

import json
import re
import shutil
import socket
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import psutil
import pytest

from spanseal.audit.witnesses import asking as cosigning
from spanseal.evidence.bundles import ATTESTATION, attested, zipped
from spanseal.ledger.keyring import Keyring

from support import outsiders, released
from support.backends import free_port
from support.manual import text_of
from support.outsiders import enrolled, policy_file, verifier_key
from support.traces import back_up, support_chat
from support.waiting import until
from support.world import ALLOW_ALL


@pytest.fixture(scope="module")
def three():
    with outsiders.witnesses("ash", "birch", "cedar") as started:
        yield started


@pytest.fixture
def one(three):
    return three[:1]


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    with outsiders.authority(chain := tmp_path_factory.mktemp("authority") / "chain.pem") as url:
        yield url, chain


@pytest.fixture(autouse=True)
def _no_long_wait(monkeypatch):
    monkeypatch.setattr(cosigning, "_STORING_SECONDS", 0.01)


def outcome(world, *arguments):
    result = world.cli(*arguments)
    return result.exit_code, result.output


def cosign(world, file, *flags):
    status, said = outcome(world, "checkpoint", "--witnesses", file, *flags)
    assert status == 0, said


def audit(world, *arguments):
    """As someone who holds only the public key."""
    key = shutil.copy(world.keys / "public-key.pem", world.folder / "operator.pem")
    where = ("--key", key, "--ledger", world.ledger, "--keys", world.folder / "none")
    result = world.cli("verify", *arguments, *where, locate=False)
    return result.exit_code, result.output


def reissued(world, bundle, change):
    """The bundle as its key's holder could make it."""
    with zipfile.ZipFile(bundle) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    old = json.loads(files.pop(ATTESTATION))
    signer = Keyring(world.keys).signer(old["signer"]["key_id"])
    (path := world.folder / "reissued.zip").write_bytes(
        zipped(attested(change(files), old["decision_id"], old["workspace_id"], signer))
    )
    return path


async def test_an_auditor_learns_by_when_the_events_existed(any_world, three, authority):
    world, (url, chain) = any_world, authority
    file = enrolled(world, three, "2")
    refund, _ = await support_chat(world)
    before = datetime.now(UTC) - timedelta(seconds=1)
    cosign(world, file, "--tsa", url)
    after = datetime.now(UTC)
    await support_chat(world)
    cosign(world, file, "--tsa", url)
    world.assert_bundle_verifies(bundle := world.export(refund))

    offline = policy_file(world, three, "2", urls=False)
    for target in ([bundle], [refund.decision_id], [refund.trace_id], []):
        flags = ("--witnesses", offline, "--tsa-cert", chain)
        status, said = audit(world, *target, *flags)
        assert (status, "Witnessed: the log" in said, "Time-stamped: the log" in said) == (0, True, True), said
    report = json.loads(audit(world, bundle, *flags, "--json", "--strict")[1])
    assert before <= datetime.fromisoformat(report["existed_by"]) <= after
    assert "were not checked. Pass --witnesses" in audit(world, bundle, "--strict")[1]


async def test_the_manuals_commands_work_as_written(world, one, authority):
    commands = re.findall(r"^spanseal (.+?)(?: +#.*)?$", text_of("keys#Witnesses"), re.MULTILINE)
    refund, _ = await support_chat(world)
    words = {"witnesses.txt": enrolled(world, one), "tsa-chain.pem": authority[1], "DECISION": refund.decision_id}
    words |= {"https://tsa.example/": authority[0], "operator.pem": world.keys / "public-key.pem"}
    for command in commands[:4]:
        status, said = outcome(world, *(words.get(word, word) for word in command.split()))
        assert status == 0, said
    assert "Witnessed:" in said


@pytest.mark.parametrize("chats", [0, 1, 2], ids=["cut short", "to the same size", "and grown"])
@pytest.mark.parametrize("keeps_proofs", [False, True], ids=["proofs removed", "proofs kept"])
async def test_a_ledger_that_its_keys_holder_rewrote_fails(world, one, chats, keeps_proofs):
    file = enrolled(world, one)
    await support_chat(world)
    cosign(world, file)
    restore = back_up(world)
    await support_chat(world)
    cosign(world, file)
    newest = world.sql("SELECT * FROM witnessed ORDER BY size")[-1]
    restore()
    forged = [(await support_chat(world))[0] for _ in range(chats)]
    if keeps_proofs:
        world.sql("INSERT INTO witnessed VALUES (?, ?, ?, ?, ?)", *newest)

    assert audit(world)[0] == 0
    status, said = outcome(world, "checkpoint", "--witnesses", file)
    assert (status, "cut short" in said) == (1, not chats), said
    assert audit(world, "--witnesses", file)[0] == 1
    offline = policy_file(world, one, urls=False)
    status, said = audit(world, "--witnesses", offline)
    if chats or keeps_proofs:
        assert status == 1
    else:  # What is left is true, and nothing in it can show that there was more.
        assert (status, "cut off would not show" in said) == (0, True)
    for entry in forged:
        assert audit(world, world.export(entry), "--witnesses", offline)[0] == 1
        assert audit(world, entry.decision_id, "--witnesses", offline)[0] == 1


async def test_a_log_begun_afresh_under_the_same_key_is_not_the_one_that_the_auditor_knows(make_world, one):
    old, new = make_world(), make_world()
    enrolled(old, one)
    shutil.copytree(old.keys, new.keys)
    file = enrolled(new, one)
    refund, _ = await support_chat(new)
    cosign(new, file)

    status, said = audit(new, new.export(refund), "--witnesses", policy_file(old, one, urls=False))
    assert (status, "not the log that you know" in said) == (1, True)
    assert "no `log` line" in audit(new, new.export(refund), "--witnesses", policy_file(new, one, logs=[]))[1]


async def test_removing_or_changing_a_bundles_proofs_gains_nothing(world, one, authority):
    file, (url, chain) = enrolled(world, one), authority
    cosign(world, file, "--tsa", url)
    refund, _ = await support_chat(world)
    cosign(world, file, "--tsa", url)
    name = f"log/witnessed/{world.cli_json('checkpoint')['size']}"
    await support_chat(world)
    bundle = world.export(refund)

    def earlier_cosignature(files):
        *own, _ = files[f"{name}.checkpoint"].splitlines(keepends=True)
        return b"".join([*own, files["log/witnessed/0.checkpoint"].splitlines(keepends=True)[-1]])

    changes = [
        (0, lambda files: files),
        (1, lambda files: {key: data for key, data in files.items() if "witnessed" not in key}),
        (1, lambda files: {key: data for key, data in files.items() if key != f"{name}.consistency"}),
        (1, lambda files: files | {f"{name}.consistency": b""}),
        (1, lambda files: files | {f"{name}.checkpoint": b"\xff"}),
        (1, lambda files: files | {f"{name}.checkpoint": files["log/witnessed/0.checkpoint"]}),
        (1, lambda files: files | {f"{name}.checkpoint": earlier_cosignature(files)}),
        (1, lambda files: files | {f"{name}.tsr": files["log/witnessed/0.tsr"]}),
        (1, lambda files: files | {f"{name}.tsr": files[f"{name}.tsr"][:-1]}),
        (1, lambda files: files | {f"{name}.tsr": files[f"{name}.tsr"][:-8] + bytes(8)}),
    ]
    flags = ("--witnesses", file, "--tsa-cert", chain)
    assert [audit(world, reissued(world, bundle, change), *flags)[0] for _, change in changes] == [
        status for status, _ in changes
    ]


async def test_a_live_ledger_says_how_much_is_not_yet_witnessed(world, one):
    file = enrolled(world, one)
    assert audit(world, "--witnesses", file)[0] == 1
    await support_chat(world)
    cosign(world, file)
    size = world.cli_json("checkpoint")["size"]
    refund, _ = await support_chat(world)
    waiting = world.cli_json("checkpoint")["size"] - size

    report = json.loads(audit(world, "--witnesses", file, "--json")[1])
    assert (report["valid"], report["witnessed_events"], report["unwitnessed_events"]) == (True, size, waiting)
    assert audit(world, "--witnesses", file, "--strict")[0] == 1
    status, said = audit(world, "--witnesses", policy_file(world, one, urls=False))
    assert (status, f"Not yet witnessed: {waiting} events" in said) == (1, True)
    assert audit(world, world.export(refund), "--witnesses", file)[0] == 1
    [row] = world.cli_json("status")["witnessed"]
    assert (row["witness"], row["size"], row["behind"]) == ("witness.example/ash", size, waiting)
    assert re.search(rf"witness.example/ash +{size} +{waiting} ", outcome(world, "status")[1])


async def test_a_bundle_finds_a_quorum_although_a_witness_was_down_at_first(world):
    with outsiders.witnesses("ash", "birch") as pair:
        both, either = enrolled(world, pair), policy_file(world, pair, "any", name="either.txt")
        refund, _ = await support_chat(world)
        pair[1].stop()
        status, said = outcome(world, "checkpoint", "--witnesses", both)
        assert (status, "birch could not be reached" in said) == (2, True)
        cosign(world, either)
        assert [audit(world, world.export(refund), "--witnesses", file)[0] for file in (either, both)] == [0, 1]
        await support_chat(world)
        pair[1].start()
        cosign(world, both)
    assert audit(world, world.export(refund), "--witnesses", both)[0] == 0
    assert [audit(world, "--witnesses", both, *flags)[0] for flags in ([], ["--strict"])] == [0, 1]  # Nobody answers.


async def test_an_extract_is_covered_by_a_head_that_came_after_its_end(world, one, authority):
    file, (url, chain) = enrolled(world, one), authority
    await support_chat(world)
    until = datetime.now(UTC).isoformat()
    await support_chat(world)
    export = ("export", "--since", "2020-01-01", "--until", until, "-o", "period.zip", "--force")
    for status in (1, 0):
        assert outcome(world, *export)[0] == 0
        assert audit(world, "period.zip", "--witnesses", file, "--tsa-cert", chain)[0] == status
        cosign(world, file, "--tsa", url)


async def test_a_rotated_key_must_be_enrolled_and_named_to_the_auditor(world, one):
    file, old = enrolled(world, one), verifier_key(world)
    refund, _ = await support_chat(world)
    new = verifier_key(world, key_id := world.cli_json("keys", "new")["key_id"])
    world.cli("keys", "rotate", "--to", key_id)
    assert verifier_key(world) == new != old

    status, said = outcome(world, "checkpoint", "--witnesses", file)
    assert (status, "Enrol `spanseal keys vkey`" in said) == (2, True)
    one[0].enrol(new)
    cosign(world, file)
    status, said = outcome(world, "verify", world.export(refund), "--witnesses", file)
    assert (status, "add the new key" in said) == (1, True)
    file = policy_file(world, one, logs=[old, new])
    assert outcome(world, "verify", world.export(refund), "--witnesses", file)[0] == 0


async def test_a_time_stamp_alone_claims_no_more_than_time(world, authority, tmp_path):
    url, chain = authority
    refund, _ = await support_chat(world)
    assert audit(world, world.export(refund), "--tsa-cert", chain)[0] == 1
    assert world.cli_json("checkpoint", "--tsa", url)["time_stamped"]
    bundle = world.export(refund)

    *_, root = re.findall(r"-----BEGIN.+?END CERTIFICATE-----", chain.read_text(), re.DOTALL)
    (mailed := tmp_path / "mailed.pem").write_bytes(chain.read_text().replace("\n", " \r\n").encode("utf-8-sig"))
    status, said = audit(world, bundle, "--tsa-cert", mailed)
    assert (status, "rules out no fork" in said) == (0, True)
    with outsiders.authority(other := tmp_path / "other.pem"):
        assert audit(world, bundle, "--tsa-cert", other)[0] == 1
    assert audit(world, bundle, "--tsa-cert", world.keys / "public-key.pem")[0] == 2

    with zipfile.ZipFile(bundle) as archive:
        (stamp,) = (archive.extract(name, tmp_path) for name in archive.namelist() if name.endswith(".tsr"))
        (tmp_path / "head").write_bytes(b"".join(archive.read("log/checkpoint").splitlines(keepends=True)[:3]))
    (tmp_path / "root.pem").write_text(root)
    check = ["openssl", "ts", "-verify", "-data", "head", "-in", stamp, "-CAfile", "root.pem", "-untrusted", chain]
    assert subprocess.run(check, cwd=tmp_path, capture_output=True, text=True).stdout == "Verification: OK\n"


async def test_an_authority_may_send_its_certificates_in_any_order(world, tmp_path):
    refund, _ = await support_chat(world)
    with outsiders.openssl_authority(tmp_path) as (url, root):
        status, said = outcome(world, "checkpoint", "--tsa", url)
    assert status == 0, said

    status, said = audit(world, world.export(refund), "--tsa-cert", root)
    assert (status, "Time-stamped: the log" in said) == (0, True), said
    ((stamp,),) = world.sql("SELECT stamp FROM witnessed")
    for damaged in (stamp[:-1] + bytes([stamp[-1] ^ 1]), stamp[:900], stamp[:9], b"<html>", b"0\x050\x03\x02\x01\x02"):
        world.sql("UPDATE witnessed SET stamp = ?", damaged)
        assert audit(world, world.export(refund), "--tsa-cert", root)[0] == 1


async def test_a_server_that_is_not_what_was_named_is_no_alarm(world, three, authority):
    ash, birch, _ = three
    file = enrolled(world, [ash, birch], "any")
    await support_chat(world)
    nobody = f"http://user:hunter2@127.0.0.1:{free_port()}"
    for url in (birch.url, authority[0], nobody):
        file.write_text(f"witness ash {ash.key} {url}\nquorum ash\n")
        status, said = outcome(world, "checkpoint", "--witnesses", file)
        assert (status, "hunter2" in said) == (2, False), said
    for url in (ash.url, nobody, "tsa.example"):
        status, said = outcome(world, "checkpoint", "--tsa", url)
        assert (status, "hunter2" in said) == (2, False), said
    assert world.sql("SELECT count(*) FROM witnessed") == [(0,)]


def test_two_who_ask_at_once_beside_a_worker_raise_no_alarm(world, one):
    file, bridge = enrolled(world, one), world.bridge(ALLOW_ALL)
    policy = cosigning.WitnessPolicy.parse(file.read_text(), "")

    def work(_):
        for _ in range(5):
            with bridge.authorize("refund", {}):
                pass
            cosigning.attest(world.location, bridge._embedded.writer, policy, None)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, range(2)))
    cosign(world, file)
    assert audit(world, "--witnesses", file, "--strict")[0] == 0


async def test_an_outsider_that_hangs_does_not_make_the_ledger_look_cut_short(world, one):
    file = enrolled(world, one)
    cosign(world, file)
    await support_chat(world)
    policy = cosigning.WitnessPolicy.parse(file.read_text(), "")
    with ThreadPoolExecutor(1) as thread, socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        asking = thread.submit(cosigning.attest, world.location, world.bridges[-1]._embedded.writer, policy, url)
        until(lambda: asking.done() or len(world.sql("SELECT size FROM witnessed")) == 2)
        status, said = audit(world, "--witnesses", file, "--strict")
        assert (status, asking.done()) == (0, False), said
    assert (asking.result().cosigners, asking.result().is_enough) == (["ash"], False)


@pytest.mark.parametrize(("days", "warning"), [(-150, "may be backdated"), (150, "a clock was ahead")])
async def test_an_event_whose_date_the_witness_contradicts_is_warned_of(world, one, time_machine, days, warning):
    file = enrolled(world, one)
    cosign(world, file)
    time_machine.move_to((now := datetime.now(UTC)) + timedelta(days=days), tick=True)
    refund, _ = await support_chat(world)
    time_machine.move_to(now, tick=True)
    cosign(world, file)

    for target in ([], [refund.decision_id], [world.export(refund)]):
        assert audit(world, *target, "--strict")[0] == 0
        assert audit(world, *target, "--witnesses", file)[0] == 0
        status, said = audit(world, *target, "--witnesses", file, "--strict")
        assert (status, warning in said) == (1, True)


@pytest.mark.parametrize(("back", "status"), [({"days": -150}, 1), ({"minutes": -5}, 0)])
async def test_a_clock_that_ran_far_backwards_fails_strict(world, skip_ahead, back, status):
    await support_chat(world)
    skip_ahead(**back)
    await support_chat(world)
    got, said = audit(world, "--strict")
    assert (got, "a clock ran backwards" in said, audit(world)[0]) == (status, bool(status), 0)


async def test_proofs_only_add_to_a_bundle_so_a_verifier_that_knows_none_passes_over_them(world, one, authority):
    refund, _ = await support_chat(world)
    without = released.shape(world.export(refund))
    cosign(world, enrolled(world, one), "--tsa", authority[0], "-o", "kept.txt")
    world.assert_bundle_verifies(bundle := world.export(refund))
    assert released.shape(bundle) > without
    assert audit(world, "--checkpoint", "kept.txt")[0] == 0


@pytest.mark.usefixtures("three", "authority")
def test_the_servers_that_these_tests_start_listen_on_loopback_only():
    listening = {}
    for child in psutil.Process().children():
        if (name := child.name()) in ("litewitness", "timestamp-server"):
            sockets = (each for each in child.net_connections() if not each.raddr)
            listening.setdefault(name, []).extend(each.laddr.ip for each in sockets)
    assert listening == {"litewitness": ["127.0.0.1"] * 3, "timestamp-server": ["127.0.0.1"]}
