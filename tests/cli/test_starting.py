"""A command loads only what it uses."""

import subprocess
import sys

import click
import pytest

from spanseal.cli.main import main

SLOW = {"agent_framework", "opentelemetry", "httpx", "pydantic", "rich.console", "cryptography.x509"}
RUN = """
import atexit, sys
from spanseal.cli.main import main
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
main()
"""


@pytest.mark.parametrize(
    ("line", "unused"), [("--help", {*SLOW, "spanseal.evidence"}), ("log -h", SLOW), ("keys -h", SLOW)]
)
def test_a_light_command_loads_no_slow_library(line, unused):
    ended = subprocess.run([sys.executable, "-c", RUN, *line.split()], capture_output=True, text=True, check=True)
    loaded = set(ended.stderr.split())
    assert ("click" in loaded, loaded & unused) == (True, set())


def test_the_list_of_commands_says_of_each_what_its_own_help_says():
    context = click.Context(main)
    listed = " ".join(main.get_help(context).split())
    for name in main.list_commands(context):
        assert f"{name} {main.get_command(context, name).get_short_help_str(200)}" in listed
