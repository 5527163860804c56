"""The support agent and its tools."""

import logging
import os
from contextvars import ContextVar
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import bank
import store
from agent_framework import Agent
from agent_framework.openai import OpenAIChatCompletionClient
from pydantic import AfterValidator, Field

from spanseal import Bridge

HERE = Path(__file__).parent
ORDERS = {
    42: {"id": 42, "tenant": "acme", "customer": "c-7", "paid": 80},
    43: {"id": 43, "tenant": "acme", "customer": "c-8", "paid": 1500},
    44: {"id": 44, "tenant": "globex", "customer": "c-9", "paid": 300},
}

POLICIES = [HERE.parent / "payments.yaml", HERE / "identity.yaml", HERE / "bank.yaml"]
bridge = Bridge(POLICIES, reload=True)  # One in each worker.
current_ticket: ContextVar[store.Ticket] = ContextVar("ticket")


def in_cents(amount: float) -> int:
    cents = Decimal(str(amount)) * 100
    if cents != cents.to_integral_value():
        raise ValueError("An amount has at most two decimal places.")
    return int(cents)


# Checked before the gate sees the call, so that no manager is asked about an amount that cannot be paid.
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False), AfterValidator(lambda amount: in_cents(amount) / 100)]


def get_order(order: int) -> dict[str, Any]:
    """Look up an order."""
    found = ORDERS.get(order)
    is_theirs = found and found["tenant"] == current_ticket.get().turn.claims.get("tenant")
    return found if is_theirs else {"error": "There is no such order."}


def refund(order: int, amount: Amount) -> str:
    """Refund part or all of an order."""
    due = store.Refund(bridge.current_decision_id, order, in_cents(amount), is_paid=None)
    # It is on the ticket before any money moves, whatever then becomes of this worker or the model.
    if not store.add_refund(current_ticket.get().id, due):
        raise ValueError("This ticket has that refund already.")
    try:
        bank.pay(bridge.current_warrant, order, amount)
        store.settle(due, is_paid=True)
    except Exception:
        logging.exception("The bank will be asked what became of %s.", due.decision_id)
        return str(due)
    print(f"Worker {os.getpid()} paid {due.decision_id}.", flush=True)
    return str(due._replace(is_paid=True))


def look_up(due: store.Refund) -> None:
    """For a payment with no receipt. Its warrant has expired by now, so the bank's answer is final."""
    try:
        store.settle(due, is_paid=bank.has_paid(due.decision_id))
    except Exception:
        logging.exception("The bank will be asked again about %s.", due.decision_id)


agent = Agent(
    client=OpenAIChatCompletionClient(model=os.environ["OPENAI_MODEL"]),
    name="support",
    instructions="You help support staff with refunds. Look an order up before you refund it.",
    tools=[get_order, refund],
    middleware=bridge.middleware,
)
