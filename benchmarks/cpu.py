"""Where a run's processor time goes: cpu.py SIDE FOLDER AT_ONCE."""

import asyncio
import gc
import json
import sys
import time
from contextlib import ExitStack

import ours
from workload import Workload, in_lanes


async def seconds_per_run(work, at_once, runs=1920):
    """On the clock, on the event loop's thread, on all other threads, and of those in the garbage collector."""
    collecting = 0.0

    def on_collection(phase, _):
        nonlocal collecting
        collecting += time.thread_time() * (1 if phase == "stop" else -1)

    async def clocks_after(count):
        await in_lanes(work, count // at_once, at_once)
        return time.perf_counter(), time.thread_time(), time.process_time() - time.thread_time(), collecting

    gc.callbacks.append(on_collection)
    before, after = await clocks_after(runs // 10), await clocks_after(runs)
    return [(end - start) / runs for start, end in zip(before, after, strict=True)]


if __name__ == "__main__":
    side, folder, at_once = sys.argv[1:]
    with ExitStack() as stack:
        workload = ours.gated(stack.enter_context(ours.bridge_in(folder))) if side == "spanseal" else Workload()
        print(json.dumps(asyncio.run(seconds_per_run(workload.run, int(at_once)))))
