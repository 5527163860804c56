"""Fails each write and sync of one call in turn: alone, and with all that follow it. Needs faulty_disk.c."""

import asyncio
import ctypes
import json
import os
import sys
import time

from one_call import one_call

from spanseal import Bridge

shim = ctypes.CDLL(os.environ["LD_PRELOAD"])
operations, unsynced, first, last = (
    ctypes.c_int.in_dll(shim, name) for name in ("operations", "unsynced_writes", "first_failure", "last_failure")
)


def attempt(fail_from=0, fail_to=0):
    with Bridge(sys.argv[1]) as bridge:
        operations.value, first.value, last.value = 0, fail_from, fail_to
        seen = {}
        outcome = asyncio.run(one_call(bridge, lambda: seen.update(unsynced_before_tool=unsynced.value)))
        if not fail_from:
            time.sleep(1)
            seen["unsynced_a_second_later"] = unsynced.value
        bridge.span_processor.force_flush()
        outcome["operations"], last.value = operations.value, 0
        return outcome | seen


attempt()
healthy = attempt()
failures = [attempt(n, until) for n in range(1, healthy["operations"] + 1) for until in (n, 10**9)]
print(json.dumps({"healthy": healthy, "failures": failures}))
