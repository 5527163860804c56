"""`spanseal halt`: what it stops, in which workers, and what the ledger can prove about it."""

import asyncio
import subprocess
import sys

import msgspec
import pytest

from spanseal import Denied
from spanseal.audit.verifying.follower import Follower, Place
from spanseal.audit.verifying.trust import Trust
from spanseal.client.waiting import Answer
from spanseal.errors import Invalid
from spanseal.testing import call

from support import adapters
from support.waiting import until
from support.world import ALLOW_ALL


def halt(world, *flags):
    return world.cli_json("halt", *flags, "--reason", "Fraud is suspected.")["decision_id"]


def runs(bridge, tool="refund", agent="support", subject="user:alice"):
    try:
        with bridge.acting_for(subject), bridge.run(agent), bridge.authorize(tool, {"amount": 5}):
            return True
    except Denied:
        return False


WORKER = """
import sys
from spanseal import Bridge, Denied

bridge = Bridge(sys.argv[1])
for _ in sys.stdin:
    try:
        with bridge.authorize("refund"):
            print("ran", flush=True)
    except Denied as denial:
        print(denial, flush=True)
"""


def test_a_worker_in_another_process_obeys_from_its_next_call_until_the_halt_is_lifted(any_world):
    world, pipe = any_world, subprocess.PIPE
    command = [sys.executable, "-c", WORKER, world.policy(ALLOW_ALL)]
    with subprocess.Popen(command, env=world.environment(), stdin=pipe, stdout=pipe, text=True) as worker:

        def next_call():
            print(file=worker.stdin, flush=True)
            return worker.stdout.readline().strip()

        assert next_call() == "ran"
        halt_id = halt(world, "--by", "user:dana")
        assert next_call().endswith(f"An operator has halted such calls ({halt_id}). Fraud is suspected.")
        assert world.cli_json("halt", "--lift", halt_id)["lifts"] == halt_id
        assert next_call() == "ran"

    assert world.events(halt_id)[0].actor.id == "user:dana"
    assert world.statuses() == ["executed", "denied", "executed"]
    world.assert_verifies()
    world.assert_bundle_verifies(world.export(halt_id))


def test_a_call_is_stopped_if_it_matches_each_kind_of_pattern(world):
    bridge = world.bridge(ALLOW_ALL)
    halt(world, "--tool", "ref*", "--tool", "pay", "--agent", "supp*", "--subject", "user:a*")
    assert [runs(bridge), runs(bridge, "pay")] == [False, False]
    assert [runs(bridge, "get_order"), runs(bridge, agent="billing"), runs(bridge, subject="user:bob")] == [True] * 3
    world.assert_verifies()


def test_an_agent_or_subject_that_is_not_known_could_be_the_halted_one(world):
    bridge = world.bridge(ALLOW_ALL)
    halt(world, "--agent", "billing", "--subject", "user:bob")
    with pytest.raises(Denied, match="halted"), bridge.authorize("refund"):
        pass


def test_a_halt_covers_every_workspace_unless_it_names_one(any_world):
    acme, globex = (any_world.bridge(ALLOW_ALL, workspace_id=name) for name in ("acme", "globex"))
    halt(any_world, "--workspace", "acme")
    assert (runs(acme), runs(globex)) == (False, True)
    halt(any_world)
    assert not runs(globex)
    any_world.assert_verifies()


def test_a_halt_for_a_time_ends_by_itself(any_world, skip_ahead):
    bridge = any_world.bridge(ALLOW_ALL)
    halt_id = halt(any_world, "--for", "1h")
    skip_ahead(minutes=59)
    assert not runs(bridge)
    skip_ahead(minutes=61)
    assert runs(bridge)
    assert any_world.cli_json("status")["halts"] == []
    assert any_world.cli("halt", "--lift", halt_id).exit_code == 2
    assert Follower().poll(any_world.location, Trust).place.standing.halts == {}


@pytest.mark.parametrize("adapter", [adapters.on_agent_framework, adapters.on_agentchat, adapters.on_core])
@pytest.mark.parametrize("mode", ["enforce", "observe"])
async def test_every_adapter_obeys_even_in_observe_mode(world, adapter, mode):
    bridge = world.bridge(mode=mode)
    halt(world, "--tool", "refund")
    told = await adapter(
        bridge, world.tools, adapters.call("refund", order=1, amount=5), adapters.call("get_order", order=1)
    )
    assert "An operator has halted such calls" in told[0]
    assert (world.ran, world.statuses()) == ([("get_order", 1)], ["denied", "executed"])
    world.assert_verifies()


def test_a_bridge_without_a_policy_obeys_too(world):
    bridge = world.bridge(None, require_scope=False)
    halt(world)
    assert not runs(bridge)
    world.assert_verifies()


async def test_a_halted_approval_can_be_used_afterwards(any_world, run):
    world, bridge = any_world, any_world.bridge()
    agent = world.agent(bridge, call("refund", order=1, amount=250), "Done.")
    session = agent.create_session()
    (request,) = (await run(agent, session=session)).user_input_requests
    approval = await bridge.review(request, approved=True, reviewer="user:dana")
    halt_id = halt(world)

    with pytest.raises(Denied, match="halted"):
        await run(agent, approval, session=session)
    assert world.ran == []

    world.cli("halt", "--lift", halt_id)
    await run(agent, approval, session=session)
    assert (len(world.ran), world.statuses()) == (1, ["executed"])
    world.assert_verifies()


def hosts_decision(bridge):
    return bridge.start_decision(
        decision_type="refund",
        agent={"id": "support"},
        authority={"scope": "refunds"},
        model={"name": "scripted"},
        context={"ticket": 7},
        proposed_action={"tool": "refund", "arguments": {"amount": 5}},
        policy={"decision": "auto_allowed", "policy_id": "host", "version": "1"},
    )["decision_id"]


def test_a_hosts_decision_waits_for_the_halt_to_end(world):
    bridge = world.bridge(None)
    with bridge.decision_context(hosts_decision(bridge)):
        halt_id = halt(world, "--subject", "user:alice")
        assert not runs(bridge)
        world.cli("halt", "--lift", halt_id)
        halt(world, "--subject", "user:bob")
        assert runs(bridge)
    world.assert_verifies()


@pytest.mark.parametrize("edit", ["DELETE FROM halts", "UPDATE halts SET until = '2001'"])
def test_the_signed_events_alone_show_a_call_that_was_admitted_under_a_halt(any_world, edit):
    world = any_world
    assert runs(bridge := world.bridge(ALLOW_ALL))
    halt_id = halt(world, "--tool", "refund")
    saved = msgspec.json.encode(Follower().poll(world.location, Trust).place)
    world.sql(edit)

    assert runs(bridge)

    finding = f"{world.decisions()[-1].decision_id} was cleared to run while the halt {halt_id} was in force."
    result = world.cli("verify")
    assert (result.exit_code, finding in result.output) == (1, True)
    with pytest.raises(Invalid, match=finding):
        Follower(msgspec.json.decode(saved, type=Place)).poll(world.location, Trust)


def test_a_halt_whose_row_was_deleted_can_be_lifted_once(world):
    bridge = world.bridge(ALLOW_ALL)
    halt_id = halt(world)
    world.sql("DELETE FROM halts")
    assert [world.cli("halt", "--lift", halt_id).exit_code for _ in range(2)] == [0, 2]
    assert runs(bridge)
    world.assert_verifies()


def test_a_name_that_no_call_has_had_gets_a_warning(world):
    assert runs(world.bridge(ALLOW_ALL))
    assert world.cli("halt", "--tool", "ref*", "--workspace", "default", "--reason", "x").stderr == ""
    result = world.cli("halt", "--tool", "Refund", "--subject", "alice", "--workspace", "acme", "--reason", "x")
    assert "Halted all calls of Refund for alice in the workspace acme, until it is lifted." in result.stdout
    assert [line.partition(" had ")[2].partition(".")[0] for line in result.stderr.splitlines()] == [
        "the tool Refund",
        "the subject alice",
        "the workspace acme",
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--reason"),
        (["--reason", " "], "required"),
        (["--reason", "x", "--tool", "refund,pay"], "Repeat the option"),
        (["--reason", "x", "--tool", "refund pay"], "no spaces"),
        (["--reason", "x", "--subject", ""], "required"),
        (["--reason", "x", "--for", "1 hour"], "such as 90s"),
        (["--lift", "dec_none"], "not a halt that is in force"),
        (["--lift", "dec_none", "--tool", "refund"], "ends a whole halt"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_signed(world, flags, cause):
    world.bridge()
    result = world.cli("halt", *flags)
    assert (result.exit_code, cause in result.stderr, world.decisions("halt")) == (2, True, [])


def test_a_mistyped_ledger_is_not_made(world):
    result = world.cli("halt", "--reason", "x")
    assert (result.exit_code, "There is no ledger" in result.stderr, list(world.folder.iterdir())) == (2, True, [])


@pytest.mark.parametrize(("then", "said"), [("lift", "refunded"), ("revoke", "revoked"), ("time out", "halted")])
async def test_an_approved_call_that_waits_in_place_goes_on_waiting_under_a_halt(world, then, said):
    imposed = []

    def approve_under_a_halt(question):
        imposed.append(world.cli_json("halt", "--reason", "Fraud")["decision_id"])
        return Answer(approved=True, reviewer="user:dana")

    bridge, refund = (
        world.bridge(ask_timeout=2 if then == "time out" else 60),
        adapters.call("refund", order=1, amount=250),
    )
    running = asyncio.create_task(adapters.on_agentchat(bridge, world.tools, refund, ask=approve_under_a_halt))
    if then != "time out":
        (call,) = await asyncio.to_thread(until, lambda: imposed and world.decisions())
        await asyncio.to_thread(until, lambda: world.payloads(call, "incident_flagged"))
        approval = await asyncio.to_thread(bridge.approvals.get, call.decision_id)
        assert (approval.status, approval.halt_id, running.done()) == ("approved", imposed[0], False)
        revoke = ("approvals", "revoke", call.decision_id, "--reviewer", "user:dana")
        assert world.cli(*(("halt", "--lift", *imposed) if then == "lift" else revoke)).exit_code == 0

    (told,) = await running

    assert (said in told, len(world.ran)) == (True, then == "lift")
    assert world.statuses() == ["executed" if then == "lift" else "denied"]
    world.assert_verifies()
