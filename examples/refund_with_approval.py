"""A refund that waits for a person, across a restart. The model is scripted, so it runs offline.

python examples/refund_with_approval.py ask
spanseal approvals approve dec_... --reviewer user:dana
python examples/refund_with_approval.py resume     # a second resume pays nothing
"""

import asyncio
import json
import sys
from pathlib import Path

from agent_framework import Agent, AgentSession, Content, Message

from spanseal import Bridge
from spanseal.testing import ScriptedClient, call

SAVED = Path("paused-run.json")
bridge = Bridge(policy=Path(__file__).with_name("support.yaml"))


def refund(order: int, amount: float) -> str:
    """Refund part or all of an order."""
    print(f"Paying {amount} on order {order}, with the idempotency key {bridge.current_decision_id}.")
    return "Refunded."


def support_agent(*script: Content | str) -> Agent:
    return Agent(client=ScriptedClient(script), name="support", tools=[refund], middleware=bridge.middleware)


async def ask() -> None:
    agent = support_agent(call("refund", order=43, amount=480), "I cannot refund that.")
    session = agent.create_session()
    reply = await agent.run("Refund order 43", session=session)
    for request in reply.user_input_requests:
        SAVED.write_text(json.dumps({"session": session.to_dict(), "request": request.to_dict()}))
        decision_id = request.additional_properties["loopgrid.decision_id"]
        print(f"spanseal approvals show {decision_id}")
        print(f"spanseal approvals approve {decision_id} --reviewer user:dana")
    if not reply.user_input_requests:
        print("The call was denied without asking anyone. See `spanseal log`.")


async def resume() -> None:
    saved = json.loads(SAVED.read_text())
    request = Content.from_dict(saved["request"])
    summary = bridge.get_decision(request.additional_properties["loopgrid.decision_id"])["summary"]
    if summary["lifecycle"]["state"] == "awaiting_human_review":
        print("The call still waits for a review.")
        return
    # This "yes" only resumes the run. Whether the tool runs is up to the review in the ledger.
    response = Message("user", [request.to_function_approval_response(True)])
    reply = await support_agent("That is settled.").run(response, session=AgentSession.from_dict(saved["session"]))
    print(reply.text)


if __name__ == "__main__":
    with bridge, bridge.acting_for("user:alice"):
        asyncio.run({"ask": ask, "resume": resume}[sys.argv[1]]())
