"""The gate service, and light clients for it: served.py NAME FOLDER [ARGUMENT ...]."""

import asyncio
import json
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from workload import ARGUMENTS, AT_ONCE, in_lanes

from spanseal import Bridge

POLICY = Path(__file__).with_name("policy.yaml")
TURNS = 50
UNREPORTED = 10  # When memory is measured, one call in this many is never reported.


@contextmanager
def gate(folder, ledger=None):
    """`spanseal gate`. Gives its process, and its URL with a credential after a `#`."""
    spanseal, where = (
        [sys.executable, "-m", "spanseal"],
        ["--ledger", ledger or f"{folder}/gate.db", "--keys", f"{folder}/keys"],
    )
    added = subprocess.run([*spanseal, "clients", "add", "bench", "--json", *where], capture_output=True, check=True)
    command = [*spanseal, "gate", "--policy", POLICY, "--port", "0", "--json", *where]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            yield psutil.Process(process.pid), f"{url}#{json.loads(added.stdout)['credential']}"
        finally:
            process.terminate()


async def light_clients(address, turns, unreported=None):
    """Each keeps one connection, and makes one call after another."""
    url, numbers = urlsplit(address), count(1)

    async def client():
        reader, writer = await asyncio.open_connection(url.hostname, url.port)

        async def post(path, **request):
            body = json.dumps({"request": request})
            head = f"POST /v1/{path} HTTP/1.1\r\nHost: gate\r\nAuthorization: Bearer {url.fragment}"
            writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            size = (await reader.readuntil(b"\r\n\r\n")).partition(b"content-length: ")[2].split()[0]
            return json.loads(await reader.readexactly(int(size)))["answer"]

        for _ in range(turns):
            call = secrets.token_hex(12)
            verdict = await post("authorize", id=call, tool={"name": "refund"}, arguments=ARGUMENTS, subject="user:a")
            if verdict["effect"] != "allow":
                raise RuntimeError("The call was not allowed, so the figure would be wrong.")
            if not unreported or next(numbers) % unreported:
                await post("finish", call=call, status="executed", digest="5e" * 32)
        writer.close()

    await asyncio.gather(*(client() for _ in range(AT_ONCE)))


def behind_the_service(folder):
    """The gate's processor seconds for each call."""
    with gate(folder) as (process, address):
        asyncio.run(light_clients(address, 5))
        before = sum(process.cpu_times()[:2])
        asyncio.run(light_clients(address, TURNS))
        return (sum(process.cpu_times()[:2]) - before) / (TURNS * AT_ONCE)


def embedded(folder):
    async def call():
        async with bridge.authorize("refund", ARGUMENTS) as permit:
            permit.result = "Refunded."

    with Bridge(POLICY, f"{folder}/evidence.db") as bridge, bridge.acting_for("user:a"):
        asyncio.run(in_lanes(call, 5))
        before = time.process_time()
        asyncio.run(in_lanes(call, TURNS))
        return (time.process_time() - before) / (TURNS * AT_ONCE)


def megabytes(folder, *totals):
    """The gate's memory once it has answered each of these numbers of calls."""
    found, made = [], 0
    with gate(folder) as (process, address):
        for total in map(int, totals):
            asyncio.run(light_clients(address, -((made - total) // AT_ONCE), UNREPORTED))
            found.append(process.memory_info().rss / 1e6)
            made = total
    return found


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
