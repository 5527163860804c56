"""Measures each row of docs/performance.md beside its baseline: run.py RIVALS_PYTHON [ROW ...].

Every measurement has a process of its own. The two sides of a row take turns, and each reports its median round.
"""

import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import chain, count
from pathlib import Path
from subprocess import PIPE

import ledgers
import served
from lookups import medians

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))

from support import postgres  # noqa: E402

ROUNDS = 5
BASELINE = "603d0c7"
MILLION = 1_000_000
MISSED = []


@contextmanager
def started(program, name, *arguments):
    """The program `released` is `deployed`, on the source of the `BASELINE` commit."""
    python = RIVALS_PYTHON if program == "rivals" else sys.executable
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OTEL_", "SPANSEAL_"))}
    environment["PYTHONPATH"] = str(HERE.parent / "src")  # The rivals' side uses the same scripted model.
    if program == "released":
        program, environment["PYTHONPATH"] = "deployed", baseline_source()
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        command = [python, HERE / f"{program}.py", name, folder, *map(str, arguments)]
        with subprocess.Popen(command, env=environment, stdin=PIPE, stdout=PIPE, text=True) as process:
            yield process
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


def measure(*what):
    with started(*what) as process:
        output = process.stdout.read()
    return json.loads(output)


@cache
def baseline_source():
    """From this repository's history."""
    archive = SCRATCH / "released.zip"
    subprocess.run(["git", "archive", "--output", archive, BASELINE, "src"], cwd=HERE.parent, check=True)
    shutil.unpack_archive(archive, SCRATCH / "released")
    return str(SCRATCH / "released" / "src")


def sides(name, *arguments):
    """With this bridge, with the baseline's, and with none."""
    kinds = ("deployed", "gated"), ("released", "gated"), ("deployed", "bare")
    return [(program, name, side, *arguments) for program, side in kinds]


def in_turns(*turns, rounds=ROUNDS):
    results = [[side() if callable(side) else measure(*side) for side in turns] for _ in range(rounds)]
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


def at_least(what, ours, baseline, limit):
    share = ours / baseline
    report(what, f"{ours:,.0f}/s", f"{baseline:,.0f}/s", f"{share:.2f}x", f"at least {limit}x", share >= limit)


def constant_memory(what, large, small):
    more = large - small
    report(what, f"{large:.0f} MB", f"{small:.0f} MB", f"{more:+.1f} MB", "at most 10 MB more", more <= 10)


def in_short_turns(name, turns, *arguments, among=None, rounds=3):
    """The three `sides` of a measurement that takes a turn for each line that it reads."""

    def turn(process):
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    def one_round():
        with ExitStack() as stack:
            processes = [stack.enter_context(started(*side)) for side in among or sides(name, *arguments)]
            figures = in_turns(*(partial(turn, process) for process in processes), rounds=turns)
            for process in processes:
                process.communicate()
        return figures

    return map(statistics.median, zip(*(one_round() for _ in range(rounds)), strict=True))


@contextmanager
def postgres_server():
    server = postgres.Server()
    try:
        yield server
    finally:
        server.remove()


def latency():
    # Two processes of the same source can differ by a tenth for as long as they live, so it takes many.
    ours, before, bare = in_short_turns("one_call", 3, rounds=31)
    report("One run, against no bridge", f"{ours * 1e3:.2f} ms", f"{bare * 1e3:.2f} ms", f"{ours / bare:.2f}x")
    at_most(f"Time added, against {BASELINE}", ours - bare, before - bare, 1, "ms", 1e3)


def processor():
    ours, before, bare = in_short_turns("one_call_on_the_processor", 15)
    at_most(f"Processor time added, against {BASELINE}", ours - bare, before - bare, 1, "ms", 1e3)


def loopgrid():
    ours, _, bare = in_short_turns("one_call", 5)
    theirs, their_bare = in_turns(("rivals", "loopgrid_adapter"), ("rivals", "bare"), rounds=1)
    added, they_add = ours - bare, theirs - their_bare
    what, less = "Time added, against `loopgrid-microsoft-agent`", they_add / added
    report(what, f"{added * 1e3:.2f} ms", f"{they_add * 1e3:.0f} ms", f"{less:.0f}x less", "at least 30x", less >= 30)


def gateway():
    fastmcp = HERE.parent / ".tools" / "fastmcp" / "bin" / "python"
    for mode, era in (("legacy", "after a handshake"), ("auto", "with none")):
        rounds = (measure("gateway", "beside_fastmcp", mode, fastmcp) for _ in range(3))
        ours, theirs = sorted(rounds, key=lambda sides: sides[0] / sides[1])[1]
        at_most(f"Processor time of an MCP call {era}, against FastMCP's proxy", ours, theirs, 1, "ms", 1e3)


def throughput():
    ours, before, bare = in_short_turns("many_at_once", 5)
    report("64 runs at once, against no bridge", f"{ours:,.0f}/s", f"{bare:,.0f}/s", f"{ours / bare:.2f}x")
    at_least(f"The same, against {BASELINE}", ours, before, 1)


def fleet(limited="none", what="Eight workers on a distant PostgreSQL", through_a_gate=False):
    def hire(program):
        url, keys = server.new_database().replace(f":{server.port}/", f":{port}/"), tempfile.mkdtemp(dir=SCRATCH)
        if through_a_gate and program == "deployed":
            _, url = stack.enter_context(served.gate(keys, url))
        workers = [stack.enter_context(started(program, "fleet_worker", url, keys, limited)) for _ in range(8)]
        for worker in workers:
            worker.stdout.readline()
        return workers

    def turn(workers):
        start = time.time() + 0.5
        for worker in workers:
            print(start, file=worker.stdin, flush=True)
        return sum(float(worker.stdout.readline()) for worker in workers)

    with postgres_server() as server, ExitStack() as stack:
        line = stack.enter_context(subprocess.Popen([sys.executable, HERE / "line.py", str(server.port)], stdout=PIPE))
        stack.callback(line.terminate)
        port = int(line.stdout.readline())
        fleets = hire("deployed"), hire("released")
        rates = in_turns(*(partial(turn, workers) for workers in fleets))
        for worker in chain(*fleets):
            worker.communicate()
    at_least(f"{what}, against {BASELINE}", *rates, 2 if through_a_gate else 1.5)


def fleet_with_limit():
    fleet("limit", "Eight such workers with one limit")


def service_fleet():
    fleet(what="Eight workers through one gate service", through_a_gate=True)


def service_processor():
    ours, embedded = in_turns(("served", "behind_the_service"), ("served", "embedded"), rounds=3)
    at_most("The service's processor time for a call, against the embedded gate's", ours, embedded, 2, "ms", 1e3)
    report("Calls a second for each core of the service", f"{1 / ours:,.0f}/s", f"{1 / embedded:,.0f}/s", "")


def agent_processor():
    name = "one_call_on_the_processor"
    with served.gate(tempfile.mkdtemp(dir=SCRATCH)) as (process, address):
        among = [("deployed", name, *side) for side in (("gated", address), ("gated",), ("bare",))]
        before = sum(process.cpu_times()[:2])
        remote, embedded, bare = in_short_turns(name, 5, among=among)
        each_run = (sum(process.cpu_times()[:2]) - before) / (3 * 5 * 50)
    at_most(
        "Processor time added in the agent's process, against the embedded gate",
        remote - bare,
        embedded - bare,
        0.7,
        "ms",
        1e3,
    )
    report("The service's processor time for a whole run, one at a time", f"{each_run * 1e3:.2f} ms", "", "")


def service_memory():
    small, large = measure("served", "megabytes", MILLION // 10, MILLION)
    constant_memory("The service's memory after a million calls, against 100,000", large, small)


def waiting():
    with postgres_server() as server:
        for what, how, on_postgres in (
            ("in `guard`", "guard", False),
            ("in `approvals.wait`", "wait", False),
            ("in `guard`, on PostgreSQL", "guard", True),
        ):
            ours, before = (
                measure(program, "waiting_calls", how, server.new_database() if on_postgres else "")
                for program in ("deployed", "released")
            )
            shown = f"{ours:.1%}", f"{before:.1%}", f"{ours / before:.2f}x"
            report(
                f"Share of a core for 1,000 calls that wait {what}, against {BASELINE}", *shown, "under 5%", ours < 0.05
            )


def start():
    def seconds(source):
        command, began = [sys.executable, "-m", "spanseal", "--help"], time.perf_counter()
        subprocess.run(command, env=os.environ | {"PYTHONPATH": source}, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - began

    times = in_turns(partial(seconds, str(HERE.parent / "src")), partial(seconds, baseline_source()))
    at_most(f"`spanseal --help`, against {BASELINE}", *times, 0.2, "ms", 1e3)


def hooks():
    before, before_cpu, after, after_cpu, bare, bare_cpu = measure("hooks", "start")
    for when, elapsed, processor in (("before", before, before_cpu), ("after", after, after_cpu)):
        at_most(f"A hook {when} a tool, against the start of a bare HTTP client", elapsed, bare, 2, "ms", 1e3)
        at_most("The same in processor time", processor, bare_cpu, 2, "ms", 1e3)
    for name, (total, stopped) in measure("hooks", "false_blocks").items():
        report(f"Commands of {name} that the ready policy stops", len(stopped), total, f"{len(stopped) / total:.0%}")


def signer():
    many, one, local = in_turns(*(("deployed", "signing", key) for key in ("many", "one", "local")), rounds=3)
    at_least("A 15 ms signer with `concurrency=64`, against a local key", many, local, 0.4)
    report("The same, one signature at a time", f"{one:,.0f}/s", f"{local:,.0f}/s", f"{one / local:.2f}x")


def prompt():
    for shape, what, limit in (("text", "texts", 1), ("calls", "tool calls and results", 0.6)):
        ours, before, bare = in_short_turns("long_prompt", 5, shape)
        at_most(
            f"Processor time added with 500 {what}, against {BASELINE}", ours - bare, before - bare, limit, "ms", 1e3
        )


def arguments():
    for what, shape in (("200,000 floats", "floats"), ("10,000 rows", "rows")):
        idle = ("deployed", "large_arguments", "middleware", shape)
        ours, before, bare, floor = in_turns(*sides("large_arguments", shape), idle, rounds=3)
        at_most(f"Arguments of {what}, against no bridge", ours, bare, 5, "ms", 1e3)
        for other, seconds in (("a middleware that does nothing", floor), (BASELINE, before)):
            report(
                f"The same, against {other}",
                f"{ours * 1e3:,.0f} ms",
                f"{seconds * 1e3:,.0f} ms",
                f"{ours / seconds:.2f}x",
            )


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


def extracts():
    big, commands = ledger_of(MILLION), {"export": "An extract", "csv": "A CSV report", "html": "An HTML report"}
    before, _ = measure("extracts", "verify", big)
    results = {name: measure("extracts", name, big) for name in commands}
    baseline = statistics.mean([before, measure("extracts", "verify", big)[0]])
    for name, (seconds, peak) in results.items():
        at_most(f"{commands[name]} of a million events, against `verify`", seconds, baseline, 1.5, "s", 1)
        _, small_peak = measure("extracts", name, ledger_of(100_000))
        constant_memory("Its peak memory, against 100,000", peak, small_peak)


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

    with postgres_server() as server:
        two, one = in_turns(lambda: together(2), lambda: together(1), rounds=3)
    report("PostgreSQL, two processes against one", f"{two:,.0f}/s", f"{one:,.0f}/s", f"{two / one:.2f}x")


def policies():
    for what, name, size in (
        ("Characters of `xargs xargs ...`", "nesting", 1200),
        ("Orders looked up, then refunded, at once", "orders", 100),
        ("Rules for one tool", "rules", 200),
        ("Halts", "halted", 1000),
        ("Waiting calls, in `pending()`", "waiting", 1000),
        ("Rows of arguments, in `own-files`", "texts", 1000),
    ):
        tenfold, usual = in_turns(("policies", name, size * 10), ("policies", name, size), rounds=3)
        at_most(f"{what}: {size * 10:,} against {size:,}", tenfold, usual, 15, "ms", 1e3)


def profile():
    print("\n| Runs at once | With | Elapsed | Event loop | Other threads | Of both, garbage collection |")
    print("|---|---|---|---|---|---|")
    for at_once in (1, 64):
        kinds = ("nothing", "spanseal")
        rounds = [[measure("cpu", side, at_once) for side in kinds] for _ in range(ROUNDS)]
        for side, results in zip(kinds, zip(*rounds, strict=True), strict=True):
            shown = " | ".join(f"{statistics.median(column) * 1e3:.2f}" for column in zip(*results, strict=True))
            print(f"| {at_once} | {side} | {shown} |", flush=True)


ROWS = {
    row.__name__: row
    for row in (
        latency,
        processor,
        loopgrid,
        throughput,
        fleet,
        fleet_with_limit,
        service_fleet,
        service_processor,
        agent_processor,
        service_memory,
        waiting,
        start,
        hooks,
        signer,
        prompt,
        arguments,
        gate,
        gateway,
        verify,
        extracts,
        watch,
        lookups,
        growth,
        memory,
        processes,
        policies,
        profile,
    )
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
