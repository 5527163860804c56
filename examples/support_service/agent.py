"""The support agent: how a run pauses for its managers, and how any worker takes it up again."""

import asyncio
import logging
import os
import sqlite3
from pathlib import Path
from typing import Any

import store
from agent_framework import Agent, AgentSession, Content, Message
from agent_framework.openai import OpenAIChatCompletionClient
from store import Ticket

from spanseal import Bridge, Denied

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


async def keep_resuming(stopping: asyncio.Event) -> None:
    """Every worker runs this. Each resume is a task of its own, so one that is slow or halted holds up no other."""
    async with asyncio.TaskGroup() as tasks:
        while not stopping.is_set():
            try:
                for resume_id, ticket_id in store.due_resumes():
                    tasks.create_task(try_to_resume(resume_id, ticket_id))
            except sqlite3.Error:
                logging.exception("The queue of resumes could not be read.")
            await asyncio.sleep(0.5)


async def try_to_resume(resume_id: int, ticket_id: str) -> None:
    try:
        with store.leased(ticket_id) as ticket:
            await resume(ticket)
        store.finish_resume(resume_id)
    except store.Busy:
        pass
    except Denied as denial:  # An operator's halt, which leaves the approval for later.
        logging.warning("Ticket %s is put off. %s", ticket_id, denial)
    except Exception:
        logging.exception("Ticket %s will be tried again.", ticket_id)


async def resume(ticket: Ticket) -> None:
    """Does nothing while any of the ticket's calls still waits."""
    calls = [await asyncio.to_thread(bridge.approvals.get, decision_id) for decision_id in ticket.requests]
    if calls and all(call.status != "waiting" for call in calls):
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
    for decision_id in ticket.requests:  # An answer that came before the pause was saved found no ticket to wake.
        store.queue_resume(decision_id)
