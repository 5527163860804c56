"""One measurement of `spanseal watch` or of the writer that it follows: following.py NAME FOLDER [LEDGER]."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from ours import bridge_in, gate_alone, megabytes

from spanseal.cli.main import main
from spanseal.ledger.location import Location


def _size(ledger):
    with Location.of(ledger).read() as records:
        return records.seal().size


def _flags(folder, ledger):
    return ["watch", "--json", "--state", str(Path(folder) / "watch.json"), "--ledger", str(ledger)]


def _once(folder, ledger, *flags):
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        try:
            main([*_flags(folder, ledger), "--once", *flags])
        except SystemExit as ending:
            if ending.code:
                raise


def writer_rate(folder):
    """Events that the gate alone signs in a second of processor time."""
    start = time.process_time()
    gate_alone(folder)
    return _size(Path(folder) / "evidence.db") / (time.process_time() - start)


def metered_writer_rate(folder):
    metrics.set_meter_provider(MeterProvider([InMemoryMetricReader()]))
    return writer_rate(folder)


def rate(folder, ledger):
    """Events that are verified and printed in a second of processor time."""
    start = time.process_time()
    _once(folder, ledger, "--reread", "never")
    return _size(ledger) / (time.process_time() - start)


def peak_memory(folder, ledger):
    """Megabytes, while it follows, rereads and prints."""
    _once(folder, ledger)
    return megabytes("VmHWM")


def lag(folder):
    """Seconds from the end of the gate's benchmark until a watch that ran beside it has printed every event."""
    bridge_in(folder).close()
    ledger = Path(folder) / "evidence.db"
    command, printed = [sys.executable, "-m", "spanseal", *_flags(folder, ledger)], 0

    def count():
        nonlocal printed
        while data := watch.stdout.read1():
            printed += data.count(b"\n")

    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watch,
        ThreadPoolExecutor() as pool,
    ):
        try:
            watch.stderr.readline()  # It has started.
            pool.submit(count)
            gate_alone(folder)
            end, size = time.perf_counter(), _size(ledger)
            while printed < size:
                assert watch.poll() is None
                time.sleep(0.01)
            return time.perf_counter() - end
        finally:
            watch.terminate()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
