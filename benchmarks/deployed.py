"""One measurement of a set-up as people deploy it, in a process of its own: deployed.py NAME FOLDER [ARGUMENT ...].

It uses only what commit ffca6f5 had, so that it can measure that too.
"""

import asyncio
import json
import random
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from agent_framework import Message, function_middleware
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils
from workload import Workload, median_seconds, per_second

from spanseal import Bridge, P256Signer

POLICY = Path(__file__).with_name("policy.yaml")
LIMIT = "limits: [{id: cap, tools: [refund], per: workspace, window: 1h, sum: args.amount, max: 1000000000}]\n"
FLEET_SECONDS = 8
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
    with Bridge(policy, ledger or Path(folder) / "evidence.db", **options) as bridge:
        workload = Workload(bridge.middleware, bridge.span_processor, lambda: bridge.acting_for("user:a"), **work or {})
        yield workload, bridge.span_processor.force_flush


def take_turns(folder, side, measure, **work):
    """Takes a short turn for each line that it reads, so that the sides meet the same machine."""
    with running(folder, side, work=work) as (workload, finish), asyncio.Runner() as runner:
        for _ in sys.stdin:
            figure = runner.run(measure(workload.run, finish))
            finish()
            print(figure, flush=True)


def one_call(folder, side):
    take_turns(folder, side, lambda run, _: median_seconds(run, 50))


def many_at_once(folder, side):
    take_turns(folder, side, lambda run, finish: per_second(run, 384, finish))


def fleet_worker(folder, ledger, keys, limited):
    """Runs a second, one at a time. It says when it is ready, and is then told when to start."""
    policy = Path(folder) / "policy.yaml"
    policy.write_text(POLICY.read_text() + (LIMIT if limited == "limit" else ""))

    async def work():
        await workload.run()
        print(flush=True)
        runs, start = 0, float(input())
        await asyncio.sleep(start - time.time())
        while time.time() < start + FLEET_SECONDS:
            await workload.run()
            runs += 1
        finish()
        return runs / (time.time() - start)

    with running(folder, ledger=ledger, keys=keys, policy=policy) as (workload, finish):
        return asyncio.run(work())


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


def long_prompt(folder, side):
    """Processor seconds per run."""
    words = random.Random(1)
    texts = (" ".join(f"{words.getrandbits(32):08x}" for _ in range(100)) + "." for _ in range(500))
    earlier = [Message(("user", "assistant")[n % 2], [text]) for n, text in enumerate(texts)]
    take_turns(folder, side, lambda run, _: median_seconds(run, 10, time.process_time), earlier=earlier)


def large_arguments(folder, side, shape):
    numbers = random.Random(1)
    rows = [{"id": n, "sku": f"A-{n}", "price": round(numbers.uniform(1, 99), 2), "gift": False} for n in range(10_000)]
    items = rows if shape == "rows" else [numbers.random() for _ in range(200_000)]
    with running(folder, side, work={"items": items}) as (workload, _):
        return asyncio.run(median_seconds(workload.run, 3))


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
