"""A policy that changes under a running bridge, and the record of each text that was in force."""

import hashlib
import json
import time
from datetime import UTC, datetime

import pytest

from spanseal import Ruling
from spanseal.policy import live
from spanseal.testing import call

from support.plain import denial
from support.waiting import until
from support.world import POLICY, tool_results

OPEN, SHUT = "id: shop\nversion: 1\ndefault: allow\n", "id: shop\nversion: 2\ndefault: deny\n"
PROMISED_SECONDS = 2


@pytest.fixture
def quickly(monkeypatch):
    monkeypatch.setattr(live, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(live, "STEADY_SECONDS", 0.05)


def following(bridge):
    return bridge._embedded.policies


def change(bridge, path, text):
    path.write_text(text)
    until(lambda: text.encode() in (file.text for file in following(bridge).current.files))


def history(world):
    return [json.loads(line) for line in world.cli("policy", "history", "--json").stdout.splitlines()]


def test_the_wait_for_a_file_to_settle_fits_in_two_seconds():
    assert live.STEADY_SECONDS + 2 * live.POLL_SECONDS < PROMISED_SECONDS


@pytest.mark.parametrize("way", ["in place", "rename", "symlink"])
@pytest.mark.usefixtures("quickly")
def test_a_changed_file_comes_into_force(world, way):
    folder = world.folder
    for name, text in {"v1": OPEN, "v2": SHUT}.items():  # As Kubernetes lays out a ConfigMap.
        (folder / name).mkdir()
        (folder / name / "policy.yaml").write_text(text)
        (folder / f"..{name}").symlink_to(name)
    (folder / "..v1").rename(folder / "..data")
    (path := folder / "policy.yaml").symlink_to("..data/policy.yaml")
    bridge, unmoved = world.bridge(path, reload=True), world.bridge(path)
    assert denial(bridge, "refund") is None

    if way == "in place":
        path.write_text(SHUT)
    elif way == "rename":
        (folder / "v2" / "policy.yaml").rename(path)
    else:
        (folder / "..v2").rename(folder / "..data")

    until(lambda: denial(bridge, "refund"))
    assert denial(unmoved, "refund") is None


@pytest.mark.parametrize(
    ("text", "cause"), [("default: [", ":1: "), ("", "empty"), ("# x", "empty"), (None, "No such")]
)
@pytest.mark.usefixtures("quickly")
def test_a_broken_empty_or_missing_file_is_reported_once_and_leaves_the_old_one(world, caplog, text, cause):
    bridge = world.bridge(path := world.policy(OPEN), reload=True)
    path.unlink() if text is None else path.write_text(text)
    (error,) = until(lambda: following(bridge).errors)
    assert (cause in error, denial(bridge, "refund"), len(history(world))) == (True, None, 1)

    change(bridge, path, SHUT)
    until(lambda: not following(bridge).errors)
    assert [record.levelname for record in caplog.records if error in record.getMessage()] == ["ERROR"]


def test_a_file_that_is_still_being_written_is_not_taken(world, monkeypatch):
    monkeypatch.setattr(live, "POLL_SECONDS", 0.01)
    bridge = world.bridge(path := world.policy(SHUT), reload=True)
    rules = [f"  - {{id: r{n}, tools: [t{n}], effect: deny}}\n" for n in range(12)]
    with path.open("w") as file:
        for part in (OPEN + "rules:\n", *rules):
            print(part, end="", file=file, flush=True)
            time.sleep(0.1)
    until(lambda: denial(bridge, "other") is None)
    assert (len(following(bridge).current.files[0].rules), len(history(world))) == (12, 2)


@pytest.mark.usefixtures("quickly")
def test_a_call_is_judged_under_one_whole_version(world):
    path = world.policy(OPEN + "limits: [{id: cap, per: workspace, max: 5}]")

    class Meddling:
        def decide(self, call):
            if call.tool == "first":
                change(bridge, path, OPEN + "pins: all\nlimits: [{id: cap, per: workspace, max: 0}]")

    bridge = world.bridge([Meddling(), path], reload=True)
    assert [denial(bridge, tool) is None for tool in ("first", "second")] == [True, False]


@pytest.mark.usefixtures("quickly")
def test_a_file_that_clashes_with_another_comes_into_force_once_that_is_mended(world):
    limit = "limits: [{id: cap, per: workspace, max: 0}]"
    (other := world.folder / "other.yaml").write_text(OPEN + limit.replace("0", "9"))
    bridge = world.bridge([path := world.policy(OPEN), other], reload=True)
    path.write_text(OPEN + limit)
    assert "Two of the policy files" in until(lambda: following(bridge).errors)[0]
    change(bridge, other, OPEN + "# Moved.")
    assert "cap has been reached" in denial(bridge, "refund")
    assert [each["name"] for each in world.cli_json("status")["policies"]] == ["shop", "shop#2"]


@pytest.mark.usefixtures("quickly")
def test_a_file_that_still_clashes_does_not_hold_up_a_change_to_another(world):
    limit = "limits: [{id: cap, per: workspace, max: 9}]"
    (other := world.folder / "other.yaml").write_text(OPEN + limit)
    bridge = world.bridge([path := world.policy(OPEN), other], reload=True)
    path.write_text(OPEN + limit)
    until(lambda: following(bridge).errors)
    change(bridge, other, SHUT + limit)
    assert "No rule allows" in denial(bridge, "refund")
    assert len(following(bridge).errors) == 1


@pytest.mark.usefixtures("quickly")
def test_a_change_that_starts_a_total_again_is_logged(world, caplog):
    text = OPEN + "limits: [{id: cap, per: workspace, window: 4h, max: 1}]"
    bridge = world.bridge(path := world.policy(text), reload=True)
    change(bridge, path, text.replace("4h, max: 1", "240m, max: 2"))
    assert "from zero" not in caplog.text
    change(bridge, path, text.replace("4h", "6h"))
    assert "the limit cap starts again from zero" in caplog.text


@pytest.mark.usefixtures("quickly")
async def test_totals_carry_over_and_an_approved_call_is_judged_again(world):
    limit = "limits: [{id: cap, tools: [get_order], per: workspace, max: 1}]\n"
    bridge = world.bridge(path := world.policy(POLICY + limit), reload=True)
    agent = world.agent(bridge, call("get_order", order=1), call("refund", order=1, amount=250), "Done.")
    session = agent.create_session()
    (request,) = (await agent.run("Go", session=session)).user_input_requests
    answer = await bridge.review(request, approved=True, reviewer="user:dana")
    change(bridge, path, POLICY.replace("delete_*", "refund") + limit)
    await agent.run(answer, session=session)
    assert "no-deleting" in tool_results(agent.client)[-1]
    assert "cap has been reached" in denial(bridge, "get_order")


@pytest.mark.usefixtures("quickly")
def test_each_change_is_signed_each_text_is_stored_once_and_show_gives_it_back(any_world):
    world, texts, moments = any_world, [OPEN, SHUT, OPEN], []
    before = datetime.now(UTC).isoformat()
    bridges = [world.bridge(path := world.policy(OPEN), reload=True) for _ in range(2)]
    for text in texts:
        for bridge in bridges:
            change(bridge, path, text)
        denial(bridge, "refund")
        world.flush()
        moments.append(datetime.now(UTC).isoformat())

    changes = history(world)
    assert [each["sha256"] for each in changes] == [hashlib.sha256(text.encode()).hexdigest() for text in texts]
    assert len(world.sql("SELECT * FROM policy_texts")) == 2
    for text, made, moment, entry in zip(texts, changes, moments, world.decisions(), strict=True):
        ways = ([made["decision_id"]], [entry.decision_id], ["--at", moment])
        assert [world.cli("policy", "show", *way).stdout for way in ways] == [text] * 3
    assert world.cli("policy", "show", "--at", before).exit_code == 2
    assert changes[1]["decision_id"] in world.cli("policy", "history").stdout
    world.assert_verifies()
    world.assert_bundle_verifies(world.export(changes[1]["decision_id"]))


@pytest.mark.usefixtures("quickly")
def test_a_new_id_takes_the_old_one_out_of_force(any_world):
    bridge = any_world.bridge(path := any_world.policy(OPEN), reload=True)
    change(bridge, path, renamed := OPEN.replace("shop", "store"))
    assert [each["name"] for each in any_world.cli_json("status")["policies"]] == ["store"]
    assert any_world.cli("policy", "show").stdout == renamed


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_show_gives_the_very_bytes(world, encoding):
    text = "# Größe\r\ndefault: allow"
    (path := world.folder / "p.yaml").write_bytes(text.encode(encoding))
    world.bridge(path)
    assert (world.cli("policy", "show").stdout_bytes, world.cli_json("policy", "show")["text"]) == (
        path.read_bytes(),
        text,
    )


def test_show_names_the_choices_where_several_were_in_force(world):
    world.bridge(OPEN, workspace_id="a & b")
    world.bridge(SHUT, workspace_id="globex")
    assert "--workspace 'a & b' --id shop, or --workspace globex --id shop" in world.cli("policy", "show").stderr
    assert world.cli("policy", "show", "--workspace", "globex").stdout == SHUT


def test_show_fails_for_an_altered_text_and_says_when_no_file_ruled(world):
    class Allowing:
        def decide(self, call):
            return Ruling("allow")

    denial(world.bridge([Allowing(), world.policy(OPEN)]), "refund")
    assert "--at" in world.cli("policy", "show", world.decisions()[0].decision_id).stderr
    world.sql("UPDATE policy_texts SET source = ?", SHUT.encode())
    result = world.cli("policy", "show")
    assert (result.exit_code, result.stdout, "was altered" in result.stderr) == (1, "", True)


@pytest.mark.usefixtures("quickly")
def test_a_file_whose_id_is_no_longer_shared_gets_its_own_name_back(world):
    (other := world.folder / "other.yaml").write_text(org := OPEN.replace("shop", "org"))
    bridge = world.bridge([path := world.policy(OPEN), other], reload=True)
    change(bridge, path, SHUT.replace("shop", "org"))
    change(bridge, path, OPEN)
    world.flush()
    assert world.cli("policy", "show", "--id", "org").stdout == org
    assert world.cli("policy", "show", "--id", "org#2").exit_code == 2
    assert [each["name"] for each in world.cli_json("status")["policies"]] == ["org", "shop"]
