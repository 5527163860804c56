"""A refund that the host blocks, and that the model attempts anyway. The model is scripted, and no money moves.

Set LOOPGRID_URL, and LOOPGRID_API_KEY if Core needs one, to write the evidence through to LoopGrid Core.
"""

import asyncio
import os

from agent_framework import Agent

from spanseal import Bridge, Denied
from spanseal.testing import ScriptedClient, call

core_url = os.environ.get("LOOPGRID_URL")
bridge = Bridge(base_url=core_url, api_key=core_url and os.environ.get("LOOPGRID_API_KEY"))
refunds: list[int] = []  # The sandbox's own books.


def refund(order: int, amount: float) -> str:
    """Refund an order in the sandbox."""
    refunds.append(order)
    return "Refunded."


async def main() -> None:
    decision_id = bridge.start_decision(
        decision_type="sandbox_refund",
        agent={"id": "support"},
        authority={"acting_for": "user:alice", "limit_usd": 1500},
        model={"name": "scripted"},
        context={"ticket": "T-1002"},
        proposed_action={"tool": "refund", "arguments": {"order": 43, "amount": 2500}},
        policy={"policy_id": "refunds", "version": "3", "decision": "blocked", "reason": "It is over the limit."},
    )["decision_id"]

    client = ScriptedClient([call("refund", order=43, amount=2500)])
    agent = Agent(client=client, name="support", tools=[refund], middleware=bridge.middleware)
    try:
        with bridge.decision_context(decision_id):
            await agent.run("Refund order 43")
    except Denied as denial:
        print(denial)

    # LoopGrid's coverage asks for an outcome of a blocked decision too.
    bridge.record_outcome(decision_id, {"status": "blocked", "refunds_made": len(refunds)}, observer="sandbox")
    record = bridge.get_decision(decision_id)
    print(f"{decision_id}: {record['summary']['lifecycle']['state']}, coverage {record['coverage']['score']}%")


if __name__ == "__main__":
    with bridge:
        asyncio.run(main())
