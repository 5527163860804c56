"""`spanseal erase`."""

import asyncio
import json
import re
import shlex

import pytest
from msgspec import msgpack

from spanseal import Denied, SpansealError
from spanseal.approvals import erasing
from spanseal.evidence.commitments import commitment
from spanseal.ledger.keyring import Keyring
from spanseal.ledger.state import erasure
from spanseal.testing import call

from support.manual import text_of
from support.paused import Paused
from support.plain import denial
from support.service import Served
from support.tokens import IDENTITY, publish_keys
from support.traces import approved_refund, support_chat
from support.workers import Worker

POLICY = """default: allow
facts:
  - {id: paid, tools: [get_order], key: args.order, value: result.paid, expires: 1h}
rules:
  - {id: unknown, tools: [refund], when: "!(args.order in facts.paid)", effect: deny}
  - {id: large, tools: [refund], when: args.amount > 100, effect: ask}
  - {id: tainted, tools: [send], when: "'get_order' in history", effect: deny}
limits:
  - {id: budget, tools: [refund], per: subject, window: 24h, sum: args.amount, max: 300}
retain:
  - {tools: [refund], for: 400d}
"""
ASKING = "rules: [{id: large, tools: [refund], effect: ask}]\n"
HELD = "SELECT arguments FROM approvals UNION ALL SELECT circumstances FROM approvals"
EVERYTHING = f"SELECT seed FROM decisions WHERE kind IN ('run', 'tool') UNION ALL {HELD} " + (
    "UNION ALL SELECT value FROM facts UNION ALL SELECT arguments FROM retained"
)


def erase(world, *flags):
    result = world.cli("erase", *flags, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def secrets(world, query=EVERYTHING):
    return {bytes(value) for (value,) in world.sql(query) if value}


def erased(world):
    return {decision_id for (decision_id,) in world.sql("SELECT decision_id FROM decisions WHERE seed IS NULL")}


def shop(bridge, subject, amount=50):
    with bridge.acting_for(subject, claims={"tenant": "acme"}), bridge.run(conversation=subject):
        assert denial(bridge, "get_order", {"paid": 500}, order=1) is None
        assert denial(bridge, "refund", order=1, amount=amount) is None


def hosts_decision(bridge, **options):
    return bridge.start_decision(
        decision_type="refund",
        agent={"id": "support"},
        authority={"acting_for": "shop"},
        model={"name": "scripted"},
        context={"prompt_version": "1"},
        proposed_action={"tool": "refund", "arguments": {"order": 1}},
        policy={"policy_id": "host", "version": "1", "decision": "auto_allowed"},
        **options,
    )["decision_id"]


async def test_all_of_one_subjects_values_go_and_nobody_elses(any_world):
    world, bridge = any_world, any_world.bridge(POLICY)
    shop(bridge, "user:bob")
    bobs = secrets(world)
    shop(bridge, "user:alice")
    paused = Paused(world, lambda agent, **options: agent.run("Go", **options))
    await paused.start(policy=ASKING)
    refund = world.decisions(subject="user:alice", tool="refund")[0]
    disclose = ("disclose", refund.decision_id, "arguments", "--value", '{"order": 1, "amount": 50}', "--force")
    assert world.cli(*disclose, "-o", "value.json").exit_code == 0

    report = erase(world, "--subject", "user:alice", "--by", "user:dpo")

    assert secrets(world) == bobs
    assert [report[name] for name in ("seeds", "facts", "held", "retained", "ended")] == [5, 1, 1, 1, 1]
    assert world.cli(*disclose, "-o", "again.json").exit_code == 2
    (record,) = report["signed_in"]
    assert set(world.events(record)[0].payload["proposed_action"]["erased"]) == erased(world)
    assert "user:dpo erased the values of 5 decisions for user:alice" in world.cli("show", record).output
    assert ("PostgreSQL keeps" in report["notes"][-1], report["vacuumed"]) == (
        not world.location.path,
        bool(world.location.path),
    )
    assert world.cli("verify", "--strict").exit_code == 0
    for entry in (refund, paused.id, record):
        world.assert_bundle_verifies(world.export(entry))
    assert erase(world, "--subject", "user:alice")["signed_in"] == []


def test_no_copy_is_left_in_the_files_while_workers_keep_them_open(world):
    bridge, bobs, alices = world.bridge(POLICY), set(), set()
    for _ in range(15):  # Each replaces the fact, and together they split pages.
        for subject, theirs in (("user:alice", alices), ("user:bob", bobs)):
            shop(bridge, subject, amount=1)
            theirs |= secrets(world) - alices - bobs

    with Worker() as worker:
        worker.open(world, "default: allow\n")
        assert "still hold old copies" in world.cli("erase", "--subject", "user:alice", "--no-vacuum").output
        stored = world.stored_bytes()
        assert any(value in stored for value in alices)
        worker.tell("spend", 10)
        assert erase(world, "--subject", "user:alice")["vacuumed"]
        worker.hear()
        stored = world.stored_bytes()
        assert not any(value in stored for value in alices)
        assert all(value in stored for value in secrets(world) & bobs)
        worker.do("spend", 1)
        assert (len(worker.ran), worker.errors) == (11, [])
    shop(bridge, "user:bob")
    world.assert_verifies()


def test_a_long_reader_that_keeps_old_pages_alive_is_not_passed_over(world, monkeypatch):
    monkeypatch.setattr(erasure, "LOCK_TIMEOUT_SECONDS", 0.3)
    shop(world.bridge(POLICY), "user:alice")
    hers = secrets(world)
    with world.location.read():
        result = world.cli("erase", "--subject", "user:alice")
    assert (result.exit_code, "done and signed" in result.output, "A long read" in result.output) == (2, True, True)
    erase(world, "--subject", "user:alice")
    assert not any(value in world.stored_bytes() for value in hers)


def test_no_limit_and_no_history_is_reset(any_world):
    bridge = any_world.bridge(POLICY)
    for _ in range(3):
        shop(bridge, "user:alice", amount=100)
    erase(any_world, "--subject", "user:alice")

    with bridge.acting_for("user:alice"), bridge.run(conversation="user:alice"):
        assert "tainted" in denial(bridge, "send")
        assert "unknown" in denial(bridge, "refund", order=1, amount=1)
        denial(bridge, "get_order", {"paid": 500}, order=1)
        assert "budget" in denial(bridge, "refund", order=1, amount=1)


@pytest.mark.parametrize("approved", [False, True])
async def test_a_paused_call_never_runs_and_the_model_is_told_why(world, run, approved):
    await (paused := Paused(world, run)).start()
    if approved:
        await paused.approve()
    erase(world, "--decision", paused.id)

    assert paused.bridge.approvals.pending() == []
    assert "were erased" in (await paused.resume())[0]
    assert (world.ran, world.statuses(), secrets(world, HELD)) == ([], ["denied"], set())
    world.assert_verifies()


async def test_a_call_that_waits_in_place_is_denied(world):
    bridge = world.bridge(ASKING)

    async def refund():
        async with bridge.authorize("refund", {"amount": 1}, ask_timeout=60):
            pytest.fail("It ran.")

    waiting = asyncio.create_task(refund())
    while not (calls := world.decisions()):
        await asyncio.sleep(0.01)
    erase(world, "--decision", calls[0].decision_id)
    with pytest.raises(Denied, match="were erased"):
        await waiting


def test_a_running_call_is_recorded_and_teaches_nothing(any_world):
    bridge = any_world.bridge(POLICY)
    with bridge.acting_for("user:alice"), bridge.run(), bridge.authorize("get_order", {"order": 1}) as permit:
        assert erase(any_world, "--subject", "user:alice")["unfinished"] == 2
        permit.result = {"paid": 500}
    assert (any_world.statuses(), secrets(any_world)) == (["executed"], set())
    any_world.assert_verifies()


def test_a_remote_clients_recent_calls_lose_their_claims_and_no_rule_on_results_gets_laxer(any_world):
    rule = "{id: eu, tools: [read], when: \"result == 'x' && has(claims.tenant)\", withhold: true}"
    bridge = Served(any_world, f"{POLICY}results: [{rule}]").bridge("bot", "--claims", "tenant")

    def held():
        secret, rows = Keyring(any_world.keys).secret(), any_world.sql("SELECT request, held FROM requests")
        found = [msgpack.decode(secret.decrypt(request, bytes(sealed))) for request, sealed in rows if sealed]
        return [part for each in found for part in (each["claims"], each["call"]) if part]

    @bridge.guard
    def read():
        assert denial(bridge, "refund", order=9, amount=1)
        assert (len(held()), {"tenant": "acme"} in held()) == (3, True)
        for _ in range(2):
            erase(any_world, "--subject", "user:alice")
            assert held() == []
        return "x"

    with bridge.acting_for("user:alice", claims={"tenant": "acme"}), pytest.raises(Denied, match="eu"):
        read()
    assert any_world.statuses() == ["executed", "denied"]
    any_world.sql("UPDATE requests SET held = ?", b"altered")
    erase(any_world, "--subject", "user:alice")
    assert not secrets(any_world, "SELECT held FROM requests WHERE decision_id IS NOT NULL")
    any_world.assert_verifies()


async def test_a_waiting_call_that_holds_a_copy_of_an_erased_fact_is_ended(world):
    async def get_order(order: int) -> dict:
        """Look up an order."""
        return {"paid": 500}

    publish_keys(world.folder)
    bridge = world.bridge(
        POLICY.replace("effect: ask", "effect: ask, reviewer_when: 'size(facts.paid) > 0'") + IDENTITY
    )
    script = (call("get_order", order=1), call("refund", order=1, amount=250))
    agent = world.agent(bridge, *script, tools=[get_order, world.refund])
    with bridge.acting_for("user:alice"):
        await agent.run("Go", session=agent.create_session())
    assert secrets(world, HELD)

    erase(world, "--decision", world.decisions()[0].decision_id)
    assert (world.statuses(), secrets(world, HELD)) == (["executed", "denied"], set())


def test_a_worker_that_knows_a_hosts_decision_admits_no_more_under_it_and_its_key_never_pays_again(world):
    bridge = world.bridge("default: allow\nretain: [{tools: [refund], for: 1d}]\n")
    options = {"max_tool_calls": 3, "idempotency_key": "order-1"}
    decision_id, other = hosts_decision(bridge, **options), hosts_decision(bridge)
    with bridge.acting_for("user:alice"), bridge.decision_context(decision_id):
        assert denial(bridge, "refund", order=1) is None

    with bridge.decision_context(decision_id):  # Now the worker has it in memory.
        erase(world, "--subject", "user:alice")
        assert denial(bridge, "refund", order=1)
    assert (erased(world), world.sql("SELECT * FROM retained")) == ({decision_id}, [])
    with pytest.raises(SpansealError, match="already bound"):
        hosts_decision(bridge, **options)
    erase(world, "--decision", other)
    with bridge.decision_context(other):
        assert "were erased" in denial(bridge, "refund", order=1)
    world.assert_verifies()


async def test_a_named_call_takes_its_runs_along_and_a_named_run_its_calls(world):
    refund, denied = await support_chat(world)
    erase(world, "--decision", refund.decision_id)
    assert erased(world) == {refund.decision_id, refund.parent_decision_id}
    erase(world, "--decision", refund.parent_decision_id)
    assert denied.decision_id in (before := erased(world))

    resumed = await approved_refund(world)
    erase(world, "--decision", resumed.decision_id)
    assert erased(world) - before == {resumed.decision_id, *(run.decision_id for run in world.decisions("run")[1:])}
    assert len(erased(world) - before) == 3


async def test_a_named_call_takes_along_the_sub_agent_that_ran_inside_it(world):
    bridge = world.bridge("default: allow\n")
    inner = world.agent(bridge, call("get_order", order=7), "Found.", name="clerk")
    script = (call("clerk", task="Find it"), call("refund", order=8, amount=1), "Done.")
    await world.agent(bridge, *script, tools=[inner.as_tool(), world.refund]).run("Go")
    asked, *_, unrelated = world.decisions()

    erase(world, "--decision", asked.decision_id)
    assert {entry.decision_id for entry in world.decisions() + world.decisions("run")} - erased(world) == {
        unrelated.decision_id
    }


def test_a_named_call_outside_any_run_takes_along_the_run_inside_it(world):
    bridge = world.bridge(POLICY)
    with bridge.authorize("clerk"):
        asked = bridge.current_decision_id
        shop(bridge, "user:alice")
    erase(world, "--decision", asked)
    assert secrets(world) == set()


def test_a_large_erasure_is_signed_in_parts_and_can_be_held_to_a_workspace(world, monkeypatch):
    monkeypatch.setattr(erasing, "DECISIONS_PER_RECORD", 2)
    for workspace in ("acme", "globex"):
        shop(world.bridge(POLICY, workspace_id=workspace), "user:alice")
    report = erase(world, "--subject", "user:alice", "--workspace", "acme")
    assert (len(report["signed_in"]), report["decisions"]) == (2, 3)
    assert erased(world) == {
        entry.decision_id for kind in ("run", "tool") for entry in world.decisions(kind, workspace_id="acme")
    }


async def test_a_slip_or_a_dry_run_erases_nothing(world):
    refund, _ = await support_chat(world)
    policy, good = world.decisions("policy")[0], ("--decision", refund.decision_id)
    slips = [(), ("--subject", "user:Alice"), ("--subject", "user:*"), ("--subject", ""), ("--subject", "x", *good)]
    slips += [(*good, "--decision", "dec_0"), (*good, "--decision", policy.decision_id), (*good, "--workspace", "w")]
    assert {world.cli("erase", *flags).exit_code for flags in slips} == {2}
    assert len(erase(world, "--subject", "user:alice", "--dry-run")["would_erase"]) == 3
    assert (erased(world), world.decisions("erasure")) == (set(), [])


async def test_a_dry_run_shows_that_a_call_which_it_would_end_is_approved(world):
    paused = Paused(world, lambda agent, message="Go", **options: agent.run(message, **options))
    await paused.start(policy=ASKING)
    await paused.approve()
    assert re.search(rf"{paused.id} .* approved", world.cli("erase", "--decision", paused.id, "--dry-run").stdout)


async def test_the_manuals_commands_work_as_written(world):
    await support_chat(world)
    commands = re.findall(r"^spanseal (.+)$", text_of("retention#Erasure"), re.MULTILINE)
    results = [world.cli(*shlex.split(line, comments=True)) for line in commands]
    assert [result.exit_code for result in results] == [0, 0, 0]
    assert "Backups, extracts, archives and disclosures that were made before are untouched" in results[1].output


async def test_once_a_seed_is_deleted_by_hand_nothing_held_is_read_and_no_later_commitment_is_guessed(any_world):
    world = any_world
    await (paused := Paused(world, lambda agent, *message, **options: agent.run(*message or ["Go"], **options))).start()
    assert paused.bridge.approvals.get(paused.id).arguments
    ((seed,),) = world.sql("SELECT seed FROM decisions WHERE decision_id = ?", paused.id)
    world.sql("UPDATE decisions SET seed = NULL")

    assert paused.bridge.approvals.get(paused.id).arguments is None
    await paused.resume(await paused.approve())
    first, *_, last = world.events(paused.id)
    secret, encoded = Keyring(world.keys).secret(), b'{"amount":250,"currency":"USD","order":7}'

    def guess(seed, body):
        return commitment(secret.salts(bytes(seed)).salt(body.event_id, "arguments"), encoded)

    assert guess(seed, first) == first.payload["proposed_action"]["arguments_commitment"]
    assert last.payload["arguments_commitment"] not in [guess(each, last) for each in (seed, b"", bytes(16))]
    assert world.ran == []


@pytest.mark.parametrize("flags", [[], ["--json"], ["--dry-run"], ["--dry-run", "--json"]], ids=" ".join)
def test_a_subject_that_is_not_found_fails_also_once_there_is_an_archive(books, flags):
    books.open().call()
    books.on("2030-03-01")
    books.call()
    assert books.world.cli("archive", "--before", "30d", "-o", "old.zip").exit_code == 0
    missed, found = (books.world.cli("erase", "--subject", name, *flags) for name in ("user:alcie", "user:alice"))
    assert (missed.exit_code, "Check the spelling" in missed.stderr, found.exit_code) == (2, True, 0)
