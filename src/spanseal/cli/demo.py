"""`spanseal demo`."""

import asyncio
from datetime import UTC, datetime
from pathlib import Path

import click
from agent_framework import Agent, Content, Message

from spanseal.audit.ledger import LedgerAudit
from spanseal.audit.trust import Trust
from spanseal.bridge import Bridge
from spanseal.cli.log import say_entries
from spanseal.cli.options import location_options
from spanseal.cli.output import say
from spanseal.cli.show import say_decision
from spanseal.cli.telemetry import Exports, export_options, tracing
from spanseal.cli.verify import report, verify_ledger
from spanseal.evidence.payloads import APPROVAL_REQUIRED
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


@click.command()
@export_options
@location_options
def demo(exports: Exports, location: Location) -> None:
    """Run a sample agent offline, then show and verify its evidence."""
    began, policy = datetime.now(UTC), Path(__file__).with_suffix(".yaml")
    with (
        Bridge(policy, location.ledger, keys=location.keys, workspace_id=_WORKSPACE) as bridge,
        tracing(bridge, exports),
    ):
        asyncio.run(_support_chat(bridge))
    trust = Trust(public_keys_in(location.keys))
    say("A support agent with a scripted model made four tool calls: two were allowed, one was denied, and one")
    say("waited for a person. These are its decisions.")
    say()
    with location.read() as records:
        entries = list(records.entries(Filter(workspace_id=_WORKSPACE, since=began)))
        say_entries(entries)
        say()
        approved = next(entry for entry in entries if entry.verdict == APPROVAL_REQUIRED)
        say_decision(LedgerAudit(records, trust).decision(approved))
        name = records.database.name
    say()
    status = report(lambda: verify_ledger(location, trust), trust)
    say()
    say(f"The evidence is in {name}. Next, try:")
    say("  spanseal log --status denied")
    say(f"  spanseal export {approved.decision_id} -o refund.zip && spanseal verify refund.zip")
    if exports.file:
        say(f"  spanseal verify {exports.file}")
    if exports.otlp:
        say(f"  spanseal verify {approved.trace_id} --jaeger URL")
    say("  spanseal serve")
    raise SystemExit(status)
