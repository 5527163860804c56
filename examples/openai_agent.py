"""A support agent on OpenAI's API, with spanseal in front of its tools.

pip install agent-framework-openai
OPENAI_API_KEY=... OPENAI_MODEL=... python examples/openai_agent.py "Refund 25 dollars on order 42"
spanseal log
"""

import asyncio
import os
import sys
from pathlib import Path

from agent_framework import Agent
from agent_framework.openai import OpenAIChatCompletionClient
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from spanseal import Bridge


def get_order(order: int) -> str:
    """Look up an order."""
    return f"Order {order} cost 80 dollars and arrived damaged."


def refund(order: int, amount: float) -> str:
    """Refund part or all of an order."""
    return f"Refunded {amount} on order {order}."


async def main(request: str) -> None:
    with Bridge(policy=Path(__file__).with_name("support.yaml")) as bridge:
        provider = TracerProvider()  # Add your own exporter here.
        provider.add_span_processor(bridge.span_processor)
        trace.set_tracer_provider(provider)

        client = OpenAIChatCompletionClient(model=os.environ["OPENAI_MODEL"])
        agent = Agent(client=client, name="support", tools=[get_order, refund], middleware=bridge.middleware)
        with bridge.acting_for("user:alice"):
            reply = await agent.run(request)
        print(reply.text or "The call waits for a person's approval.")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
