"""What a policy learns from results, who can read it, and for how long."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal

import msgspec
import pytest
from agent_framework import Content
from pydantic import BaseModel, computed_field

from spanseal import Call, Denied, Ruling
from spanseal.ledger.state import facts
from spanseal.policy.facts import lessons
from spanseal.policy.loader import load_policy
from spanseal.protocol.readings import readings
from spanseal.testing import call

from support import adapters
from support.backups import back_up
from support.pages import browse, links
from support.plain import denial, stored_values
from support.world import tool_results

FACTS = """default: allow
facts:
  - {id: paid, tools: [get_order], key: args.order, value: result.paid, expires: 1h}
rules:
  - {id: too-much, tools: [refund], when: "args.amount > facts.paid[args.order]", effect: deny}
"""
ASKING = FACTS + "  - {id: large, tools: [refund], when: args.amount > 100, effect: ask}\n"


def learn(bridge, order=1, paid=80):
    assert denial(bridge, "get_order", {"paid": paid}, order=order) is None


def refunds(bridge, order=1, amount=50):
    return denial(bridge, "refund", order=order, amount=amount) is None


async def get_order(order: int) -> dict:
    """Look up an order."""
    return {"paid": 500}


def test_a_later_value_replaces_an_earlier_one_and_one_that_cannot_be_evaluated_removes_it(any_world):
    bridge = any_world.bridge(FACTS)
    with bridge.run():
        assert "The fact paid comes from a call of get_order." in denial(bridge, "refund", order=1, amount=50)
        learn(bridge)
        assert (refunds(bridge), refunds(bridge, order=2), refunds(bridge, order="1")) == (True, False, False)
        learn(bridge, paid=10)
        assert denial(bridge, "refund", order=1, amount=50).endswith("The rule too-much denies this call.")
        denial(bridge, "get_order", {"paid": 99})  # It has no key.
        assert refunds(bridge, amount=10)
        denial(bridge, "get_order", "Not found.", order=1)
        assert not refunds(bridge, amount=0)


def test_a_call_that_failed_or_handed_over_no_result_teaches_nothing(world):
    bridge = world.bridge(FACTS)

    def fail():
        with bridge.authorize("get_order", {"order": 1}) as permit:
            permit.result = {"paid": 80}
            raise KeyError

    with bridge.run():
        with pytest.raises(KeyError):
            fail()
        denial(bridge, "get_order", order=1)
        assert not refunds(bridge)


class Order(BaseModel):
    paid: float


class Totalled(BaseModel):
    items: list[int]

    @computed_field
    def paid(self) -> int:
        return sum(self.items)


@dataclass
class Row:
    paid: object
    beside: object = None


class Legacy:
    def to_dict(self):
        return {"paid": 80}


RESULTS = [
    {"paid": 80, "note": None, "open": True},
    '{"paid": 80}',
    Order(paid=80),
    Totalled(items=[30, 50]),
    Legacy(),
    Row(80, Row(date(2030, 1, 1))),
    Row(80, object()),
    {"paid": Decimal("80.10"), "on": date(2030, 1, 1)},
    {"paid": Decimal(241) / 3},
    {"paid": 80, "note": "\0", "rating": [math.nan], "big": 2**70},
]


@pytest.mark.parametrize("result", RESULTS, ids=lambda each: type(each).__name__)
def test_any_code_teaches_from_what_it_returns(world, result):
    bridge = world.bridge(FACTS)
    with bridge.run():
        denial(bridge, "get_order", result, order=1)
        assert (refunds(bridge), refunds(bridge, amount=81)) == (True, False)


@pytest.mark.parametrize("adapter", [adapters.on_agent_framework, adapters.on_agentchat, adapters.on_core])
async def test_each_framework_teaches_from_what_a_tool_returns(world, adapter):
    async def get_order(order: int) -> object:
        """Look up an order."""
        return RESULTS[order]

    orders = range(len(RESULTS))
    looks = [adapters.call("get_order", order=n) for n in orders]
    pays = [adapters.call("refund", order=n, amount=amount) for n in orders for amount in (80, 81)]
    await adapter(world.bridge(FACTS), [get_order, world.refund], *looks, *pays)
    assert [made[1:3] for made in world.ran] == [(n, 80) for n in orders]


@pytest.mark.parametrize(
    ("value", "learned"),
    [
        ("result.paid", 10),
        ("result.note", None),
        ("has(result.note)", None),
        ("result.note == null", None),
        ("result", None),
        ("result.marks[0]", None),
        ("size(result.marks)", None),
    ],
)
def test_a_part_that_cannot_be_read_keeps_no_older_value_alive_and_is_never_misread(world, value, learned):
    policy = load_policy(world.policy(f"facts: [{{id: f, tools: [look], key: result.id, value: '{value}'}}]"))
    (lesson,) = lessons(
        policy.facts, Call("look"), readings({"id": 1, "paid": 10, "note": "a\0b", "marks": [math.nan, 2]})
    )
    assert (lesson.key, lesson.value and msgspec.msgpack.decode(lesson.value)) == (1, learned)


def test_a_result_that_holds_itself_or_raises_is_recorded_and_removes_the_older_value(world):
    class Broken(Legacy):
        def to_dict(self):
            raise KeyError

    bridge, loop = world.bridge(FACTS), Row(80)
    loop.beside = [loop, loop]
    with bridge.run():
        for result in (loop, Broken()):
            learn(bridge)
            assert denial(bridge, "get_order", result, order=1) is None
            assert not refunds(bridge)


@pytest.mark.parametrize("wrap", [lambda content: content, lambda content: [content]])
async def test_a_result_in_the_frameworks_own_form_is_read_by_its_text(world, wrap):
    def get_order(order: int) -> object:
        """Look up an order."""
        return wrap(Content.from_text('{"paid": 80}'))

    calls = adapters.call("get_order", order=1), adapters.call("refund", order=1, amount=80)
    await adapters.on_agent_framework(world.bridge(FACTS), [get_order, world.refund], *calls)
    assert [made[1:3] for made in world.ran] == [(1, 80)]


def test_facts_survive_a_restart_and_never_cross_a_conversation_subject_or_workspace(any_world):
    def knows(conversation="c", subject="user:alice", learning=False, **options):
        with any_world.bridge(FACTS, **options) as bridge, bridge.acting_for(subject), bridge.run("a", conversation):
            if learning:
                learn(bridge)
            return refunds(bridge)

    assert [knows(learning=True), knows(), knows(None, learning=True)] == [True] * 3
    assert [knows(None), knows("other"), knows(subject="user:bob"), knows(workspace_id="other")] == [False] * 4


def test_a_change_of_subject_inside_a_run_hides_them_and_without_a_run_none_are_kept(world):
    bridge = world.bridge(FACTS)
    learn(bridge)
    assert not refunds(bridge)
    with bridge.acting_for("user:alice"), bridge.run():
        learn(bridge)
        with bridge.acting_for("user:bob"):
            assert not refunds(bridge)


@pytest.mark.parametrize("in_session", [False, True])
async def test_they_reach_a_sub_agent_and_come_back_from_it(world, in_session):
    bridge = world.bridge(FACTS)
    tools = [get_order, world.refund]
    script = [call("refund", order=1, amount=5), call("get_order", order=2), "Helped."]
    helper = world.agent(bridge, *script, name="helper", tools=tools)
    script = [call("get_order", order=1), call("helper", task="Go"), call("refund", order=2, amount=5), "Done."]
    parent = world.agent(bridge, *script, tools=[*tools, helper.as_tool()])
    await parent.run("Go", session=parent.create_session() if in_session else None)
    assert [made[1] for made in world.ran] == [1, 2]


@pytest.mark.parametrize(("policy", "minutes"), [(FACTS, 60), (FACTS.replace(", expires: 1h", ""), 24 * 60)])
def test_they_end_when_they_expire_and_are_then_swept_away(any_world, skip_ahead, policy, minutes):
    bridge = any_world.bridge(policy)
    with bridge.run():
        learn(bridge)
        skip_ahead(minutes=minutes - 1)
        assert refunds(bridge)
        skip_ahead(minutes=minutes + 1)
        assert not refunds(bridge)
    any_world.keep_time()
    refunds(any_world.bridge(policy))
    assert any_world.sql("SELECT * FROM facts") == []


@pytest.mark.parametrize("too", ["many", "large"])
def test_after_an_overflow_the_rules_that_read_the_fact_deny(any_world, monkeypatch, skip_ahead, too):
    monkeypatch.setattr("spanseal.ledger.state.facts.MAX_KEYS_PER_FACT", 3)
    bridge = any_world.bridge(FACTS.replace("args.amount > facts.paid[args.order]", "args.order in facts.paid"))
    with bridge.run():
        for order in (1, 2, 3, 3):
            learn(bridge, order)
        assert refunds(bridge, order=4)
        learn(bridge, *((4,) if too == "many" else (3, "x" * 20_000)))
        for order in (1, 3, 4, 5):
            assert "more was learned than can be kept" in denial(bridge, "refund", order=order)
        assert denial(bridge, "other") is None
        skip_ahead(minutes=61)
        assert refunds(bridge, order=4)


async def test_those_that_a_waiting_call_was_judged_on_last_for_it_alone(any_world, skip_ahead):
    world, bridge = any_world, any_world.bridge(ASKING)
    script = [call("get_order", order=1), call("refund", order=1, amount=250), call("refund", order=1, amount=5)]
    agent = world.agent(bridge, *script, "Done.", tools=[get_order, world.refund])
    session = agent.create_session()
    reply = await agent.run("Go", session=session)
    skip_ahead(hours=23)
    refunds(world.bridge(ASKING))  # A new bridge sweeps.
    answer = await bridge.review(reply.user_input_requests[0], approved=True, reviewer="user:dana")

    await agent.run(answer, session=session)

    assert [made[2] for made in world.ran] == [250]
    assert "The fact paid comes from" in tool_results(agent.client)[-1]


async def test_a_doubt_lasts_as_long_as_the_value_that_a_waiting_call_keeps(any_world, skip_ahead):
    world, bridge = any_world, any_world.bridge(ASKING)
    script = [call("get_order", order=1), call("refund", order=1, amount=250)]
    agent = world.agent(bridge, *script, "Done.", tools=[get_order, world.refund])
    reply = await agent.run("Go", session=(session := agent.create_session()))
    [(scope,)] = world.sql("SELECT scope FROM facts")
    await bridge._embedded.writer.commit(lambda tx: facts.doubt(tx, scope, "dec_unrecorded", timedelta(hours=1)))
    skip_ahead(hours=2)
    answer = await bridge.review(reply.user_input_requests[0], approved=True, reviewer="user:dana")

    await agent.run(answer, session=session)

    assert (world.ran, "a result is not recorded yet" in tool_results(agent.client)[-1]) == ([], True)


async def test_a_waiting_call_is_judged_on_what_was_learned_meanwhile(world):
    bridge = world.bridge(ASKING)
    script = [call("get_order", order=1), call("refund", order=1, amount=250), "Done."]
    agent = world.agent(bridge, *script, tools=[get_order, world.refund])
    session = agent.create_session()
    (request,) = (await agent.run("Go", session=session)).user_input_requests
    with bridge.run(conversation=session.session_id):
        learn(bridge, paid=10)
    await agent.run(await bridge.review(request, approved=True, reviewer="user:dana"), session=session)
    assert (world.ran, "too-much" in tool_results(agent.client)[-1]) == ([], True)


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_the_verdict_names_the_look_ups_and_show_and_the_viewer_link_to_them(world, mode):
    reading_all = "  - {id: many, tools: [refund], when: size(facts.paid) > 9, effect: deny}\n"
    bridge = world.bridge(FACTS + reading_all, mode=mode)
    with bridge.run():
        for order in (1, *range(1, 8)):
            learn(bridge, order)
        assert refunds(bridge)
    replaced, *looks, refund = (entry.decision_id for entry in world.decisions())

    assert all(each in json.dumps([body.payload for body in world.events(refund)]) for each in looks)
    shown = world.cli("show", refund).stdout
    assert [each for each in (replaced, *looks) if each in shown] == looks
    assert set(links(browse(world).get(f"/decisions/{refund}"))) == {*looks, world.decisions("run")[0].decision_id}
    assert "Facts from" not in world.cli("show", looks[-1]).stdout
    world.assert_bundle_verifies(world.export(refund))


def test_an_observed_call_that_would_have_been_denied_teaches_nothing(world):
    bridge = world.bridge(FACTS + "  - {id: never, tools: [get_order], effect: deny}\n", mode="observe")
    with bridge.run():
        learn(bridge)
        refunds(bridge)
    assert [entry.would_have for entry in world.decisions()] == ["blocked", "blocked"]


@pytest.mark.parametrize("spelt", ["facts.paid", "facts['paid']", ".facts.paid", "[facts][0].paid", "facts[tool]"])
def test_a_fact_is_read_however_the_condition_names_it(world, spelt):
    bridge = world.bridge(
        FACTS.replace("args.amount > facts.paid[args.order]", f"1 in {spelt}").replace("[refund]", "[paid]")
    )
    with bridge.run():
        assert denial(bridge, "paid") is None
        learn(bridge)
        assert "denies this call" in denial(bridge, "paid")


def test_a_python_policy_gets_the_facts_that_a_file_declares(world):
    class Knowing:
        def decide(self, call):
            return Ruling("deny", "known") if call.facts["paid"].get(7) == 80 else None

    bridge = world.bridge([world.policy(FACTS), Knowing()])
    with bridge.run():
        learn(bridge, 7)
        with pytest.raises(Denied, match="known"), bridge.authorize("other"):
            pass


async def test_no_key_or_value_of_a_fact_and_no_claim_is_stored_or_traced_in_the_clear(any_world):
    world = any_world
    policy = ASKING.replace("result.paid", "result").replace("[args.order]", "[args.order].paid")
    policy = policy.replace("effect: ask", "effect: ask, reviewer_when: 'size(facts.paid) > 0'")
    bridge = world.bridge(policy + "identity: {issuer: 'https://login.example', audience: a, jwks: jwks.json}\n")
    agent = world.agent(bridge, call("refund", order=987654321, amount=250))
    session = agent.create_session()
    with bridge.acting_for("user:alice", claims={"tenant": "Wolkenkuckuck"}):
        with bridge.run(conversation=session.session_id):
            denial(bridge, "get_order", {"paid": 500, "street": "Schlossallee"}, order=987654321)
        assert (await agent.run("Go", session=session)).user_input_requests

    left = stored_values(world) + "".join(span.to_json() for span in world.spans()).encode()
    assert [value for value in (b"Wolkenkuckuck", b"Schlossallee", b"987654321") if value in left] == []


@pytest.mark.parametrize("flagged", ["args.order in facts.paid", "facts.paid.exists(order, order == args.order)"])
def test_a_call_that_lost_its_run_does_not_pass_for_lack_of_a_fact(world, flagged):
    bridge = world.bridge(FACTS.replace("args.amount > facts.paid[args.order]", flagged))
    with bridge.run(), ThreadPoolExecutor() as pool:
        learn(bridge)
        assert (refunds(bridge), refunds(bridge, order=2)) == (False, True)
        assert "copy_context().run" in pool.submit(denial, bridge, "refund", order=1).result()


@pytest.mark.parametrize(
    "rule",
    [
        "when: args.amount > 100 && args.order in facts.paid, effect: deny",
        "when: args.order in facts.paid, effect: allow",
    ],
)
def test_a_call_that_no_fact_could_have_stopped_needs_no_run(world, rule):
    assert refunds(world.bridge(FACTS.partition("rules:")[0] + f"rules: [{{id: r, tools: [refund], {rule}}}]"))


def test_a_fact_from_a_backup_is_unknown_until_it_is_learned_again(any_world):
    world, bridge = any_world, any_world.bridge(FACTS)
    with bridge.run(conversation="c"):
        learn(bridge, paid=80)
    restore = back_up(world)
    with bridge.run(conversation="c"):
        learn(bridge, paid=30)
    restore()
    assert world.cli("restored").exit_code == 0

    with (bridge := world.bridge(FACTS)).run(conversation="c"):
        assert "get_order" in denial(bridge, "refund", order=1, amount=50)
        learn(bridge, paid=30)
        assert (refunds(bridge, amount=50), refunds(bridge, amount=30)) == (False, True)
