"""The support agent: how a run pauses for its managers, and how any worker takes it up again."""

import asyncio
import os
from pathlib import Path
from typing import Any

import store
from agent_framework import Agent, AgentSession, Content, Message
from agent_framework.openai import OpenAIChatCompletionClient
from store import Ticket

from spanseal import Bridge

HERE = Path(__file__).parent
ORDERS = {
    42: {"id": 42, "tenant": "acme", "customer": "c-7", "paid": 80},
    43: {"id": 43, "tenant": "acme", "customer": "c-8", "paid": 1500},
    44: {"id": 44, "tenant": "globex", "customer": "c-9", "paid": 300},
}

bridge = Bridge([HERE.parent / "payments.yaml", HERE / "identity.yaml"], reload=True)  # One in each worker.


def get_order(order: int) -> dict[str, Any]:
    """Look up an order."""
    return ORDERS.get(order, {"error": "There is no such order."})


def refund(order: int, amount: float) -> str:
    """Refund part or all of an order."""
    store.pay(bridge.current_decision_id, order, amount)
    print(f"Worker {os.getpid()} paid {amount} on order {order}.", flush=True)
    return f"Refunded {amount} on order {order}."


agent = Agent(
    client=OpenAIChatCompletionClient(model=os.environ["OPENAI_MODEL"]),
    name="support",
    instructions="You help support staff with refunds. Look an order up before you refund it.",
    tools=[get_order, refund],
    middleware=bridge.middleware,
)


async def say(ticket: Ticket, text: str, claims: dict[str, Any]) -> None:
    ticket.lines.append(("You", text))
    await run(ticket, Message("user", [text]), claims)
    await resume(ticket)  # An answer that came before the pause was saved found no ticket to wake.


async def resume(ticket: Ticket) -> None:
    """Does nothing while any of the ticket's calls still waits."""
    while ticket.requests:
        calls = [await asyncio.to_thread(bridge.approvals.get, decision_id) for decision_id in ticket.requests]
        if any(call.status == "waiting" for call in calls):
            return
        # This "yes" only resumes the run. The ledger decides whether each call runs, and the model is told why not.
        responses = [Content.from_dict(each).to_function_approval_response(True) for each in ticket.requests.values()]
        # With no claims given, a paused call is judged on those that were held for it, and a new refund is denied.
        await run(ticket, Message("user", responses), claims=None)


async def run(ticket: Ticket, message: Message, claims: dict[str, Any] | None) -> None:
    session = AgentSession.from_dict(ticket.session) if ticket.session else agent.create_session()
    with bridge.acting_for(ticket.subject, claims=claims):
        reply = await agent.run(message, session=session)
    ticket.session = session.to_dict()
    ticket.requests = {
        request.additional_properties["loopgrid.decision_id"]: request.to_dict()
        for request in reply.user_input_requests
    }
    if reply.text:
        ticket.lines.append(("Agent", reply.text))
    store.save(ticket)
