"""Halts and archived decisions are found by tables that nobody signs. `verify` and `watch` hold those to the log."""

import msgspec
import pytest

from spanseal.audit.periods import archiving
from spanseal.evidence.halts import Halt

from support.plain import denial
from support.world import ALLOW_ALL


def halt(world, *options):
    return world.cli_json("halt", "--reason", "Fraud", "--tool", "refund", *options)["decision_id"]


def archive(world, name="old.zip"):
    return world.cli("archive", "--before", "0s", "-o", world.folder / name)


def assert_reported(world, words):
    for command in (["verify"], ["watch", "--once"]):
        result = world.cli(*command)
        assert (result.exit_code, words in result.output) == (1, True), result.output


@pytest.mark.parametrize("moved", [False, True], ids=["whole", "archived"])
@pytest.mark.parametrize(
    "edit", ["DELETE FROM halts", "UPDATE halts SET until = '2001'", "UPDATE halts SET decision_id = 'dec_0'"]
)
def test_an_edit_of_the_halts_is_reported_before_any_call_has_run(any_world, edit, moved):
    any_world.bridge(ALLOW_ALL)
    halt_id = halt(any_world)
    assert not moved or archive(any_world).exit_code == 0
    any_world.assert_verifies()
    any_world.sql(edit)
    assert_reported(any_world, f"The halt {halt_id} is in force, and its row")


def test_a_lifted_halt_that_was_put_back_is_reported(world):
    world.bridge(ALLOW_ALL)
    world.cli("halt", "--lift", halt_id := halt(world))
    world.sql("INSERT INTO halts VALUES (?, NULL)", halt_id)
    assert_reported(world, f"it lists {halt_id}")


@pytest.mark.parametrize(
    "edit",
    [
        "DELETE FROM archived",
        "DELETE FROM archived WHERE last_seq = (SELECT min(last_seq) FROM archived)",
        "UPDATE archived SET decision_id = decision_id || '0'",
        "UPDATE archived SET last_seq = (SELECT max(last_seq) FROM archived)",
    ],
)
def test_an_edit_of_the_archived_ids_is_reported_and_no_later_archive_signs_it(any_world, edit):
    bridge = any_world.bridge(ALLOW_ALL)
    for name in ("first.zip", "second.zip"):
        denial(bridge, "refund")
        any_world.flush()
        assert archive(any_world, name).exit_code == 0
    any_world.assert_verifies()
    any_world.sql(edit)
    assert_reported(any_world, "The table `archived`")
    assert archive(any_world).exit_code == 1


def test_an_archive_that_signed_no_ids_verifies_until_they_are_emptied(world, monkeypatch):
    def as_in_version_2(tx, removal, stored, sign=archiving.sign):
        return sign(tx, msgspec.structs.replace(removal, ids_sha256=None), stored)

    monkeypatch.setattr(archiving, "sign", as_in_version_2)
    denial(world.bridge(ALLOW_ALL), "refund")
    assert archive(world).exit_code == 0
    world.assert_verifies()
    world.sql("DELETE FROM archived")
    assert_reported(world, "The table `archived`")


@pytest.mark.parametrize("lifted", [False, True])
def test_one_call_under_a_fast_clock_does_not_end_a_halt_for_the_verifier(world, skip_ahead, monkeypatch, lifted):
    bridge = world.bridge(ALLOW_ALL)
    halt_id = halt(world, "--for", "1h")
    skip_ahead(hours=2)
    assert denial(bridge, "get_order") is None
    world.flush()
    skip_ahead(minutes=1)
    world.assert_verifies()
    if lifted:
        assert world.cli("halt", "--lift", halt_id).exit_code == 0
    with monkeypatch.context() as patch:  # A gate that has forgotten the halt.
        patch.setattr(Halt, "stops", lambda *_: False)
        assert denial(bridge, "refund") is None
    if lifted:
        world.assert_verifies()
    else:
        assert_reported(world, f"cleared to run while the halt {halt_id} was in force")
