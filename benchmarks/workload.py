"""The work that is timed: a traced run of two instant model calls and one tool. It also loads beside the rivals."""

import asyncio
import statistics
import time
from contextlib import nullcontext

from agent_framework import Agent, tool
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from spanseal.testing import ScriptedClient, call

ARGUMENTS = {"order": 42, "amount": 25}
AT_ONCE = 64
_PROPOSAL = call("refund", **ARGUMENTS)


class _Discard(SpanExporter):
    def export(self, spans):
        return SpanExportResult.SUCCESS


class Workload:
    """`around` gives a context manager for each run. `earlier` are messages, and `items` one more argument."""

    def __init__(self, middleware=(), processor=None, around=nullcontext, earlier=(), items=None):
        provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(_Discard(), max_queue_size=1 << 14))
        if processor:
            provider.add_span_processor(processor)
        trace.set_tracer_provider(provider)
        self._around, self._runs, self._refunds = around, 0, 0

        async def refund(order: int, amount: int) -> str:
            """Refund an order."""
            self._refunds += 1
            return "Refunded."

        async def refund_items(order: int, amount: int, items: list) -> str:
            return await refund(order, amount)

        proposal = call("refund", **ARGUMENTS, items=items) if items else _PROPOSAL
        self._prompt = [*earlier, "Refund order 42"] if earlier else "Refund order 42"
        client = ScriptedClient(lambda messages: proposal if len(messages) == len(earlier) + 1 else "Done.")
        tools = [tool(refund_items, name="refund") if items else refund]
        self._agent = Agent(client=client, name="support", tools=tools, middleware=list(middleware))

    async def run(self):
        with self._around():
            await self._agent.run(self._prompt)
        self._runs += 1
        if self._refunds < self._runs:
            raise RuntimeError("The tool did not run, so the figure would be wrong.")


async def median_seconds(work, count, clock=time.perf_counter):
    """One at a time, after a tenth as many to warm up."""
    times = []
    for _ in range(count + count // 10):
        start = clock()
        await work()
        times.append(clock() - start)
    return statistics.median(times[-count:])


async def in_lanes(work, turns, lanes=AT_ONCE):
    async def lane():
        for _ in range(turns):
            await work()

    await asyncio.gather(*(lane() for _ in range(lanes)))


async def per_second(work, count, finish=lambda: None):
    """With 64 under way at all times. `finish` is inside the clock, so that queued writes count."""
    await in_lanes(work, 1)
    turns, start = count // AT_ONCE, time.perf_counter()
    await in_lanes(work, turns)
    finish()
    return turns * AT_ONCE / (time.perf_counter() - start)
