"""Measures each row of docs/performance.md beside its baseline: run.py RIVALS_PYTHON [ROW ...].

Every measurement has a process of its own. The two sides of a row take turns, and each reports its median round.
"""

import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import count
from pathlib import Path

import ledgers
from lookups import medians

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))

from support import postgres  # noqa: E402

ROUNDS = 5
MILLION = 1_000_000
MISSED = []


def measure(program, name, *arguments):
    python = RIVALS_PYTHON if program == "rivals" else sys.executable
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OTEL_", "SPANSEAL_"))}
    environment["PYTHONPATH"] = str(HERE.parent / "src")  # The rivals' side uses the same scripted model.
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        command = [python, HERE / f"{program}.py", name, folder, *map(str, arguments)]
        return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def in_turns(*sides, rounds=ROUNDS):
    results = [[side() if callable(side) else measure(*side) for side in sides] for _ in range(rounds)]
    return [statistics.median(side) for side in zip(*results, strict=True)]


@cache
def ledger_of(events, copy=0):
    return ledgers.build(SCRATCH / f"{events}-{copy}.db", events).ledger


def report(what, ours, baseline, figure, target="", holds=None):
    if holds is False:
        MISSED.append(what)
    verdict = {None: "", True: ": met", False: ": MISSED"}[holds]
    print(f"| {what} | {ours} | {baseline} | {figure} | {target}{verdict} |", flush=True)


def at_most(what, ours, baseline, limit, unit, scale):
    shown = [f"{value * scale:,.{2 if unit == 'ms' else 0}f} {unit}" for value in (ours, baseline)]
    report(what, *shown, f"{ours / baseline:.2f}x", f"at most {limit}x", ours / baseline <= limit)


def constant_memory(what, large, small):
    more = large - small
    report(what, f"{large:.0f} MB", f"{small:.0f} MB", f"{more:+.1f} MB", "at most 10 MB more", more <= 10)


def latency():
    ours, bare, floor = in_turns(("ours", "latency"), ("ours", "bare_latency"), ("ours", "floor_latency"))
    at_most("One run, against no bridge", ours, bare, 3.5, "ms", 1e3)
    report("The floor of that", f"{floor * 1e3:.2f} ms", f"{bare * 1e3:.2f} ms", f"{floor / bare:.2f}x")
    theirs, their_bare = in_turns(("rivals", "loopgrid_adapter"), ("rivals", "bare"), rounds=1)
    added, they_add = ours - bare, theirs - their_bare
    what, less = "Time added, against `loopgrid-microsoft-agent`", they_add / added
    report(what, f"{added * 1e3:.2f} ms", f"{they_add * 1e3:.0f} ms", f"{less:.0f}x less", "at least 30x", less >= 30)


def throughput():
    ours, bare, floor = in_turns(("ours", "throughput"), ("ours", "bare_throughput"), ("ours", "floor_throughput"))
    what, share = "64 runs at once, against no bridge", ours / bare
    report(what, f"{ours:,.0f}/s", f"{bare:,.0f}/s", f"{share:.2f}x", "at least 0.4x", share >= 0.4)
    report("The floor of that", f"{floor:,.0f}/s", f"{bare:,.0f}/s", f"{floor / bare:.2f}x")


def gate():
    ours, theirs = in_turns(("ours", "gate_alone"), ("rivals", "governance_toolkit"))
    at_most("Gate alone, against the governance toolkit", ours, theirs, 3, "µs", 1e6)


def growth():
    big, fresh = ledger_of(MILLION), count(1)
    sizes = [measure("ours", "bundle_bytes", ledger) for ledger in (big, ledger_of(1000))]
    times = in_turns(
        ("ours", "latency", big, 100), lambda: measure("ours", "latency", ledger_of(1000, next(fresh)), 100), rounds=15
    )
    at_most("One run at a million events, against a thousand", *times, 1.2, "ms", 1e3)
    at_most("A bundle, likewise", *sizes, 2, "bytes", 1)


def verify():
    big = ledger_of(MILLION)
    before = measure("ours", "bare_signature_checks", big)
    ours, peak = measure("ours", "verify", big)
    bare = statistics.mean([before, measure("ours", "bare_signature_checks", big)])
    at_most("`verify` per event, against a bare signature check", ours, bare, 1.5, "µs", 1e6)
    alone, _ = measure("ours", "verify_on_one_core", ledger_of(100_000))
    report("The same, held to one core", f"{alone * 1e6:.0f} µs", f"{bare * 1e6:.0f} µs", f"{alone / bare:.2f}x")
    _, small_peak = measure("ours", "verify", ledger_of(100_000))
    constant_memory("Its peak memory at a million events, against 100,000", peak, small_peak)


def watch():
    sides = ("rate", ledger_of(100_000)), ("writer_rate",), ("metered_writer_rate",)
    ours, writer, metered = in_turns(*(("following", *side) for side in sides), rounds=3)
    per_call = (f"{4e6 / rate:,.0f} µs" for rate in (metered, writer))  # A call is four events.
    report("Gate alone with a meter provider, against none", *per_call, f"{writer / metered:.2f}x")
    what, ratio = "`watch`, against the busiest writer", ours / writer
    report(what, f"{ours:,.0f} events/s", f"{writer:,.0f} events/s", f"{ratio:.2f}x", "at least 1x", ratio >= 1)
    (lag,) = in_turns(("following", "lag"), rounds=3)
    report("Its lag beside that writer", f"{lag:.2f} s", "", "", "at most 1 s", lag <= 1)
    large, small = (measure("following", "peak_memory", ledger_of(events)) for events in (300_000, 100_000))
    constant_memory("Its peak memory at 300,000 events, against 100,000", large, small)


def lookups():
    for what, (large, small) in medians(ledger_of(MILLION), ledger_of(10_000)).items():
        at_most(f"A {what} at a million events, against 10,000", large, small, 2, "ms", 1e3)


def memory():
    early, late = measure("ours", "memory")
    constant_memory("Memory after 100,000 runs, against 10,000", late, early)


def processes():
    def together(workers):
        url, start = server.new_database(), time.time() + 5
        keys = tempfile.mkdtemp(dir=SCRATCH)
        with ThreadPoolExecutor(workers) as pool:
            return sum(pool.map(lambda _: measure("ours", "throughput", url, keys, start), range(workers)))

    server = postgres.Server()
    try:
        two, one = in_turns(lambda: together(2), lambda: together(1), rounds=3)
    finally:
        server.remove()
    report("PostgreSQL, two processes against one", f"{two:,.0f}/s", f"{one:,.0f}/s", f"{two / one:.2f}x")


def profile():
    print("\n| Runs at once | With | Elapsed | Event loop | Other threads | Of both, garbage collection |")
    print("|---|---|---|---|---|---|")
    for at_once in (1, 64):
        sides = ("nothing", "floor", "spanseal")
        rounds = [[measure("cpu", side, at_once) for side in sides] for _ in range(ROUNDS)]
        for side, results in zip(sides, zip(*rounds, strict=True), strict=True):
            shown = " | ".join(f"{statistics.median(column) * 1e3:.2f}" for column in zip(*results, strict=True))
            print(f"| {at_once} | {side} | {shown} |", flush=True)


ROWS = {
    row.__name__: row for row in (latency, throughput, gate, verify, watch, lookups, growth, memory, processes, profile)
}

if __name__ == "__main__":
    RIVALS_PYTHON, *wanted = sys.argv[1:]
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {platform.machine()}\n")
    print("| Measure | spanseal | Baseline | Result | Target |\n|---|---|---|---|---|", flush=True)
    # Beside the checkout, since a temporary folder may be in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(dir=HERE.parent / ".tools") as scratch:
        SCRATCH = Path(scratch)
        for name in wanted or ROWS:
            ROWS[name]()
    sys.exit(1 if MISSED else 0)
