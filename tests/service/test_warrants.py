"""A warrant is for one admitted call, at one service, once."""

import json
import logging
import shutil
import sqlite3

import httpx
import jwt
import pytest

from spanseal import Denied, LedgerUnavailable, PolicyError, check_warrant
from spanseal.client.endings import Ending
from spanseal.client.proposal import Proposal, Tool
from spanseal.errors import BadInput
from spanseal.evidence.warrants import WarrantKey
from spanseal.ledger.keyring import Keyring
from spanseal.testing import call

from support import released
from support.manual import blocks, execute
from support.plain import denial, stored_values
from support.service import Served
from support.world import ALLOW_ALL, POLICY, World, run_program

WARRANTS = "warrants:\n  - {tools: [refund], audience: payments}\n"
ONE_ONLY = ALLOW_ALL + WARRANTS + "limits:\n  - {id: one, tools: [refund], max: 1, per: workspace}\n"
SMALL = {"order": 7, "amount": 12.5}
REFUND = {"tool": {"name": "refund"}, "arguments": SMALL}


@pytest.fixture(params=["embedded", "service"])
def connect(request):
    def connect(world, policy=POLICY + WARRANTS, observe=False):
        if request.param == "embedded":
            return world.bridge(policy, mode="observe" if observe else "enforce")
        return Served(world, policy).bridge("bot", "--audiences", "pay*", *["--observe"] * observe)

    return connect


def warrant_of(bridge, tool="refund", arguments=SMALL):
    with bridge.acting_for("user:alice"), bridge.authorize(tool, arguments) as permit:
        assert permit.warrant == bridge.current_warrant
    return permit.warrant


def check(world, warrant, **changes):
    expected = {"audience": "payments", "tool": "refund", "arguments": SMALL, "seen": lambda _: False}
    return check_warrant(warrant, world.cli("keys", "jwks").stdout, **expected | changes)


def warrant_keys(world):
    return list(world.keys.glob("warrant-*"))


def test_an_admitted_call_has_a_warrant_that_is_stored_and_logged_nowhere(any_world, connect, caplog):
    caplog.set_level(logging.DEBUG)
    bridge = connect(any_world)
    with bridge.run(agent="support"):
        warrant = warrant_of(bridge)
        assert (warrant_of(bridge, "get_order"), bridge.current_warrant) == (None, None)
    claims, entry = check(any_world, warrant), any_world.decisions()[0]
    assert [claims[name] for name in ("txn", "sub", "req_wl")] == [entry.decision_id, "user:alice", "support"]
    assert (claims["exp"] - claims["iat"], claims["tctx"]["trace_id"]) == (60, entry.trace_id)
    assert "12.5" not in json.dumps(claims)
    left = stored_values(any_world) + (caplog.text + "".join(span.to_json() for span in any_world.spans())).encode()
    for part in (warrant.rpartition(".")[2], claims["tctx"]["salt"], claims["tctx"]["arguments_sha256"]):
        assert part.encode() not in left
    any_world.assert_verifies()


async def test_an_agents_tool_gets_a_warrant_for_the_arguments_that_the_policy_judged(world, connect):
    bridge, got = connect(world), []

    def refund(order: int, amount: float, currency: str = "USD") -> str:
        got.append(bridge.current_warrant)
        return "done"

    await world.agent(bridge, call("refund", order=7, amount=20), "Done.", tools=[refund]).run("Refund.")
    assert check(world, got[0], arguments={"currency": "USD", "amount": 20.0, "order": 7})
    with pytest.raises(Denied, match="other arguments"):
        check(world, got[0], arguments={"order": 7, "amount": 20})


def test_a_warrant_is_good_for_nothing_else(world, make_world, skip_ahead):
    warrant, asked = warrant_of(world.bridge(POLICY + WARRANTS)), []
    header, claims = jwt.get_unverified_header(warrant), check(world, warrant)
    key = Keyring(world.keys).warrant_key(None)
    other = warrant_of(make_world().bridge(POLICY + WARRANTS))
    for token, changes, cause in [
        (None, {}, "has no warrant"),
        ("\ud800.x", {}, "malformed"),
        ("a.b.c", {}, "malformed"),
        (warrant, {"audience": "shipping"}, "another service"),
        (warrant, {"tool": "pay"}, "another tool"),
        (warrant, {"arguments": SMALL | {"amount": 125}}, "other arguments"),
        (warrant, {"arguments": SMALL | {"to": None}}, "other arguments"),
        (warrant, {"arguments": SMALL | {"amount": float("nan")}}, "other arguments"),
        (other, {}, "not in the JWKS"),
        (warrant.rpartition(".")[0] + "." + other.rpartition(".")[2], {}, "signature is wrong"),
        (jwt.encode(claims, None, "none", header | {"alg": "none"}), {}, "signature is wrong"),
        (jwt.encode(claims, key.jwk["x"], "HS256", header | {"alg": "HS256"}), {}, "signature is wrong"),
        (jwt.encode(claims, key._key, "EdDSA", header | {"typ": "JWT"}), {}, "another kind"),
        (key.sign(claims | {"iat": claims["iat"] + 600, "exp": claims["exp"] + 600}), {}, "dated ahead"),
    ]:
        with pytest.raises(Denied, match=cause):
            check(world, token, seen=asked.append, **changes)
    assert asked == []
    with pytest.raises(Denied, match="used before"):
        check(world, warrant, seen=lambda txn: txn == claims["txn"])
    with pytest.raises(BadInput, match="True or False"):
        check(world, warrant, seen=set().add)
    skip_ahead(seconds=90)
    with pytest.raises(Denied, match="expired"):
        check(world, warrant)


@pytest.mark.parametrize("value", [2**53 + 1, b"bytes", "\ud800"])
def test_arguments_that_a_warrant_cannot_bind_exactly_are_refused(world, connect, value):
    assert "Give as text" in denial(connect(world, ALLOW_ALL + WARRANTS), "refund", order=value)


def test_none_is_issued_for_an_observed_or_ungoverned_call(world, make_world, connect):
    assert warrant_of(connect(world, observe=True)) is None
    assert warrant_of(make_world().bridge(None, require_scope=False)) is None


def test_a_warrant_is_signed_only_once_its_decision_is_committed(world, connect, monkeypatch):
    bridge, sign, stored = connect(world), WarrantKey.sign, []

    def watched(key, claims):
        with world.location.read() as records:
            stored.append(records.entry(claims["txn"]).status)
        return sign(key, claims)

    monkeypatch.setattr(WarrantKey, "sign", watched)
    warrant_of(bridge)
    assert denial(bridge, "refund", amount="much")
    assert stored == ["started"]


def test_an_approved_call_names_its_approvers_and_its_approval_stays_used(world):
    served = Served(world, POLICY + WARRANTS)
    credential, large = served.credential("bot", "--audiences", "payments"), {"amount": 250}

    def ask(call):
        request = REFUND | {"arguments": large, "defer": True}
        return served.post(credential, "authorize", id=call, **request).json()["answer"]

    assert "warrant" not in (asked := ask("1"))
    assert world.cli("approvals", "approve", asked["decision_id"], "--reviewer", "user:dana").exit_code == 0
    assert check(world, ask("2")["warrant"], arguments=large)["tctx"]["approved_by"] == ["user:dana"]
    served.post(credential, "give-up", call="2", because="failed").raise_for_status()
    assert ask("3")["effect"] == "ask"


def test_each_call_under_a_hosts_decision_has_a_warrant_of_its_own(world):
    bridge = world.bridge(ALLOW_ALL + WARRANTS)
    started = bridge.start_decision(
        decision_type="refund",
        agent={"id": "support"},
        model={"name": "recorded"},
        authority={"limit": 100},
        context={"ticket": 7},
        proposed_action={"tool": "refund", "arguments": SMALL},
        policy={"policy_id": "host", "version": "1", "decision": "auto_allowed"},
        max_tool_calls=2,
    )
    with bridge.decision_context(decision_id := started["decision_id"]):
        assert [check(world, warrant_of(bridge))["txn"] for _ in "12"] == [f"{decision_id}.1", f"{decision_id}.2"]


def test_a_repeated_request_gets_the_first_expiry_at_any_gate(any_world, skip_ahead):
    first, second = Served(any_world, ONE_ONLY), Served(any_world, ONE_ONLY)
    credential = first.credential("bot", "--audiences", "payments")
    warrant = first.post(credential, "authorize", id="1", **REFUND).json()["answer"]["warrant"]
    skip_ahead(seconds=40)
    assert second.post(credential, "authorize", id="1", **REFUND).json()["answer"]["warrant"] == warrant
    assert second.post(credential, "authorize", id="1", **REFUND | {"arguments": {"amount": 99}}).status_code == 400
    ((request, held),) = any_world.sql("SELECT request, held FROM requests")
    assert warrant.rpartition(".")[2].encode() not in Keyring(any_world.keys).secret().decrypt(request, held)


@pytest.mark.parametrize(
    ("path", "end"),
    [
        ("give-up", {"because": "failed"}),
        ("never-started", {"because": "not_run"}),
        ("never-started", {"because": "changed"}),
        ("finish", {"status": "paused", "resumes": True}),
    ],
)
def test_once_a_warrant_is_out_nothing_gives_back_the_share_of_a_limit(world, path, end):
    served = Served(world, ONE_ONLY)
    credential = served.credential("bot", "--audiences", "payments")
    assert served.post(credential, "authorize", id="1", **REFUND).json()["answer"]["warrant"]
    served.post(credential, path, call="1", **end).raise_for_status()
    assert served.post(credential, "authorize", id="2", **REFUND).json()["answer"]["rule_id"] == "one"
    assert world.statuses()[0] in ("unknown", "paused")
    world.assert_verifies()


async def test_a_call_that_paused_with_a_warrant_takes_a_second_share_to_go_on(world, connect):
    client = connect(world, ONE_ONLY)._client
    permit = await client.authorize(proposal := Proposal(Tool("refund"), SMALL))
    assert permit.warrant not in repr(vars(permit))
    await permit.start(SMALL)
    await permit.finish(Ending("paused", resumes=True))
    permit.close()
    with pytest.raises(Denied, match="denied by one"):
        await client.authorize(proposal)


def test_a_client_gets_warrants_only_for_its_audiences(world):
    served = Served(world, POLICY + WARRANTS)
    for bridge in (served.bridge("bot"), served.bridge("other", "--audiences", "shipping")):
        for amount in (5, 500):  # Nobody is asked to approve what cannot run.
            assert "does not allow the warrant for payments" in denial(bridge, "refund", amount=amount)
        assert denial(bridge, "get_order") is None


def test_the_gate_publishes_the_key_which_is_not_one_of_the_ledgers(served):
    published = httpx.get(f"{served.url}/.well-known/jwks.json", trust_env=False).json()
    assert published == served.world.cli_json("keys", "jwks")
    assert [set(key) for key in published["keys"]] == [{"kty", "crv", "x", "kid", "alg", "use"}]
    assert len(served.world.cli("keys", "list", "--json").stdout.splitlines()) == 1


def test_a_result_that_holds_the_key_is_withheld(world):
    bridge = world.bridge(ALLOW_ALL)
    for _ in "12":
        with pytest.raises(Denied, match="ran"):
            bridge.guard(lambda: warrant_keys(world)[0].read_text(), name="grep")()
        world.cli("keys", "rotate", "--warrants")


@pytest.mark.parametrize(("version", "command"), [(1, ["keys", "init"]), (2, ["keys", "init"]), (2, ["migrate"])])
def test_an_upgraded_ledger_gets_one_key_for_all_copies_of_its_folder(any_world, time_machine, version, command):
    world = any_world
    released.restore(world, version, time_machine)
    copy = World(world.folder, world.ledger, keys="copy")
    shutil.copytree(world.keys, copy.keys)
    bridge = copy.bridge(ONE_ONLY)
    world.closers.append(copy.close)
    assert warrant_of(bridge, "get_order") is None
    with pytest.raises(LedgerUnavailable, match="spanseal keys init"):
        warrant_of(bridge)

    assert world.cli(*command).exit_code == 0
    assert "Copy it from" in copy.cli(*command).stderr
    with pytest.raises(LedgerUnavailable, match="Copy it from"):
        warrant_of(bridge)
    assert warrant_keys(copy) == []
    shutil.copy(*warrant_keys(world), copy.keys)
    assert check(world, warrant_of(bridge))


def test_a_key_that_is_made_before_the_upgrade_is_the_one_after_it(world, time_machine):
    released.restore(world, 2, time_machine)
    assert world.cli("keys", "init").exit_code == 0
    published = world.cli_json("keys", "jwks")
    assert check(world, warrant_of(world.bridge(ONE_ONLY)))
    assert world.sql("SELECT key_id FROM warrant_key") == [(published["keys"][0]["kid"],)]


def test_a_keys_folder_that_cannot_be_written_serves_a_policy_without_warrants(world, time_machine, monkeypatch):
    def read_only(*_, **__):  # File modes do not stop root.
        raise OSError(30, "Read-only file system")

    released.restore(world, 2, time_machine)
    monkeypatch.setattr("spanseal.ledger.keyring.replacing", read_only)
    migrated = world.cli("migrate")
    assert (migrated.exit_code, "cannot sign warrants" in migrated.stderr) == (0, True)
    assert warrant_of(world.bridge(ALLOW_ALL)) is None


def test_a_running_gate_follows_a_rotation(world, connect):
    before = warrant_of(bridge := connect(world))
    assert world.cli("keys", "rotate", "--warrants").exit_code == 0
    assert (bool(check(world, warrant_of(bridge))), len(warrant_keys(world))) == (True, 1)
    with pytest.raises(Denied, match="not in the JWKS"):
        check(world, before)


@pytest.mark.parametrize("audience", ['"a, b"', '"pay*"', "null", "[a, b]"])
def test_an_audience_is_one_name(world, audience):
    with pytest.raises(PolicyError, match=r"policy.yaml:3: `audience`"):
        world.bridge(ALLOW_ALL + WARRANTS.replace("payments", audience))


async def test_the_page_pays_once(world):
    bridge, database, paid = (
        world.bridge(ALLOW_ALL + blocks("gate-service#Warrants", "yaml")[0]),
        sqlite3.connect(":memory:"),
        [],
    )
    database.execute("CREATE TABLE warrants (id TEXT PRIMARY KEY)")
    names = {"database": database, "jwks": world.cli("keys", "jwks").stdout, "pay": lambda **sent: paid.append(sent)}
    handle = (await execute(blocks("gate-service#Warrants", "python")[0], **names))["handle_refund"]
    async with bridge.authorize("refund", SMALL) as permit:
        handle(permit.warrant, SMALL)
    with pytest.raises(Denied, match="used before"):
        handle(permit.warrant, SMALL)
    assert paid == [SMALL | {"idempotency_key": permit.decision_id}]


def test_checking_loads_no_gate_or_framework(tmp_path):
    program = "import sys; from spanseal import check_warrant; print(*sys.modules)"
    loaded = set(run_program("-c", program, cwd=tmp_path).stdout.split())
    assert "spanseal.evidence.warrants" in loaded
    assert not loaded & {"agent_framework", "opentelemetry", "pydantic", "spanseal.ledger", "spanseal.policy"}
