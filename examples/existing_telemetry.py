"""Adds spanseal to an application that already has its own tracing. It runs offline.

python examples/existing_telemetry.py                       # prints the spans
OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4318 python examples/existing_telemetry.py
"""

import asyncio
import os
from pathlib import Path

from agent_framework import Agent
from agent_framework.observability import enable_instrumentation
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

from spanseal import Bridge, scrubbed
from spanseal.testing import ScriptedClient, call

POLICY = Path(__file__).with_name("support.yaml")


def refund(order: int, amount: float, card: str) -> str:
    """Refund an order to a card."""
    return f"Refunded {amount} on order {order} to {card}."


async def handle_request(bridge: Bridge) -> str:
    script = [call("refund", order=42, amount=25, card="4111-1111"), "It is on its way to 4111-1111."]
    agent = Agent(client=ScriptedClient(script), name="support", tools=[refund], middleware=bridge.middleware)
    with trace.get_tracer("shop").start_as_current_span("POST /chat", attributes={"shop.region": "eu"}) as span:
        with bridge.acting_for("user:alice"):
            await agent.run("Refund order 42 to my card 4111-1111.")
        return trace.format_trace_id(span.get_span_context().trace_id)


def main() -> None:
    # What the application had. Even content capture can stay on.
    provider = TracerProvider(resource=Resource.create({"service.name": "shop"}))
    exporter = OTLPSpanExporter() if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") else ConsoleSpanExporter()
    trace.set_tracer_provider(provider)
    enable_instrumentation(enable_sensitive_data=True)

    with Bridge(POLICY, viewer_url="http://localhost:8640") as bridge:
        provider.add_span_processor(bridge.span_processor)  # New: spans get their decision's id.
        # Changed: content leaves as digests, and so does any attribute of ours that `keep` does not name.
        provider.add_span_processor(BatchSpanProcessor(scrubbed(exporter, keep=["shop.*"])))
        trace_id = asyncio.run(handle_request(bridge))
        provider.shutdown()
    print(f"spanseal verify {trace_id}")


if __name__ == "__main__":
    main()
