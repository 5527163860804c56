"""`spanseal replay`."""

import zipfile

import pytest

from support.conversations import LINE, private_values, recorded, replay
from support.world import POLICY, shared


@pytest.mark.parametrize("flags", [[], ["--stream"]], ids=["plain", "streamed"])
def test_the_airline_conversations(world, flags):
    conversations = shared("airline/conversations.jsonl")

    report = replay(world, conversations, shared("airline/policy.yaml"), *flags)

    assert report == [100, 621, 611, 0, 10, {"one-certificate": 6, "no-certificate-for-changes": 4}]
    assert world.sql("SELECT count(*) FROM events WHERE body LIKE '%model_completed%'")[0][0] >= 1381
    world.assert_verifies()
    private = private_values(conversations)
    assert len(private) > 100
    stored = world.stored_bytes()
    for entry in [*world.decisions(tool="book_reservation")[:5], *world.decisions("run")[:5]]:
        world.assert_bundle_verifies(path := world.export(entry))
        with zipfile.ZipFile(path) as archive:
            stored += b"".join(map(archive.read, archive.namelist()))
    assert [value for value in private if value.encode() in stored] == []


@pytest.mark.parametrize(
    "saved",
    [
        (LINE * 2).encode(),
        (LINE.encode("utf-8-sig")) * 2,
        f"\n{LINE} \n\n{LINE.rstrip()}".replace("\n", "\r\n").encode(),
    ],
    ids=["clean", "bom", "crlf and blank lines"],
)
def test_a_file_reads_the_same_however_it_was_saved(world, saved):
    (world.folder / "c.jsonl").write_bytes(saved)
    assert replay(world, "c.jsonl", world.policy(POLICY)) == [2, 6, 2, 2, 2, {"large-refund": 2, "no-deleting": 2}]
    assert world.statuses() == ["rejected", "denied", "executed"] * 2
    assert world.cli("approvals", "list").stdout == "No call waits for a review.\n"


def test_a_huge_number_in_a_message_is_only_text(world):
    (world.folder / "c.jsonl").write_text(LINE.replace('"Help"', "1" + "0" * 400))
    assert replay(world, "c.jsonl", world.policy(POLICY))[:2] == [1, 3]


def test_malformed_calls_do_not_cut_a_run_short(world):
    line = recorded(*[("get_order", "bad")] * 5, ("delete_order", {})).replace('\\"bad\\"', "{bad")
    (world.folder / "c.jsonl").write_text(line)
    assert replay(world, "c.jsonl", world.policy(POLICY))[-1] == {"no-deleting": 1}


def test_a_long_run_is_not_cut_short_and_a_second_replay_gets_fresh_limits(world):
    (world.folder / "c.jsonl").write_text(recorded(*[("get_order", {})] * 60))
    policy = world.policy(POLICY + "limits: [{id: cap, per: workspace, max: 55}]")
    assert replay(world, "c.jsonl", policy) == replay(world, "c.jsonl", policy) == [1, 60, 55, 0, 5, {"cap": 5}]


@pytest.mark.parametrize(
    ("second_line", "cause"),
    [
        (b'{"messages": [secret', "not JSON"),
        (b'{"messages": [{"role": "secret"}]}', "messages[0].role"),
        (b'{"turns": []}', "missing required field `messages`"),
        (b'{"messages": [{"role": "assistant", "tool_calls": [{"function": {}}]}]}', "tool_calls[0].function"),
        (b'{"messages": [{"role": "user", "content": "caf\xe9"}]}', "not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (recorded(("a", "x")).replace('\\"x\\"', "[" * 100_000).encode(), "nested too deeply"),
        (recorded(("a", "x")).replace('\\"x\\"', "9" * 5_000).encode(), "too many digits"),
        (b" x" * 16_000_001, "limit of 32,000,000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_and_nothing_is_written(world, second_line, cause):
    path = world.folder / "c.jsonl"
    path.write_bytes(LINE.encode() + second_line)

    result = world.cli("replay", path, "--policy", world.policy(POLICY))

    assert (result.exit_code, result.stderr.startswith(f"Error: {path}:2: "), cause in result.stderr) == (2, True, True)
    assert "secret" not in result.stderr
    assert sorted(each.name for each in world.folder.iterdir()) == ["c.jsonl", "policy.yaml"]
