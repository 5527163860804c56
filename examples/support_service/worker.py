"""Runs the agent on tickets: how a run pauses for its managers, and how any worker takes it up again."""

import asyncio
import logging
import sqlite3

import store
from agent import agent, bridge, current_ticket, look_up
from agent_framework import AgentSession, Content, Message
from store import Ticket, Turn

POLL_SECONDS = 0.25
RUN_SECONDS = store.LEASE_SECONDS - 60
STOPPED = "The agent stopped before it had finished. Only the payments shown here were made."
ROLES = {"You": "user", "Agent": "assistant", "Service": "system"}


async def keep_working(stopping: asyncio.Event) -> None:
    """Every worker runs this. Each ticket is a task of its own, so one that is slow holds up no other."""
    async with asyncio.TaskGroup() as tasks:
        while not stopping.is_set():
            try:
                for refund in await asyncio.to_thread(store.take_due_refunds):
                    tasks.create_task(asyncio.to_thread(look_up, refund))
                for ticket in await asyncio.to_thread(store.take_due_tickets):
                    tasks.create_task(try_to_advance(ticket))
            except sqlite3.Error:
                logging.exception("The work that is due could not be read.")
            await asyncio.sleep(POLL_SECONDS)


async def try_to_advance(ticket: Ticket) -> None:
    try:
        try:
            async with asyncio.timeout(RUN_SECONDS):
                await advance(ticket, ticket.turn)
        finally:
            store.release(ticket)
    except Exception:
        logging.exception("Ticket %s will be taken up again.", ticket.id)


async def advance(ticket: Ticket, turn: Turn) -> None:
    calls = [await asyncio.to_thread(bridge.approvals.get, decision_id) for decision_id in turn.requests]
    statuses = {call.status for call in calls}
    if "waiting" in statuses:
        return
    # The model failed, or a worker died. Unless that was before any approval was used, a tool may have run. A second
    # run could then refund again, or be told that the used approval is denied, and say so.
    if turn.began and ("used" in statuses or "approved" not in statuses):
        for call in calls:
            if call.status == "approved":
                await asyncio.to_thread(bridge.approvals.revoke, call.decision_id, reason="Its run has stopped.")
        ticket.lines.append(("Service", STOPPED))
        ticket.turn = None
        store.save(ticket)
    elif any(call.halted for call in calls):
        logging.warning("Ticket %s is put off until a halt is lifted.", ticket.id)
    else:
        await run(ticket, turn)


async def run(ticket: Ticket, turn: Turn) -> None:
    if turn.session:
        # This "yes" only resumes the run. The ledger decides whether each call runs, and the model is told why not.
        responses = [Content.from_dict(each).to_function_approval_response(True) for each in turn.requests.values()]
        session, messages = AgentSession.from_dict(turn.session), [Message("user", responses)]
    else:
        # The same id keeps the policy's `history` and facts from one turn to the next.
        session, messages = AgentSession(session_id=ticket.id), story(ticket)
    turn.began = True
    store.save(ticket)
    current_ticket.set(ticket)
    with bridge.acting_for(ticket.subject, claims=turn.claims):
        reply = await agent.run(messages, session=session)
    if reply.text:
        ticket.lines.append(("Agent", reply.text))
    elif not reply.user_input_requests:  # As when the provider filters a reply.
        ticket.lines.append(("Service", STOPPED))
    requests = {
        each.additional_properties["loopgrid.decision_id"]: each.to_dict() for each in reply.user_input_requests
    }
    ticket.turn = Turn(turn.claims, session=session.to_dict(), requests=requests) if requests else None
    store.save(ticket)
    for decision_id in requests:  # An answer that came before the pause was saved found no ticket to wake.
        store.wake(decision_id)


def story(ticket: Ticket) -> list[Message]:
    """What the ticket shows. So the model also knows of a payment whose run broke off."""
    paid = [Message("system", [f"Already on this ticket. {refund}"]) for refund in store.refunds_of(ticket.id)]
    return [*paid, *(Message(ROLES[who], [text]) for who, text in ticket.lines)]
