"""`spanseal verify BUNDLE`."""

import json
import shutil
import zipfile

import msgspec
import pytest
from loopgrid_verify.verifier import verify_bundle as loopgrid_verify

from spanseal.evidence.bundles import attested, bundle_files, zipped
from spanseal.evidence.checkpoints import Head
from spanseal.evidence.events import GENESIS, Actor, Draft, unsigned_event
from spanseal.evidence.merkle import Frontier, inclusion_proof, leaf_hash
from spanseal.evidence.signing import Ed25519Signer
from spanseal.ledger.keyring import Keyring, read_public_key
from spanseal.testing import call

from support.world import shared

CORE_KEY = "ed25519:ad3fcc3f63925105"


@pytest.fixture
async def bundle(world):
    await world.agent(world.bridge(), call("refund", order=1, amount=5), call("delete_order", order=1), "Done.").run(
        "Go"
    )
    return world.export(world.decisions()[0])


def files_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def saved(world, files):
    path = world.folder / "edited.zip"
    path.write_bytes(zipped(files))
    return path


def own_signer(world):
    return Keyring(world.keys).signer(read_public_key(world.keys / "public-key.pem").key_id)


def attested_again(world, files):
    """What someone who holds the key could make."""
    manifest = json.loads(files["manifest.json"])
    rest = {name: data for name, data in files.items() if name != "bundle-attestation.json"}
    return saved(world, attested(rest, manifest["decision_id"], manifest["workspace_id"], own_signer(world)))


def signed_anew(bodies, signer):
    """A whole bundle, log and all, for any sequence of events."""
    events, frontier, stored = [], Frontier(), []
    for body in bodies:
        draft = Draft(body.event_type, Actor("agent", "x"), body.payload)
        previous = events[-1].chain_hash if events else GENESIS
        key_id = signer.public_key.key_id
        event = unsigned_event(draft, bodies[0].decision_id, "default", len(events) + 1, previous, key_id)
        events.append(msgspec.structs.replace(event, signature=signer.sign(event.chain_hash)))
        stored.append(leaf_hash(events[-1].chain_hash) + frontier.append(events[-1].chain_hash))
    proofs = [
        inclusion_proof(n, len(events), lambda level, end: stored[end - 1][32 * level :][:32])
        for n in range(len(events))
    ]
    with pytest.MonkeyPatch.context() as patch:  # The exporter would refuse to describe an impossible decision.
        patch.setattr("spanseal.evidence.bundles.summary", lambda _: {"lifecycle": None})
        return bundle_files(events, Head("spanseal/x", len(events), frontier.root), proofs, signer)


def test_the_signer_must_come_from_the_flags_or_the_keys_folder(world, bundle):
    key = world.keys / "public-key.pem"
    flags = [
        [],
        ["--any-signer"],
        ["--key", key],
        ["--key-id", CORE_KEY, "--key-id", read_public_key(key).key_id],
        ["--key-id", CORE_KEY],
    ]
    assert [world.cli("verify", bundle, *each, locate=False).exit_code for each in flags] == [2, 0, 0, 0, 1]
    assert world.cli("verify", bundle, "--key-id", CORE_KEY).exit_code == 1


def test_a_bundle_without_its_last_event_and_attestation_fails(world, bundle):
    files = files_of(bundle)
    manifest = json.loads(files["manifest.json"])
    del files["bundle-attestation.json"], manifest["bundle_integrity"]
    files["manifest.json"] = json.dumps(manifest).encode()
    files["events.jsonl"] = b"".join(files["events.jsonl"].splitlines(keepends=True)[:-1])
    path = saved(world, files)

    result = world.cli("verify", path)
    assert loopgrid_verify(str(path))["valid"]
    assert (result.exit_code, "no bundle-attestation.json" in result.output) == (1, True)


def test_a_bundle_signed_again_with_a_new_key_is_not_trusted(world, bundle):
    bodies = world.events(world.decisions()[0])
    bodies[0].payload["proposed_action"]["tool"] = "get_order"
    path = saved(world, signed_anew(bodies, Ed25519Signer()))

    trusted, unchecked = world.cli("verify", path), world.cli("verify", path, locate=False)
    assert (trusted.exit_code, "is not trusted" in trusted.output) == (1, True)
    assert (unchecked.exit_code, "signer not checked" in unchecked.output) == (2, True)


@pytest.mark.parametrize(
    ("pick", "rule"),
    [
        (lambda ran, denied: ran[1:], "opening_missing"),
        (lambda ran, denied: [*denied, ran[3]], "action_blocked"),
        (lambda ran, denied: [ran[0], *ran[2:]], "verdict_missing"),
        (lambda ran, denied: [*ran, *ran[2:]], "already_used"),
        (lambda ran, denied: [*ran[:2], ran[3]], "request_missing"),
        (lambda ran, denied: [*denied, ran[1]], "policy_already_evaluated"),
    ],
)
def test_a_signed_bundle_with_an_impossible_story_fails_naming_the_rule(world, bundle, pick, rule):
    path = saved(world, signed_anew(pick(*map(world.events, world.decisions())), own_signer(world)))

    result = world.cli("verify", path)
    assert loopgrid_verify(str(path))["valid"]
    assert (result.exit_code, rule in result.output) == (1, True)


def lines(data, *numbers):
    return b"".join(data.splitlines(keepends=True)[n] for n in numbers)


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        ("events.jsonl", lambda data: b"", "no events"),
        ("events.jsonl", lambda data: lines(data, 1, 2, 3), "opening_missing"),
        ("events.jsonl", lambda data: lines(data, 0, 1, 3), "chain breaks"),
        ("events.jsonl", lambda data: lines(data, 0, 1, 2), "manifest counts 4"),
        ("events.jsonl", lambda data: data.replace(b"small-refund", b"other"), "was altered"),
        ("events.jsonl", lambda data: b"[1]\n", "malformed"),
        ("log/inclusion.json", lambda data: b"{}", "no valid proof"),
        ("log/inclusion.json", lambda data: None, "no log/inclusion.json"),
        ("log/checkpoint", lambda data: None, "no log/checkpoint"),
        ("log/checkpoint", lambda data: data.replace(b"spanseal/", b"other/"), "valid signature"),
    ],
)
def test_attesting_to_a_broken_bundle_does_not_mend_it(world, bundle, name, edit, cause):
    files = files_of(bundle)
    files[name] = edit(files[name])
    result = world.cli("verify", attested_again(world, {k: v for k, v in files.items() if v is not None}))
    assert result.exit_code == 1
    assert cause in result.output


def test_any_changed_missing_or_added_file_fails(world, bundle):
    files = files_of(bundle)
    for name in files:
        flipped = files[name][:40] + bytes([files[name][40] ^ 1]) + files[name][41:]
        assert world.cli("verify", saved(world, files | {name: flipped})).exit_code == 1, name
        assert world.cli("verify", saved(world, {k: v for k, v in files.items() if k != name})).exit_code == 1, name
    assert world.cli("verify", saved(world, files | {"note.txt": b"approved"})).exit_code == 1


@pytest.mark.parametrize("intact", [True, False])
def test_unzipping_and_zipping_again_changes_nothing(world, bundle, intact):
    files = files_of(bundle) | ({} if intact else {"README.txt": b"edited"})
    original = world.cli("verify", saved(world, files))
    shutil.unpack_archive(saved(world, files), world.folder / "outer" / "refund")
    clutter = {"__MACOSX/refund/._events.jsonl": b"x", "refund/.DS_Store": b"x", "refund/": b""}
    repacked = saved(world, {f"refund/{name}": data for name, data in files.items()} | clutter)

    for path in (world.folder / "outer" / "refund", world.folder / "outer", repacked):
        result = world.cli("verify", path)
        assert (result.exit_code, result.output) == (0 if intact else 1, original.output)


def test_a_file_that_is_no_bundle_or_is_too_large_cannot_be_checked(world, bundle):
    (world.folder / "cut.zip").write_bytes(bundle.read_bytes()[:500])
    with (
        zipfile.ZipFile(world.folder / "large.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("manifest.json", "w") as file,
    ):
        for _ in range(257):
            file.write(bytes(1_000_000))

    for name, cause in {
        "cut.zip": "not a readable ZIP",
        "large.zip": "limit of 256,000,000 bytes",
        "none.zip": "No such file",
    }.items():
        result = world.cli("verify", world.folder / name)
        assert (result.exit_code, name in result.stderr, cause in result.stderr) == (2, True, True)


def test_cores_own_bundles_get_the_results_that_its_verifier_gave(world):
    folder = shared("loopgrid-core/bundles")
    recorded = json.loads((folder / "verification-results.json").read_text())
    ours = {name: world.cli("verify", folder / name, "--key-id", CORE_KEY).exit_code for name in recorded}
    assert ours == {name: 0 if result["valid"] else 1 for name, result in recorded.items()}
    assert len(ours) == 10


def test_a_core_bundle_fails_once_its_attestation_is_stripped(world):
    files = files_of(shared("loopgrid-core/bundles/allowed.zip"))
    del files["bundle-attestation.json"]
    assert world.cli("verify", saved(world, files), "--key-id", CORE_KEY).exit_code == 1


def test_json_says_what_the_call_was_and_what_came_of_it(world, bundle):
    denied = world.decisions()[1]
    expected = {"valid": True, "tool": "delete_order", "verdict": "blocked", "status": "denied", "state": "denied"}
    for target in (world.export(denied), denied.decision_id):
        assert world.cli_json("verify", target).items() >= expected.items()
    assert world.cli_json("verify", bundle)["status"] == "executed"


def test_json_has_the_verdict_of_cores_bundle_and_claims_no_status(world):
    said = world.cli_json("verify", shared("loopgrid-core/bundles/allowed.zip"), "--key-id", CORE_KEY)
    assert (said["verdict"], said["status"]) == ("auto_allowed", None)


async def test_strict_fails_the_bundle_of_a_doubtful_call_as_it_does_its_id(world):
    with world.bridge().authorize("get_invoice"):
        await world.agent(None, call("get_order", order=1), "Done.").run("Go")
        assert world.statuses() == ["started", "ungoverned"]
        for entry in world.decisions():
            by_id, by_file = (
                world.cli_json("verify", "--strict", each) for each in (entry.decision_id, world.export(entry))
            )
            assert (by_file["result"], by_file["problems"]) == ("failed", by_id["problems"])
