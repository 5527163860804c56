"""Runs the Pydantic AI example under that library's own instrumentation, and saves the spans to a file."""

import runpy
import sys
from pathlib import Path

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from pydantic_ai import Agent

from spanseal.tracing.exporters import JsonFile

path, with_processor, spans = sys.argv[1:]
example = runpy.run_path(path)
bridge, provider = example["bridge"], TracerProvider()
if with_processor == "True":
    provider.add_span_processor(bridge.span_processor)
provider.add_span_processor(SimpleSpanProcessor(JsonFile(Path(spans))))
trace.set_tracer_provider(provider)
Agent.instrument_all()

with bridge.acting_for("user:alice"), bridge.run(agent="support"):
    example["agent"].run_sync("Refund orders 1 and 2")
provider.shutdown()
