"""Runs agents under OpenInference's instrumentors for OpenAI, Agent Framework and AutoGen. The model is scripted.

Usage: openinference_agents.py [raw=URL] [scrubbed=URL], where each URL takes spans by OTLP over HTTP.
"""

import asyncio
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from agent_framework import Agent
from agent_framework.observability import enable_instrumentation
from agent_framework.openai import OpenAIChatCompletionClient
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.openai import OpenAIChatCompletionClient as AutoGenClient
from openai import AsyncOpenAI
from openinference.instrumentation.agent_framework import AgentFrameworkToOpenInferenceProcessor
from openinference.instrumentation.autogen_agentchat import AutogenAgentChatInstrumentor
from openinference.instrumentation.openai import OpenAIInstrumentor
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from spanseal import Bridge, scrubbed


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.dumps(self.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def answer(self, request):
        common = {"id": "r", "created": 1, "model": "m"}
        if self.path.endswith("embeddings"):
            return common | {"data": [{"index": 0, "embedding": [0.5]}]}
        if self.path.endswith("responses"):
            text = {"type": "output_text", "text": "SECRET-reply-", "annotations": []}
            return common | {"output": [{"type": "message", "id": "1", "role": "assistant", "content": [text]}]}
        calls = [
            {"id": name, "type": "function", "function": {"name": name, "arguments": '{"owner": "SECRET-argument-"}'}}
            for name in ("get_card", "get_broken")
        ]
        message = {"content": "SECRET-reply-"} if request["messages"][-1]["role"] == "tool" else {"tool_calls": calls}
        choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": "stop"}
        return common | {"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11}}


def get_card(owner: str) -> str:
    """Finds a card."""
    return "SECRET-result-"


def get_broken(owner: str) -> str:
    """Fails."""
    raise ValueError("SECRET-exception-")


async def talk(bridge, url):
    where, tools, instructions = {"base_url": url, "api_key": "test"}, [get_card, get_broken], "SECRET-instructions-"
    client = OpenAIChatCompletionClient(model="m", **where)
    await Agent(client=client, instructions=instructions, tools=tools, middleware=bridge.middleware).run(
        "SECRET-prompt-"
    )

    openai = AsyncOpenAI(**where)
    await openai.responses.create(model="m", input="SECRET-prompt-", instructions=instructions)
    await openai.embeddings.create(model="m", input="SECRET-embedded-")

    abilities = {"vision": False, "function_calling": True, "json_output": False, "structured_output": False}
    model = AutoGenClient(model="m", model_info=abilities | {"family": "unknown"}, **where)
    agent = AssistantAgent("support", model, tools=tools, system_message=instructions, reflect_on_tool_use=True)
    await RoundRobinGroupChat([agent], max_turns=1).run(task="SECRET-task-")


provider = TracerProvider()
trace.set_tracer_provider(provider)
enable_instrumentation(enable_sensitive_data=True)
OpenAIInstrumentor().instrument()
AutogenAgentChatInstrumentor().instrument()
Path("allow.yaml").write_text("default: allow\n")
with Bridge("allow.yaml") as bridge, HTTPServer(("127.0.0.1", 0), Model) as server:
    provider.add_span_processor(bridge.span_processor)
    provider.add_span_processor(AgentFrameworkToOpenInferenceProcessor())
    for how, endpoint in (argument.split("=") for argument in sys.argv[1:]):
        exporter = OTLPSpanExporter(endpoint, timeout=60)
        provider.add_span_processor(BatchSpanProcessor(scrubbed(exporter) if how == "scrubbed" else exporter))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    asyncio.run(talk(bridge, f"http://127.0.0.1:{server.server_port}/v1"))
    provider.shutdown()
