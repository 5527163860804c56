"""Reviewers who prove who they are with an OIDC token."""

import datetime
import ipaddress
import json
import ssl
import threading
import time
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import jwt
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from spanseal import Denied, OidcToken, PolicyError

from support.paused import Paused
from support.tokens import ISSUER, KEY, OTHER_KEY, VERIFIED


def token(key=KEY, algorithm="ES256", kid="one", **changes):
    claims = {"iss": ISSUER, "aud": "approvals", "sub": "dana", "exp": time.time() + 3600} | changes
    return jwt.encode(
        {name: value for name, value in claims.items() if value is not None}, key, algorithm, {"kid": kid}
    )


@pytest.fixture
def paused(world):
    public = jwt.algorithms.ECAlgorithm.to_jwk(KEY.public_key(), as_dict=True) | {"kid": "one"}
    symmetric = {"kty": "oct", "k": "c2hhcmVk" * 6, "kid": "shared"}
    (world.folder / "jwks.json").write_text(json.dumps({"keys": [public, symmetric]}), encoding="utf-8-sig")
    return Paused(world, lambda agent, message="Go", **options: agent.run(message, **options))


async def test_a_token_is_recorded_as_verified_and_is_not_stored(world, paused):
    await paused.start(policy=VERIFIED)
    presented = token()

    await paused.resume(await paused.approve(reviewer=OidcToken(presented)))

    (review,) = world.payloads(paused.id, "human_approved")
    assert (review["reviewer"], review["assurance"], review["issuer"]) == ("user:dana", "verified", ISSUER)
    assert world.statuses() == ["executed"]
    assert not any(part.encode() in world.stored_bytes() for part in presented.split("."))
    assert presented not in repr(OidcToken(presented))


@pytest.mark.parametrize(
    "changes",
    [
        {"key": OTHER_KEY},
        {"kid": "unknown"},
        {"iss": "https://other.example"},
        {"aud": "billing"},
        {"exp": 1},
        {"exp": None},
        {"sub": None},
        {"sub": "erin"},
        {"key": None, "algorithm": "none"},
        {"key": b"shared" * 6, "algorithm": "HS256", "kid": "shared"},
    ],
    ids=lambda changes: "-".join(changes),
)
async def test_a_token_that_does_not_hold_approves_nothing(world, paused, changes):
    await paused.start(policy=VERIFIED)
    with pytest.raises(Denied):
        await paused.approve(reviewer=OidcToken(token(**changes)))
    assert "human_approved" not in world.types(paused.id)


async def test_a_name_is_not_enough_where_the_rule_demands_a_token(paused):
    await paused.start(policy=VERIFIED)
    with pytest.raises(Denied, match="token from"):
        await paused.approve()
    with pytest.raises(ValueError, match="Wrap it in OidcToken"):
        await paused.approve(reviewer=token())


async def test_an_unverified_email_address_names_nobody(paused):
    await paused.start(policy=VERIFIED.replace("prefix:", "claim: email, prefix:"))
    with pytest.raises(Denied, match="not verified"):
        await paused.approve(reviewer=OidcToken(token(email="dana")))
    await paused.approve(reviewer=OidcToken(token(email="dana", email_verified=True)))


async def test_a_token_from_the_command_line(world, paused):
    await paused.start(policy=VERIFIED)
    answer = world.cli_json(
        "approvals",
        "approve",
        paused.id,
        "--token-file",
        "-",
        "--policy",
        world.policy(VERIFIED),
        input=token() + "\r\n",
    )
    assert (answer["reviewer"], answer["assurance"]) == ("user:dana", "verified")


async def test_the_issuers_keys_are_fetched_over_https_that_must_be_trusted(world, paused, monkeypatch):
    name, now = x509.Name.from_rfc4514_string("CN=test"), datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder(
            name, name, OTHER_KEY.public_key(), 1, now - datetime.timedelta(1), now + datetime.timedelta(1)
        )
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(OTHER_KEY, hashes.SHA256())
    )
    pem, tls = world.folder / "server.pem", ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    pem.write_bytes(
        certificate.public_bytes(Encoding.PEM)
        + OTHER_KEY.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
    tls.load_cert_chain(pem)
    (world.folder / "served.json").write_text((world.folder / "jwks.json").read_text("utf-8-sig"))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=world.folder)) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        await paused.start(policy=VERIFIED.replace("jwks.json", f"https://127.0.0.1:{server.server_port}/served.json"))
        with pytest.raises(PolicyError, match="could not be fetched"):
            await paused.approve(reviewer=OidcToken(token()))
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        await paused.approve(reviewer=OidcToken(token()))
        server.shutdown()
    assert world.payloads(paused.id, "human_approved")[0]["assurance"] == "verified"
