import io
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from support.books import FEBRUARY, RETAINING


def on_a_terminal(world, *arguments):
    """What standard error showed there, and what went to standard output."""
    command, environment = [sys.executable, "-m", "spanseal", *arguments], world.environment() | {"TERM": "xterm"}
    (ours, theirs), shown = pty.openpty(), b""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with suppress(OSError), io.FileIO(ours) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
        printed = process.stdout.read()
    assert process.returncode == 0, shown
    return shown.decode(), printed


@pytest.mark.parametrize(
    ("command", "steps"),
    [
        ("verify", ["Verifying"]),
        ("export --since 1h --disclose -o out.zip", ["Reading dates", "Extracting", "Disclosing"]),
        ("archive --before 0s -o out.zip", ["Extracting", "Unpacking", "Verifying", "Removing"]),
        ("erase --subject user:alice", ["Erasing", "Rewriting"]),
        ("migrate", ["Upgrading"]),
    ],
)
def test_a_long_command_shows_each_step(world, command, steps):
    with (bridge := world.bridge()).acting_for("user:alice"), bridge.authorize("get_order"):
        world.flush()
    shown, printed = on_a_terminal(world, *command.split())
    assert [step for step in steps if not re.search(f"{step} [^\r\n]*━", shown)] == []
    assert "━" not in printed.decode()


def test_a_bar_is_shown_on_a_terminal_only_and_never_mixes_with_a_report(books):
    books.open(RETAINING).months()
    command = ["report", books.extract(*FEBRUARY, "--disclose"), "--csv"]
    shown, printed = on_a_terminal(books.world, *command)
    assert [step for step in ("Unpacking", "Verifying", "Checking arguments", "Writing") if step not in shown] == []
    piped = books.world.cli(*command)
    assert (printed, "Verifying" in piped.output) == (piped.stdout_bytes, False)
