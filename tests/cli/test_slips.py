"""A slip on the command line is refused, where it would do something other than was meant."""

import signal

import pytest

from spanseal.audit.targets import Verifier


@pytest.mark.parametrize(
    "line",
    [
        "erase --subject",
        "erase --subject user:alice --workspace",
        "halt --reason Fraud --workspace",
        "halt --lift",
        "report --csv --workspace",
        "verify --witnesses",
        "watch --once --workspace",
        "serve --workspace",
    ],
)
def test_an_option_that_takes_one_value_does_not_drop_the_first_of_two(world, line):
    option = line.split()[-1]
    result = world.cli(*line.split(), "one", option, "two")
    assert (result.exit_code, f"{option} takes one value" in result.stderr) == (2, True), result.output


def test_six_months_are_not_archived_as_six_minutes(world, skip_ahead):
    with world.bridge().authorize("get_order"):
        pass
    world.flush()
    skip_ahead(hours=1)
    result = world.cli("archive", "--before", "6m", "-o", "old.zip")
    assert (result.exit_code, "180d" in result.stderr, len(world.decisions())) == (2, True, 1), result.output


def test_an_unset_variable_does_not_rotate_to_a_key_that_no_worker_has(world):
    before = world.cli_json("keys", "init")["key_id"]
    result = world.cli("keys", "rotate", "--to", "")
    assert (result.exit_code, "--to is empty" in result.stderr) == (2, True), result.output
    assert world.cli_json("keys", "list")["key_id"] == before


@pytest.mark.parametrize("command", ["status", "sync", "sync --retry", "erase --subject user:alice"])
def test_a_mistyped_workspace_gets_no_all_clear(any_world, command):
    with (bridge := any_world.bridge(workspace_id="acme")).acting_for("user:alice"), bridge.authorize("get_order"):
        pass
    wrong, right = (any_world.cli(*command.split(), "--workspace", name) for name in ("acne", "acme"))
    assert (wrong.exit_code, "workspace acne" in wrong.stderr, right.exit_code) == (2, True, 0), wrong.output


def test_an_interrupted_check_does_not_exit_as_if_the_evidence_had_failed(world, monkeypatch):
    monkeypatch.setattr(Verifier, "verify", lambda *_: signal.raise_signal(signal.SIGINT))
    result = world.cli("verify")
    assert (result.exit_code, result.output) == (2, "Interrupted.\n")
