"""A refund that pauses on Agent Framework's own approval request. The model is scripted, and no money moves.

Set LOOPGRID_URL, and LOOPGRID_API_KEY if Core needs one, to write the evidence through to LoopGrid Core.
"""

import asyncio
import os

from agent_framework import Agent, Message, tool

from spanseal import Bridge
from spanseal.testing import ScriptedClient, call

core_url = os.environ.get("LOOPGRID_URL")
bridge = Bridge(base_url=core_url, api_key=core_url and os.environ.get("LOOPGRID_API_KEY"))
receipts: dict[str | None, str] = {}  # The sandbox's own books.


@tool(approval_mode="always_require")
def refund(order: int, amount: float) -> str:
    """Refund an order in the sandbox."""
    receipts.setdefault(bridge.current_decision_id, f"receipt-{len(receipts) + 1}")
    return "Refunded."


async def main() -> None:
    decision_id = bridge.start_decision(
        decision_type="sandbox_refund",
        agent={"id": "support"},
        authority={"acting_for": "user:alice", "scope": ["refund:sandbox"]},
        model={"name": "scripted"},
        context={"ticket": "T-1003"},
        proposed_action={"tool": "refund", "arguments": {"order": 44, "amount": 720}},
        policy={"policy_id": "refunds", "version": "3", "decision": "human_approval_required"},
    )["decision_id"]

    client = ScriptedClient([call("refund", order=44, amount=720), "I have refunded the order."])
    agent = Agent(client=client, name="support", tools=[refund], middleware=bridge.middleware)
    session = agent.create_session()
    with bridge.decision_context(decision_id):
        (request,) = (await agent.run("Refund order 44", session=session)).user_input_requests
        print(f"Paused for an approval, with {len(receipts)} refunds made.")
        # A real host shows the request to a person whom it has signed in, and records that person's answer.
        bridge.record_human_review(decision_id, reviewer="user:dana", approved=True, reason="Checked the order.")
        await agent.run(Message("user", [request.to_function_approval_response(True)]), session=session)

    bridge.record_outcome(decision_id, {"status": "succeeded", "receipt": receipts[decision_id]}, observer="sandbox")
    record = bridge.get_decision(decision_id)
    print(f"{decision_id}: {record['summary']['lifecycle']['state']}, coverage {record['coverage']['score']}%")


if __name__ == "__main__":
    with bridge:
        asyncio.run(main())
