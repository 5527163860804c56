"""Nothing that a caller says widens what its credential allows."""

import json

import pytest

from spanseal import Bridge, Denied, LedgerUnavailable, OidcToken
from spanseal.errors import BadInput
from spanseal.evidence.events import new_id
from spanseal.protocol import wire
from spanseal.service import bounds

from support.plain import denial, stored_values
from support.service import Served
from support.world import POLICY

LARGE = {"tool": {"name": "refund"}, "arguments": {"order": 7, "amount": 250}}
DECLARED = {
    "decision_type": "refund",
    "agent": {"id": "support"},
    "model": {"name": "recorded"},
    "authority": {"limit": 100},
    "context": {"ticket": 7},
    "proposed_action": {"tool": "refund", "arguments": LARGE["arguments"]},
}


def authorize(served, credential, **request):
    return served.post(credential, "authorize", **{"id": new_id("req")} | LARGE | request).json()["answer"]


def test_adding_and_revoking_are_signed_and_each_decision_names_its_client(any_world):
    world, served = (
        any_world,
        Served(any_world, POLICY + "  - {id: not-them, when: \"client == 'intern'\", effect: deny}\n"),
    )
    credential = served.credential("bot", "--workspace", "acme")
    bot, intern = served.bridge(credential=credential), served.bridge("intern")
    with bot.run():
        assert denial(bot, "get_order") is None
    assert "not-them" in denial(intern, "get_order")
    firsts = [world.events(entry)[0] for entry in (*world.decisions("run"), *world.decisions())]
    named = [(first.workspace_id, first.payload["metadata"]["spanseal"]["client"]) for first in firsts]
    assert named == [("acme", "bot"), ("acme", "bot"), ("default", "intern")]

    assert world.cli("clients", "revoke", "bot").exit_code == 0
    with pytest.raises(LedgerUnavailable, match="does not accept this credential"):
        denial(bot, "get_order")
    assert [json.loads(line)["name"] for line in world.cli("clients", "list", "--json").stdout.splitlines()] == [
        "intern"
    ]
    assert [world.cli("clients", *words).exit_code for words in (["revoke", "bot"], ["add", "intern"])] == [2, 2]
    assert credential.encode() not in stored_values(world)
    world.assert_verifies()
    world.assert_bundles_verify()


@pytest.mark.parametrize("credential", ["", "spanseal_" + "0" * 64])
def test_a_stranger_gets_nothing(served, credential):
    served.credential()
    statuses = {served.post(credential or "-", wire.path_of(kind)[4:]).status_code for kind in wire.REQUESTS.values()}
    assert (statuses, served.world.decisions()) == ({401}, [])


def test_every_kind_of_request_is_given_to_a_role():
    assert set(wire.REQUESTS.values()) == bounds.FOR_ANY_ROLE ^ bounds.FOR_HOSTS


@pytest.mark.parametrize("observed", [[], ["--observe"]], ids=["enforced", "observed"])
@pytest.mark.parametrize(
    ("subject", "agent", "claims", "refused"),
    [
        ("user:alice", "support", {"team": "eu"}, None),
        ("admin:root", "support", {}, "that subject"),
        (None, "support", {}, "a call with no subject"),
        ("user:alice", "billing", {}, "that agent"),
        ("user:alice", "support", {"roles": ["manager"]}, "one of those claims"),
    ],
)
def test_a_client_names_only_the_subjects_agents_and_claims_that_it_may(
    served, observed, subject, agent, claims, refused
):
    credential = served.credential("bot", "--subjects", "user:*", "--agents", "sup*", "--claims", "team", *observed)
    verdict = authorize(served, credential, tool={"name": "get_order"}, subject=subject, agent=agent, claims=claims)
    assert verdict["effect"] == ("refuse" if refused else "allow")
    assert not refused or verdict["refusal"]["reason"] == f"The client's credential does not allow {refused}."
    (entry,) = served.world.decisions()
    assert (entry.status, "admin:root" in str(served.world.events(entry))) == (
        "denied" if refused else "started",
        False,
    )


def test_with_exactly_one_subject_that_is_the_default(served):
    bridge = served.bridge("laptop", "--subjects", "user:alice")
    with bridge.run():
        assert denial(bridge, "get_order") is None
    assert [entry.subject for entry in served.world.decisions(kind=None)] == ["user:alice"] * 2


def test_the_credential_settles_the_workspace_and_the_mode(served):
    credential = served.credential("bot", "--workspace", "acme")
    for wish in ({"workspace_id": "globex"}, {"mode": "observe"}):
        with pytest.raises(BadInput, match="for the workspace acme, and enforces"):
            Bridge(gate=served.url, credential=credential, **wish)
    for wish in ({"policy": "policy.yaml"}, {"keys": "keys"}, {"require_scope": False}):
        with pytest.raises(BadInput, match="belongs to the gate service"):
            Bridge(gate=served.url, credential=credential, **wish)
    for field in ("workspace_id", "observe"):
        assert served.post(credential, "authorize", id="1", **LARGE, **{field: "x"}).status_code == 400
    assert denial(served.bridge("trial", "--observe", mode="observe"), "delete_order") is None


def test_an_agent_can_neither_approve_nor_say_that_it_was_approved(served):
    credential = served.credential()
    bridge, asked = served.bridge(credential=credential), authorize(served, credential)["decision_id"]
    for attempt in (
        lambda: bridge.record_human_review(asked, reviewer="user:dana", approved=True),
        lambda: bridge.start_decision(
            **DECLARED, policy={"decision": "auto_allowed", "policy_id": "p", "version": "1"}
        ),
        lambda: bridge.record_outcome(asked, {"paid": True}),
        bridge.approvals.pending,
    ):
        with pytest.raises(Denied, match="for the role `host`"):
            attempt()
    claimed = {"resumed": True, "decision_id": asked, "approved_by_application": True}
    assert authorize(served, credential, **claimed)["effect"] == "refuse"
    assert authorize(served, credential, approved_by_application=True, always_ask=True)["effect"] == "ask"
    assert served.post(credential, "authorize", id="1", under=asked, **LARGE).status_code == 403
    assert served.post(credential, "finish", call="1", status="executed").status_code == 400
    assert set(served.world.statuses()) == {"pending"}


def test_a_host_approves_others_calls_by_name_and_its_own_only_with_a_token(served):
    agent, host = served.credential(), served.credential("screens", "--role", "host")
    theirs, own = (authorize(served, each)["decision_id"] for each in (agent, host))
    bridge = served.bridge(credential=host)

    bridge.record_human_review(theirs, reviewer="user:dana", approved=True)
    with pytest.raises(Denied, match="approving its own call"):
        bridge.record_human_review(own, reviewer="user:dana", approved=True)
    with pytest.raises(Exception, match="`identity` section"):  # It gets as far as the check of the token.
        bridge.record_human_review(own, reviewer=OidcToken("a.b.c"), approved=True)

    assert authorize(served, host, resumed=True, decision_id=theirs)["effect"] == "ask"
    assert authorize(served, agent, resumed=True, decision_id=theirs)["effect"] == "allow"


def test_a_hosts_verdict_does_not_override_the_policy(served):
    bridge = served.bridge("app", "--role", "host")
    made = bridge.start_decision(**DECLARED, policy={"decision": "auto_allowed", "policy_id": "p", "version": "1"})
    with bridge.decision_context(made["decision_id"]):
        assert "asks for an approval" in denial(bridge, "refund", **LARGE["arguments"])
    with (
        pytest.raises(BadInput, match="another client"),
        served.bridge("other", "--role", "host").decision_context(made["decision_id"]),
    ):
        pass


def test_another_clients_ids_give_nothing(served):
    world, own, other = served.world, served.credential(), served.credential("other")
    run = {"type": "RunBegan", "decision_id": new_id("dec")}
    served.post(own, "flush", [run])
    asked = authorize(served, own)["decision_id"]
    authorize(served, own, id="call-1", arguments={"amount": 5})
    before = world.sql("SELECT count(*) FROM events")

    records = [
        {"type": "RunEnded", "decision_id": run["decision_id"]},
        {"type": "RunBegan", "decision_id": new_id("dec"), "parent_decision_id": run["decision_id"]},
        {"type": "ModelReplied", "event_id": new_id("evt"), "run": {"decision_id": run["decision_id"]}},
        {"type": "Note", "decision_id": asked, "refusal": {"code": "withdrawn", "reason": "No."}, "ends": True},
        {"type": "UngovernedEnded", "decision_id": asked, "tool": "refund", "status": "executed"},
        {"type": "Finish", "call": "call-1", "status": "executed"},
        {"type": "GiveUp", "call": "call-1", "because": "failed"},
    ]
    assert served.post(other, "flush", records).status_code == 200
    assert served.post(other, "find-asked", decision_id=asked, withdraw=True).json()["answer"] is None
    for path in ("get-approval", "get-decision", "export-evidence"):
        assert served.post(other, path, decision_id=asked).status_code == 403
    assert served.post(other, "authorize", id="2", run={"decision_id": run["decision_id"]}, **LARGE).status_code == 400
    elsewhere = served.credential("globex", "--role", "host", "--workspace", "globex")
    assert served.post(elsewhere, "get-decision", decision_id=asked).status_code == 400

    others = world.sql("SELECT count(*) FROM decisions WHERE workspace_id = 'globex'")[0][0]
    assert world.sql("SELECT count(*) - ? FROM events", others) == before


def test_a_client_cannot_claim_the_history_that_allows_a_call(world):
    policy = "rules: [{id: checked, tools: [pay], when: \"'verify' in history\", effect: allow}]"
    served = Served(world, policy)
    credential, run = served.credential(), {"id": "r", "conversations": ["c"], "started": ["verify"]}
    ran = {"type": "RanUngoverned", "decision_id": new_id("dec"), "seen_by": "span", "tool": "verify", "run": run}
    served.post(credential, "flush", [ran])
    assert authorize(served, credential, tool={"name": "pay"}, run=run)["effect"] == "refuse"


def test_a_result_that_holds_the_credential_is_withheld(served):
    credential = served.credential()
    assert "withheld" in denial(served.bridge(credential=credential), "get_env", f"SPANSEAL_CREDENTIAL={credential}")


@pytest.mark.parametrize(
    "url", ["http://gate.example.com", "http://127.0.0.1.example.com", "https://a:b@localhost", "x"]
)
def test_a_credential_is_never_sent_in_the_clear(url):
    with pytest.raises(BadInput, match="never sent in the clear"):
        Bridge(gate=url, credential="spanseal_x")
