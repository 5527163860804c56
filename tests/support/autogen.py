"""What the tests of the AutoGen adapters share."""

import asyncio
import json

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core.tools import TextResultContent, ToolResult, Workbench

from support.adapters import PATIENCE_SECONDS, assistant, call, gated, model, told
from support.world import ALLOW_ALL

SECRET = "hunter2-secret"
SHELL = """\
default: deny
rule_sets: [{use: destructive-commands, tools: [shell]}]
rules:
  - {id: anyone, tools: [shell], effect: allow}
  - {id: not-bob, tools: [shell], subjects: ["user:bob"], effect: deny, reason: Bob has no shell.}
"""
TAINT = """\
default: allow
rules: [{id: taint, tools: [refund], when: "'get_order' in history", effect: deny}]
"""
ONCE_PER_RUN = ALLOW_ALL + "limits: [{id: once, tools: [get_order], per: run, max: 1}]\n"
OUTAGE = "CREATE TRIGGER outage BEFORE INSERT ON events BEGIN SELECT RAISE(ABORT, 'outage'); END"
LOOK_UP, REFUND = call("get_order", order=1), call("refund", order=1, amount=1)
LARGE_REFUND = call("refund", order=1, amount=500)


async def in_a_team(bridge, tools, *turns, subject=None):
    client = model(*turns, "Done.")
    members = [AssistantAgent("planner", model("Do it.")), assistant(gated(bridge, tools), client)]
    with bridge.acting_for(subject):
        await RoundRobinGroupChat(members, max_turns=2).run(task="Go")
    return told(client)


async def until(condition):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not (found := condition()):
            await asyncio.sleep(0.01)
    return found


def waiting(world):
    return [json.loads(line)["decision_id"] for line in world.cli("approvals", "list", "--json").stdout.splitlines()]


def assert_no_usable_approval(world):
    (decision,) = world.decisions()
    assert (world.ran, decision.status, waiting(world)) == ([], "denied", [])
    assert world.cli("approvals", "approve", decision.decision_id, "--reviewer", "user:erin").exit_code != 0
    assert world.sql("SELECT arguments FROM approvals") == [(None,)]
    world.assert_verifies()


class Remote(Workbench):
    """A workbench whose tool is out of sight, and which coerces as it likes."""

    def __init__(self, amount):
        self.description, self.amount, self.got = "Pays.", amount, []

    async def list_tools(self):
        parameters = {"type": "object", "properties": {"amount": self.amount}}
        return [{"name": "pay", "description": self.description, "parameters": parameters}]

    async def call_tool(self, name, arguments=None, cancellation_token=None, call_id=None):
        if arguments["amount"] == 13:
            raise ConnectionError(SECRET)
        self.got.append(int(arguments["amount"]))
        return ToolResult(name=name, result=[TextResultContent(content="paid")])

    async def start(self): ...
    async def stop(self): ...
    async def reset(self): ...
    async def save_state(self): ...
    async def load_state(self, state): ...


def failing(_):
    raise RuntimeError(SECRET)
