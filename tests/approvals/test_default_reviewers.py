"""A policy's top-level `reviewers`, for the calls whose rule does not say who may approve."""

import pytest
from agent_framework import tool

from spanseal import Denied, Ruling

from support.paused import Paused
from support.tokens import IDENTITY

DANA = "reviewers: [user:dana]\n"
ASK = "rules: [{id: any, effect: ask}]\n"


class Asking:
    def decide(self, call):
        return Ruling("ask")


@pytest.fixture
def paused(world):
    return Paused(world, lambda agent, message="Go", **options: agent.run(message, **options))


def files(world, *members):
    paths = [world.folder / f"{n}.yaml" if isinstance(each, str) else each for n, each in enumerate(members)]
    for path, each in zip(paths, members, strict=True):
        if isinstance(each, str):
            path.write_text(each)
    return paths


@pytest.mark.parametrize(
    "members",
    [
        [DANA + ASK],
        [DANA + "default: ask"],
        [DANA + "default: allow"],
        [ASK, DANA + "default: allow"],
        [Asking(), DANA + "default: allow"],
        [DANA + ASK, "reviewers: [user:lee]\ndefault: allow"],
        ["reviewers: [user:lee]\n" + ASK.replace("ask}", "ask, reviewers: [user:dana]}")],
    ],
    ids=["rule", "default", "always_require", "another file", "Python", "a file's own first", "a rule's own first"],
)
async def test_they_alone_answer_a_call_whose_rule_names_nobody(world, paused, members):
    always = members == [DANA + "default: allow"]
    tools = [tool(world.refund, approval_mode="always_require")] if always else None
    await paused.start(policy=files(world, *members), tools=tools)
    with pytest.raises(Denied, match="does not list this reviewer"):
        await paused.approve(reviewer="user:lee")
    assert await paused.resume(await paused.approve()) == ["refunded 250.0"]
    world.assert_verifies()


async def test_without_them_the_host_and_the_command_line_still_answer(world, paused):
    await paused.start(policy=ASK.replace("ask}", "ask, approvals: 2}"))
    assert world.cli("approvals", "approve", paused.id, "--reviewer", "user:lee").exit_code == 0
    assert await paused.resume(await paused.approve()) == ["refunded 250.0"]
    world.assert_bundles_verify()


@pytest.mark.parametrize(
    ("members", "named"),
    [
        ([ASK + IDENTITY], "the rule any"),
        (["default: ask", "default: allow\n" + IDENTITY], "`default: ask`"),
        ([ASK], None),
        ([ASK + IDENTITY, "reviewers: ['*']"], None),
        ([ASK.replace("ask}", "ask, reviewer_when: 'true'}") + IDENTITY], None),
    ],
)
def test_policy_check_says_what_nobody_who_signs_in_could_answer(world, members, named):
    said = world.cli("policy", "check", *files(world, *members), locate=False).stdout
    assert f"Nobody who signs in to the inbox can answer for {named}" in said if named else "Warning" not in said
