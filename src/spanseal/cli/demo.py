"""`spanseal demo`."""

import asyncio
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path

import click
from agent_framework import Agent, Content, Message

from spanseal.audit.reports.listing import listed
from spanseal.audit.targets import Verifier
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.trust import Trust
from spanseal.bridge import Bridge
from spanseal.cli.log import say_entries
from spanseal.cli.options import location_options
from spanseal.cli.output import progress, say
from spanseal.cli.replay import refuse_halts
from spanseal.cli.show import say_decision
from spanseal.cli.steps import command
from spanseal.cli.telemetry import Exports, export_options, tracing
from spanseal.cli.verify import report
from spanseal.evidence.payloads import APPROVAL_REQUIRED
from spanseal.extras import install_command
from spanseal.ledger.keyring import public_keys_in
from spanseal.ledger.location import Location
from spanseal.ledger.records import Filter
from spanseal.testing import ScriptedClient, call

_WORKSPACE = "demo"


def get_order(order: int) -> str:
    """Look up an order."""
    return f"Order {order} was delivered."


def refund(order: int, amount: float) -> str:
    """Refund an order."""
    return f"Refunded {amount} on order {order}."


def delete_customer(customer: str) -> str:
    """Delete a customer's account."""
    return f"Deleted {customer}."


async def _support_chat(bridge: Bridge) -> None:
    script: list[Content | str] = [
        call("get_order", order=42),
        call("refund", order=42, amount=25),
        call("delete_customer", customer="alice"),
        call("refund", order=43, amount=480),
        "Both orders are refunded. I cannot delete your account.",
    ]
    tools = [get_order, refund, delete_customer]
    agent = Agent(client=ScriptedClient(script), name="support", tools=tools, middleware=bridge.middleware)
    session = agent.create_session()
    with bridge.acting_for("user:alice"):
        reply = await agent.run("Refund orders 42 and 43, and close my account.", session=session)
        (request,) = reply.user_input_requests
        answer = await bridge.review(request, approved=True, reviewer="user:dana", reason="The parcel was damaged.")
        await agent.run(Message("user", [answer]), session=session)
    script = [call("refund", order=44, amount=1250)]
    agent = Agent(client=ScriptedClient(script), name="support", tools=tools, middleware=bridge.middleware)
    with bridge.acting_for("user:bob", claims={"name": "Bob"}):  # This one is left for the inbox.
        await agent.run("Refund order 44.", session=agent.create_session())


@click.command()
@export_options
@location_options
def demo(exports: Exports, location: Location) -> None:
    """Run a sample agent offline, then show and verify its evidence."""
    began, policy = datetime.now(UTC), Path(__file__).with_suffix(".yaml")
    with Bridge(policy, location.ledger, keys=location.keys, workspace_id=_WORKSPACE) as bridge:
        refuse_halts(bridge)
        with tracing(bridge, exports):
            asyncio.run(_support_chat(bridge))
    trust = Trust(public_keys_in(location.keys))
    say("A support agent with a scripted model made five tool calls: two were allowed, one was denied, one was")
    say("approved by a person, and one still waits for you. These are its decisions.")
    say()
    with location.read() as records:
        rows = list(listed(records, Filter(workspace_id=_WORKSPACE, since=began)))
        say_entries(rows)
        say()
        approved = next(row.entry for row in rows if row.entry.verdict == APPROVAL_REQUIRED)
        audit = LedgerAudit(records, trust)
        say_decision(audit, audit.decision(approved))
        name = records.database.name
    say()
    status = report(Verifier(location, trust, meter=progress).verify, trust)
    say()
    say(f"The evidence is in {name}. Next, try{'' if location.path else ', with its URL in SPANSEAL_LEDGER'}:")
    bundle = f"{approved.decision_id}.zip"
    steps = [
        command(location, "log", "--status", "denied"),
        command(location, "export", approved.decision_id, "-o", bundle),
        command(location, "verify", bundle),
        exports.file and command(location, "verify", exports.file),
        exports.otlp
        and command(location, "verify", approved.trace_id) + "  # add --backend and its URL to compare spans",
        not all(map(find_spec, ("emoji", "starlette", "uvicorn"))) and install_command("viewer"),
        command(location, "serve", "--inbox-as", "user:dana", "--open"),
    ]
    for step in filter(None, steps):
        say(f"  {step}")
    raise SystemExit(status)
