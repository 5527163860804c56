"""What the programs in this folder share: one run of a real agent with one tool call, and how it went."""

from agent_framework import Agent

from spanseal import SpansealError
from spanseal.testing import ScriptedClient, call


async def one_call(bridge, during=lambda: None):
    ran = []

    async def refund(amount: int) -> str:
        ran.append(bridge.current_decision_id)
        during()
        return "refunded"

    agent = Agent(
        client=ScriptedClient([call("refund", amount=1), "Done."]), tools=[refund], middleware=bridge.middleware
    )
    try:
        await agent.run("Go")
    except SpansealError as error:
        kinds = [kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "spanseal.errors"]
        return {"ran": ran, "error": kinds[0], "message": str(error)}
    return {"ran": ran, "error": None}
