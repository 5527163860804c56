"""Calls a tool on a small disk until it is full and well past that, then frees space and calls again."""

import asyncio
import json
import shutil
import sys
from pathlib import Path

from one_call import one_call

from spanseal import Bridge

policy, disk, copy = map(Path, sys.argv[1:])
ballast = disk / "ballast"
ballast.write_bytes(bytes(shutil.disk_usage(disk).free // 2))

with Bridge(policy, disk / "evidence.db") as bridge:
    while_filling = [asyncio.run(one_call(bridge)) for _ in range(40)]
    ballast.unlink()
    afterwards = asyncio.run(one_call(bridge))
shutil.copytree(disk, copy, dirs_exist_ok=True)
print(json.dumps({"while_filling": while_filling, "afterwards": afterwards}))
