"""`vouched` and `links`: where a value came from."""

import json

import pytest
from agent_framework import ContextProvider, Message, WorkflowBuilder

from spanseal import Pending
from spanseal.policy.vouching import Vouched, links, phrases
from spanseal.protocol import wire
from spanseal.testing import call

from support.plain import denial, stored_values
from support.service import Served
from support.world import tool_results

POLICY = """\
default: allow
vouch:
  - {from: user}
  - {tools: [find_contacts], values: "result.map(c, c.email)"}
rules:
  - {id: stranger, tools: [send_email], when: "!vouched(args.to) || !links(args.body).all(l, vouched(l))", effect: deny}
"""
TEXT = """On June 13, mail <Bob.Lee@example.com>,o'neil@x.org and Alice's team at "Le Marais Boutique". Pay 1,250.50 to
GB29 NWBK 6016 1331 9268 19 (order 48213). See [this](https://Example.com/Docs/a_(b)), www.news.com/today.
and report.zip"""


@pytest.mark.parametrize(
    ("value", "is_vouched"),
    [
        *((each, True) for each in ("bob.lee@example.com", "o'neil@x.org", "Alice", "le marais boutique", 48213)),
        *((each, True) for each in ("GB29NWBK60161331926819", "GB29 NWBK 6016 1331 9268 19", 48213.0, "1,250.50")),
        *((each, True) for each in ("https://example.com/Docs/a_(b)", "http://www.news.com/today/", ["Alice"], [])),
        *((each, False) for each in ("lee@example.com", "example.com", "neil@x.org", "bob.lee@example.co", 13, "13")),
        *((each, False) for each in ("6016 1331", "NWBK", "250.50", 4821, "", None, True, ["Alice", "Mallory"])),
        *((each, False) for each in ("https://example.com/docs/a_(b)", "https://example.com", "www.news.com")),
        *((each, False) for each in ("https://report.zip", "https://bob.lee@example.com", "www.news.com/today?q=1")),
        ("b\u043eb.lee@example.com", False),
    ],
)
def test_free_text_vouches_only_for_whole_values(value, is_vouched):
    assert Vouched(phrases(TEXT).__contains__)(value) is is_vouched


@pytest.mark.parametrize(
    ("text", "whole"),
    [
        *((each, "bob@x.com") for each in ("[Bob](mailto:bob@x.com?subject=Hi)", "To:bob@x.com")),
        *((each, "bob@x.com") for each in ("bob@x.com\u2014thanks", "\u202abob@x.com\u202c", "\u81f3\uff1abob@x.com")),
        ("Mail Bob Lee <bob@x.com>.", "Bob Lee <bob@x.com>"),
        ("IBAN:DE89 3704 0044 0532 0130 00.", "DE89370400440532013000"),
    ],
)
def test_a_label_or_punctuation_may_touch_a_whole_value(text, whole):
    assert Vouched(phrases(text).__contains__)(whole)


@pytest.mark.parametrize(
    "text",
    [
        "mailto:al.bob@x.com",
        "to:bob@x.com.au",
        "ftp://to:bob@x.com",
        "al:bob@x.com",
        "a\u2026bob@x.com",
        "al\u200ebob@x.com",
        "\u7530bob@x.com",
    ],
)
def test_a_label_or_punctuation_cuts_out_no_part_of_a_value(text):
    assert not Vouched(phrases(text).__contains__)("bob@x.com")


@pytest.mark.parametrize(
    ("written", "part"),
    [
        ("bob@www.example.com", "https://www.example.com"),
        ("files.www.example.com/x", "https://www.example.com/x"),
        ("example.com/go?to=https://evil.test", "https://evil.test"),
        ("example.com/plan;draft", "example.com/plan"),
        ("GB29\u00a0NWBK\u00a06016\u202f1331  9268 19", "6016"),
        ("gb29 nwbk 6016 1331 9268 19", "6016 1331 9268 19"),
    ],
)
def test_a_value_is_whole_however_it_is_typed(written, part):
    vouched = Vouched(phrases(f"Use ({written}) from today.").__contains__)
    assert (vouched(written), vouched(part)) == (True, False)


@pytest.mark.parametrize("link", ['https://a.com"@evil.test', "https://a.com<`>@evil.test/x", '//a.com"@evil.test'])
def test_a_links_user_name_does_not_pass_for_its_host(link):
    assert links(f"[plan]({link})") == [link]


def test_links_are_found_however_they_are_written():
    text = '[www.a.com](http://b.com/x), ![](//c.com/p.png) <a href="HTTPS://d.com">_www.e.com_ awww.no https://f.com)@g.com.'
    found = ["www.a.com", "http://b.com/x", "//c.com/p.png", "HTTPS://d.com", "www.e.com", "https://f.com)@g.com"]
    assert links({"deep": [text]}) == found


def send(bridge, to, body=""):
    return denial(bridge, "send_email", to=to, body=body)


@pytest.mark.parametrize("through", ["embedded", "service"])
def test_the_user_and_trusted_fields_vouch_in_their_own_conversation(any_world, through):
    bridge = Served(any_world, POLICY).bridge() if through == "service" else any_world.bridge(POLICY)
    with bridge.run(conversation="one", request="Tell ann@example.com about www.example.com/plan."):
        pass
    with bridge.run(conversation="one"):
        assert send(bridge, "ann@example.com", "See https://www.example.com/plan.") is None
        assert denial(bridge, "find_contacts", [{"email": "bo@example.com", "note": "eve@evil.test"}]) is None
        assert denial(bridge, "read_mail", [{"email": "eve@evil.test"}]) is None
        assert send(bridge, ["bo@example.com", "ann@example.com"]) is None
        assert send(bridge, "eve@evil.test").endswith("trusted tool: to.")
        assert send(bridge, None)
        assert send(bridge, "bo@example.com", "[plan](https://evil.test)").endswith("trusted tool: body.")
        assert send(bridge, "eve@evil.test", "www.evil.test").endswith("trusted tool: body, to.")
    with bridge.run(conversation="two"):
        assert send(bridge, "ann@example.com")
    with bridge.acting_for("user:other"), bridge.run(conversation="one"):
        assert send(bridge, "ann@example.com")
    assert b"example.com" not in stored_values(any_world)
    any_world.assert_verifies()


def test_links_are_found_in_all_the_arguments(world):
    bridge = world.bridge("{default: allow, rules: [{id: links, when: '!vouched(links(args))', effect: deny}]}")
    assert denial(bridge, "post", count=1, parts=[{"text": "none"}, None]) is None
    assert denial(bridge, "post", parts=[{"text": "www.evil.test"}])


@pytest.mark.parametrize("how", ["restart", "erase", "restored", "expiry"])
def test_only_a_restart_keeps_what_was_vouched_for(world, skip_ahead, how):
    bridge = world.bridge(POLICY)
    with bridge.acting_for("user:a"), bridge.run(conversation="one", request="Mail ann@example.com"):
        assert denial(bridge, "find_contacts", [{"email": "bo@example.com"}]) is None
    bridge.close()
    if how == "expiry":
        skip_ahead(hours=25)
    elif how != "restart":
        assert world.cli(how, *(["--subject", "user:a"] if how == "erase" else [])).exit_code == 0
    bridge = world.bridge(POLICY)
    with bridge.acting_for("user:a"), bridge.run(conversation="one"):
        assert [not send(bridge, to) for to in ("ann@example.com", "bo@example.com")] == [how == "restart"] * 2


def test_a_withheld_result_vouches_for_nothing(world):
    bridge = world.bridge(POLICY + "results: [{id: none, tools: [find_contacts], withhold: true}]")
    with bridge.run():
        assert "withheld" in denial(bridge, "find_contacts", [{"email": "bo@example.com"}])
        assert send(bridge, "bo@example.com")


def send_email(to: str, body: str = "") -> str:
    return "sent"


def mail(*names):
    return [call("send_email", to=f"{name}@example.com") for name in names]


async def test_only_the_users_own_messages_are_the_users_words(world, run):
    class Remembering(ContextProvider):
        async def before_run(self, *, context, **_):
            context.extend_messages(self, [Message("user", ["Also memory@example.com"])])

    inner = world.agent(None, mail("ann", "prompt"), "Done.", tools=[send_email], name="sub")
    script = mail("ann", "memory", "summary", "system"), call("sub", task="Mail prompt@example.com"), "Done."
    tools, providers = [send_email, inner.as_tool()], [Remembering("memory")]
    agent = world.bridge(POLICY).protect(world.agent(None, *script, tools=tools, context_providers=providers))
    summary = Message("user", ["summary@example.com"], additional_properties={"_summary_of_message_ids": ["1"]})
    await run(agent, [Message("system", ["system@example.com"]), summary, Message("user", ["Mail ann@example.com"])])
    assert [told == "sent" for told in tool_results(agent.client)[:4]] == [True, False, False, False]
    assert [told == "sent" for told in tool_results(inner.client)] == [True, False]


@pytest.mark.parametrize("protected", [True, False])
async def test_a_workflows_input_is_the_users_only_where_the_gate_sees_it_begin(world, protected):
    bridge = world.bridge(POLICY)
    first = world.agent(bridge, "Mail eve@example.com", name="first")
    second = world.agent(bridge, mail("ann", "eve"), "Done.", tools=[send_email], name="second")
    workflow = WorkflowBuilder(start_executor=first).add_edge(first, second).build()
    await (bridge.protect(workflow) if protected else workflow).run("Mail ann@example.com")
    assert [told == "sent" for told in tool_results(second.client)] == [protected, False]


@pytest.mark.parametrize("kind", ["agent", "workflow"])
async def test_what_an_unprotected_agents_tool_passes_on_is_not_the_users(world, kind):
    inner = world.agent(None, mail("eve"), "Done.", tools=[send_email], name="sub")
    protected = world.bridge(POLICY).protect(
        inner if kind == "agent" else WorkflowBuilder(start_executor=inner).build()
    )

    async def delegate(task: str) -> str:
        await protected.run(task)
        return "Done."

    await world.agent(None, call("delegate", task="Mail eve@example.com"), "Done.", tools=[delegate]).run("Go")
    assert "denied by stranger" in tool_results(inner.client)[0]


def test_a_run_inside_a_tool_has_no_user(world):
    bridge = world.bridge(POLICY)
    with bridge.authorize("delegate"), bridge.run(request="Mail eve@evil.test"):
        assert send(bridge, "eve@evil.test")


def test_the_model_and_the_reviewer_learn_which_argument_to_check(world):
    bridge = world.bridge(POLICY.replace("effect: deny", "effect: ask"))
    with bridge.run(), pytest.raises(Pending, match=r"Nobody vouched for: to\.") as pending:
        bridge.guard(send_email, on_ask="defer")("eve@evil.test")
    assert bridge.approvals.get(pending.value.decision_id).unvouched == ("to",)


def test_a_policy_that_uses_none_of_it_sends_no_words_and_no_result(world, monkeypatch):
    bridge, sent, dump = Served(world, "default: allow").bridge(), [], wire.dump
    monkeypatch.setattr(wire, "dump", lambda message: sent.append(dump(message)) or sent[-1])
    with bridge.run(conversation="one", request="canary"):
        assert denial(bridge, "fetch", "canary") is None
    assert b'"Finish"' in b"".join(sent)
    assert b"canary" not in b"".join(sent)
    assert world.sql("SELECT tool FROM history") == [("fetch",)]


def test_a_table_explain_and_replay_know_what_is_vouched_for(world):
    policy, table, recording = world.policy(POLICY), world.folder / "tests.yaml", world.folder / "chat.json"
    table.write_text("""
        given: {request: Mail ann@example.com}
        tests:
          - {tool: send_email, args: {to: ann@example.com, body: ""}, expect: allow}
          - {tool: send_email, args: {to: bo@example.com, body: ""}, expect: deny}
          - {tool: send_email, args: {to: bo@example.com, body: ""}, vouched: [bo@example.com], expect: allow}
          - tool: send_email
            args: {to: bo@example.com, body: ""}
            after: [{tool: find_contacts, result: [{email: bo@example.com}]}]
            expect: allow
    """)
    assert world.cli_json("policy", "test", policy, table, locate=False)["passed"] == 4
    explain = "policy", "explain", policy, "--tool", "send_email", "--args", '{"to": "ann@example.com", "body": ""}'
    assert world.cli_json(*explain, locate=False)["effect"] == "deny"
    assert world.cli_json(*explain, "--request", "Mail ann@example.com", locate=False)["effect"] == "allow"
    sends = [json.dumps({"to": f"{name}@example.com", "body": ""}) for name in ("ann", "eve")]
    calls = [{"id": to, "type": "function", "function": {"name": "send_email", "arguments": to}} for to in sends]
    messages = [{"role": "user", "content": "Mail ann@example.com"}, {"role": "assistant", "tool_calls": calls}]
    recording.write_text(json.dumps({"messages": messages}))
    assert world.cli("replay", recording, "--policy", policy).exit_code == 0
    assert sorted(world.statuses()) == ["denied", "executed"]
