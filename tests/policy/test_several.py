"""Several policies on one bridge."""

import itertools

import pytest

from spanseal import PolicyError, Ruling
from spanseal.testing import call

from support.plain import denial


class Saying:
    def __init__(self, ruling):
        self.ruling = ruling

    async def decide(self, call):
        return self.ruling


def files(world, *texts):
    for n, text in enumerate(texts):
        (world.folder / f"{n}.yaml").write_text(text)
    return [world.folder / f"{n}.yaml" for n in range(len(texts))]


def test_the_strictest_ruling_wins_in_any_order_a_files_default_included(world):
    effects, verdicts = ("allow", "ask", "deny"), ("auto_allowed", "human_approval_required", "blocked")
    for filed, coded, step in itertools.product(range(3), range(3), (1, -1)):
        policies = [world.policy(f"default: {effects[filed]}"), Saying(Ruling(effects[coded])), Saying(None)]
        with world.bridge(policies[::step], traced=False) as bridge:
            denial(bridge, "refund")
        assert world.decisions()[-1].verdict == verdicts[max(filed, coded)]


def test_no_opinion_denies_if_all_have_none_and_is_an_error_outside_a_list(world):
    assert "No policy has a ruling" in denial(world.bridge([Saying(None)]), "refund")
    with pytest.raises(PolicyError, match="returned NoneType"):
        denial(world.bridge(Saying(None)), "refund")


def test_all_limits_and_pins_apply_beside_a_python_policy(any_world):
    limit = "id: {0}\ndefault: allow\nlimits: [{{id: cap, tools: [{0}, both], per: workspace, max: {1}}}]\n"
    bridge = any_world.bridge([Saying(Ruling("allow")), *files(any_world, limit.format("a", 2), limit.format("b", 1))])
    assert [denial(bridge, tool) is None for tool in ("both", "both", "b", "a", "a")] == [
        True,
        False,
        False,
        True,
        False,
    ]
    pinned = any_world.bridge([Saying(Ruling("allow")), any_world.policy("default: allow\npins: all")])
    assert "pins" in denial(pinned, "refund")


async def test_a_reviewer_must_satisfy_every_policy_that_asks(world):
    asking = world.policy("rules: [{id: r, effect: ask, reviewers: [user:dana, user:lee]}]")
    bridge = world.bridge([asking, Saying(Ruling("ask", reviewers=(("user:lee", "user:kim"),)))])
    (request,) = (await world.agent(bridge, call("refund", order=1, amount=5)).run("Go")).user_input_requests
    decision_id = request.additional_properties["loopgrid.decision_id"]
    codes = [
        world.cli("approvals", "approve", decision_id, "--reviewer", f"user:{n}").exit_code
        for n in ("dana", "kim", "lee")
    ]
    assert codes == [1, 1, 0]


FACT = "facts: [{id: seen, tools: [look], key: args.n, value: result}]\ndefault: allow\n"


def test_two_files_can_declare_the_same_fact(world):
    reading = FACT + "rules: [{id: r, tools: [pay], when: 'facts.seen[1] != 5', effect: deny}]"
    bridge = world.bridge(files(world, FACT, reading))
    with bridge.run():
        assert [denial(bridge, tool, 5, n=1) is None for tool in ("pay", "look", "pay")] == [False, True, True]


@pytest.mark.parametrize(
    ("one", "other", "cause"),
    [
        (FACT, FACT.replace("result", "result.x"), "the fact `seen` in different ways"),
        (*["limits: [{id: cap, per: run, max: 1}]"] * 2, "the limit `cap`"),
        ("prices: {m: {input: 1, output: 1}}", "prices: {m: {input: 2, output: 1}}", "a price for `m`"),
    ],
)
def test_files_that_contradict_each_other_are_refused(world, one, other, cause):
    with pytest.raises(PolicyError, match=cause):
        world.bridge(files(world, one, other))


def test_reviewers_get_the_reason_of_every_rule_that_asks(world):
    class Insurer:
        def decide(self, call):
            return Ruling("ask", "insurer", "It is dear.")

    rules = (
        "rules: [{id: a, effect: ask, reason: It is old.}, {id: b, effect: ask}, {id: c, effect: ask, reason: Far.}]"
    )
    bridge = world.bridge([world.policy(rules), Insurer()])
    denial(bridge, "lend")
    (asked,) = world.decisions()
    assert bridge.approvals.get(asked.decision_id).reason == "It is old. Far. It is dear."
