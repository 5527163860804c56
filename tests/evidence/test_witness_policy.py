"""The C2SP `tlog-policy` file, and verifier keys."""

import re
from datetime import UTC, datetime

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from spanseal.audit.witnesses.checking import Outsiders, read_witnesses
from spanseal.errors import BadInput
from spanseal.evidence.checkpoints import COSIGNING_KEY, NoteKey
from spanseal.evidence.signing import Ed25519Signer, PublicKey
from spanseal.evidence.witnesses import WitnessPolicy

KEYS = {name: NoteKey(f"{name}.example", COSIGNING_KEY, Ed25519Signer().public_key.raw) for name in "abcd"}
LOG = NoteKey.of_log("spanseal/1", Ed25519Signer().public_key)
ML_DSA = NoteKey("pq.example", 0x06, bytes(1312))
WITNESSES = "".join(f"witness {name} {key}\n" for name, key in KEYS.items())
POLICY = f"# Ours.\nlog {LOG}\n\n{WITNESSES}group two 2 a b c\ngroup both all two d\nquorum both\n"


@pytest.mark.parametrize(("names", "met"), [("abd", True), ("abcd", True), ("abc", False), ("ad", False), ("", False)])
def test_groups_nest(names, met):
    assert WitnessPolicy.parse(POLICY, "").is_met_by(set(names)) is met


def test_a_quorum_dates_from_the_cosignature_that_completed_it():
    times = {name: datetime(2026, 3, day, tzinfo=UTC) for day, name in enumerate("adcb", 1)}
    assert WitnessPolicy.parse(POLICY, "").met_at(times) == times["c"]


@pytest.mark.parametrize(
    "saved",
    [
        POLICY.replace("\n", "\r\n").encode("utf-8-sig"),
        POLICY.replace("\n", "\r").encode(),
        POLICY.replace(" ", " \t").replace("\n", " \n  ").rstrip().encode(),
        POLICY.replace(" ", "\u00a0").encode(),
    ],
)
def test_a_file_as_people_save_it_means_the_same(tmp_path, saved):
    (path := tmp_path / "witnesses.txt").write_bytes(saved)
    assert vars(read_witnesses(path)) == vars(WitnessPolicy.parse(POLICY, ""))


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("", "no quorum"),
        ("quorum e", ":5: No witness or group"),
        ("quorum a\nquorum b", "second quorum"),
        ("quorum a # ours", "line of its own"),
        ("group g 0 a b", "from 1 to 2"),
        ("group g 3 a b", "from 1 to 2"),
        ("group g 2 a a", "only once"),
        ("group g any a\ngroup h any a", "only once"),
        ("group g any none", "named none"),
        ("group a any b", "is taken"),
        (f"witness e {NoteKey('e', COSIGNING_KEY, KEYS['a'].data)}", "already listed"),
        (f"witness e {LOG}", "not a cosigning key"),
        (f"log {KEYS['a']}", "a witness's key"),
        (f"log x{LOG}", "does not match"),
        (f"log {str(LOG)[:-4]}", "not a verifier key"),
        (f"log {NoteKey('e', 6, bytes(32))}", "type 0x06"),
        (f"witness pq {ML_DSA}\ngroup g all a pq\nquorum g", "pq is not counted.* no quorum"),
        (f"witness a {ML_DSA}", "is taken"),
        ("Quorum a", "Expected"),
        ("".join(f"group g{n + 1} any g{n}\n" for n in range(300)).replace("g0", "a"), "limit of 200"),
    ],
    ids=lambda text: re.sub(r"\+\S+", "", text)[:24],
)
def test_a_mistake_is_refused_with_its_cause(rest, cause):
    with pytest.raises(BadInput, match=cause):
        WitnessPolicy.parse(WITNESSES + rest, "witnesses.txt")


def test_a_witness_whose_key_cannot_be_checked_is_not_counted_and_that_is_said(world):
    text = f"{WITNESSES}witness pq {ML_DSA}\ngroup two 2 a b pq\nquorum two\n"
    policy = WitnessPolicy.parse(text, "")
    assert (policy.is_met_by({"a", "b"}), policy.is_met_by({"a", "pq"})) == (True, False)

    world.bridge()
    (path := world.folder / "witnesses.txt").write_text(text)
    result = world.cli("verify", "--witnesses", path)
    assert ("pq is not counted" in result.stderr, "Not yet witnessed" in result.output) == (True, True)


def test_an_auditor_cannot_ask_for_no_witness():
    with pytest.raises(BadInput, match="check nothing"):
        Outsiders.of(WitnessPolicy.parse("quorum none", ""), ())


def test_a_p256_log_key_reads_back():
    pem = (
        ec.generate_private_key(ec.SECP256R1())
        .public_key()
        .public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    )
    assert NoteKey.parse(str(NoteKey.of_log("spanseal/1", PublicKey(pem)))).public_key.pem == pem
