"""One measurement of spanseal or of its baseline, in a process of its own: ours.py NAME FOLDER [LEDGER]."""

import asyncio
import gc
import json
import os
import re
import sys
import time
from itertools import islice
from pathlib import Path

import nacl.bindings
from workload import ARGUMENTS, Workload, median_seconds, per_second

from spanseal import Bridge
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.trust import Trust
from spanseal.audit.verifying.whole_log import verify_everything
from spanseal.client.proposal import Proposal, Tool
from spanseal.ledger.keyring import public_keys_in
from spanseal.ledger.location import Location
from spanseal.ledger.records import Filter

POLICY = Path(__file__).with_name("policy.yaml")


def bridge_in(folder, ledger=None, keys=None):
    return Bridge(POLICY, ledger or Path(folder) / "evidence.db", keys=keys)


def gated(bridge):
    return Workload(bridge.middleware, bridge.span_processor, lambda: bridge.acting_for("user:alice"))


def megabytes(kind):
    return int(re.search(rf"{kind}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def latency(folder, ledger=None, runs=1000):
    with bridge_in(folder, ledger) as bridge:
        return asyncio.run(median_seconds(gated(bridge).run, int(runs)))


def throughput(folder, ledger=None, keys=None, start_at=0):
    with bridge_in(folder, ledger, keys) as bridge:
        workload = gated(bridge)
        time.sleep(max(float(start_at) - time.time(), 0))
        return asyncio.run(per_second(workload.run, 3200, bridge.span_processor.force_flush))


def gate_alone(folder):
    """Seconds per call: the policy, a synced decision of three signed events, the permit and a signed result."""
    proposal = Proposal(Tool("refund"), ARGUMENTS)

    async def refund():
        return "Refunded."

    async def call():
        permit = await bridge._client.authorize(proposal)
        await permit.run(ARGUMENTS, refund, str)

    with bridge_in(folder) as bridge:
        return 1 / asyncio.run(per_second(call, 12_800, bridge.span_processor.force_flush))


def memory(folder):
    """Resident megabytes after 10,000 runs and after 100,000."""

    async def measure():
        sizes = []
        for runs in (10_000, 90_000):
            await per_second(workload.run, runs, bridge.span_processor.force_flush)
            gc.collect()
            sizes.append(megabytes("VmRSS"))
        return sizes

    with bridge_in(folder) as bridge:
        workload = gated(bridge)
        return asyncio.run(measure())


def bundle_bytes(folder, ledger):
    """Of an early call, whose proofs are as long as any."""
    with Location.of(ledger).read() as records:
        (entry,) = records.entries(Filter(status="executed"), limit=1)
    with bridge_in(folder, ledger) as bridge:
        return len(bridge.export_evidence(entry.decision_id))


def verify(_, ledger):
    """Seconds per event, and peak megabytes."""
    location, start = Location.of(ledger), time.perf_counter()
    with location.read() as records:
        audit = LedgerAudit(records, Trust(public_keys_in(location.keys)))
        verify_everything(audit)
    return (time.perf_counter() - start) / audit.head.size, megabytes("VmHWM")


def verify_on_one_core(folder, ledger):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    return verify(folder, ledger)


def bare_signature_checks(_, ledger):
    """Seconds per event, with the library that spanseal uses, on signatures that are already in memory."""
    with Location.of(ledger).read() as records:
        (key,) = records.public_keys().values()
        rows = records.database.stream("SELECT signature, chain_hash FROM events")
        signed = [signature + chain_hash for signature, chain_hash in islice(rows, 100_000)]
    start = time.perf_counter()
    for message in signed:
        nacl.bindings.crypto_sign_open(message, key.raw)
    return (time.perf_counter() - start) / len(signed)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
