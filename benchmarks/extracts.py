"""One command of an audit, in a process of its own: extracts.py NAME FOLDER LEDGER. Prints seconds and peak megabytes.

`export` leaves its extract beside the ledger, for the reports.
"""

import json
import os
import re
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

from spanseal.cli.main import main

name, folder, ledger = sys.argv[1:]
extract = f"{ledger}.zip"
COMMANDS = {
    "verify": ["verify"],
    "export": ["export", "--since", "2000-01-01", "-o", extract, "--force"],
    "csv": ["report", extract, "-o", f"{folder}/calls.csv"],
    "html": ["report", extract, "-o", f"{folder}/calls.html"],
}

main.get_command(None, COMMANDS[name][0])  # Imports are left out of the time.
start = time.perf_counter()
with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
    try:
        main([*COMMANDS[name], "--ledger", ledger])
    except SystemExit as ending:
        if ending.code:
            raise
seconds = time.perf_counter() - start
print(json.dumps([seconds, int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6]))
