"""Runs Pydantic AI under its own instrumentation, which records content unless it is told not to.

Usage: pydantic_ai_content.py raw=URL scrubbed=URL. Its spans go to each that is given.
"""

import sys

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from pydantic_ai import Agent, CallDeferred, DeferredToolRequests, Embedder, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.embeddings import TestEmbeddingModel
from pydantic_ai.models.function import FunctionModel

from spanseal import scrubbed

trace.set_tracer_provider(provider := TracerProvider())
for how, url in (argument.split("=") for argument in sys.argv[1:]):
    exporter = OTLPSpanExporter(url, timeout=60)
    provider.add_span_processor(BatchSpanProcessor(scrubbed(exporter) if how == "scrubbed" else exporter))
Agent.instrument_all()


def get_card(owner: str) -> str:
    return "SECRET-result-"


def get_later() -> str:
    raise CallDeferred(metadata={"for": "SECRET-deferred-"})


def run(*replies):
    script = iter(replies)
    model, outputs = FunctionModel(lambda *_: ModelResponse([next(script)])), [str, DeferredToolRequests]
    agent = Agent(model, instructions="SECRET-instructions-", tools=[get_card, get_later], output_type=outputs)
    agent.run_sync("SECRET-prompt-")


run(ToolCallPart("get_card", {"owner": "SECRET-argument-"}), TextPart("SECRET-reply-"))
run(ToolCallPart("get_later"))
Embedder(TestEmbeddingModel(), instrument=True).embed_query_sync("SECRET-embedded-")
provider.shutdown()
