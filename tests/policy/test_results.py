"""Rules on results: what the model gets, what is signed, and the marks that stay."""

import asyncio
import json
from dataclasses import dataclass
from typing import NamedTuple

import pytest
from agent_framework import Content
from pydantic import BaseModel

from spanseal import Denied, NotRecorded, PolicyError
from spanseal.gate import sweeping
from spanseal.policy.loader import load_policy
from spanseal.policy.masking import Mask
from spanseal.testing import call

from support import adapters, service
from support.plain import denial, stored_values
from support.service import Served
from support.world import tool_results

KEY = "AKIA" + "IOSFODNN7EXAMPLE"
POLICY = """\
default: allow
groups: {outbound: ["send_*", share_file]}
results:
  - {id: no-keys, mask: secrets}
  - {id: hr, tools: [read_file], when: "args.path.startsWith('hr/')", mark: confidential}
  - {id: stamped, tools: [get_document], when: "result.level == 'secret'", mark: confidential}
  - {id: dumps, tools: [query], when: "size(result.rows) > 2", withhold: true, reason: Ask for fewer rows.}
rules:
  - {id: leak, tools: ["group:outbound"], when: "'confidential' in marks", effect: deny}
"""


@pytest.fixture(params=["embedded", "service"])
def connect(request, any_world):
    """Each call stands for a restart."""
    served = Served(any_world, POLICY) if request.param == "service" else None
    credential = served and served.credential()
    return lambda: served.bridge(credential=credential) if served else any_world.bridge(POLICY)


def returned(bridge, value, tool="fetch"):
    with bridge.authorize(tool) as permit:
        permit.result = value
    return permit.result


def test_a_secret_is_masked_and_both_values_can_be_disclosed(any_world, connect):
    world, raw = any_world, {"env": [f"id={KEY} ok"], "count": 3}
    shown = {"env": ["id=[masked] ok"], "count": 3}
    assert returned(connect(), raw) == shown
    (entry,) = world.decisions()
    (payload,) = world.payloads(entry, "tool_executed")
    assert payload["result_rules"] == [{"policy_id": "policy", "rule_id": "no-keys", "effect": "mask"}]
    bundle, proof = world.export(entry), world.folder / "proof.json"
    for field, value, code in (("result", shown, 1), ("result", raw, 0), ("shown", raw, 1), ("shown", shown, 0)):
        made = world.cli("disclose", entry.decision_id, field, "--value", json.dumps(value), "-o", proof, "--force")
        assert made.exit_code == code
        assert code or world.cli("verify", bundle, "--disclosure", proof).exit_code == 0
    assert "no-keys masked a part of it" in " ".join(world.cli("show", entry.decision_id).output.split())
    assert KEY.encode() not in stored_values(world)
    world.assert_bundle_verifies(bundle)


def test_a_rule_withholds_and_so_does_one_that_cannot_be_evaluated(any_world, connect):
    bridge = connect()
    assert denial(bridge, "query", {"rows": [1, 2]}) is None
    told = denial(bridge, "query", {"rows": [1, 2, 3]})
    assert told == "query ran. Its result is withheld by dumps. Ask for fewer rows."
    assert "could not be evaluated" in denial(bridge, "query", {"lines": []})
    assert "withheld by no-keys" in denial(bridge, "fetch", object())
    assert "withheld by no-keys" in denial(bridge, "fetch", (line for line in [KEY]))
    assert any_world.statuses() == ["executed"] * 4 + ["unknown"]
    withheld = any_world.decisions()[1].decision_id
    assert any_world.cli("disclose", withheld, "shown", "--value", told, "-o", any_world.folder / "d").exit_code == 0
    any_world.assert_verifies()


def test_marks_outlast_a_restart_and_are_named_in_the_verdict(any_world, connect):
    bridge = connect()
    with bridge.run(conversation="one"):
        assert denial(bridge, "read_file", "text", path="public/a") is None
        assert denial(bridge, "get_document", {"level": "open"}) is None
        assert denial(bridge, "send_mail") is None
        assert denial(bridge, "get_document", {"level": "secret"}) is None
    bridge.close()
    bridge = connect()
    with bridge.run(conversation="one"):
        assert "denied by leak" in denial(bridge, "share_file")
    assert any_world.payloads(any_world.decisions()[-1], "policy_evaluated")[0]["marks"] == ["confidential"]
    with bridge.run(conversation="two"):
        assert denial(bridge, "share_file") is None
    assert "no-run" in denial(bridge, "share_file")
    assert "no-run" in denial(bridge, "read_file", "text", path="hr/a")


def test_a_mark_is_assumed_until_the_result_is_judged(world):
    bridge = world.bridge(POLICY)
    with bridge.run():
        with bridge.authorize("get_document") as permit:
            assert "denied by leak" in denial(bridge, "send_mail")
            permit.result = {"level": "open"}
        assert denial(bridge, "send_mail") is None
        assert denial(bridge, "get_document") is None  # Its result is never handed over.
        assert "denied by leak" in denial(bridge, "send_mail")


async def test_marks_reach_a_sub_agent_and_come_back_from_one(world):
    def read_file(path: str) -> str:
        return "salaries"

    def send_mail() -> str:
        return "sent"

    bridge, tools = world.bridge(POLICY), [read_file, send_mail]
    inner = world.agent(
        None, call("read_file", path="hr/a"), "Read.", call("send_mail"), "No.", tools=tools, name="sub"
    )
    script = call("sub", task="Read"), call("send_mail"), call("sub", task="Send"), "Done."
    await bridge.protect(world.agent(None, *script, tools=[inner.as_tool(), send_mail])).run("Go")
    assert [entry.status for entry in world.decisions() if entry.tool == "send_mail"] == ["denied", "denied"]


@pytest.mark.parametrize("on", [adapters.on_agent_framework, adapters.on_agentchat, adapters.on_core])
async def test_every_adapter_masks_and_withholds(world, on):
    def fetch() -> dict:
        """Fetches."""
        return {"text": f"one\n{KEY}\ntwo"}

    def query() -> dict:
        """Queries."""
        return {"rows": ["r1", "r2", "r3"]}

    def broken() -> str:
        """Fails."""
        raise ValueError(f"bad key {KEY}")

    turns = [adapters.call(name) for name in ("fetch", "query", "broken")]
    masked, withheld, failed = map(str, await on(world.bridge(POLICY), [fetch, query, broken], *turns))
    assert r"one\n[masked]\ntwo" in masked
    assert "withheld by dumps" in withheld
    assert "r3" not in withheld
    assert KEY not in failed
    assert world.statuses() == ["executed", "executed", "failed"]
    assert "shown_commitment" in world.payloads(world.decisions()[-1], "tool_result")[0]


async def test_detailed_errors_are_masked_for_the_model(world):
    def broken() -> str:
        raise ValueError(f"bad key {KEY}")

    agent = world.agent(world.bridge(POLICY), call("broken"), "Done.", tools=[broken])
    agent.client.function_invocation_configuration["include_detailed_errors"] = True
    await agent.run("Go")
    assert "bad key [masked]" in tool_results(agent.client)[0]


async def test_a_withheld_error_is_not_told_as_a_success(world):
    def query() -> dict:
        raise ValueError("no such table")

    agent = world.agent(world.bridge(POLICY), call("query"), "Done.", tools=[query])
    await agent.run("Go")
    assert tool_results(agent.client)[0].startswith("query failed. Its result is withheld by dumps.")


async def test_each_of_several_contents_is_masked(world):
    def fetch():
        return [Content.from_text(f"a {KEY}"), Content.from_data(b"png", "image/png"), Content.from_text("b")]

    agent = world.agent(world.bridge(POLICY), call("fetch"), "Done.", tools=[fetch])
    await agent.run("Go")
    items = agent.client.last_prompt[-1].contents[0].items
    assert [(item.type, item.text) for item in items] == [("text", "a [masked]"), ("data", None), ("text", "b")]


class Row(BaseModel, frozen=True):
    note: str


@dataclass(frozen=True, slots=True)
class Page:
    rows: tuple[Row, ...]


class Pair(NamedTuple):
    name: str
    key: str


def test_a_masked_result_keeps_its_types_and_the_tools_own_copy(world):
    bridge, page = world.bridge(POLICY), Page((Row(note=KEY), Row(note="fine")))
    assert returned(bridge, page) == Page((Row(note="[masked]"), Row(note="fine")))
    assert page.rows[0].note == KEY
    assert returned(bridge, Pair("a", KEY)).key == "[masked]"
    assert returned(bridge, {KEY: 1}) == {"[masked]": 1}
    assert returned(bridge, f"a {KEY}".encode()) == b"a [masked]"
    assert returned(bridge, clean := Row(note="fine")) is clean


@pytest.mark.parametrize(("error", "kind"), [(ValueError(f"bad {KEY}"), ValueError), (KeyError(KEY), RuntimeError)])
def test_an_error_is_masked(world, error, kind):
    @world.bridge(POLICY).guard
    def fetch():
        raise error

    with pytest.raises(kind, match=r"\[masked\]") as raised:
        fetch()
    assert KEY not in repr(raised.value)
    assert raised.value.__suppress_context__


def test_observing_changes_no_result(world):
    bridge = world.bridge(POLICY, mode="observe")
    assert returned(bridge, KEY) == KEY
    assert returned(bridge, {"rows": [1, 2, 3]}, "query") == {"rows": [1, 2, 3]}
    assert "would have withheld" in " ".join(world.cli("show", world.decisions()[-1].decision_id).output.split())


def test_a_result_is_withheld_while_the_gate_is_away(world):
    served = Served(world, POLICY)
    bridge, name = served.bridge(lock_timeout=0.2), served.url.rpartition("/")[2]
    app, permit = service._apps[name], bridge.authorize("fetch")

    def call_while_it_goes():
        with permit:
            del service._apps[name]
            permit.result = KEY

    with pytest.raises(NotRecorded):
        call_while_it_goes()
    assert permit.result is None
    service._apps[name] = app
    assert world.statuses() == ["executed"]


async def test_a_call_that_is_cancelled_while_its_result_is_screened_still_ends(world):
    bridge = world.bridge(POLICY)

    @bridge.guard
    async def fetch():
        asyncio.current_task().cancel()
        return KEY

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(fetch())
    assert world.statuses() == ["executed"]


def test_a_restore_assumes_every_mark_and_erasure_lifts_none(any_world):
    bridge = any_world.bridge(POLICY)
    with bridge.acting_for("user:a"), bridge.run(conversation="marked"):
        assert denial(bridge, "read_file", "text", path="hr/a") is None
    with bridge.run(conversation="clean"):
        assert denial(bridge, "send_mail") is None
    assert any_world.cli("erase", "--subject", "user:a").exit_code == 0
    with bridge.run(conversation="marked"):
        assert "denied by leak" in denial(bridge, "send_mail")
    bridge.close()
    assert any_world.cli("restored").exit_code == 0
    bridge = any_world.bridge(POLICY)
    with bridge.run(conversation="clean"):
        assert "denied by leak" in denial(bridge, "send_mail")
    with bridge.run(conversation="new"):
        assert denial(bridge, "send_mail") is None


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("a -----BEGIN RSA PRIVATE KEY-----\nMIIB\nabc=\n-----END RSA PRIVATE KEY----- b", "a [masked] b"),
        ("-----BEGIN PRIVATE KEY-----\nMIIB, cut short", "[masked]"),
        ("postgres://app:hunter2@db/x", "postgres://app:[masked]@db/x"),
        ("aws_secret_access_key = " + "aB1/" * 10, "aws_secret_access_key = [masked]"),
        ("redis://:hunter2@cache", "redis://:[masked]@cache"),
        ("t=ghp_" + "a1" * 18 + ";", "t=[masked];"),
        ("sk_live_" + "a" * 99, "[masked]"),
        ("KEY=sk-ant-api03-" + "x" * 40, "KEY=[masked]"),
        (json.dumps({"a": f"\u00e9\n{KEY}"}), '{"a": "\u00e9\\n[masked]"}'),
        ("a risk-free-and-well-documented-approach, \ud800", "a risk-free-and-well-documented-approach, \ud800"),
    ],
)
def test_what_counts_as_a_secret(text, masked):
    assert Mask(["secrets"])(text) == masked


def test_a_private_key_is_masked_in_a_list_of_lines():
    lines = ["a", "-----BEGIN PRIVATE KEY-----", "MIIB", "-----END PRIVATE KEY-----", "b"]
    masked, mask = ["a", *["[masked]"] * 3, "b"], Mask(["secrets"])
    assert mask({"lines": lines}) == {"lines": masked}
    assert json.loads(mask(json.dumps(lines))) == masked


def test_masked_json_stays_whole():
    mask = Mask(["secrets", r"password=(?P<secret>\S+)", r'"pin": "(?P<secret>[^"]+)"'])
    given = {"env": "password=abc\nuser=a", "pin": f"{KEY} 12", "last": "password=d"}
    masked = {"env": "password=[masked]\nuser=a", "pin": "[masked]", "last": "password=[masked]"}
    assert json.loads(mask(json.dumps(given))) == masked


def test_a_secret_that_is_known_by_its_key_is_masked_in_a_map_as_in_text():
    mask, secret = Mask(["secrets", r'"pin": "?(?P<secret>\d+)']), "aB1/" * 10
    value = {"aws_secret_access_key": secret, "SecretAccessKey": secret, "pin": 1234, "commit": secret}
    masked = dict.fromkeys(value, "[masked]") | {"commit": secret}
    assert mask(value) == json.loads(mask(json.dumps(value))) == masked


def test_a_condition_reads_an_error_as_it_was_before_any_mask(world):
    bridge = world.bridge("""
        default: allow
        results: [{id: no-keys, mask: secrets}, {id: saw, tools: [fetch], when: "result.contains('AKIA')", mark: keys}]
        rules: [{id: leak, when: "'keys' in marks", effect: deny}]
    """)
    with bridge.run():
        with pytest.raises(ValueError, match="masked"), bridge.authorize("fetch"):
            raise ValueError(KEY)
        assert "denied by leak" in denial(bridge, "send_mail")


def test_a_long_run_without_a_conversation_keeps_its_marks(world, skip_ahead, monkeypatch):
    monkeypatch.setattr(sweeping, "SWEEP_INTERVAL_SECONDS", 0)
    bridge = world.bridge(POLICY)
    with bridge.run():
        assert denial(bridge, "read_file", "text", path="hr/a") is None
        for days in (9, 18, 27):  # A sweep does not believe the first jump of the clock.
            skip_ahead(days=days)
            assert denial(bridge, "fetch") is None
        assert "denied by leak" in denial(bridge, "send_mail")


def test_own_patterns_cannot_backtrack_and_cover_numbers():
    mask = Mask([r"(a+)+$", r"\d{16}", r"pin=(?P<secret>\d+)"])
    assert mask(["a" * 200_000 + "!", 4111111111111111, "pin=12", 7]) == [
        "a" * 200_000 + "!",
        "[masked]",
        "pin=[masked]",
        7,
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("results: [{id: a}]", "needs `mask`"),
        ("results: [{id: a, mask: secret}]", "`mask` is `secrets`"),
        ("results: [{id: a, mask: ['(?=x)']}]", "RE2 cannot read"),
        ("results: [{id: a, when: \"'x' in marks\", mark: b}]", "only in `rules`"),
        ("groups: {out: [a]}\nrules: [{id: a, tools: ['group:uot'], effect: deny}]", ":2: .*Did you mean `out`"),
        ("groups: {a: ['group:b'], b: [c]}", "cannot hold another"),
        ("vouch: [{tools: [a]}]", "either `from: user`"),
    ],
)
def test_mistakes_are_named(world, text, cause):
    with pytest.raises(PolicyError, match=cause):
        load_policy(world.policy(text))


def test_a_group_stands_wherever_tools_are_named(world):
    bridge = world.bridge("""
        default: allow
        groups: {shells: [bash, "run_*"]}
        rule_sets: [{use: destructive-commands, tools: ["group:shells"]}]
        limits: [{id: once, tools: ["group:shells"], per: workspace, max: 1}]
    """)
    assert "destructive-commands" in denial(bridge, "run_it", command="rm -rf /")
    assert denial(bridge, "bash", command="ls") is None
    with pytest.raises(Denied, match="once"), bridge.authorize("run_it", {"command": "ls"}):
        pass


def test_a_table_and_explain_know_results_and_marks(world):
    policy, table = world.policy(POLICY), world.folder / "tests.yaml"
    table.write_text(f"""
        tests:
          - {{tool: fetch, result: [{KEY}], shown: ["[masked]"], expect: allow}}
          - {{tool: query, result: {{rows: [1, 2, 3]}}, withheld: true, expect: allow}}
          - {{tool: send_a, after: [{{tool: get_document, result: {{level: secret}}}}], expect: deny, rule: leak}}
          - {{tool: send_a, after: [{{tool: get_document, result: {{level: open}}}}], expect: allow}}
          - {{tool: send_a, marks: [confidential], expect: deny}}
          - {{name: unmasked, tool: fetch, result: {KEY}, expect: allow}}
    """)
    tried = world.cli_json("policy", "test", policy, table, locate=False)
    assert [(each["name"], each["cause"]) for each in tried["failures"]] == [
        ("unmasked", 'The model would get "[masked]".')
    ]
    said = world.cli_json("policy", "explain", policy, "--tool", "send_a", "--mark", "confidential", locate=False)
    assert said["rule_id"] == "leak"
    rules = world.cli_json("policy", "explain", policy, "--tool", "query", locate=False)["rules"]
    assert {rule["id"]: rule["match"] for rule in rules}.items() >= {("dumps", "reads result"), ("no-keys", "matched")}
    world.policy(POLICY.replace("'confidential' in", "'confidental' in"))
    assert "Did you mean `confidential`" in world.cli_json("policy", "check", policy, locate=False)["warnings"][0]
