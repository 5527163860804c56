"""`spanseal sync`, `export --core` and `verify --core`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from spanseal import Bridge
from spanseal.errors import BadInput

from support import core as core_support
from support.core import assert_core_agrees, core, declare, stand_in

__all__ = ["core", "stand_in"]  # Fixtures.


def with_core(world, core, *arguments):
    return world.cli(*arguments, "--core", core.url, env=core.environment)


def blocked_decision(world, core, **options):
    """Three events, from a bridge that is closed again."""
    with Bridge(None, world.ledger, keys=world.keys, **core.options, **options) as bridge:
        decision_id = declare(bridge, "blocked")["decision_id"]
        bridge.record_outcome(decision_id, {"status": "blocked"})
    return decision_id


@pytest.fixture
def backlog(world, stand_in):
    fault = stand_in.fail("down")
    decision_ids = [blocked_decision(world, stand_in) for _ in range(2)]
    fault.end()
    return decision_ids


def test_sync_shows_the_backlog_and_then_drains_it(world, stand_in, backlog):
    shown = world.cli("sync")
    assert (shown.exit_code, "Due: 6 events of 2 decisions" in shown.output, stand_in.ledger) == (2, True, [])

    first, second = with_core(world, stand_in, "sync"), with_core(world, stand_in, "sync")

    assert (first.exit_code, first.output.splitlines()[0]) == (0, "Delivered: 6 events.")
    assert (second.exit_code, second.output.splitlines()[0]) == (0, "Delivered: 0 events.")
    assert_core_agrees(world, stand_in)


@pytest.mark.parametrize(("how", "cause"), [(401, "Check the API key"), ("down", "did not answer"), (500, "500")])
def test_sync_says_why_it_could_not_deliver(world, stand_in, backlog, how, cause):
    stand_in.fail(how, "policy_evaluated")
    result = with_core(world, stand_in, "sync")

    assert (result.exit_code, cause in result.output) == (2, True)
    assert len(stand_in.ledger) == (1 if how == 401 else 2)  # The others can be about one decision alone.


@pytest.mark.parametrize(("how", "exit_code"), [(400, 1), (403, 2), (502, 2), ("down", 2)])
def test_one_event_that_fails_holds_up_no_other_decision(world, stand_in, backlog, how, exit_code):
    poisoned = world.events(backlog[0])[0].event_id
    stand_in.fail(how, lambda body: poisoned in str(body))

    assert (with_core(world, stand_in, "sync").exit_code, len(stand_in.ledger)) == (exit_code, 3)


def test_sync_does_not_try_each_decision_on_a_core_that_has_gone(world, stand_in, backlog):
    stand_in.fail(502, lambda _: stand_in.count("decision_created"))
    assert (with_core(world, stand_in, "sync").exit_code, stand_in.count("decision_created")) == (2, 3)


def test_sync_sits_out_a_rate_limit(world, stand_in, backlog):
    fault = stand_in.fail(429, "outcome_observed", times=1)
    assert (with_core(world, stand_in, "sync").exit_code, fault.hits) == (0, 1)


def test_sync_reports_a_refusal_until_it_is_dismissed_or_retried(world, stand_in, backlog):
    stand_in.fail(422, "outcome_observed", times=1)
    result = with_core(world, stand_in, "sync")
    assert (result.exit_code, len(stand_in.ledger)) == (1, 5)
    assert result.output.splitlines()[-1].split()[:2] == [backlog[0], "outcome_observed"]

    assert [world.cli("sync", *flags).exit_code for flags in ([], ["--dismiss"], [])] == [1, 0, 0]
    assert with_core(world, stand_in, "sync", "--retry").exit_code == 0
    assert_core_agrees(world, stand_in)


def test_sync_points_to_another_workspaces_backlog(world, stand_in):
    fault = stand_in.fail("down")
    blocked_decision(world, stand_in, workspace_id="eu")
    fault.end()

    assert "The workspace eu has 3 events due" in with_core(world, stand_in, "sync").output
    assert with_core(world, stand_in, "sync", "--workspace", "eu").exit_code == 0
    assert [event["workspace_id"] for event in stand_in.ledger] == ["eu"] * 3


@pytest.fixture
def other():
    with closing(core_support.StandIn()) as server:
        yield server


@pytest.mark.parametrize("has_answered", [False, True])
def test_sync_refuses_another_core_and_keeps_the_backlog(world, stand_in, other, has_answered):
    fault = stand_in.fail(401, "outcome_observed" if has_answered else None)
    blocked_decision(world, stand_in)
    fault.end()
    result = with_core(world, other, "sync")

    assert (result.exit_code, "--switch" in result.output, other.ledger) == (2, True, [])
    assert with_core(world, stand_in, "sync").exit_code == 0
    assert_core_agrees(world, stand_in)


def test_a_bridge_writes_to_another_core_only_after_a_switch(world, stand_in, other):
    blocked_decision(world, stand_in)
    blocked_decision(world, other)
    assert other.ledger == []

    assert (with_core(world, other, "sync", "--switch").exit_code, len(other.ledger)) == (0, 3)
    blocked_decision(world, stand_in)
    assert len(stand_in.ledger) == 3


def test_a_core_is_known_at_a_new_address(world, stand_in, other):
    other.signer = stand_in.signer
    blocked_decision(world, stand_in)
    blocked_decision(world, other)
    assert len(other.ledger) == 3


def test_export_fetches_the_bundle_that_core_signs(world, core):
    path = world.folder / "core.zip"
    assert with_core(world, core, "export", blocked_decision(world, core), "-o", path).exit_code == 0

    assert "signed by LoopGrid Core" in world.cli("verify", path, "--any-signer").output
    assert world.cli("verify", path).exit_code == 1  # Core's key is not the ledger's.


def test_an_export_says_when_cores_copy_lacks_refused_events(world, stand_in, caplog):
    stand_in.fail(422, "outcome_observed")
    decision_id, path = blocked_decision(world, stand_in), world.folder / "core.zip"
    world.cli("sync", "--dismiss")
    result = with_core(world, stand_in, "export", decision_id, "-o", path)
    world.bridge(None, **stand_in.options).export_evidence(decision_id)

    assert (result.exit_code, "lacks 1 events" in result.stderr, path.exists()) == (1, True, True)
    assert "lacks 1 events" in caplog.text


def test_a_decision_is_neither_exported_nor_compared_until_core_has_all_of_it(world, stand_in, backlog):
    commands = (["export", backlog[0], "-o", world.folder / "core.zip"], ["verify", backlog[0]])
    for command in commands:
        result = with_core(world, stand_in, *command)
        assert (result.exit_code, "Run `spanseal sync`" in result.output) == (2, True)

    with_core(world, stand_in, "sync")
    assert [with_core(world, stand_in, *command).exit_code for command in commands] == [0, 0]


def test_verify_compares_and_says_that_cores_signer_was_not_checked(world, core):
    decision_id = blocked_decision(world, core)
    result = with_core(world, core, "verify", decision_id)

    assert (result.exit_code, f"Core has the same events, as {decision_id}." in result.output) == (0, True)
    assert "--core-key" in result.output
    assert with_core(world, core, "verify", decision_id, "--strict").exit_code == 1


def test_verify_holds_core_to_the_key_that_is_named(world, stand_in):
    decision_id, key = blocked_decision(world, stand_in), world.folder / "core.pem"
    key.write_bytes(stand_in.signer.public_key.pem)

    assert with_core(world, stand_in, "verify", decision_id, "--core-key", key, "--strict").exit_code == 0
    wrong = with_core(world, stand_in, "verify", decision_id, "--core-key", world.keys / "public-key.pem")
    assert (wrong.exit_code, "Core's bundle" in wrong.output) == (1, True)


@pytest.mark.parametrize(("event_type", "exit_code"), [("outcome_observed", 1), ("incident_flagged", 0)])
def test_verify_names_an_event_that_only_core_has(world, core, event_type, exit_code):
    decision_id = blocked_decision(world, core)
    core.sdk.add_event(decision_id, event_type, {"status": "succeeded"})
    result = with_core(world, core, "verify", decision_id)

    assert (result.exit_code, f"Core has {event_type}" in result.output) == (exit_code, True)


def test_verify_names_an_event_that_core_lacks(world, stand_in):
    stand_in.fail(409, "outcome_observed")
    result = with_core(world, stand_in, "verify", blocked_decision(world, stand_in))
    assert (result.exit_code, "Core lacks outcome_observed" in result.output) == (1, True)


def test_verify_notices_a_core_that_shows_other_than_it_committed_to(world, stand_in, monkeypatch):
    monkeypatch.setattr(
        core_support, "redact", lambda payload, _: payload | {"status": "succeeded"} | {"service_name": ""}
    )
    result = with_core(world, stand_in, "verify", blocked_decision(world, stand_in))
    assert (result.exit_code, "Core lacks outcome_observed" in result.output) == (1, True)


def test_verify_tells_a_core_without_the_decision_from_one_that_is_away(world, stand_in, other):
    decision_id = blocked_decision(world, stand_in)
    missing = with_core(world, other, "verify", decision_id)
    stand_in.fail("down")

    assert (missing.exit_code, "Core has no copy" in missing.output) == (1, True)
    assert with_core(world, stand_in, "verify", decision_id).exit_code == 2


def test_verify_compares_only_a_decision_that_was_written_through(world, stand_in):
    local = declare(world.bridge(None))["decision_id"]
    for arguments, cause in (([], "compares one decision"), ([local], "did not write to LoopGrid Core")):
        result = with_core(world, stand_in, "verify", *arguments)
        assert (result.exit_code, cause in result.output) == (2, True)
    assert stand_in.connections == 0


def test_verify_and_sync_report_that_core_finds_its_own_chain_forked(world, stand_in):
    before = blocked_decision(world, stand_in)
    with Bridge(None, world.ledger, keys=world.keys, **stand_in.options) as bridge:
        waiting = declare(bridge, "human_approval_required")["decision_id"]
        stand_in.write_seconds = 0.5
        with ThreadPoolExecutor() as threads:
            threads.submit(declare, bridge, None)
            core_support.eventually(lambda: stand_in.writing)
            stand_in.sdk.review(waiting, "approve", "user:dana")
    stand_in.write_seconds = 0

    for command in (["sync"], ["verify", before], ["verify", blocked_decision(world, stand_in)]):
        result = with_core(world, stand_in, *command)
        assert (result.exit_code, "its own chain" in result.output, "PostgreSQL" in result.output) == (1, True, True)
    world.assert_verifies()


def test_sync_with_a_key_that_cannot_read_says_that_cores_chain_was_not_checked(world, stand_in, backlog):
    stand_in.needs_key, stand_in.keys = True, {stand_in.key: {"ingest"}}
    result = with_core(world, stand_in, "sync")
    assert (result.exit_code, "did not say whether its own chain verifies" in result.output) == (0, True)


def test_a_host_cannot_write_the_verdict_block_but_cores_bundle_with_it_verifies(world, core):
    with pytest.raises(BadInput, match="decision must be"):
        declare(world.bridge(None), "block")
    decision_id = core.sdk.record_decision(decision_type="refund")["decision_id"]
    core.sdk.policy_evaluated(decision_id, {"policy_id": "host", "version": "1", "decision": "block"})
    (bundle := world.folder / "core.zip").write_bytes(core.sdk.export_evidence(decision_id))

    report = world.cli_json("verify", bundle, "--any-signer")
    assert (report["valid"], report["verdict"]) == (True, "block")
