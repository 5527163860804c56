"""`acting_for(OidcToken(...))`: the subject and the claims are the identity provider's word, and not the client's."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from spanseal import Denied, OidcToken, PolicyError

from support.plain import denial
from support.service import Served
from support.tokens import IDENTITY, ISSUER, OTHER_KEY, publish_keys, token
from support.waiting import until

POLICY = f"""
subject_identity: {{issuer: '{ISSUER}', audience: agents, jwks: jwks.json, prefix: 'user:'}}
{IDENTITY}
rules:
  - {{id: staff, tools: [read], when: "'staff' in claims.roles", effect: allow}}
  - {{id: asks, tools: [pay], when: "'staff' in claims.roles", effect: ask, reviewers: ["*"]}}
"""


def access_token(**changes):
    return OidcToken(
        token(header_typ="at+jwt", **{"aud": "agents", "sub": "alice", "scope": "a", "roles": ["staff"]} | changes)
    )


@pytest.fixture(params=["embedded", "service"])
def bridge(request, world):
    publish_keys(world.folder)
    if request.param == "embedded":
        return world.bridge(POLICY, ask_timeout=60)
    return Served(world, POLICY).bridge("app", "--role", "host", "--subjects", "user:*", ask_timeout=60)


def test_a_call_is_judged_and_signed_with_what_the_token_says(world, bridge):
    for roles, runs in ((["staff"], True), (["guest"], False)):
        with bridge.acting_for(given := access_token(roles=roles)), bridge.run():
            assert (denial(bridge, "read") is None) == runs
    assert {entry.subject for entry in world.decisions(kind=None)} == {"user:alice"}
    assert given.token.encode() not in world.stored_bytes()


@pytest.mark.parametrize(
    "changes",
    [{"key": OTHER_KEY}, {"aud": "approvals"}, {"aud": ["agents", "approvals"]}, {"typ": "ID"}, {"exp": 1}],
    ids="-".join,
)
def test_a_token_that_is_not_this_users_access_token_is_refused(bridge, changes):
    with pytest.raises(Denied, match="The user's token was refused"):
        bridge.acting_for(access_token(**changes))


def test_a_token_that_has_expired_since_denies_new_calls_but_not_one_that_waits(world, bridge):
    acting = bridge.acting_for(access_token(exp=time.time() + 30))

    def pay():
        with acting:
            return denial(bridge, "pay")

    with ThreadPoolExecutor() as pool:
        paying = pool.submit(pay)
        until(lambda: world.statuses() == ["pending"])
        asked = world.decisions()[0].decision_id
        for users in (access_token(sub="dana"), OidcToken(token(aud=["approvals", "agents"], azp="approvals"))):
            with pytest.raises(Denied, match="The reviewer's token was refused"):
                bridge.record_human_review(asked, reviewer=users, approved=True)
        with pytest.MonkeyPatch.context() as patched:
            patched.setattr("spanseal.approvals.identity.CLOCK_LEEWAY_SECONDS", -60)
            bridge.record_human_review(asked, reviewer=OidcToken(token()), approved=True)
            assert paying.result() is None
            assert "it has expired" in pay()


def test_a_client_cannot_add_to_a_tokens_claims_or_go_beyond_its_subjects(world):
    publish_keys(world.folder)
    served = Served(world, POLICY)
    credential = served.credential("bot", "--subjects", "user:a*")
    for number, (given, effect) in enumerate([({}, "allow"), ({"roles": []}, "refuse"), ({"sub": "bob"}, "refuse")]):
        request = {"tool": {"name": "read"}, "arguments": {}, "subject": "user:al", "claims": {"roles": ["staff"]}}
        reply = served.post(
            credential, "authorize", id=str(number), token={"token": access_token(**given).token}, **request
        )
        assert reply.json()["answer"]["effect"] == effect


def test_the_two_sections_cannot_share_an_audience(world):
    with pytest.raises(PolicyError, match="an audience of its own"):
        world.bridge(POLICY.replace("audience: agents", "audience: approvals"))
