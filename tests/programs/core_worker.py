"""Takes a policy, the bridge's options as JSON, and "crash" to die inside a tool or "race" to fork three workers."""

import asyncio
import json
import os
import sys

from one_call import one_call

from spanseal import Bridge

bridge = Bridge(sys.argv[1], **json.loads(sys.argv[2]))


async def work():
    outcomes = await asyncio.gather(*(one_call(bridge) for _ in range(3)))
    bridge.close()
    return any(outcome["error"] for outcome in outcomes)


def start():
    if pid := os.fork():
        return pid
    os._exit(asyncio.run(work()))


if sys.argv[3] == "crash":
    asyncio.run(one_call(bridge, lambda: os._exit(9)))
asyncio.run(one_call(bridge))  # So that the children inherit connections and threads that were in use.
workers = [start() for _ in range(3)]
sys.exit(max(os.waitpid(pid, 0)[1] for pid in workers) and "A worker failed.")
