"""One measurement of a set-up as people deploy it, in a process of its own: deployed.py NAME FOLDER [ARGUMENT ...].

It uses only what commit 603d0c7 had, so that it can measure that too.
"""

import asyncio
import json
import random
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from agent_framework import Agent, AgentSession, Content, Message, function_middleware
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils
from workload import Workload, in_lanes, median_seconds, per_second

from spanseal import Bridge, P256Signer
from spanseal.testing import ScriptedClient, call

POLICY = Path(__file__).with_name("policy.yaml")
LIMIT = "limits: [{id: cap, tools: [refund], per: workspace, window: 1h, sum: args.amount, max: 1000000000}]\n"
FLEET_SECONDS = 4
WAITING_CALLS = 1000
WAITING_SECONDS = 5
ASK = "default: deny\nrules: [{id: all, tools: [refund], effect: ask, reviewers: ['user:dana']}]\n"
SIGNER_SECONDS = 0.015


@function_middleware
async def _pass_on(_, call_next):
    await call_next()


@contextmanager
def running(folder, side="gated", ledger=None, policy=POLICY, work=None, **options):
    """Gives a workload, and what writes its last events. The other sides are `bare` and a `middleware` that idles."""
    if side != "gated":
        yield Workload([_pass_on] if side == "middleware" else [], **work or {}), lambda: None
        return
    url, _, credential = (ledger or "").partition("#")  # As `served.gate` gives them.
    local = {"policy": policy, "ledger": ledger or Path(folder) / "evidence.db"} | options
    with Bridge(**{"gate": url, "credential": credential} if credential else local) as bridge:
        workload = Workload(bridge.middleware, bridge.span_processor, lambda: bridge.acting_for("user:a"), **work or {})
        yield workload, bridge.span_processor.force_flush


def take_turns(folder, side, measure, ledger=None, **work):
    """Takes a short turn for each line that it reads, so that the sides meet the same machine."""
    with running(folder, side, ledger, work=work) as (workload, finish), asyncio.Runner() as runner:
        for _ in sys.stdin:
            figure = runner.run(measure(workload.run, finish))
            finish()
            print(figure, flush=True)


def one_call(folder, side):
    take_turns(folder, side, lambda run, _: median_seconds(run, 50))


def one_call_on_the_processor(folder, side, ledger=None):
    """The mean processor time of all threads, which other programs disturb less."""

    async def measure(run, finish):
        start = time.process_time()
        await in_lanes(run, 50, 1)
        finish()
        return (time.process_time() - start) / 50

    take_turns(folder, side, measure, ledger)


def many_at_once(folder, side):
    take_turns(folder, side, lambda run, finish: per_second(run, 384, finish))


def fleet_worker(folder, ledger, keys, limited):
    """Runs a second, one at a time. It says when it is ready, and is then told when to start each turn."""
    policy = Path(folder) / "policy.yaml"
    policy.write_text(POLICY.read_text() + (LIMIT if limited == "limit" else ""))

    async def turn(start):
        runs = 0
        await asyncio.sleep(start - time.time())
        while time.time() < start + FLEET_SECONDS:
            await workload.run()
            runs += 1
        finish()
        return runs / (time.time() - start)

    with running(folder, ledger=ledger, keys=keys, policy=policy) as (workload, finish), asyncio.Runner() as runner:
        runner.run(workload.run())
        finish()
        print(flush=True)
        for line in sys.stdin:
            print(runner.run(turn(float(line))), flush=True)


def waiting_calls(folder, how, ledger=None):
    """The share of a core that they use, inside `guard`, or in `approvals.wait` for runs that have paused."""
    policy = Path(folder) / "policy.yaml"
    policy.write_text(ASK)
    place = {"ledger": ledger or Path(folder) / "evidence.db", "keys": Path(folder) / "keys"}

    async def refund(order: int):
        pass

    async def measure(bridge):
        if how == "guard":
            waits = map(bridge.guard(refund, ask_timeout=3600), range(WAITING_CALLS))
        else:
            client = ScriptedClient(lambda _: call("refund", order=1))
            agent = Agent(client=client, name="support", tools=[refund], middleware=bridge.middleware)
            await in_lanes(lambda: agent.run("Refund it.", session=AgentSession()), WAITING_CALLS // 50, 50)
            waits = [bridge.approvals.wait(each.decision_id) for each in bridge.approvals.pending()]
        tasks = list(map(asyncio.create_task, waits))
        while len(await asyncio.to_thread(bridge.approvals.pending)) < WAITING_CALLS:
            await asyncio.sleep(0.5)
        await asyncio.sleep(2)
        used, start = time.process_time(), time.perf_counter()
        await asyncio.sleep(WAITING_SECONDS)
        share = (time.process_time() - used) / (time.perf_counter() - start)
        if any(task.done() for task in tasks):
            raise RuntimeError("A call stopped waiting, so the figure would be wrong.")
        return share

    with Bridge(policy, **place) as bridge:
        return asyncio.run(measure(bridge))


def signing(folder, key):
    """Runs a second, 64 at once, with the `local` key, or a slow signer of `one` digest at a time, or `many`."""
    private, signers = ec.generate_private_key(ec.SECP256R1()), []
    pem = private.public_key().public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)

    def sign(digest):
        time.sleep(SIGNER_SECONDS)
        return private.sign(digest, ec.ECDSA(utils.Prehashed(hashes.SHA256())))

    if key != "local":
        signers = [P256Signer(pem, sign, concurrency=64) if key == "many" else P256Signer(pem, sign)]
    with running(folder, signers=signers) as (workload, finish):
        return asyncio.run(per_second(workload.run, 64 if key == "one" else 1280, finish))


def long_prompt(folder, side, shape):
    """Processor seconds per run, after 500 messages of `text`, or of `calls` and their results."""
    words = random.Random(1)

    def message(n):
        text, call_id = " ".join(f"{words.getrandbits(32):08x}" for _ in range(100)) + ".", f"call_{n // 2}"
        if shape == "text":
            return Message(("user", "assistant")[n % 2], [text])
        if n % 2:
            return Message("tool", [Content.from_function_result(call_id, result=text)])
        return Message("assistant", [Content.from_function_call(call_id, "get_order", arguments=f'{{"order": {n}}}')])

    earlier = list(map(message, range(500)))
    take_turns(folder, side, lambda run, _: median_seconds(run, 10, time.process_time), earlier=earlier)


def large_arguments(folder, side, shape):
    numbers = random.Random(1)
    rows = [{"id": n, "sku": f"A-{n}", "price": round(numbers.uniform(1, 99), 2), "gift": False} for n in range(10_000)]
    items = rows if shape == "rows" else [numbers.random() for _ in range(200_000)]
    with running(folder, side, work={"items": items}) as (workload, _):
        return asyncio.run(median_seconds(workload.run, 3))


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
