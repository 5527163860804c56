"""The examples in the docs on approvals run as printed."""

import ast
import json
import re

import pytest
from agent_framework import AgentSession, Content, Message

from spanseal import Denied, OidcToken
from spanseal.approvals.identity import is_pairwise
from spanseal.policy.loader import load_policy
from spanseal.testing import call

from support.core import declare
from support.paused import LARGE, Paused
from support.tokens import IDENTITY, publish_keys, token
from support.world import ROOT


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


async def execute(source, **names):
    names |= {"AgentSession": AgentSession, "Content": Content, "Message": Message}
    await eval(compile(source, "approvals.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)


async def test_answering_in_the_host(world):
    bridge = world.bridge(blocks("approvals.md", "yaml")[0])
    await execute(blocks("approvals.md", "python")[0], bridge=bridge, agent=world.agent(bridge, LARGE, "Done."))
    assert world.statuses() == ["executed"]


async def test_resuming_later(world):
    paused = Paused(world, lambda agent, **options: agent.run("Go", **options))
    await paused.start(policy=blocks("approvals.md", "yaml")[0])
    saved = {"request": paused.request.to_dict(), "session": json.loads(paused.snapshot)}
    for status in ("pending", "executed"):
        agent = world.agent(paused.bridge, "Done.")
        await execute(blocks("approvals.md", "python")[1], bridge=paused.bridge, agent=agent, saved=saved)
        assert world.statuses() == [status]
        await paused.approve()


@pytest.mark.parametrize("policy", blocks("inbox.md", "yaml"), ids=["any", "Entra ID", "Okta", "Keycloak"])
def test_each_providers_policy_loads_and_names_people_alike_in_every_application(world, policy):
    assert not is_pairwise(load_policy(world.policy(policy)).settings.identity)


@pytest.mark.parametrize("demand", ["approvals: 2", "reviewer_when: 'true'"])
async def test_a_hosts_own_decision_cannot_satisfy_a_count_or_a_condition(world, demand):
    publish_keys(world.folder)
    bridge = world.bridge(f"rules: [{{id: large, tools: [refund], effect: ask, {demand}}}]\n{IDENTITY}")
    decision_id = declare(bridge, "human_approval_required")["decision_id"]
    assert bridge.approvals.pending() == []
    bridge.record_human_review(decision_id, reviewer=OidcToken(token()), approved=True)
    with bridge.decision_context(decision_id), pytest.raises(Denied, match=r"one more person|reviewer_when"):
        await world.agent(bridge, call("refund", order=7, amount=25), "Done.").run("Go")
    assert world.ran == []
