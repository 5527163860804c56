"""`spanseal checkpoint` and `verify --checkpoint`."""

import pytest

from support.traces import back_up, support_chat


def take(world):
    result = world.cli("checkpoint")
    assert result.exit_code == 0, result.output
    (path := world.folder / "checkpoint.txt").write_bytes(result.stdout_bytes)
    return path


def outcome(world, path, *flags):
    result = world.cli("verify", *flags, "--checkpoint", path)
    return result.exit_code, result.output


async def test_a_ledger_that_grew_extends_its_checkpoint(any_world):
    refund, _ = await support_chat(any_world)
    path, size = take(any_world), any_world.cli_json("checkpoint")["size"]
    await support_chat(any_world)
    grown = any_world.cli_json("checkpoint")["size"]

    for target in ([], [refund.decision_id], [refund.trace_id]):
        status, said = outcome(any_world, path, *target)
        assert (status, f"extends the checkpoint at event {size} of {grown}" in said) == (0, True), said


async def test_a_checkpoint_outlives_a_key_rotation(world):
    await support_chat(world)
    path = take(world)
    assert world.cli("keys", "rotate").exit_code == 0
    assert outcome(world, path)[0] == 0


async def test_a_checkpoint_of_an_empty_ledger_holds(world):
    bridge = world.bridge()
    path = take(world)
    await support_chat(world, bridge)
    assert outcome(world, path)[0] == 0


@pytest.mark.parametrize("refilled", [False, True], ids=["cut short", "rewritten by the key's holder"])
async def test_a_checkpoint_shows_that_the_newest_rows_are_gone(world, refilled):
    await support_chat(world)
    restore = back_up(world)
    await support_chat(world)
    path = take(world)
    restore()
    if refilled:
        await support_chat(world)

    world.assert_verifies()
    status, said = outcome(world, path)
    assert (status, ("rewritten" if refilled else "cut short") in said) == (1, True)


async def test_an_edited_checkpoint_or_another_ledgers_fails(make_world):
    theirs, ours = make_world(), make_world()
    for world in (theirs, ours):
        await support_chat(world)
    origin, _, *rest = (path := take(ours)).read_text().split("\n")
    path.write_text("\n".join([origin, "1", *rest]))
    assert (outcome(ours, path)[0], outcome(ours, take(theirs))[0]) == (1, 1)


async def test_a_checkpoint_survives_being_mailed(world):
    await support_chat(world)
    path = take(world)
    path.write_bytes(("\n" + path.read_text().replace("\n", " \r\n").rstrip()).encode("utf-8-sig"))
    assert outcome(world, path)[0] == 0


async def test_what_cannot_be_checked_exits_2(world):
    refund, _ = await support_chat(world)
    assert outcome(world, take(world), world.export(refund))[0] == 2
    assert outcome(world, world.folder / "absent")[0] == 2
    status, said = outcome(world, world.folder / "policy.yaml")
    assert (status, "not a checkpoint" in said) == (2, True)


async def test_a_checkpoint_file_is_replaced_only_on_request(world):
    await support_chat(world)
    statuses = [world.cli("checkpoint", "-o", "kept.txt", *flags).exit_code for flags in ([], [], ["--force"])]
    assert (statuses, outcome(world, "kept.txt")[0]) == ([0, 2, 0], 0)
