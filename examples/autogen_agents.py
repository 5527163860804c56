"""One policy and one ledger for an AgentChat agent and for a tool agent in AutoGen's Core runtime.

pip install '.[autogen]' autogen-ext
python examples/autogen_agents.py
spanseal log

The model and the reviewer are scripted.
"""

import asyncio
import json
from pathlib import Path

from autogen_agentchat.agents import AssistantAgent
from autogen_core import AgentId, FunctionCall, SingleThreadedAgentRuntime
from autogen_core.models import CreateResult, ModelInfo, RequestUsage
from autogen_core.tool_agent import ToolAgent, ToolException
from autogen_core.tools import FunctionTool, StaticStreamWorkbench
from autogen_ext.models.replay import ReplayChatCompletionClient

from spanseal import Bridge
from spanseal.adapters.autogen import Answer, GatedWorkbench, GateHandler, Question


async def refund(order: int, amount: float) -> str:
    return f"Refunded {amount} for order {order}."


TOOLS = [FunctionTool(refund, "Refund an order.")]


def refund_call(order: int, amount: float) -> FunctionCall:
    return FunctionCall(f"call_{order}", json.dumps({"order": order, "amount": amount}), "refund")


def scripted_model(*calls: FunctionCall) -> ReplayChatCompletionClient:
    reply = CreateResult(finish_reason="function_calls", content=list(calls), usage=RequestUsage(0, 0), cached=False)
    info = ModelInfo(vision=False, function_calling=True, json_output=False, family="unknown", structured_output=False)
    return ReplayChatCompletionClient([reply], info)


async def ask_dana(question: Question) -> Answer:
    print(f"Dana approves {question.tool} {question.arguments} for {question.subject}.")
    return Answer(approved=True, reviewer="user:dana")


async def with_agentchat(bridge: Bridge) -> None:
    workbench = GatedWorkbench(bridge, StaticStreamWorkbench(TOOLS), "user:alice", ask=ask_dana, ask_timeout=300)
    agent = AssistantAgent("support", scripted_model(refund_call(1, 25), refund_call(2, 150)), workbench=workbench)
    result = await agent.run(task="Refund orders 1 and 2")
    print(result.messages[-1].to_text())


async def with_core(bridge: Bridge) -> None:
    handler = GateHandler(bridge, subject=lambda sender, recipient: recipient.key)
    runtime = SingleThreadedAgentRuntime(intervention_handlers=[handler])
    await ToolAgent.register(runtime, "tools", lambda: ToolAgent("Refunds", TOOLS))
    runtime.start()
    for user in ("user:bob", "user:guest1"):
        try:
            result = await runtime.send_message(refund_call(3, 25), AgentId("tools", user))
            print(f"{user}: {result.content}")
        except ToolException as denial:
            print(f"{user}: {denial.content}")
    await runtime.stop_when_idle()


async def main() -> None:
    with Bridge(policy=Path(__file__).with_name("support.yaml")) as bridge:
        await with_agentchat(bridge)
        await with_core(bridge)


if __name__ == "__main__":
    asyncio.run(main())
