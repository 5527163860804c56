"""`P256Signer` takes keys and signatures in the forms that key services give them."""

import hashlib
import secrets
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pkcs11
import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from pkcs11.util.ec import encode_ec_public_key, encode_named_curve_parameters

from spanseal import P256Signer
from spanseal.errors import BadInput, LedgerUnavailable
from spanseal.testing import call

KEY = ec.generate_private_key(ec.SECP256R1())
PEM = KEY.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
DER = KEY.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
POINT = KEY.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)
PREHASHED = ec.ECDSA(utils.Prehashed(hashes.SHA256()))
DIGEST = hashlib.sha256(b"an event").digest()


def as_der(digest):
    return KEY.sign(digest, PREHASHED)


def as_r_and_s(digest):
    return b"".join(number.to_bytes(32) for number in utils.decode_dss_signature(as_der(digest)))


@pytest.mark.parametrize(
    "key",
    [PEM, PEM.decode(), PEM.decode().replace("\n", "\r\n"), DER, bytearray(DER), POINT, b"\x04\x41" + POINT],
    ids=["PEM", "text", "CRLF", "DER", "bytearray", "point", "wrapped point"],
)
def test_every_form_of_a_key_is_the_same_key(key):
    assert P256Signer(key, as_der).public_key.key_id == "aws-kms:" + hashlib.sha256(PEM).hexdigest()[:16]


@pytest.mark.parametrize(
    "key",
    [b"", "alias/ledger", DER[:-1], DER + b"\0", b"\x04" * 65, PEM * 2, None, 65, {"PublicKey": DER}],
    ids=["empty", "name", "cut", "longer", "off the curve", "two", "none", "number", "whole reply"],
)
def test_what_is_not_one_key_is_refused(key):
    with pytest.raises(BadInput, match="public key"):
        P256Signer(key, as_der)


@pytest.mark.parametrize("sign", [as_der, as_r_and_s])
def test_every_signature_becomes_der(sign):
    signer = P256Signer(PEM, sign)
    for _ in range(500):  # Enough that r or s usually starts with a zero byte at least once.
        KEY.public_key().verify(signer.sign(DIGEST), DIGEST, PREHASHED)


@pytest.mark.parametrize("signature", [b"", bytes(64), as_r_and_s(DIGEST) + b"\0", as_r_and_s(bytes(32))], ids=len)
def test_a_wrong_signature_is_refused(signature):
    with pytest.raises(LedgerUnavailable, match="did not return a signature"):
        P256Signer(PEM, lambda _: signature).sign(DIGEST)


@pytest.fixture
def hsm(tmp_path, monkeypatch):
    """A session with a new SoftHSM token, which is kept in the test's folder."""
    library = next(Path("/usr").glob("lib*/softhsm/libsofthsm2.so"), None)
    if not (library and shutil.which("softhsm2-util")):
        pytest.skip("softhsm2 is not installed")
    (tmp_path / "tokens").mkdir()
    (tmp_path / "softhsm2.conf").write_text(f"directories.tokendir = {tmp_path / 'tokens'}\n")
    monkeypatch.setenv("SOFTHSM2_CONF", str(tmp_path / "softhsm2.conf"))
    pin = secrets.token_hex(4)
    setup = ["softhsm2-util", "--init-token", "--free", "--label", "ledger", "--pin", pin, "--so-pin", pin]
    subprocess.run(setup, check=True, capture_output=True)
    with pkcs11.lib(str(library)).get_token(token_label="ledger").open(rw=True, user_pin=pin) as session:
        yield session


async def test_a_key_in_an_hsm_signs_evidence_that_both_verifiers_accept(hsm, world):
    curve = {pkcs11.Attribute.EC_PARAMS: encode_named_curve_parameters("secp256r1")}
    public, private = hsm.create_domain_parameters(pkcs11.KeyType.EC, curve, local=True).generate_keypair()
    signer = P256Signer(
        public[pkcs11.Attribute.EC_POINT], lambda digest: private.sign(digest, mechanism=pkcs11.Mechanism.ECDSA)
    )
    assert P256Signer(encode_ec_public_key(public), as_der).public_key.pem == signer.public_key.pem

    await world.agent(world.bridge(signers=[signer]), call("get_order", order=1), "Done.").run("Where is it?")

    assert world.statuses() == ["executed"]
    assert world.cli_json("verify")["signers"] == [signer.public_key.key_id]
    world.assert_verifies()
    (entry,) = world.decisions()
    bundle = world.folder / "bundle.zip"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "company_keys", SimpleNamespace(signer=signer))
        assert world.cli("export", entry.decision_id, "-o", bundle, "--signer", "company_keys:signer").exit_code == 0
    world.assert_bundle_verifies(bundle)
