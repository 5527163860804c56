"""Runs Google ADK, and LangChain under OpenLLMetry, each with its defaults. The models are scripted.

Usage: adk_and_openllmetry.py raw=URL scrubbed=URL. Its spans go to each that is given, and scrubbed to spans.json.
"""

import asyncio
import sys
from pathlib import Path

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.adk.runners import InMemoryRunner
from google.genai.types import Content, Part
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolCall
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.langchain import LangchainInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from spanseal import Bridge, scrubbed
from spanseal.tracing.exporters import JsonFile

ARGUMENTS = {"owner": "SECRET-argument-"}
Path("allow.yaml").write_text("default: allow\n")
bridge = Bridge("allow.yaml")
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(bridge.span_processor)
provider.add_span_processor(BatchSpanProcessor(scrubbed(JsonFile(Path("spans.json")))))
for how, url in (argument.split("=") for argument in sys.argv[1:]):
    exporter = OTLPSpanExporter(url, timeout=60)
    provider.add_span_processor(BatchSpanProcessor(scrubbed(exporter) if how == "scrubbed" else exporter))
LangchainInstrumentor().instrument()


@bridge.guard
def get_card(owner: str) -> str:
    """Finds a card."""
    return "SECRET-result-"


class CallsTwiceAtOnce(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        calls = [Part.from_function_call(name="get_card", args=ARGUMENTS) for _ in range(2)]
        parts = calls if len(llm_request.contents) == 1 else [Part(text="SECRET-reply-")]
        yield LlmResponse(content=Content(role="model", parts=parts))


class TakesTools(GenericFakeChatModel):
    def bind_tools(self, tools, **_):
        return self


with bridge:
    agent = LlmAgent(name="a", model=CallsTwiceAtOnce(model="m"), instruction="SECRET-instructions-", tools=[get_card])
    with bridge.run(agent="adk"):
        asyncio.run(InMemoryRunner(agent).run_debug("SECRET-prompt-", quiet=True))

    replies = [AIMessage("", tool_calls=[ToolCall(id="1", name="get_card", args=ARGUMENTS)]), "SECRET-reply-"]
    graph = create_agent(TakesTools(messages=iter(replies)), [get_card], system_prompt="SECRET-instructions-")
    with bridge.run(agent="langchain"):
        graph.invoke({"messages": ["SECRET-prompt-"]})
    provider.shutdown()
