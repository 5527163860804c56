"""`spanseal replay`."""

import json
import re
import zipfile
from itertools import count

import pytest

from spanseal import Bridge

from support.conversations import LINE, chat_completions, private_values, recorded, replay
from support.world import POLICY, shared


def test_the_airline_conversations_as_streams(world):
    conversations = shared("airline/conversations.jsonl")

    report = replay(world, conversations, shared("airline/policy.yaml"), "--stream")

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


def test_the_airline_conversations_under_rules_that_need_facts(world):
    conversations, policy = shared("airline/conversations.jsonl"), shared("airline/policy-with-facts.yaml")
    claims = ["--subject", "user:desk", "--claims", '{"office": "Reykjavik-Keflavik"}']

    report = replay(world, conversations, policy, *claims)

    by_rule = {"one-certificate": 6, "no-certificate-for-changes": 4, "basic-economy": 17}
    assert report == [100, 621, 594, 0, 27, by_rule]
    # Reservations and flights, and when they were booked. The policy's own text names the cabins.
    pattern = r'"(?:reservation_id|flight_number|created_at)": "([^"]+)"'
    learned = set(re.findall(pattern, conversations.read_text().replace("\\", "")))
    assert (len(learned) > 100, world.sql("SELECT count(*) FROM facts")[0][0] > 100) == (True, True)
    stored = b"".join(path.read_bytes() for path in world.folder.rglob("*") if path.is_file())
    assert [value for value in (*learned, "Reykjavik") if value.encode() in stored] == []


def test_against_an_older_policy_it_lists_the_calls_whose_effect_changes(world):
    (world.folder / "c.jsonl").write_text(recorded(*(("refund", {"amount": n}) for n in (5, 80, 500))) + LINE)
    (old := world.folder / "old.yaml").write_text(POLICY.replace("no-deleting", "renamed"))
    new = world.policy(POLICY.replace("100", "50").replace('"get_*"', "get_user"))
    command = ["replay", world.folder / "c.jsonl", "--policy", new, "--against"]

    changed, text, same = (world.cli(*command, *more) for more in ([old, "--json"], [old], [new]))

    assert [result.exit_code for result in (changed, text, same)] == [1, 1, 0]
    first, second = json.loads(changed.stdout)["altered"]
    assert world.events(first.pop("decision_id"))[0].payload["proposed_action"]["call_id"] == "1.2"
    assert first == {
        "conversation": 1,
        "call": 2,
        "tool": "refund",
        "before": {"effect": "allow", "rule_id": "small-refund"},
        "after": {"effect": "ask", "rule_id": "large-refund"},
    }
    assert (second["conversation"], second["call"], second["after"]["effect"]) == (2, 3, "deny")
    assert re.search(r"\n2 +3 +get_order +allow by look-ups +deny by default\n", text.stdout)
    assert "Every call gets the same effect" in same.stdout


@pytest.mark.parametrize("flags", [[], ["--approve-as", "user:dana"]])
def test_calls_in_one_reply_are_compared_one_by_one_although_some_pause_the_run(world, flags):
    (world.folder / "c.json").write_text(json.dumps(chat_completions()))
    (old := world.folder / "old.yaml").write_text("default: ask")
    report = world.cli_json(
        "replay", world.folder / "c.json", "--policy", world.policy(POLICY), "--against", old, *flags
    )
    assert [(each["call"], each["tool"]) for each in report["altered"]] == [(2, "delete_order"), (3, "get_order")]


def test_conditions_get_the_claims_and_the_time_that_are_given(world):
    (world.folder / "c.jsonl").write_text(LINE)
    policy = world.policy("rules: [{id: r, effect: allow, when: 'claims.level > 1 && now.getFullYear() == 2020'}]")

    def replayed(*flags):
        return world.cli("replay", world.folder / "c.jsonl", "--policy", policy, *flags)

    claims, now = ["--subject", "user:alice", "--claims", '{"level": 2}'], ["--now", "2020-06-01"]
    assert "3 allowed" in replayed(*claims, *now).stdout
    assert "0 allowed" in replayed(*now).stdout
    assert re.search(r"(?s)0 allowed.*judged as if at .* --now sets", replayed(*claims).stdout)
    assert "--subject" in replayed(*claims[2:]).stderr


def test_a_halt_is_not_reported_as_the_policys_doing(world):
    (world.folder / "c.jsonl").write_text(LINE)
    world.bridge()
    world.cli("halt", "--tool", "refund", "--reason", "Fraud")
    result = world.cli("replay", world.folder / "c.jsonl", "--policy", world.policy(POLICY))
    assert (result.exit_code, "another --ledger" in result.stderr, world.decisions()) == (2, True, [])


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
        (rb'{"messages": [], "tool_calls": "[{\"name\": \"secret\"}]"}', "tool_calls looks like a tool call"),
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


def test_a_limit_with_a_window_has_one_row(world):
    calls = [{"type": "tool_use", "id": str(n), "name": "refund", "input": {}} for n in range(3)]
    (file := world.folder / "past.jsonl").write_text(json.dumps([{"role": "assistant", "content": calls}]))
    policy = world.policy("default: allow\nlimits: [{id: cap, per: workspace, window: 1h, max: 1}]")
    rows = [line for line in world.cli("replay", file, "--policy", policy).stdout.splitlines() if "cap" in line.split()]
    assert [" ".join(row.split()) for row in rows] == ["cap deny 2 The limit cap has been reached."]


def test_a_call_that_needs_two_approvers_is_rejected_and_the_replay_ends(world, monkeypatch):
    reviews, real = count(1), Bridge.review

    def review(*arguments, **options):
        assert next(reviews) < 10, "It would ask for ever."
        return real(*arguments, **options)

    monkeypatch.setattr(Bridge, "review", review)
    (world.folder / "c.json").write_text(json.dumps(chat_completions()))
    policy = world.policy("default: ask\nrules: [{id: two, tools: [refund], effect: ask, approvals: 2}]")
    report = world.cli_json("replay", world.folder / "c.json", "--policy", policy, "--approve-as", "user:dana")
    assert (report["asked"], report["approved"]) == (3, 2)
    assert world.statuses() == ["rejected", "executed", "executed"]


def test_several_policies_are_tried_together(world):
    (file := world.folder / "c.jsonl").write_text(LINE)
    (strict := world.folder / "strict.yaml").write_text("id: strict\nrules: [{id: never, effect: deny}]")
    lax = world.policy("default: allow")
    report = world.cli_json("replay", file, "--policy", strict, "--policy", lax, "--against", lax)
    assert (report["by_rule"], len(report["altered"])) == ({"never": report["tool_calls"]}, 3)
