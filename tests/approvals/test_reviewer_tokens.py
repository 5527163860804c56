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
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from spanseal import Denied, OidcToken, PolicyError
from spanseal.approvals import key_sets

from support.backends import Scripted
from support.paused import Paused
from support.tokens import ISSUER, KEY, OTHER_KEY, VERIFIED, publish_keys, token

ENTRA = "https://login.microsoftonline.com/11111111-2222-3333-4444-555555555555/v2.0"


@pytest.fixture
def paused(world):
    publish_keys(world.folder)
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
        {"iss": ISSUER[:-3]},
        {"key": OTHER_KEY, "kid": None},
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


@pytest.mark.parametrize(
    "changes",
    [
        {"header_typ": "at+jwt"},
        {"header_typ": "application/AT+JWT", "azp": "support"},
        {"header_typ": "logout+jwt"},
        {"events": {"http://schemas.openid.net/event/backchannel-logout": {}}},
        {"azp": "support"},
        {"client_id": "support"},
        {"aud": ["approvals", "billing"]},
        {"act": {"sub": "support"}},
        {"scope": "openid refunds"},
        {"scp": ["openid"]},
        {"scp": "openid", "appid": "approvals"},
        {"scp": "openid", "appid": "support", "nonce": "n"},
        {"scp": "openid", "appid": "approvals", "nonce": "n", "act": {"sub": "support"}},
        {"idtyp": "app"},
        {"typ": "Bearer", "azp": "approvals"},
        {"token_use": "access"},
        {"sub": "approvals"},
        {"typ": "ID", "azp": "approvals", "clientHost": "127.0.0.1"},
    ],
    ids=lambda changes: "-".join(changes),
)
async def test_only_a_persons_id_token_approves(world, paused, changes):
    await paused.start(policy=VERIFIED.replace("user:dana", "user:*"))
    with pytest.raises(Denied, match="not a person's ID token"):
        await paused.approve(reviewer=OidcToken(token(**changes)))
    assert "human_approved" not in world.types(paused.id)


@pytest.mark.parametrize(
    "changes",
    [
        {"header_typ": None},
        {"aud": ["approvals"]},
        {"aud": ["approvals", "x"], "azp": "approvals"},
        {"typ": "ID"},
        {"kid": None},
        {"scp": "openid allatclaims", "appid": "approvals", "nonce": "n"},
    ],
)
async def test_each_usual_form_of_an_id_token_approves(world, paused, changes):
    await paused.start(policy=VERIFIED)
    await paused.approve(reviewer=OidcToken(token(**changes)))
    assert "human_approved" in world.types(paused.id)


@pytest.mark.parametrize("issuer", [ENTRA, ISSUER])
async def test_entra_ids_sub_is_refused_since_it_would_hide_an_approval_of_ones_own_call(world, paused, issuer):
    await paused.start(policy=VERIFIED.replace("user:dana", "user:*").replace(ISSUER, issuer))
    alice = token(iss=issuer, sub="another-for-each-application", oid="alice", tid="acme")
    with pytest.raises(Denied, match="`oid`"):
        await paused.approve(reviewer=OidcToken(alice))
    assert "human_approved" not in world.types(paused.id)


async def test_entra_ids_oid_tells_the_subject_and_an_application_from_a_reviewer(world, paused):
    policy = VERIFIED.replace("user:dana", "user:*").replace(ISSUER, ENTRA).replace("prefix:", "claim: oid, prefix:")
    await paused.start(policy=policy)
    with pytest.raises(Denied, match="their own call"):
        await paused.approve(reviewer=OidcToken(token(iss=ENTRA, sub="x", oid="alice", tid="acme")))
    with pytest.raises(Denied, match="not a person's ID token"):
        await paused.approve(reviewer=OidcToken(token(iss=ENTRA, sub="robot", oid="robot", tid="acme")))
    await paused.approve(reviewer=OidcToken(token(iss=ENTRA, sub="y", oid="dana", tid="acme")))
    assert world.payloads(paused.id, "human_approved")[0]["reviewer"] == "user:dana"


async def test_the_issuers_clock_may_be_a_little_ahead(paused):
    await paused.start(policy=VERIFIED)
    with pytest.raises(Denied, match="not valid yet"):
        await paused.approve(reviewer=OidcToken(token(iat=time.time() + 600)))
    await paused.approve(reviewer=OidcToken(token(iat=time.time() + 2, nbf=time.time() + 2)))


@pytest.mark.parametrize(
    "url", ["http://login.example/keys", "http://localhost.example/", "http://localhost:1@example/"]
)
def test_keys_are_never_fetched_over_a_network_in_the_clear(world, url):
    with pytest.raises(PolicyError, match="https://"):
        world.bridge(VERIFIED.replace("jwks.json", url))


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


def key_set(key, **more):
    return json.dumps({"keys": [jwt.algorithms.ECAlgorithm.to_jwk(key, as_dict=True) | {"kid": "one"} | more]})


async def test_a_refused_token_is_told_which_check_it_failed(paused):
    await paused.start(policy=VERIFIED)
    for presented, cause in [
        (token(iss=f"{ISSUER}/"), "not exactly the policy's `identity.issuer`"),
        (token(aud="billing"), "`identity.audience`"),
        (token(sub=None), "no `sub` claim"),
        (token(kid="two"), "no signing key with its `kid`"),
        (f"Bearer {token()}", "not a signed JSON Web Token"),
    ]:
        with pytest.raises(Denied, match=cause):
            await paused.approve(reviewer=OidcToken(presented))


@pytest.mark.parametrize("served", [False, True])
async def test_a_fault_of_the_key_set_is_named_and_not_blamed_on_the_token(world, paused, served):
    with Scripted() as server:
        for number, (text, error, cause) in enumerate(
            [
                ("<html>", PolicyError, "not JSON .*line 1"),
                (json.dumps({"issuer": ISSUER, "jwks_uri": "x"}), PolicyError, 'no list "keys".*`jwks_uri`'),
                ("[]", PolicyError, 'no list "keys"'),
                (key_set(KEY), PolicyError, "holds a private key"),
                (key_set(KEY.public_key(), use="enc"), Denied, "no signing key"),
            ]
        ):
            server.serve(f"/{number}", text)
            (world.folder / "jwks.json").write_text(text)
            await paused.start(
                policy=VERIFIED.replace("jwks.json", f"{server.url}/{number}" if served else "jwks.json")
            )
            with pytest.raises(error, match=cause):
                await paused.approve(reviewer=OidcToken(token()))


async def test_a_key_set_that_powershell_saved_is_read(world, paused):
    (world.folder / "jwks.json").write_text(key_set(KEY.public_key()), encoding="utf-16")
    await paused.start(policy=VERIFIED)
    await paused.approve(reviewer=OidcToken(token()))
    assert "human_approved" in world.types(paused.id)


async def test_the_issuers_new_key_is_fetched(world, paused, monkeypatch):
    with Scripted() as server:
        server.serve("/keys", key_set(KEY.public_key()))
        await paused.start(policy=VERIFIED.replace("jwks.json", f"{server.url}/keys"))
        with pytest.raises(Denied, match="no signing key"):
            await paused.approve(reviewer=OidcToken(token(OTHER_KEY, kid="two")))
        server.serve("/keys", key_set(OTHER_KEY.public_key(), kid="two"))
        monkeypatch.setattr(key_sets._client(f"{server.url}/keys"), "cooldown_duration", 0)
        await paused.approve(reviewer=OidcToken(token(OTHER_KEY, kid="two")))
    assert "human_approved" in world.types(paused.id)


@pytest.mark.parametrize("served", [False, True])
async def test_an_rsa_key_signs_with_any_rsa_algorithm_unless_it_names_one(world, paused, served):
    key = rsa.generate_private_key(65537, 2048)
    public = jwt.algorithms.RSAAlgorithm.to_jwk(key.public_key(), as_dict=True)
    other = json.loads(key_set(KEY.public_key()))["keys"]
    text = json.dumps({"keys": [*other, public | {"kid": "any"}, public | {"kid": "fixed", "alg": "RS256"}]})
    with Scripted() as server:
        server.serve("/rsa", text)
        (world.folder / "jwks.json").write_text(text)
        await paused.start(policy=VERIFIED.replace("jwks.json", f"{server.url}/rsa" if served else "jwks.json"))
        with pytest.raises(Denied, match="algorithm of its key"):
            await paused.approve(reviewer=OidcToken(token(key, "PS256", "fixed")))
        for algorithm, kid in (("PS256", "any"), ("RS256", "any"), ("RS512", None)):
            assert len(paused.bridge.approvals.pending(reviewer=OidcToken(token(key, algorithm, kid)))) == 1
