"""The keys folder, rotation, and keys that are held elsewhere."""

import asyncio
import json
import os
import shutil
import stat
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils
from programs.one_call import one_call

from spanseal import LedgerUnavailable, NotRecorded, P256Signer
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.trust import Trust
from spanseal.evidence.events import OUTCOME, Actor, Draft
from spanseal.ledger.keyring import Keyring, Secret
from spanseal.ledger.rotation import rotate

from support.paused import Paused
from support.plain import denial
from support.waiting import until
from support.world import ALLOW_ALL


def held_elsewhere(tamper=lambda signature: signature, **options):
    key = ec.generate_private_key(ec.SECP256R1())
    pem = key.public_key().public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    prehashed = ec.ECDSA(utils.Prehashed(hashes.SHA256()))
    return P256Signer(pem, lambda digest: tamper(key.sign(digest, prehashed)), **options)


HSM = held_elsewhere()


def key_states(world):
    return {
        row["key_id"]: row["state"] for row in map(json.loads, world.cli("keys", "list", "--json").stdout.splitlines())
    }


def signers_of(world, entry):
    world.flush()
    with world.location.read() as records:
        return {event.key_id for event in records.events(entry)}


def test_a_new_ledger_gets_private_keys_that_only_their_owner_can_read(any_world):
    key_id = any_world.cli_json("keys", "init")["key_id"]

    modes = {path.suffix: stat.S_IMODE(path.stat().st_mode) for path in any_world.keys.iterdir()}
    assert modes == {"": 0o644, ".key": 0o600, ".secret": 0o600, ".pem": 0o644}
    assert (any_world.cli_json("keys", "init")["key_id"], key_states(any_world)) == (key_id, {key_id: "current"})


async def test_running_workers_carry_on_through_a_rotation_and_old_evidence_still_holds(any_world, run):
    world, paused = any_world, Paused(any_world, run)
    await paused.start()
    (old,) = key_states(world)

    new = world.cli_json("keys", "rotate")["key_id"]
    await paused.resume(await paused.approve())
    await one_call(paused.bridge)

    assert key_states(world) == {old: "retired", new: "current"}
    assert world.statuses() == ["executed", "executed"]
    signers = [signers_of(world, entry) for entry in (*world.decisions(), *world.decisions("key"))]
    assert signers == [{old}, {new}, {old}]
    world.assert_verifies()
    world.assert_bundles_verify()
    assert world.cli("verify", "--key-id", new).exit_code == 1
    assert world.cli("verify", "--key-id", new, "--key-id", old).exit_code == 0


async def test_a_key_can_reach_every_machine_before_it_is_used(any_world, make_world):
    world, behind = any_world, make_world(any_world.ledger)
    world.cli("keys", "init")
    shutil.copytree(world.keys, behind.keys)
    bridge = behind.bridge(ALLOW_ALL)

    new = world.cli_json("keys", "new")["key_id"]
    assert (key_states(world)[new], (await one_call(bridge))["error"]) == ("unused", None)
    world.cli("keys", "rotate", "--to", new)
    refused = await one_call(bridge)
    shutil.copytree(world.keys, behind.keys, dirs_exist_ok=True)

    assert (refused["error"], refused["ran"], new in refused["message"]) == ("LedgerUnavailable", [], True)
    assert (await one_call(bridge))["error"] is None
    assert world.cli("keys", "rotate", "--to", new).exit_code == 2
    behind.flush()
    world.assert_verifies()


async def test_a_key_held_elsewhere_signs_bundles_that_both_verifiers_accept(any_world, monkeypatch):
    world = any_world
    await one_call(world.bridge(ALLOW_ALL, signers=[HSM]))

    assert list(world.keys.glob("*.key")) == []
    assert world.cli("export", world.decisions()[0].decision_id, "-o", "refused.zip").exit_code == 2
    monkeypatch.setenv("SPANSEAL_SIGNER", f"{__name__}:HSM")
    world.assert_verifies()
    world.assert_bundles_verify()


async def test_a_ledger_rotates_to_a_key_held_elsewhere(world, monkeypatch):
    bridge = world.bridge(ALLOW_ALL, signers=[HSM]) if world.cli("keys", "init").exit_code == 0 else None
    await one_call(bridge)
    monkeypatch.setenv("SPANSEAL_SIGNER", f"{__name__}:HSM")
    world.cli("keys", "rotate")
    await one_call(bridge)

    old, new = key_states(world)
    assert (
        [signers_of(world, entry) for entry in world.decisions()] == [{old}, {HSM.public_key.key_id}] == [{old}, {new}]
    )
    world.assert_verifies()
    world.assert_bundles_verify()


@pytest.mark.parametrize(("options", "most"), [({}, 1), ({"concurrency": 3}, 3)])
async def test_a_signer_is_called_by_as_many_threads_as_it_takes_and_no_more(world, options, most):
    signing, seen = set(), []

    def slowly(signature):
        signing.add(threading.get_ident())
        time.sleep(0.02)
        seen.append(len(signing))
        signing.remove(threading.get_ident())
        return signature

    bridge = world.bridge(ALLOW_ALL, signers=[held_elsewhere(slowly, **options)])
    await asyncio.gather(*(one_call(bridge) for _ in range(4)))

    assert (world.statuses(), max(seen)) == (["executed"] * 4, most)
    world.assert_verifies()


@pytest.mark.parametrize("concurrency", [1, 8])
@pytest.mark.parametrize(
    "fault", [lambda signature: signature[:-1], lambda _: 1 / 0, sys.exit], ids=["wrong", "down", "exit"]
)
async def test_a_signer_that_fails_stops_the_call_and_spoils_nothing(world, fault, concurrency):
    faults = []
    signer = held_elsewhere(lambda made: faults[0](made) if faults else made, concurrency=concurrency)
    bridge = world.bridge(ALLOW_ALL, signers=[signer])
    faults.append(fault)
    refused = await one_call(bridge)
    faults.clear()

    assert (refused["error"], refused["ran"], (await one_call(bridge))["error"]) == ("LedgerUnavailable", [], None)
    world.assert_verifies()


@pytest.mark.parametrize("folder", ["missing", "empty", "of another ledger", "with another secret"])
def test_the_wrong_keys_folder_is_refused_and_no_key_is_made(any_world, make_world, folder):
    world, other = any_world, make_world()
    world.bridge().close()
    other.bridge().close()
    if folder == "with another secret":
        shutil.copy(other.keys / "commitment.secret", world.keys)
    else:
        shutil.rmtree(world.keys)
        if folder != "missing":
            shutil.copytree(other.keys, world.keys) if folder == "of another ledger" else world.keys.mkdir()
    before = sorted(world.folder.glob("keys*/*")), world.keys.exists()

    with pytest.raises(LedgerUnavailable, match=r"No new key was made|belongs to another ledger"):
        world.bridge()
    assert (world.cli("keys", "init").exit_code, world.cli("keys", "rotate").exit_code) == (2, 2)
    assert (sorted(world.folder.glob("keys*/*")), world.keys.exists()) == before


async def test_a_retired_key_cannot_take_the_log_back(world, archived_first):
    bridge = world.bridge(ALLOW_ALL)
    (old,) = key_states(world)
    world.cli("keys", "rotate")
    (decision_id,) = (await one_call(bridge))["ran"]
    world.flush()
    archived_first(world)
    with world.location.read() as records:
        head = LedgerAudit(records, Trust()).head
    world.sql("UPDATE head SET key_id = ?, seal = ?", old, Keyring(world.keys).signer(old).sign(head.seal_digest))

    refused = await one_call(bridge)

    assert (refused["ran"], "not the current key" in refused["message"]) == ([], True)
    assert world.cli("verify", decision_id).exit_code == 1


async def test_a_missing_retired_key_holds_up_only_its_own_decisions(world):
    with world.bridge(ALLOW_ALL) as bridge:
        (old,) = (await one_call(bridge))["ran"]
    (key_file,) = world.keys.glob("*.key")
    world.cli("keys", "rotate")
    key_file.unlink()
    bridge = world.bridge(ALLOW_ALL)

    bridge._embedded.writer.post(lambda tx: tx.append(old, Draft(OUTCOME, Actor("system", "test"), {"status": "paid"})))

    assert (await one_call(bridge))["error"] is None
    with pytest.raises(LedgerUnavailable, match=key_file.name):
        bridge.record_outcome(old, {"status": "paid"})


@pytest.mark.parametrize("fault", ["disabled", "own class", "damaged"])
async def test_a_retired_key_that_no_longer_signs_holds_up_only_its_own_decisions(world, run, time_machine, fault):
    disabled = []
    signers = [held_elsewhere(lambda made: 1 / 0 if disabled else made)] if fault != "damaged" else []
    if fault == "own class":  # It raises what it likes.
        signers = [SimpleNamespace(public_key=signers[0].public_key, sign=signers[0]._sign_digest)]
    paused = Paused(world, run)
    await paused.start(signers=signers)
    old_files = list(world.keys.glob("*.key"))
    rotate(paused.bridge._embedded.writer, Keyring(world.keys).make_key().public_key.key_id)
    paused.bridge.close()
    disabled.append(True)
    for path in old_files:
        path.write_bytes(b"")
    time_machine.move_to(datetime.now(UTC) + timedelta(days=30))  # The next call's sweep finds the approval expired.
    world.keep_time()
    bridge = world.bridge(ALLOW_ALL, signers=signers)

    assert [(await one_call(bridge))["error"] for _ in range(2)] == [None, None]
    assert world.sql("SELECT arguments FROM approvals") == [(None,)]
    with pytest.raises(LedgerUnavailable, match=r"signer of|private key"):
        bridge.record_human_review(paused.id, approved=True, reviewer="user:dana")
    world.assert_verifies()


async def test_a_record_under_a_retired_key_is_kept_while_no_key_signs(world):
    down = []
    signers = [held_elsewhere(lambda made: 1 / 0 if down else made) for _ in range(2)]
    bridge = world.bridge(ALLOW_ALL, signers=signers)
    (old,) = (await one_call(bridge))["ran"]
    rotate(bridge._embedded.writer, signers[1].public_key.key_id)

    down.append(True)
    bridge._embedded.writer.post(lambda tx: tx.append(old, Draft(OUTCOME, Actor("system", "test"), {"status": "paid"})))
    assert (await one_call(bridge))["error"] == "LedgerUnavailable"
    down.clear()

    assert world.payloads(old, OUTCOME) == [{"status": "paid"}]


def test_rotating_twice_to_one_signer_does_not_fall_back_to_a_key_on_disk(world):
    world.cli("keys", "init")
    assert [world.cli("keys", "rotate", "--signer", f"{__name__}:HSM").exit_code for _ in range(2)] == [0, 2]
    assert key_states(world)[HSM.public_key.key_id] == "current"


async def test_a_backup_from_before_a_rotation_does_not_bring_the_old_key_back(world, archived_first):
    bridge = world.bridge(ALLOW_ALL)
    (old,) = key_states(world)
    world.cli("keys", "rotate")
    await one_call(bridge)
    world.flush()
    archived_first(world)
    with world.location.read() as records:
        head = LedgerAudit(records, Trust()).head
    world.sql("DELETE FROM public_keys WHERE key_id != ?", old)
    world.sql("UPDATE head SET key_id = ?, seal = ?", old, Keyring(world.keys).signer(old).sign(head.seal_digest))

    refused = await one_call(bridge)

    assert (refused["ran"], "it was retired" in refused["message"]) == ([], True)


def test_a_bridge_on_a_ledger_from_before_a_rotation_says_how_to_repeat_it(world, caplog):
    world.bridge(ALLOW_ALL).close()
    shutil.copy(world.ledger, "backup.db")
    world.cli("keys", "rotate")
    world.bridge(ALLOW_ALL).close()
    assert caplog.text == ""

    shutil.move("backup.db", world.ledger)
    for note in world.keys.glob("seen-*"):  # As in a folder that cannot be written.
        note.unlink()
    world.bridge(ALLOW_ALL).close()
    assert world.cli(*caplog.text.split("`")[1].split()[1:]).exit_code == 0
    caplog.clear()
    world.bridge(ALLOW_ALL)
    assert (caplog.text, len(key_states(world))) == ("", 2)


@pytest.mark.parametrize("secret", [b"", b" \r\n", b"\xef\xbb\xbf\n", b"changeme\n"])
def test_no_ledger_is_made_with_a_secret_that_can_be_guessed(any_world, secret):
    any_world.keys.mkdir()
    (any_world.keys / "commitment.secret").write_bytes(secret)

    with pytest.raises(LedgerUnavailable, match=r"commitment\.secret is empty or shorter"):
        any_world.bridge()
    assert [path.name for path in any_world.keys.iterdir()] == ["commitment.secret"]

    (any_world.keys / "commitment.secret").unlink()
    assert any_world.cli("keys", "init").exit_code == 0


async def test_a_ledger_that_already_has_an_empty_secret_opens_with_a_warning(world, caplog):
    world.cli("keys", "init")
    (world.keys / "commitment.secret").write_bytes(b"")
    world.sql("UPDATE ledger SET secret_check = ?", Secret(b"").derive("secret check").hex())

    assert (await one_call(world.bridge(ALLOW_ALL)))["error"] is None
    assert "arguments can be guessed" in caplog.text


@pytest.mark.parametrize("command", ["rotate", "new"])
@pytest.mark.parametrize("mode", [0o600, 0o640])
def test_a_key_that_root_makes_belongs_to_the_owner_of_the_others(world, command, mode):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    world.cli("keys", "init")
    for path in world.keys.iterdir():
        os.chown(path, 4321, 4322)
    next(world.keys.glob("*.key")).chmod(mode)

    assert world.cli("keys", command).exit_code == 0

    assert {(path.stat().st_uid, path.stat().st_gid) for path in world.keys.glob("*.*")} == {(4321, 4322)}
    assert [stat.S_IMODE(path.stat().st_mode) for path in world.keys.glob("*.key")] == [mode, mode]


def test_a_rotation_is_refused_if_the_new_key_cannot_get_that_owner(world, monkeypatch):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    world.cli("keys", "init")
    os.chown(next(world.keys.glob("*.key")), 4321, 4322)
    before = sorted(world.keys.iterdir()), key_states(world)

    def not_permitted(*_):  # As for another user, or for root on a network disk.
        raise PermissionError

    monkeypatch.setattr(os, "fchown", not_permitted)
    result = world.cli("keys", "rotate")

    assert (result.exit_code, "Run this as that owner" in result.output) == (2, True)
    assert (sorted(world.keys.iterdir()), key_states(world)) == before


def test_a_result_is_kept_while_its_retired_key_fails_and_its_fact_is_unknown_until_then(any_world):
    world, is_down = any_world, threading.Event()

    def flaky(signature):
        if is_down.is_set():
            raise TimeoutError
        return signature

    policy = """
    default: allow
    facts: [{id: left, tools: [get, refund], key: result.id, value: result.left}]
    rules: [{id: paid, tools: [refund], when: "args.amount > facts.left[1]", effect: deny}]
    """
    signers = [held_elsewhere(flaky), held_elsewhere()]
    bridge, other = (world.bridge(policy, signers=signers) for _ in range(2))
    with bridge.run(conversation="c"):
        denial(bridge, "get", {"id": 1, "left": 100})
        with pytest.raises(NotRecorded, match="is kept"), bridge.authorize("refund", {"amount": 60}) as permit:  # noqa: PT012
            rotate(bridge._embedded.writer, signers[1].public_key.key_id)
            is_down.set()
            permit.result = {"id": 1, "left": 40}
    with other.run(conversation="c"):
        assert "paid" in denial(other, "refund", amount=10)
        is_down.clear()
        until(lambda: world.statuses()[1] == "executed")
        assert [denial(other, "refund", amount=amount) is None for amount in (60, 40)] == [False, True]
    assert world.statuses("run") == ["completed"] * 2
    world.assert_verifies()


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_git_leaves_out_a_keys_folder_that_spanseal_made(world):
    world.bridge(ALLOW_ALL).close()
    subprocess.run(["git", "init", "-q"], cwd=world.folder, check=True)
    added = subprocess.check_output(["git", "add", "--dry-run", "."], cwd=world.folder, text=True)
    assert Path(world.ledger).name in added
    assert world.keys.name not in added


def test_a_keys_folder_that_was_there_already_is_not_hidden_from_git(world):
    world.keys.mkdir()
    world.bridge(ALLOW_ALL).close()
    assert not (world.keys / ".gitignore").exists()
