"""Runs an agent with content capture on, under the providers that Agent Framework builds from the environment.

Usage: framework_providers.py joined|early|plain. It prints the trace's id.
"""

import asyncio
import logging
import sys
from pathlib import Path

from agent_framework import Agent
from agent_framework.observability import configure_otel_providers
from opentelemetry import metrics, trace

from spanseal import Bridge, join_providers
from spanseal.testing import ScriptedClient, call


def get_card(owner: str) -> str:
    return "SECRET-result-"


def get_broken() -> str:
    raise ValueError("SECRET-exception-")


def delete_card(owner: str) -> str:
    return "deleted"


async def talk(bridge):
    calls = call("get_card", owner="SECRET-argument-"), call("get_broken"), call("delete_card", owner="SECRET-denied-")
    client, tools = ScriptedClient([*calls, "SECRET-reply-"]), [get_card, get_broken, delete_card]
    agent = Agent(client=client, instructions="SECRET-instructions-", tools=tools, middleware=bridge.middleware)
    with trace.get_tracer("shop").start_as_current_span("POST /chat") as span:
        await agent.run("SECRET-prompt-")
    print(trace.format_trace_id(span.get_span_context().trace_id))


(how,) = sys.argv[1:]
Path("policy.yaml").write_text('default: deny\nrules: [{id: look-ups, tools: ["get_*"], effect: allow}]\n')
with Bridge("policy.yaml") as bridge:
    if how == "early":
        join_providers(bridge)
    configure_otel_providers(enable_sensitive_data=True)
    logging.getLogger("agent_framework").setLevel(logging.DEBUG)
    if how == "joined":
        join_providers(bridge)
    elif how == "plain":
        trace.get_tracer_provider().add_span_processor(bridge.span_processor)
    asyncio.run(talk(bridge))
    metrics.get_meter("shop").create_counter("shop.errors").add(1, {"error.message": "SECRET-metric-"})
