"""Four workers are forked from a bridge that is in use, and leave by os._exit."""

import asyncio
import os
import sys

from one_call import one_call

from spanseal import Bridge

bridge = Bridge(sys.argv[1])


def work(calls):
    for _ in range(calls):
        outcome = asyncio.run(one_call(bridge))
        os.write(1, f"{outcome['error'] or outcome['ran'][0]}\n".encode())


children = []
for _ in range(4):
    work(1)  # Its last events are still queued at the fork.
    if not (pid := os.fork()):
        try:
            work(10)
        finally:
            os._exit(0)
    children.append(pid)
work(6)
for pid in children:
    os.waitpid(pid, 0)
