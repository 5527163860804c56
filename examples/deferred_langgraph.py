"""A LangGraph graph that pauses for an approval, and goes on in another process once that is given.

pip install langgraph langgraph-checkpoint-sqlite
python examples/deferred_langgraph.py     # it pauses; the process can now be killed
spanseal serve --inbox-as user:dana --open
python examples/deferred_langgraph.py     # it pays once, if Dana has approved
"""

from pathlib import Path
from typing import TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from spanseal import Bridge, Denied, Pending

TICKET = "ticket-7"

bridge = Bridge(policy=Path(__file__).with_name("support.yaml"))


@bridge.guard(on_ask="defer")
def refund(order: int, amount: float) -> str:
    print(f"Paid {amount} on order {order}.")
    return "paid"


class Ticket(TypedDict):
    order: int
    amount: float
    outcome: str


def settle(ticket: Ticket) -> dict[str, str]:
    """LangGraph runs this again from the top when it resumes, and so makes the very same call."""
    try:
        return {"outcome": refund(ticket["order"], ticket["amount"])}
    except Pending as pending:
        while True:  # Each earlier resume lets one `interrupt` return. The next one pauses.
            interrupt(pending.decision_id)
    except Denied as denial:
        return {"outcome": str(denial)}


with SqliteSaver.from_conn_string("graph.db") as saver:
    graph = StateGraph(Ticket).add_node(settle).add_edge(START, "settle").compile(saver)
    config = {"configurable": {"thread_id": TICKET}}
    saved = graph.get_state(config)
    state = saved.values
    if "outcome" not in state:
        given = Command(resume=True) if saved.interrupts else {"order": 7, "amount": 250}
        with bridge.acting_for("user:alice"), bridge.run("support", conversation=TICKET):
            state = graph.invoke(given, config, durability="sync")
    print(state.get("outcome") or f"Waiting for {state['__interrupt__'][0].value}", flush=True)
